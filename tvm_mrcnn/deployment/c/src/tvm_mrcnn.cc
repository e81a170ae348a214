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
  Outputs outputs;
};

namespace {

constexpr int kMaxThreads = CPU_SETSIZE;
thread_local std::string last_error;

// What `body` returns, or else null or -1.
template <class Body>
auto Guarded(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (const ffi::Error& error) {
    last_error = "The model failed (" + error.message() + "). Check it with `tvm-mrcnn verify`.";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  if constexpr (std::is_pointer_v<decltype(body())>) {
    return nullptr;
  } else {
    return -1;
  }
}

// A replacement brings a new manifest, and while it moves files one by one there is none.
std::tuple<ino_t, time_t, long> Identity(const fs::path& folder) {
  struct stat status{};
  stat((folder / kManifest).c_str(), &status);
  return {status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

// Loads again if the folder was swapped meanwhile, so that the files of two artifacts are never mixed.
std::unique_ptr<Program> LoadWhole(const fs::path& folder, int device) {
  while (true) {
    const auto before = Identity(folder);
    try {
      auto program = std::make_unique<Program>(folder, device);
      if (Identity(folder) == before) return program;
    } catch (const std::exception&) {
      if (Identity(folder) == before) throw;
    }
  }
}

// The bytes come from operator new, so they are aligned for any type.
template <class T>
const T* Values(const Outputs& outputs, const char* name) {
  const auto found = outputs.find(name);
  return found == outputs.end() ? nullptr : reinterpret_cast<const T*>(found->second.data());
}

std::unique_ptr<tvm_mrcnn_result> Wrapped(Outputs found, const Manifest& manifest, bool masks) {
  auto result = std::make_unique<tvm_mrcnn_result>();
  found.erase("probabilities");
  const Outputs& outputs = result->outputs = std::move(found);
  const size_t count = outputs.at("scores").size() / sizeof(float);
  const float* keypoints = Values<float>(outputs, "keypoints");
  const int32_t points = keypoints && count ? outputs.at("keypoints").size() / (3 * sizeof(float) * count) : 0;
  result->names.reserve(count);  // detections point into these
  const uint8_t* bits = Values<uint8_t>(outputs, "bits");
  for (size_t i = 0; i < count; ++i) {
    const int64_t id = Values<int64_t>(outputs, "class_ids")[i];
    const size_t row = id - manifest.first_class_id;
    if (row >= manifest.class_names.size()) throw Failure("The manifest names too few classes. Recompile the model.");
    const char* name = result->names.emplace_back(manifest.class_names[row]).c_str();
    const float* box = Values<float>(outputs, "boxes") + 4 * i;
    constexpr int32_t kNoWindow[4] = {};
    const int32_t* window = masks ? Values<int32_t>(outputs, "windows") + 4 * i : kNoWindow;
    result->detections.push_back({box[0], box[1], box[2], box[3], Values<float>(outputs, "scores")[i], id, name,
                                  window[0], window[1], window[2], window[3], bits, keypoints + 3 * points * i,
                                  points});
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

int tvm_mrcnn_pixel_type(const tvm_mrcnn_model* model) { return model ? model->program->manifest.pixel_type : -1; }

int64_t tvm_mrcnn_class_id(const tvm_mrcnn_model* model, const char* name) {
  return Guarded([&]() -> int64_t {
    if (!model || !name) throw Failure("The ", model ? "name" : "model", " is NULL.");
    const auto& names = model->program->manifest.class_names;
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) throw Failure("The model has no class '", name, "'. `tvm-mrcnn info` lists them.");
    return model->program->manifest.first_class_id + (found - names.begin());
  });
}

int tvm_mrcnn_run_batch(tvm_mrcnn_model* model, const tvm_mrcnn_image* images, size_t count,
                        const tvm_mrcnn_options* options, tvm_mrcnn_result** results) {
  return Guarded([&] {
    if (results) std::fill_n(results, count, nullptr);
    if (!model) throw Failure("The model is NULL.");
    if (count && (!images || !results)) throw Failure("The ", images ? "results" : "images", " are NULL.");
    if (model->process != getpid()) throw Failure("A model does not survive a fork. Load it after the fork.");
    constexpr tvm_mrcnn_options kDefaults = TVM_MRCNN_OPTIONS;
    if (options && options->size != sizeof kDefaults)
      throw Failure("The options' size is ", options->size, ". Start from TVM_MRCNN_OPTIONS of this library's header.");
    const Manifest& manifest = model->program->manifest;
    const Request request(manifest, options ? *options : kDefaults);
    std::vector<Inputs> inputs;
    for (size_t i = 0; i < count; ++i) inputs.push_back(request.For(images[i]));
    std::vector<Outputs> outputs(count);
    model->worker.Run([&] {
      for (size_t i = 0; i < count; ++i)
        outputs[i] = model->program->Run(inputs[i], i + 1 < count ? &inputs[i + 1] : nullptr);
    });
    std::vector<std::unique_ptr<tvm_mrcnn_result>> wrapped;
    for (Outputs& found : outputs) wrapped.push_back(Wrapped(std::move(found), manifest, request.masks));
    for (size_t i = 0; i < count; ++i) results[i] = wrapped[i].release();
    return 0;
  });
}

tvm_mrcnn_result* tvm_mrcnn_run(tvm_mrcnn_model* model, const uint8_t* pixels, int width, int height, int channels,
                                size_t stride, float score_threshold, int max_detections) {
  const tvm_mrcnn_image image{pixels, width, height, channels, stride, TVM_MRCNN_UINT8, 0};
  tvm_mrcnn_options options = TVM_MRCNN_OPTIONS;
  options.score_threshold = score_threshold, options.max_detections = max_detections;
  tvm_mrcnn_result* result;
  tvm_mrcnn_run_batch(model, &image, 1, &options, &result);
  return result;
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
