// The C API: checks the arguments, and turns exceptions into messages.
#include "tvm_mrcnn.h"

#include <sys/stat.h>

#include "program.h"
#include "worker.h"

using namespace tvm_mrcnn;

struct tvm_mrcnn_model {
  std::unique_ptr<Program> program;
  Worker worker;
  const pid_t process = getpid();
};

struct tvm_mrcnn_result {
  std::vector<tvm_mrcnn_detection> detections;
  std::vector<std::string> names;
  std::vector<uint8_t> bits;
};

namespace {

constexpr int64_t kMaxPixels = 300'000'000;
constexpr int kMaxThreads = CPU_SETSIZE;
thread_local std::string last_error;

// What `body` returns, or else null.
template <class Body>
auto Guarded(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const ffi::Error& error) {
    last_error = "The model failed (" + error.message() + "). Check it with `tvm-mrcnn verify`.";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return nullptr;
}

ino_t Identity(const fs::path& folder) {
  struct stat status;
  return stat(folder.c_str(), &status) ? 0 : status.st_ino;
}

// Loads again if the folder was swapped meanwhile, so that the files of two artifacts are never mixed.
std::unique_ptr<Program> LoadWhole(const fs::path& folder, int device) {
  while (true) {
    const ino_t before = Identity(folder);
    try {
      auto program = std::make_unique<Program>(folder, device);
      if (Identity(folder) == before) return program;
    } catch (const std::exception&) {
      if (Identity(folder) == before) throw;
    }
  }
}

Picture CheckedPicture(Picture picture, const Manifest& manifest) {
  if (picture.width < 1 || picture.height < 1 || picture.width * picture.height > kMaxPixels) {
    throw Failure("A picture has from 1 to ", kMaxPixels, " pixels, not ", picture.width, "x", picture.height, ".");
  }
  if (picture.channels != manifest.channels) {
    throw Failure("The model takes ", manifest.channels, " channels, not ", picture.channels, ". Convert the picture.");
  }
  const size_t row = picture.width * picture.channels;
  if (picture.stride == 0) picture.stride = row;
  if (picture.stride < row || picture.stride > PTRDIFF_MAX / size_t(picture.height)) {
    throw Failure("A stride of ", picture.stride, " does not fit rows of ", row, " bytes. Give it in bytes, or as 0.");
  }
  return picture;
}

std::unique_ptr<tvm_mrcnn_result> Wrapped(Outputs outputs, const Manifest& manifest) {
  auto result = std::make_unique<tvm_mrcnn_result>();
  result->bits = std::move(outputs.bits);
  result->names.reserve(outputs.scores.size());  // detections point into these
  const uint8_t* bits = result->bits.data();
  for (size_t i = 0; i < outputs.scores.size(); ++i) {
    const size_t row = outputs.class_ids[i] - manifest.first_class_id;
    if (row >= manifest.class_names.size()) throw Failure("The manifest names too few classes. Recompile the model.");
    const char* name = result->names.emplace_back(manifest.class_names[row]).c_str();
    const float* box = &outputs.boxes[4 * i];
    constexpr int32_t kNoWindow[4] = {};
    const int32_t* window = manifest.has_masks ? &outputs.windows[4 * i] : kNoWindow;
    result->detections.push_back({box[0], box[1], box[2], box[3], outputs.scores[i], outputs.class_ids[i], name,
                                  window[0], window[1], window[2], window[3], bits});
    bits += int64_t{window[3]} * ((window[2] + 7) / 8);
  }
  return result;
}

}  // namespace

tvm_mrcnn_model* tvm_mrcnn_load(const char* folder, int threads, int device) {
  return Guarded([&] {
    if (!folder || !*folder) throw Failure("No folder was given. Give the one that `compile -o` wrote.");
    if (threads < 0 || threads > kMaxThreads)
      throw Failure("threads must be from 0 to ", kMaxThreads, ", not ", threads, ".");
    auto model = std::make_unique<tvm_mrcnn_model>();
    model->program = LoadWhole(fs::absolute(folder), device);
    model->worker.StartPool(threads ? threads : DefaultThreads());
    return model.release();
  });
}

int tvm_mrcnn_channels(const tvm_mrcnn_model* model) { return model ? model->program->manifest.channels : 0; }

tvm_mrcnn_result* tvm_mrcnn_run(tvm_mrcnn_model* model, const uint8_t* pixels, int width, int height, int channels,
                                size_t stride, float score_threshold, int max_detections) {
  return Guarded([&] {
    if (!model || !pixels) throw Failure("The ", model ? "picture" : "model", " is NULL.");
    if (model->process != getpid()) throw Failure("A model does not survive a fork. Load it after the fork.");
    const Manifest& manifest = model->program->manifest;
    const Picture picture = CheckedPicture({pixels, height, width, channels, stride}, manifest);
    const float threshold = score_threshold == TVM_MRCNN_DEFAULT ? manifest.score_threshold : score_threshold;
    if (!(threshold >= 0 && threshold <= 1))
      throw Failure("The score threshold must be from 0 to 1, not ", threshold, ".");
    const int64_t most = max_detections == TVM_MRCNN_DEFAULT ? manifest.max_detections : max_detections;
    if (most < 1) throw Failure("max_detections must be at least 1, not ", most, ".");
    // The workspace grows with this limit, and no picture has more detections than candidates.
    const int64_t limit = std::min<int64_t>(most, manifest.proposals * manifest.class_names.size());
    Outputs outputs;
    model->worker.Run([&] { outputs = model->program->Run(picture, threshold, limit); });
    return Wrapped(std::move(outputs), manifest).release();
  });
}

size_t tvm_mrcnn_count(const tvm_mrcnn_result* result) { return result ? result->detections.size() : 0; }

const tvm_mrcnn_detection* tvm_mrcnn_get(const tvm_mrcnn_result* result, size_t index) {
  return Guarded([&] {
    if (index >= tvm_mrcnn_count(result))
      throw Failure("There is no detection ", index, " among ", tvm_mrcnn_count(result), ".");
    return &result->detections[index];
  });
}

const char* tvm_mrcnn_last_error(void) { return last_error.c_str(); }

void tvm_mrcnn_free_result(tvm_mrcnn_result* result) { delete result; }

void tvm_mrcnn_free(tvm_mrcnn_model* model) {
  if (model && model->process == getpid()) delete model;  // the child of a fork has no worker to wait for
}
