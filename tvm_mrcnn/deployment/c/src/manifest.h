// Reads manifest.json, and checks what must hold before the artifact's code is loaded. Past that point a mismatch
// is a crash, not an error.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/json.h>

#include <array>
#include <stdexcept>
#include <utility>

#include "host.h"
#include "sha256.h"

namespace tvm_mrcnn {

namespace ffi = tvm::ffi;
namespace fs = std::filesystem;

constexpr int kFormatVersion = 2;
constexpr int64_t kAlignment = 64;
constexpr char kManifest[] = "manifest.json", kLibrary[] = "model.so", kWeights[] = "weights.bin";
constexpr std::array kPixelTypes{"uint8", "uint16", "float32"};  // in the order of the C API's
constexpr char kRemedy[] = " Copy the artifact again, or recompile it.";

// The user's to fix. The message names the cause and the way out.
struct Failure : std::runtime_error {
  template <class... Parts>
  explicit Failure(const Parts&... parts) : std::runtime_error(Joined(parts...)) {}

  template <class... Parts>
  static std::string Joined(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }
};

struct Weight {
  ffi::Shape shape;
  DLDataType dtype;
  int64_t offset, bytes;
};

class Manifest {
 public:
  explicit Manifest(const fs::path& folder) : folder_(folder) {
    if (!fs::is_regular_file(folder / kManifest)) {
      throw Failure(folder.string(), " has no ", kManifest, ". Give the folder that `compile -o` wrote.");
    }
    if (fs::file_size(folder / kManifest) > 64 << 20) throw Damaged("it is larger than 64 MiB");
    std::string text = ReadFile(folder / kManifest);
    if (text.rfind("\xEF\xBB\xBF", 0) == 0) text.erase(0, 3);
    try {
      const ffi::Any root = ffi::json::Parse(Parsable(text));
      CheckVersions(root);
      if (const auto arrays = root.cast<ffi::json::Object>().Get(ffi::String("arrays")); arrays && *arrays != nullptr) {
        throw Failure(folder.string(), " takes arrays, not images. Call it from Python.");
      }
      CheckProcessor(Get(root, "target"));
      CheckFiles(Get(root, "files"));
      ReadSettings(root);
      ReadProgram(root);
      ReadWeights(root);
    } catch (const ffi::Error& error) {
      throw Damaged(error.message());
    }
  }

  std::string device;
  std::vector<int> gpu_architectures;
  int cuda_version = 0;  // as the driver counts: 12020 is 12.2
  bool has_ptx = false;
  int channels = 0, pixel_type = 0;
  bool has_masks = false;
  std::array<float, 3> thresholds{};  // score, NMS and mask
  double scale = 0;
  int64_t max_detections = 0, first_class_id = 0, proposals = 0, weights_size = 0;
  int64_t square = 0;  // the side of the one square that the model reads, if it has one
  std::vector<std::string> class_names, inputs, outputs;
  std::set<std::string> kernels;
  std::vector<Weight> weights;

 private:
  using List = ffi::json::Array;

  Failure Damaged(const std::string& cause) const {
    return Failure((folder_ / kManifest).string(), " is damaged (", cause, ").", kRemedy);
  }

  // The parser recurses without a limit, and refuses the lone surrogates that stand for a path's stray bytes.
  std::string Parsable(std::string text) const {
    bool quoted = false;
    size_t pair_end = 0;
    for (size_t at = 0, depth = 0; at < text.size(); ++at) {
      if (const char letter = text[at]; letter == '\\') {
        const unsigned long unit = text[at + 1] == 'u' ? std::strtoul(text.substr(at + 2, 4).c_str(), nullptr, 16) : 0;
        if (unit >> 10 == 0xD800 >> 10) pair_end = at + 6;
        if (unit >> 10 == 0xDC00 >> 10 && at != pair_end) text.replace(at + 2, 4, "fffd");
        ++at;
      } else if (letter == '"') {
        quoted = !quoted;
      } else if (!quoted && (letter == '[' || letter == '{')) {
        if (++depth > 32) throw Damaged("it is nested too deeply");
      } else if (!quoted && depth && (letter == ']' || letter == '}')) {
        --depth;
      }
    }
    return text;
  }

  static bool Has(const ffi::Any& object, const char* key) {
    return object.cast<ffi::json::Object>().count(ffi::String(key));
  }

  std::vector<std::string> Names(const ffi::Any& object, const char* key) const {
    std::vector<std::string> names;
    for (const ffi::Any& name : Get<List>(object, key)) names.push_back(name.cast<std::string>());
    return names;
  }

  template <class T = ffi::Any>
  T Get(const ffi::Any& object, const char* key) const {
    const auto value = object.cast<ffi::json::Object>().Get(ffi::String(key));
    if (!value) throw Damaged(std::string("it lacks ") + key);
    if constexpr (std::is_same_v<T, ffi::Any>) {
      return *value;
    } else {
      return value->cast<T>();
    }
  }

  void CheckVersions(const ffi::Any& root) const {
    if (Get<std::string>(root, "format") != "tvm_mrcnn artifact") throw Damaged("it describes something else");
    if (const auto version = Get<int64_t>(root, "format_version"); version > kFormatVersion) {
      throw Failure(folder_.string(), " has format version ", version, ", and this library reads up to ",
                    kFormatVersion, ". Build the library from the folder that `pack` wrote for this artifact.");
    }
    // Patch releases keep the binary interface.
    auto series = [](const std::string& version) {
      return version.substr(0, version.find('.', version.find('.') + 1));
    };
    for (auto [name, linked] :
         {std::pair<const char*, const char*>{"tvm", TVM_MRCNN_TVM_VERSION}, {"tvm_ffi", TVM_MRCNN_FFI_VERSION}}) {
      if (const auto wanted = Get<std::string>(Get(root, "versions"), name); series(wanted) != series(linked)) {
        throw Failure(folder_.string(), " was compiled with ", name, " ", wanted, ", and this library has ", linked,
                      ". Build the library from the folder that `pack` wrote for this artifact.");
      }
    }
  }

