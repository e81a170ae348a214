// Lets g++ on x86-64 compile and run the generated CUDA source, with its real grids, shared memory and barriers.
//
// Blocks run one after another. Threads are a loop, or fibers where a kernel synchronises: each runs until it has to
// wait, so a missing barrier gives a wrong result. STANDIN_REVERSE=1 takes blocks and threads in the other order.
// Every access to global or shared memory is checked for its bounds and its alignment.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
typedef unsigned char uchar;
typedef _Float16 half;
struct alignas(4) half2 { half at[2]; };
struct alignas(8) half4 { half at[4]; };
struct alignas(8) float2 { float at[2]; };
struct alignas(16) float4 { float at[4]; };
struct alignas(4) uint1 { unsigned at[1]; };
struct alignas(8) uint2 { unsigned at[2]; };
struct alignas(16) uint4 { unsigned at[4]; };
static struct { unsigned x; } threadIdx, blockIdx;

// Saves the callee-saved registers and the stack pointer, and resumes another stack.
extern "C" __attribute__((visibility("hidden"))) void standin_switch(void** save, void* resume);
asm(".text\nstandin_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace standin {
using Lookup = bool (*)(const void*, const char**, const char**);
enum State { kAtWarpBarrier, kAtBlockBarrier, kDone };
constexpr size_t kStack = (64 << 10) + 320;  // the odd size spreads the stacks over the cache's sets
alignas(64) static char stacks[1024][kStack];
static struct { void* stack; State state; uint64_t mailbox; } fibers[1024];
static void *scheduler;
static void (*body)();
static Lookup lookup;
static const char* kernel_name;
static char problem[256];
static uint64_t block_serial;
static unsigned dynamic_bytes;
static int architecture;
static void* escape[5];

[[noreturn]] __attribute__((noinline)) static void Fail(const char* what) {
  snprintf(problem, sizeof problem, "%s in %s, block %u, thread %u", what, kernel_name, blockIdx.x, threadIdx.x);
  __builtin_longjmp(escape, 1);
}

// A pointer that knows its allocation. `*(float4*)(p + i)` goes through the conversion.
template <class T>
struct Checked {
  T* at;
  const char *begin, *end;
  template <class U>
  INLINE explicit operator U*() const {
    auto* first = reinterpret_cast<const char*>(at);
    if (first < begin || first + sizeof(U) > end) Fail("out of bounds");
    if (sizeof(U) > sizeof(T) && uintptr_t(first) % sizeof(U)) Fail("misaligned");
    return reinterpret_cast<U*>(at);
  }
  template <class U>
  INLINE Checked<U> As() const { return {reinterpret_cast<U*>(at), begin, end}; }
  INLINE Checked operator+(int64_t by) const { return {at + by, begin, end}; }
  INLINE T& operator[](int64_t index) const { return *static_cast<T*>(*this + index); }
};

// A block's array in shared memory, which starts as NaN.
template <class T, size_t N>
struct Shared {
  alignas(64) T values[N];
  uint64_t owner;
  INLINE Checked<T> Open() {
    if (owner != block_serial) owner = block_serial, memset(values, 0xFF, sizeof values);
    return {values, reinterpret_cast<char*>(values), reinterpret_cast<char*>(values + N)};
  }
};

template <class T>
struct Argument {
  static T From(void* value) { return *static_cast<T*>(value); }
};
template <class T>
struct Argument<Checked<T>> {
  static Checked<T> From(void* value) {
    Checked<T> pointer{*static_cast<T**>(value)};
    if (!lookup(pointer.at, &pointer.begin, &pointer.end)) pointer.begin = pointer.end = nullptr;  // the host's
    if (pointer.begin) pointer.begin = reinterpret_cast<const char*>(pointer.at);
    return pointer;
  }
};
template <auto kernel, class... A, size_t... I>
void Call(void (*)(A...), void** values, std::index_sequence<I...>) {
  alignas(8) static char bound[sizeof...(A)][sizeof(Checked<char>)];
  ((*reinterpret_cast<A*>(bound[I]) = Argument<A>::From(values[I])), ...);
  body = [] { kernel(*reinterpret_cast<A*>(bound[I])...); };
}
template <auto kernel, class... A>
void Bind(void (*signature)(A...), void** values) { Call<kernel>(signature, values, std::index_sequence_for<A...>{}); }

static void Yield(State state) {
  fibers[threadIdx.x].state = state;
  standin_switch(&fibers[threadIdx.x].stack, scheduler);
}
static void FiberMain() { body(), Yield(kDone); }

// Until each lane has ended or waits at __syncthreads.
static void RunWarp(unsigned first, bool reverse) {
  for (unsigned waiting = 32; waiting;) {
    waiting = 0;
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + (reverse ? 31 - lane : lane);
      standin_switch(&scheduler, fibers[threadIdx.x].stack);
      waiting += fibers[threadIdx.x].state == kAtWarpBarrier;
    }
    if (waiting % 32) Fail("a warp's operation that only some of its threads reach");
  }
}

