// A stand-in for libcuda.so.1 and libcudart.so.13, with as much of both as TVM's CUDA runtime uses.
//
// Device memory is host memory that the stand-in keeps books on. The image of a module stands, by its CRC-32, for
// $STANDIN_TWINS/<crc>.so: the same CUDA source compiled for the host, under kernel.h.
// STANDIN_GPUS (architectures, as "87,75"), STANDIN_DRIVER (as 13000) and STANDIN_MEMORY (bytes) describe the machine.
// With STANDIN_DRY=N, launches are checked but run nothing, and every count that the host reads is N.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {
enum Status { kOk = 0, kInvalid = 1, kNoMemory = 2, kNoDevice = 100, kNoImage = 209, kNotFound = 500, kFault = 719 };
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};
using Lookup = bool (*)(const void*, const char**, const char**);
using Entry = const char* (*)(unsigned blocks, unsigned threads, void** arguments, Lookup);

std::recursive_mutex mutex;  // a twin's shared memory and thread indices are globals
auto& allocations = *new std::map<const char*, size_t>;
size_t allocated;
thread_local int current_device;
std::string fault;

long Setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

std::vector<int> Gpus() {
  std::vector<int> architectures;
  std::stringstream list(getenv("STANDIN_GPUS") ? getenv("STANDIN_GPUS") : "75");
  for (std::string item; std::getline(list, item, ',');) architectures.push_back(std::stoi(item));
  return architectures;
}

bool Find(const void* address, const char** begin, const char** end) {
  auto after = allocations.upper_bound(static_cast<const char*>(address));
  if (after == allocations.begin()) return false;
  *begin = (--after)->first, *end = *begin + after->second;
  return address <= *end;
}

bool OnDevice(const void* address, size_t bytes) {
  const char *begin, *end;
  return Find(address, &begin, &end) && static_cast<const char*>(address) + bytes <= end;
}

size_t ImageSize(const unsigned char* image) {
  if (memcmp(image, ELFMAG, 4))  // a fatbin
    return *reinterpret_cast<const uint16_t*>(image + 6) + *reinterpret_cast<const uint64_t*>(image + 8);
  auto* elf = reinterpret_cast<const Elf64_Ehdr*>(image);
  return std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize, elf->e_phoff + elf->e_phnum * elf->e_phentsize);
}

uint32_t Crc32(const unsigned char* bytes, size_t count) {
  uint32_t crc = ~0u;
  while (count--) {
    crc ^= *bytes++;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}
}  // namespace

extern "C" {
// What tests can ask about.
long standin_launches, standin_downloads, standin_downloaded_bytes, standin_last_device;
void* standin_last_stream;
long standin_allocated() { return allocated; }

int cuInit(unsigned) { return Gpus().empty() ? kNoDevice : kOk; }
int cuDriverGetVersion(int* version) { return *version = Setting("STANDIN_DRIVER", 13000), kOk; }
int cuDeviceGetCount(int* count) { return *count = Gpus().size(), kOk; }
int cuDeviceGet(int* device, int index) { return *device = index, kOk; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "stand-in"), kOk; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = Setting("STANDIN_MEMORY", 8L << 30), kOk; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? Gpus()[device] / 10 : attribute == 76 ? Gpus()[device] % 10 : 1024, kOk;
}