  void CheckProcessor(const ffi::Any& target) const {
    if (const auto machine = Get<std::string>(target, "machine"); machine != Machine()) {
      throw Failure(folder_.string(), " was compiled for ", machine, ", and this machine is ", Machine(),
                    ". Compile it with a --target for this machine.");
    }
    const auto features = CpuFeatures();
    std::string missing;
    for (const ffi::Any& item : Get<List>(target, "cpu_features")) {
      const auto feature = item.cast<std::string>();
      if (features && !features->count(feature)) missing += (missing.empty() ? "" : ", ") + feature;
    }
    if (!missing.empty()) {
      const char* plain = Machine() == "aarch64" ? "aarch64" : features->count("avx2") ? "x86-64-v3" : "x86-64-v2";
      throw Failure(folder_.string(), " needs instructions that this CPU lacks (", missing,
                    "). Compile it with --target ", plain, ".");
    }
  }

  void CheckFiles(const ffi::Any& files) const {
    for (const char* name : {kLibrary, kWeights}) {
      const fs::path path = folder_ / name;
      if (!fs::is_regular_file(path)) throw Failure(path.string(), " is missing.", kRemedy);
      if (const auto size = Get<int64_t>(Get(files, name), "size"); fs::file_size(path) != uintmax_t(size)) {
        throw Failure(path.string(), " has ", fs::file_size(path), " bytes, and should have ", size, ".", kRemedy);
      }
    }
    if (Sha256(ReadFile(folder_ / kLibrary)) != Get<std::string>(Get(files, kLibrary), "sha256")) {
      throw Failure((folder_ / kLibrary).string(), " is damaged: its checksum differs from the manifest's.", kRemedy);
    }
  }

  void ReadSettings(const ffi::Any& root) {
    const ffi::Any target = Get(root, "target");
    device = Get<std::string>(target, "device");
    if (device == "cuda") {
      for (const ffi::Any& built : Get<List>(target, "gpu_architectures"))
        gpu_architectures.push_back(built.cast<int>());
      const auto version = Get<ffi::Array<int>>(target, "cuda_version");
      cuda_version = 1000 * version[0] + 10 * version[1];
      has_ptx = Get<bool>(target, "ptx");
    }
    channels = Get<int>(root, "channels");
    has_masks = Get<bool>(root, "has_masks");
    const ffi::Any config = Get(root, "config");
    thresholds = {Get<float>(config, "score_threshold"), Get<float>(config, "nms_threshold"),
                  Get<float>(config, "mask_threshold")};
    if (Has(config, "square_input") && Get<bool>(config, "square_input")) square = Get<int64_t>(config, "size_divisor");
    if (Has(config, "scale")) scale = Get<double>(config, "scale");
    const auto type = Has(config, "pixel_type") ? Get<std::string>(config, "pixel_type") : "uint8";
    pixel_type = std::find(kPixelTypes.begin(), kPixelTypes.end(), type) - kPixelTypes.begin();
    if (size_t(pixel_type) == kPixelTypes.size()) throw Damaged("the pixel type is unknown");
    max_detections = Get<int64_t>(config, "max_detections");
    first_class_id = Get<int64_t>(config, "first_class_id");
    proposals = Get<int>(config, "rpn_post_nms_top_n");
    class_names = Names(root, "class_names");
    if (class_names.empty() || channels < 1 || max_detections < 1 || proposals < 1) throw Damaged("a count is 0");
  }

  void ReadProgram(const ffi::Any& root) {
    inputs = {"picture", "score_threshold", "max_detections"}, outputs = {"boxes", "scores", "class_ids"};
    if (has_masks) outputs.insert(outputs.end(), {"probabilities", "windows", "bits"});
    for (const ffi::Any& call : Get<List>(root, "calls")) kernels.insert(Get<std::string>(call, "kernel"));
    if (Get<int64_t>(root, "format_version") == 1) return;
    std::set<std::string> known{"thresholds", "classes", "limits"};
    known.insert(inputs.begin(), inputs.end());
    for (const std::string& name : inputs = Names(root, "inputs")) {
      if (!known.count(name)) throw Damaged("the input " + name + " is unknown");
    }
    for (const std::string& name : std::exchange(outputs, Names(root, "outputs"))) {
      if (!std::count(outputs.begin(), outputs.end(), name)) throw Damaged("it lacks the output " + name);
    }
  }

  void ReadWeights(const ffi::Any& root) {
    weights_size = Get<int64_t>(Get(Get(root, "files"), kWeights), "size");
    for (const ffi::Any& entry : Get<List>(root, "weights")) {
      Weight weight{Get<ffi::Shape>(entry, "shape"), ffi::StringToDLDataType(Get<ffi::String>(entry, "dtype")),
                    Get<int64_t>(entry, "offset"), 0};
      weight.bytes = weight.dtype.bits / 8;
      bool misplaced = weight.offset < 0 || weight.offset % kAlignment;
      for (int64_t side : weight.shape)
        misplaced |= side < 0 || __builtin_mul_overflow(weight.bytes, side, &weight.bytes);
      if (misplaced || weight.bytes > weights_size - weight.offset) throw Damaged("a weight is misplaced");
      weights.push_back(weight);
    }
  }

  fs::path folder_;
};

}  // namespace tvm_mrcnn