static void RunBlock(unsigned threads, bool reverse) {
  for (unsigned thread = 0; thread < threads; ++thread) {
    void** top = reinterpret_cast<void**>(stacks[thread] + kStack);
    top[-2] = reinterpret_cast<void*>(FiberMain);
    fibers[thread].stack = top - 8;
  }
  for (unsigned done = 0; !done;) {
    for (unsigned first = 0; first < threads; first += 32) RunWarp(reverse ? threads - 32 - first : first, reverse);
    for (unsigned thread = 0; thread < threads; ++thread) done += fibers[thread].state == kDone;
    if (done % threads) Fail("a barrier that only some threads reach");
  }
}

static const char* Launch(bool synchronises, unsigned blocks, unsigned threads) {
  if (__builtin_setjmp(escape)) return problem;
  bool reverse = getenv("STANDIN_REVERSE");
  if (threads % 32) Fail("a partial warp");
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = reverse ? blocks - 1 - block : block, ++block_serial;
    if (synchronises) RunBlock(threads, reverse);
    for (unsigned thread = 0; !synchronises && thread < threads; ++thread)
      threadIdx.x = reverse ? threads - 1 - thread : thread, body();
  }
  return nullptr;
}
}  // namespace standin

#define STANDIN_KERNEL(name, most_threads, synchronises)                                                             \
  extern "C" const char* launch_##name(unsigned blocks, unsigned threads, void** values, standin::Lookup lookup,     \
                                       unsigned shared_bytes, int architecture) {                                    \
    standin::lookup = lookup, standin::kernel_name = #name, standin::Bind<name>(name, values);                       \
    standin::dynamic_bytes = shared_bytes, standin::architecture = architecture;                                     \
    return threads > most_threads ? "more threads than its bounds" : standin::Launch(synchronises, blocks, threads); \
  }

static void __syncthreads() { standin::Yield(standin::kAtBlockBarrier); }
static void __syncwarp() { standin::Yield(standin::kAtWarpBarrier); }
template <class T>
T __shfl_down_sync(unsigned, T value, int by) {
  unsigned self = threadIdx.x;
  memcpy(&standin::fibers[self].mailbox, &value, sizeof value);
  __syncwarp();
  memcpy(&value, &standin::fibers[self % 32 + by < 32 ? self + by : self].mailbox, sizeof value);
  __syncwarp();
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int by) {
  unsigned self = threadIdx.x;
  memcpy(&standin::fibers[self].mailbox, &value, sizeof value);
  __syncwarp();
  memcpy(&value, &standin::fibers[self ^ by].mailbox, sizeof value);
  __syncwarp();
  return value;
}
template <class A, class B>
INLINE auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B>
INLINE auto min(A a, B b) { return a < b || b != b ? a : b; }
INLINE float atomicAdd(float* total, float term) { return std::exchange(*total, *total + term); }
INLINE half __float2half_rn(float value) { return value; }
INLINE int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }

// A warp's first thread holds the whole of each fragment and does the warp's work.
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
enum layout_t { mem_row_major };
template <class Use, int M, int N, int K, class T, class Layout = row_major>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16 && std::is_same_v<Layout, row_major>);
  static_assert(std::is_same_v<T, std::conditional_t<std::is_same_v<Use, accumulator>, float, half>>);
  float at[16][16];
};
template <class T, class Visit>
void ForTile(standin::Checked<T> memory, unsigned pitch, Visit visit) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    if (uintptr_t(memory.at) % 32 || pitch * sizeof(T) % 16) standin::Fail("misaligned");
    for (int i = 0; i < 16; ++i)
      for (int j = 0; j < 16; ++j) visit(i, j, memory[i * pitch + j]);
  }
  __syncwarp();
}
template <class F>
void fill_fragment(F& fragment, float value) {
  for (int i = 0; threadIdx.x % 32 == 0 && i < 256; ++i) fragment.at[i / 16][i % 16] = value;
}
template <class F>
void load_matrix_sync(F& fragment, standin::Checked<half> memory, unsigned pitch) {
  ForTile(memory, pitch, [&](int i, int j, half& value) { fragment.at[i][j] = value; });
}
template <class F>
void store_matrix_sync(standin::Checked<float> memory, const F& fragment, unsigned pitch, layout_t) {
  ForTile(memory, pitch, [&](int i, int j, float& value) { value = fragment.at[i][j]; });
}
template <class D, class A, class B>
__attribute__((noinline)) void mma_sync(D& d, const A& a, const B& b, const D& c) {
  typedef float Row __attribute__((vector_size(64), aligned(4)));
  for (int i = 0; threadIdx.x % 32 == 0 && i < 16; ++i) {
    Row sums = *(const Row*)c.at[i];
    for (int k = 0; k < 16; ++k) sums += a.at[i][k] * *(const Row*)b.at[k];
    *(Row*)d.at[i] = sums;
  }
}
}  // namespace nvcuda::wmma

#include "instructions.h"
