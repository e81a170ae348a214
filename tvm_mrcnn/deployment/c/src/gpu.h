// Checks an NVIDIA GPU against an artifact, and loads TVM's CUDA runtime. Nothing of CUDA is needed to build this.
#pragma once

#include <dlfcn.h>

#include "manifest.h"

namespace tvm_mrcnn {

template <class... Arguments>
int CallDriver(void* driver, const char* name, Arguments... arguments) {
  void* function = dlsym(driver, name);
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

inline void OpenGpu(const Manifest& manifest, int index) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) throw Failure("This machine has no NVIDIA driver. Install one, or compile for the CPU.");
  int count = 0, gpu = 0, major = 0, minor = 0, version = 0;
  if (CallDriver(driver, "cuInit", 0u) || CallDriver(driver, "cuDeviceGetCount", &count) || !count) {
    throw Failure("The NVIDIA driver finds no GPU. See what nvidia-smi says.");
  }
  if (index < 0 || index >= count) throw Failure("There is no GPU ", index, ". This machine has ", count, ".");
  constexpr int kMajor = 75, kMinor = 76;  // device attributes
  CallDriver(driver, "cuDeviceGet", &gpu, index);
  CallDriver(driver, "cuDeviceGetAttribute", &major, kMajor, gpu);
  CallDriver(driver, "cuDeviceGetAttribute", &minor, kMinor, gpu);
  CallDriver(driver, "cuDriverGetVersion", &version);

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
}

}  // namespace tvm_mrcnn
