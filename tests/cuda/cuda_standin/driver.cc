// A stand-in for libcuda.so.1 and libcudart.so.13, with as much of both as TVM's CUDA runtime and ours use.
//
// Device memory is host memory that the stand-in keeps books on. The image of a module stands, by its CRC-32, for
// $STANDIN_TWINS/<crc>.so: the same CUDA source compiled for the host, under kernel.h.
// STANDIN_GPUS (architectures, as "87,75"), STANDIN_DRIVER (as 13000) and STANDIN_MEMORY (bytes) describe the machine.
// With STANDIN_DRY=N, launches are checked but run nothing, and every count that the host reads is N;
// STANDIN_DRY_THIRD gives every third another value.
// With STANDIN_FAULT=N, launch N faults as on a GPU: it succeeds, and every later call fails.
// Work on the default stream is done at once. Work on another is put off until something waits for it.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

// What tests can ask about. Launches include those of graphs, and allocations those of pinned memory.
extern "C" {
long standin_launches, standin_downloads, standin_downloaded_bytes, standin_last_device;
long standin_allocations, standin_synchronisations, standin_uploads, standin_early_uploads, standin_pageable_bytes;
long standin_graphs, standin_graph_launches;
void* standin_last_stream;
}

namespace {
enum Status {
  kOk = 0,
  kInvalid = 1,
  kNoMemory = 2,
  kNoDevice = 100,
  kNoContext = 201,
  kNoImage = 209,
  kNotFound = 500,
  kIllegalAddress = 700,
  kFault = 719,
  kWhileCapturing = 900
};
enum Direction { kUp = 1, kDown = 2, kWithin = 3 };
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};
struct Copy2D {
  struct {
    size_t x, y;
    int memory;
    char *host, *device, *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};
using Lookup = bool (*)(const void*, const char**, const char**);
using Entry = const char* (*)(unsigned blocks, unsigned threads, void** arguments, Lookup, unsigned shared_bytes,
                              int architecture);
struct Function {
  Entry entry;
  int parameters;
  unsigned most_shared = 48 << 10;
};
using Work = std::vector<std::function<int()>>;  // a stream's, or a graph

std::recursive_mutex mutex;  // a twin's shared memory and thread indices are globals
auto &allocations = *new std::map<const char*, size_t>, &pinned = *new std::map<const char*, size_t>;
auto& streams = *new std::map<void*, Work>;
size_t allocated;
thread_local int current_device;
thread_local std::vector<int> contexts;  // the devices that were current before each push
thread_local void* capturing;
std::string fault;
int sticky;

long Setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

std::vector<int> Gpus() {
  std::vector<int> architectures;
  std::stringstream list(getenv("STANDIN_GPUS") ? getenv("STANDIN_GPUS") : "75");
  for (std::string item; std::getline(list, item, ',');) architectures.push_back(std::stoi(item));
  return architectures;
}

bool FindIn(const std::map<const char*, size_t>& blocks, const void* address, const char** begin, const char** end) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return false;
  *begin = (--after)->first, *end = *begin + after->second;
  return address <= *end;
}

bool Find(const void* address, const char** begin, const char** end) {
  return FindIn(allocations, address, begin, end);
}

bool Within(const std::map<const char*, size_t>& blocks, const void* address, size_t bytes) {
  const char *begin, *end;
  return FindIn(blocks, address, &begin, &end) && static_cast<const char*>(address) + bytes <= end;
}

int Do(const Work& work) {
  for (const auto& step : work)
    if (int status = step()) return status;
  return kOk;
}

