// NVIDIA's driver, for one GPU that has been checked against an artifact. Nothing of CUDA is needed to build this.
#pragma once

#include <dlfcn.h>

#include "device.h"

namespace tvm_mrcnn {

struct DriverError : Failure {
  using Failure::Failure;
};

class Driver {
 public:
  // Also loads TVM's CUDA runtime.
  Driver(const Manifest& manifest, int index) : library_(dlopen("libcuda.so.1", RTLD_NOW)) {
    if (!library_) throw Failure("This machine has no NVIDIA driver. Install one, or compile for the CPU.");
    int count = 0, gpu = 0, major = 0, minor = 0, version = 0;
    if (Plain("cuInit", 0u) || Plain("cuDeviceGetCount", &count) || !count) {
      throw Failure("The NVIDIA driver finds no GPU. See what nvidia-smi says.");
    }
    if (index < 0 || index >= count) throw Failure("There is no GPU ", index, ". This machine has ", count, ".");
    constexpr int kMajor = 75, kMinor = 76;  // device attributes
    Plain("cuDeviceGet", &gpu, index);
    Plain("cuDeviceGetAttribute", &major, kMajor, gpu);
    Plain("cuDeviceGetAttribute", &minor, kMinor, gpu);
    Plain("cuDriverGetVersion", &version);

    const int own = 10 * major + minor;
    bool runs = false;
    for (int built : manifest.gpu_architectures) {
      runs |= built <= own && (built / 10 == major || (manifest.has_ptx && version >= manifest.cuda_version));
    }
    if (const int needed = std::max(TVM_MRCNN_CUDA_MAJOR, manifest.cuda_version / 1000); version / 1000 < needed) {
      throw Failure("The NVIDIA driver is too old: it runs CUDA ", version / 1000, ", and this artifact needs CUDA ",
                    needed, ". Update the driver.");
    }
    if (!runs) throw Failure("The artifact has no code for this GPU. Compile it with --target cuda:sm_", own, ".");
    if (!ffi::Function::GetGlobal("device_api.cuda") && !dlopen("libtvm_runtime_cuda.so", RTLD_NOW)) {
      throw Failure("Cannot load TVM's CUDA runtime (", dlerror(), "). Build the library from this artifact's packed ",
                    "folder, and put the folder of libcudart on LD_LIBRARY_PATH.");
    }
    if (Plain("cuDevicePrimaryCtxRetain", &context_, gpu))
      throw Failure("The GPU cannot be used. See what nvidia-smi says.");
  }

  // Returns CUDA's status, and leaves the calling thread's context as it was.
  template <class... Arguments>
  int Call(const char* name, Arguments... arguments) const {
    if (const int status = Plain("cuCtxPushCurrent_v2", context_)) return status;
    const int status = Plain(name, arguments...);
    void* popped;
    Plain("cuCtxPopCurrent_v2", &popped);
    return status;
  }

  template <class... Arguments>
  void Check(const char* name, Arguments... arguments) const {
    Raise(Call(name, arguments...));
  }

  // Releasing ignores errors, since after a fault every call has one.
  Memory Owned(char* handle, const char* release) const {
    return Memory(handle, [driver = *this, release](char* owned) { driver.Call(release, owned); });
  }

  Memory Create(const char* create, const char* release, unsigned flags) const {
    char* handle = nullptr;
    Check(create, &handle, flags);
    return Owned(handle, release);
  }

  Memory Allocate(size_t size, bool pinned) const {
    constexpr int kOutOfMemory = 2;
    char* start = nullptr;
    const int status = Call(pinned ? "cuMemAllocHost_v2" : "cuMemAlloc_v2", &start, size);
    if (status == kOutOfMemory) {
      throw Failure("The ", pinned ? "host" : "GPU", " has too little free memory for ", (size >> 20) + 1, " MiB more.",
                    kLessMemory);
    }
    Raise(status);
    return Owned(start, pinned ? "cuMemFreeHost" : "cuMemFree_v2");
  }

  // Within the GPU, on the default stream.
  void CopyRows(char* packed, const void* from, size_t rows, size_t row_bytes, size_t stride) const {
    if (stride == row_bytes) return Check("cuMemcpyDtoDAsync_v2", packed, from, rows * row_bytes, nullptr);
    constexpr int kDeviceMemory = 2;
    const struct {  // CUDA_MEMCPY2D
      struct {
        size_t x, y;
        int memory;
        const void *host, *device, *array;
        size_t pitch;
      } from, to;
      size_t width, height;
    } copy{{0, 0, kDeviceMemory, nullptr, from, nullptr, stride},
           {0, 0, kDeviceMemory, nullptr, packed, nullptr, row_bytes},
           row_bytes,
           rows};
    Check("cuMemcpy2DAsync_v2", &copy, nullptr);
  }

 private:
  template <class... Arguments>
  int Plain(const char* name, Arguments... arguments) const {
    void* function = dlsym(library_, name);
    return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
  }

  void Raise(int status) const {
    if (!status) return;
    const char* name = nullptr;
    Plain("cuGetErrorName", status, &name);
    throw DriverError(name ? name : "CUDA error", ", ", status);
  }

  void *library_, *context_ = nullptr;
};

}  // namespace tvm_mrcnn