int cuModuleLoadData(void** module, const unsigned char* image) {
  if (getenv("STANDIN_DRY")) return *module = &fault, kOk;
  std::string name = std::to_string(Crc32(image, ImageSize(image)));
  *module = dlopen((std::string(getenv("STANDIN_TWINS")) + "/" + name + ".so").c_str(), RTLD_NOW);
  return *module ? kOk : (fault = dlerror(), kNoImage);
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = module == &fault ? module : dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? kOk : kNotFound;
}
int cuLaunchKernelEx(const LaunchConfig* config, Entry kernel, void** arguments, void**) {
  std::lock_guard lock(mutex);
  const unsigned *grid = config->grid, *block = config->block;
  fault = "a launch beyond the limits, or with more than one axis";
  if (grid[0] - 1 > 0x7FFFFFFE || block[0] - 1 > 1023 || grid[1] * grid[2] * block[1] * block[2] != 1) return kInvalid;
  ++standin_launches, standin_last_stream = config->stream, standin_last_device = current_device;
  const char* problem = getenv("STANDIN_DRY") ? nullptr : kernel(grid[0], block[0], arguments, Find);
  return problem ? (fault = problem, kFault) : kOk;
}
int cuGetErrorName(int, const char** text) { return *text = fault.c_str(), kOk; }
int cuGetErrorString(int, const char** text) { return *text = fault.c_str(), kOk; }

int cudaMalloc(void** address, size_t bytes) {
  std::lock_guard lock(mutex);
  if (!bytes) return *address = nullptr, kOk;
  if (allocated + bytes > size_t(Setting("STANDIN_MEMORY", 8L << 30)) || posix_memalign(address, 256, bytes))
    return kNoMemory;
  memset(*address, 0xFF, bytes);  // NaN, so that a read of unwritten memory shows
  allocated += allocations[static_cast<char*>(*address)] = bytes;
  return kOk;
}
int cudaFree(char* address) {
  std::lock_guard lock(mutex);
  if (!address) return kOk;
  allocated -= allocations.at(address);
  return allocations.erase(address), free(address), kOk;
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void*) {
  std::lock_guard lock(mutex);
  fault = "a copy outside device memory";
  if (bytes && (OnDevice(to, bytes) != bool(kind & 1) || OnDevice(from, bytes) != bool(kind & 2))) return kInvalid;
  if (kind == 2) ++standin_downloads, standin_downloaded_bytes += bytes;
  long count = Setting("STANDIN_DRY", -1);
  return memmove(to, kind == 2 && bytes == 8 && count >= 0 ? &count : from, bytes), kOk;
}
int cudaMemGetInfo(size_t* available, size_t* total) {
  return cuDeviceTotalMem_v2(total, 0), *available = *total - allocated, kOk;
}
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int* device) { return *device = current_device, kOk; }
int cudaSetDevice(int device) { return size_t(device) < Gpus().size() ? (current_device = device, kOk) : kInvalid; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
const char* cudaGetErrorString(int status) { return status == kNoMemory ? "out of memory" : fault.c_str(); }
const char* cudaGetErrorName(int status) { return status == kNoMemory ? "cudaErrorMemoryAllocation" : "cudaError"; }

#define RETURNS(status, name) \
  int name() { return status; }
RETURNS(0, cuModuleUnload) RETURNS(0, cudaGetLastError) RETURNS(0, cudaPeekAtLastError)
RETURNS(0, cudaStreamSynchronize)
// Not supported, and not used by our kernels.
RETURNS(801, cuFuncSetAttribute) RETURNS(801, cuTensorMapEncodeTiled) RETURNS(801, cudaGetDeviceProperties)
RETURNS(801, cudaMallocHost) RETURNS(801, cudaFreeHost) RETURNS(801, cudaMemcpyPeerAsync)
RETURNS(801, cudaEventCreate) RETURNS(801, cudaEventDestroy) RETURNS(801, cudaEventRecord)
RETURNS(801, cudaEventSynchronize) RETURNS(801, cudaEventElapsedTime) RETURNS(801, cudaStreamCreate)
RETURNS(801, cudaStreamCreateWithFlags) RETURNS(801, cudaStreamDestroy) RETURNS(801, cudaStreamWaitEvent)
RETURNS(801, cudaStreamBeginCapture) RETURNS(801, cudaStreamEndCapture) RETURNS(801, cudaGraphInstantiate)
RETURNS(801, cudaGraphLaunch) RETURNS(801, cudaGraphDestroy) RETURNS(801, cudaGraphExecDestroy)
}