int Copy(void* to, const void* from, size_t bytes, int kind, void* stream) {
  std::lock_guard lock(mutex);
  if (sticky) return sticky;
  if (capturing) return kWhileCapturing;
  auto copy = [=]() -> int {
    fault = "a copy outside device memory";
    if (bytes &&
        (Within(allocations, to, bytes) != bool(kind & 1) || Within(allocations, from, bytes) != bool(kind & 2)))
      return kInvalid;
    if (kind != kWithin && !Within(pinned, kind == kUp ? from : to, bytes)) standin_pageable_bytes += bytes;
    if (kind == kUp) ++standin_uploads, standin_early_uploads += stream != nullptr;
    if (kind == kDown) ++standin_downloads, standin_downloaded_bytes += bytes;
    static long counts_read;
    long count = Setting("STANDIN_DRY", -1);
    if (kind == kDown && bytes == 8 && ++counts_read % 3 == 0) count = Setting("STANDIN_DRY_THIRD", count);
    return memmove(to, kind == kDown && bytes == 8 && count >= 0 ? &count : from, bytes), kOk;
  };
  return streams.count(stream) ? (streams[stream].push_back(copy), kOk) : copy();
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
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (module == &fault) return *function = new Function{}, kOk;
  auto entry = reinterpret_cast<Entry>(dlsym(module, (std::string("launch_") + name).c_str()));
  auto* parameters = static_cast<int*>(dlsym(module, (std::string("parameters_") + name).c_str()));
  return entry ? (*function = new Function{entry, parameters ? *parameters : 0}, kOk) : kNotFound;
}
int cuFuncSetAttribute(Function* function, int attribute, int bytes) {
  fault = "more shared memory than the GPU has";
  if (attribute != 8 || bytes > (Gpus()[current_device] < 80 ? 64 : 99) << 10) return kInvalid;
  return function->most_shared = bytes, kOk;
}
int cuLaunchKernelEx(const LaunchConfig* given, Function* function, void** arguments, void**) {
  std::lock_guard lock(mutex);
  if (sticky) return sticky;
  const unsigned *grid = given->grid, *block = given->block;
  fault = "a launch beyond the limits, or with more than one axis";
  if (grid[0] - 1 > 0x7FFFFFFE || block[0] - 1 > 1023 || grid[1] * grid[2] * block[1] * block[2] != 1) return kInvalid;
  if (given->shared_bytes > function->most_shared) return kInvalid;
  auto launch = [config = *given, function](void** arguments) -> int {
    ++standin_launches, standin_last_stream = config.stream, standin_last_device = current_device;
    if (standin_launches == Setting("STANDIN_FAULT", 0)) sticky = kIllegalAddress;
    if (sticky || getenv("STANDIN_DRY")) return kOk;
    const char* problem =
        function->entry(config.grid[0], config.block[0], arguments, Find, config.shared_bytes, Gpus()[current_device]);
    return problem ? (fault = problem, kFault) : kOk;
  };
  if (!capturing) return launch(arguments);
  if (given->stream != capturing) return kWhileCapturing;
  std::vector<uint64_t> values(function->parameters);
  for (int i = 0; i < function->parameters; ++i) memcpy(&values[i], arguments[i], 8);
  streams[capturing].push_back([launch, values]() mutable {
    std::vector<void*> arguments;
    for (uint64_t& value : values) arguments.push_back(&value);
    return launch(arguments.data());
  });
  return kOk;
}
const char* cudaGetErrorString(int status) {
  return status == kNoMemory         ? "out of memory"
         : status == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                     : fault.c_str();
}
int cuGetErrorName(int status, const char** text) { return *text = cudaGetErrorString(status), kOk; }
int cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

