// The library, the weights, the VM and its workspace. For one thread at a time.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <memory>

#include "gpu.h"
#include "manifest.h"

namespace tvm_mrcnn {

struct Picture {
  const uint8_t* pixels;
  int64_t height, width, channels;
  size_t stride;
};

// The results of `main`, less the probabilities. They owe nothing to TVM or to the model's library.
struct Outputs {
  std::vector<float> boxes, scores;
  std::vector<int64_t> class_ids;
  std::vector<int32_t> windows;
  std::vector<uint8_t> bits;
};

class Program {
 public:
  Program(const fs::path& folder, int device_index) : manifest(folder), device_(OpenDevice(manifest, device_index)) {
    library_ = LoadLibrary(folder);
    LoadWeights(folder / kWeights);
    vm_ = (*library_)->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
    constexpr int kNaiveAllocator = 1, kCpu = kDLCPU;
    const ffi::Function initialize = (*vm_)->GetFunction("vm_initialization").value();
    if (OnCpu()) {
      initialize(kCpu, 0, kNaiveAllocator);
    } else {
      initialize(int{device_.device_type}, device_.device_id, kNaiveAllocator, kCpu, 0, kNaiveAllocator);
    }
  }

  Outputs Run(const Picture& picture, float score_threshold, int64_t max_detections) {
    const ffi::Tensor pixels = UploadPicture(picture), threshold = Upload(&score_threshold, {1}, kFloat32);
    const ffi::Shape limit{max_detections};
    Reserve((*vm_)->GetFunction("workspace_size").value()(pixels, threshold, limit).cast<ffi::Shape>()[0]);

    std::vector<ffi::AnyView> arguments{pixels, threshold, limit, *workspace_};
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    ffi::Any returned;
    (*vm_)->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &returned);

    const auto results = returned.cast<ffi::Array<ffi::Tensor>>();
    Outputs outputs;
    Download(results[0], outputs.boxes);
    Download(results[1], outputs.scores);
    Download(results[2], outputs.class_ids);
    if (manifest.has_masks) {
      Download(results[4], outputs.windows);
      Download(results[5], outputs.bits);
    }
    return outputs;
  }

  const Manifest manifest;

 private:
  static constexpr DLDataType kUint8{kDLUInt, 8, 1}, kFloat32{kDLFloat, 32, 1};
  static constexpr DLDevice kHost{kDLCPU, 0};
  using Mapping = std::shared_ptr<char>;

  // Lends a part of a mapping to a tensor.
  struct View {
    Mapping mapping;
    int64_t offset;
    void AllocData(DLTensor* tensor) { tensor->data = mapping.get() + offset; }
    void FreeData(DLTensor*) {}
  };

  static DLDevice OpenDevice(const Manifest& manifest, int index) {
    if (manifest.device == "cuda") {
      OpenGpu(manifest, index);
      return {kDLCUDA, index};
    }
    if (manifest.device != "cpu") {
      throw Failure("This library cannot run an artifact for ", manifest.device, ". Compile it for the CPU.");
    }
    if (index != 0) throw Failure("device ", index, " picks a GPU, and this artifact was compiled for a CPU. Pass 0.");
    return kHost;
  }

  static ffi::Module LoadLibrary(const fs::path& folder) {
    // dlopen answers a name that it knows with the library it loaded then, even if the file has been replaced. So each
    // load spells the path in a new way: its serial number in binary, written with separators that change nothing.
    static std::atomic<uint64_t> loads{0};
    std::string spelling = "/./";
    for (uint64_t serial = ++loads; serial; serial /= 2) spelling += serial % 2 ? "./" : "/";
    return ffi::Module::LoadFromFile(folder.string() + spelling + kLibrary);
  }

  // Null if there is no room.
  static Mapping Map(size_t size, int protection, int flags, int file) {
    void* start = mmap(nullptr, size, protection, flags, file, 0);
    if (start == MAP_FAILED) return nullptr;
    return Mapping(static_cast<char*>(start), [size](char* mapped) { munmap(mapped, size); });
  }

  void LoadWeights(const fs::path& path) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    const Mapping mapping = file < 0 ? nullptr : Map(manifest.weights_size, PROT_READ, MAP_PRIVATE, file);
    const int cause = errno;
    if (file >= 0) close(file);
    if (!mapping) throw Failure("Cannot map ", path.string(), " (", std::strerror(cause), ").");
    for (const Weight& weight : manifest.weights) {
      weights_.push_back(OnCpu()
                             ? ffi::Tensor::FromNDAlloc(View{mapping, weight.offset}, weight.shape, weight.dtype, kHost)
                             : Upload(mapping.get() + weight.offset, weight.shape, weight.dtype));
    }
  }

  void Reserve(int64_t size) {
    if (workspace_ && workspace_->numel() >= size) return;
    workspace_.reset();  // first, so that the two never add up
    if (!OnCpu()) {
      workspace_ = Empty({size}, kUint8);
      return;
    }
    constexpr int64_t kHugePage = 2 << 20;  // those save page faults and TLB misses
    size = (size / kHugePage + 1) * kHugePage;
    const Mapping mapping = Map(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (!mapping) {
      throw Failure("There is no room for ", size >> 20,
                    " MiB of working memory. Lower max_detections, or compile with a smaller --min-size.");
    }
    madvise(mapping.get(), size, MADV_HUGEPAGE);
    workspace_ = ffi::Tensor::FromNDAlloc(View{mapping, 0}, ffi::Shape{size}, kUint8, kHost);
  }

  bool OnCpu() const { return device_.device_type == kDLCPU; }

  ffi::Tensor Empty(const ffi::Shape& shape, DLDataType dtype) const {
    return allocate_(shape, dtype, device_, nullptr).cast<ffi::Tensor>();
  }

  ffi::Tensor Upload(const void* data, const ffi::Shape& shape, DLDataType dtype) const {
    ffi::Tensor tensor = Empty(shape, dtype);
    if (tensor.numel()) upload_(tensor, const_cast<void*>(data), tensor.numel() * (dtype.bits / 8));
    return tensor;
  }

  ffi::Tensor UploadPicture(const Picture& picture) const {
    const ffi::Shape shape{picture.height, picture.width, picture.channels};
    const size_t row = picture.width * picture.channels;
    if (picture.stride == row) return Upload(picture.pixels, shape, kUint8);
    std::vector<uint8_t> packed(row * picture.height);
    for (int64_t y = 0; y < picture.height; ++y)
      std::memcpy(&packed[y * row], picture.pixels + y * picture.stride, row);
    return Upload(packed.data(), shape, kUint8);
  }

  template <class T>
  void Download(const ffi::Tensor& tensor, std::vector<T>& values) const {
    values.resize(tensor.numel());
    if (!values.empty()) download_(tensor, static_cast<void*>(values.data()), values.size() * sizeof(T));
  }

  const DLDevice device_;
  const ffi::Function allocate_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
  const ffi::Function upload_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyFromBytes");
  const ffi::Function download_ = ffi::Function::GetGlobalRequired("runtime.TVMTensorCopyToBytes");
  std::optional<ffi::Module> library_, vm_;
  std::vector<ffi::Tensor> weights_;
  std::optional<ffi::Tensor> workspace_;
};

}  // namespace tvm_mrcnn
