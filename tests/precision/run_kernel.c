/* Calls the kernel `main` with no TVM runtime, so that an emulator can run it.
 *
 * Each argument is a whole number, or FILE:CODE:BITS:SHAPE for a tensor (as in x.bin:1:8:20,16). The last tensor is
 * written back to its file.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

typedef struct { void* sync; int32_t tasks; } Group;
extern int __tvm_ffi_main(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);
extern void *__TVMBackendParallelLaunch __attribute__((weak)), *__TVMBackendAllocWorkspace __attribute__((weak)),
    *__TVMBackendFreeWorkspace __attribute__((weak));

static int launch(int (*task)(int, Group*, void*), void* data, int tasks) { return task(0, &(Group){NULL, 1}, data); }
static void* allocate(int device, int id, uint64_t bytes, int code, int bits) { return aligned_alloc(64, bytes + 64); }
static int release(int device, int id, void* memory) { return free(memory), 0; }
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  while (count--) fputs(*parts++, stderr);
}

int main(int argc, char** argv) {
  static TVMFFIAny arguments[16], result;
  static DLTensor tensors[16];
  static int64_t shapes[16][8];
  size_t bytes = 0;
  if (&__TVMBackendParallelLaunch) __TVMBackendParallelLaunch = launch;
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = allocate, __TVMBackendFreeWorkspace = release;
  for (int i = 1; i < argc; ++i) {
    if (!strchr(argv[i], ':')) {
      arguments[i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = atoll(argv[i])};
      continue;
    }
    DLTensor* tensor = &tensors[i];
    FILE* file = fopen(strtok(argv[i], ":"), "rb");
    int code = atoi(strtok(NULL, ":")), bits = atoi(strtok(NULL, ":"));
    *tensor = (DLTensor){.device = {kDLCPU, 0}, .dtype = {code, bits, 1}, .shape = shapes[i]};
    bytes = bits / 8;
    for (char* side; (side = strtok(NULL, ","));) bytes *= shapes[i][tensor->ndim++] = atoll(side);
    tensor->data = allocate(0, 0, bytes, 0, 0);
    if (fread(tensor->data, 1, bytes, file) != bytes) return 2;
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor};
  }
  if (__tvm_ffi_main(NULL, arguments + 1, argc - 1, &result)) return 1;
  FILE* file = fopen(argv[argc - 1], "wb");
  return fwrite(tensors[argc - 1].data, 1, bytes, file) != bytes || fclose(file);
}