int cudaMalloc(void** address, size_t bytes) {
  std::lock_guard lock(mutex);
  if (sticky || capturing) return sticky ? sticky : kWhileCapturing;
  if (!bytes) return *address = nullptr, kOk;
  ++standin_allocations;
  if (allocated + bytes > size_t(Setting("STANDIN_MEMORY", 8L << 30)) || posix_memalign(address, 256, bytes))
    return kNoMemory;
  memset(*address, 0xFF, bytes);  // NaN, so that a read of unwritten memory shows
  allocated += allocations[static_cast<char*>(*address)] = bytes;
  return kOk;
}
int cudaFree(char* address) {
  std::lock_guard lock(mutex);
  if (sticky || !address) return sticky;
  allocated -= allocations.at(address);
  return allocations.erase(address), free(address), kOk;
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  return Copy(to, from, bytes, kind, stream);
}
int cudaStreamSynchronize(void* stream) {
  std::lock_guard lock(mutex);
  ++standin_synchronisations;
  return sticky                  ? sticky
         : capturing             ? kWhileCapturing
         : streams.count(stream) ? Do(std::exchange(streams[stream], {}))
                                 : kOk;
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
const char* cudaGetErrorName(int status) { return status == kNoMemory ? "cudaErrorMemoryAllocation" : "cudaError"; }

// The driver's own interface, which needs a current context.
#define IN_CONTEXT(...)        \
  std::lock_guard lock(mutex); \
  return contexts.empty() ? (fault = "no context is current", kNoContext) : (__VA_ARGS__)
int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device + 1, kOk; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(std::exchange(current_device, context - 1)), kOk; }
int cuCtxPopCurrent_v2(long*) { IN_CONTEXT(current_device = contexts.back(), contexts.pop_back(), kOk); }
int cuMemAlloc_v2(void** address, size_t bytes) { IN_CONTEXT(bytes ? cudaMalloc(address, bytes) : kInvalid); }
int cuMemFree_v2(char* address) { IN_CONTEXT(cudaFree(address)); }
int cuMemAllocHost_v2(char** address, size_t bytes) {
  IN_CONTEXT(++standin_allocations, pinned[*address = static_cast<char*>(malloc(bytes))] = bytes, kOk);
}
int cuMemFreeHost(char* address) { IN_CONTEXT(pinned.erase(address), free(address), kOk); }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, void* on) { IN_CONTEXT(Copy(to, from, bytes, kUp, on)); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, void* on) { IN_CONTEXT(Copy(to, from, bytes, kDown, on)); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, void* on) {
  IN_CONTEXT(Copy(to, from, bytes, kWithin, on));
}
int cuMemcpy2DAsync_v2(const Copy2D* copy, void* stream) {
  const auto &from = copy->from, &to = copy->to;
  int status = from.memory == 2 && to.memory == 2 ? kOk : kInvalid;
  for (size_t y = 0; y < copy->height && !status; ++y)
    status = cuMemcpyDtoDAsync_v2(to.device + y * to.pitch, from.device + y * from.pitch, copy->width, stream);
  return status;
}
int cuStreamCreate(void** stream, unsigned) { IN_CONTEXT(streams[*stream = new char], kOk); }
int cuStreamDestroy_v2(char* stream) { IN_CONTEXT(streams.erase(stream), delete stream, kOk); }
int cuStreamSynchronize(void* stream) { IN_CONTEXT(cudaStreamSynchronize(stream)); }
// An event is the stream on which it was last recorded.
int cuEventCreate(void*** event, unsigned) { IN_CONTEXT(*event = new void* {}, kOk); }
int cuEventDestroy_v2(void** event) { IN_CONTEXT(delete event, kOk); }
int cuEventRecord(void** event, void* stream) { IN_CONTEXT(*event = stream, sticky); }
int cuStreamWaitEvent(void*, void** event, unsigned) {
  IN_CONTEXT(*event ? Do(std::exchange(streams[*event], {})) : kOk);
}
int cuStreamBeginCapture_v2(void* stream, int) {
  IN_CONTEXT(streams.count(stream) && !getenv("STANDIN_NO_GRAPHS") ? (capturing = stream, kOk) : kInvalid);
}
int cuStreamEndCapture(void* stream, Work** graph) {
  IN_CONTEXT(capturing ? (capturing = nullptr, *graph = new Work(std::exchange(streams[stream], {})), kOk) : kInvalid);
}
int cuGraphInstantiateWithFlags(Work** ready, Work* graph, unsigned long long) {
  IN_CONTEXT(++standin_graphs, *ready = new Work(*graph), kOk);
}
int cuGraphLaunch(Work* graph, void* stream) { IN_CONTEXT(++standin_graph_launches, stream ? kInvalid : Do(*graph)); }
int cuGraphDestroy(Work* graph) { IN_CONTEXT(delete graph, kOk); }
int cuGraphExecDestroy(Work* graph) { IN_CONTEXT(--standin_graphs, delete graph, kOk); }

#define RETURNS(status, name) \
  int name() { return status; }
RETURNS(0, cuModuleUnload) RETURNS(0, cudaGetLastError) RETURNS(0, cudaPeekAtLastError)
// Not supported, and not used by our kernels.
RETURNS(801, cuTensorMapEncodeTiled) RETURNS(801, cudaGetDeviceProperties)
RETURNS(801, cudaMallocHost) RETURNS(801, cudaFreeHost) RETURNS(801, cudaMemcpyPeerAsync)
RETURNS(801, cudaEventCreate) RETURNS(801, cudaEventDestroy) RETURNS(801, cudaEventRecord)
RETURNS(801, cudaEventSynchronize) RETURNS(801, cudaEventElapsedTime) RETURNS(801, cudaStreamCreate)
RETURNS(801, cudaStreamCreateWithFlags) RETURNS(801, cudaStreamDestroy) RETURNS(801, cudaStreamWaitEvent)
RETURNS(801, cudaStreamBeginCapture) RETURNS(801, cudaStreamEndCapture) RETURNS(801, cudaGraphInstantiate)
RETURNS(801, cudaGraphLaunch) RETURNS(801, cudaGraphDestroy) RETURNS(801, cudaGraphExecDestroy)
}
