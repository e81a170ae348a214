// The functions of schedules/cuda/instructions.py, as the PTX manual defines their instructions. Part of kernel.h.
//
// An asynchronous copy turns its destination into NaN at once, and lands only when a wait leaves it no choice. So a
// stage that is read too early gives a wrong result, and so does one that is given away too early.
#include <deque>
#include <vector>

namespace standin {
struct Copy {
  half* to;
  const uint4* from;  // null for zeros
};
static struct {
  std::deque<std::vector<Copy>> groups;  // the last is still open
  const void* operands[3];
} lanes[1024];

// A thread's view of the block's dynamic shared memory, which starts as NaN.
struct Dynamic {
  Dynamic() { lanes[threadIdx.x].groups.assign(1, {}); }
  ~Dynamic() {
    for (auto& group : lanes[threadIdx.x].groups)
      if (!group.empty()) Fail("a copy that nothing waits for");
  }
  template <class T>
  Checked<T> Open() {
    alignas(128) static char memory[99 << 10];
    static uint64_t owner;
    if (owner != block_serial) owner = block_serial, memset(memory, 0xFF, dynamic_bytes);
    return {reinterpret_cast<T*>(memory), memory, memory + dynamic_bytes};
  }
};

// Each lane leaves its operands and waits. The first to go on does the whole warp's work.
template <class Work>
INLINE void AsWarp(const void* a, const void* b, const void* c, Work work) {
  auto* warp = lanes + threadIdx.x / 32 * 32;
  auto& own = lanes[threadIdx.x].operands;
  own[0] = a, own[1] = b, own[2] = c;
  __syncwarp();
  if (!own[0]) return;
  work([&](int lane, int operand) { return const_cast<void*>(warp[lane].operands[operand]); });
  for (int lane = 0; lane < 32; ++lane) warp[lane].operands[0] = nullptr;
}
}  // namespace standin

static bool ptx_has_async_copies() { return standin::architecture >= 80; }

static void ptx_copy(half* to, standin::Checked<half> from, int64_t start, int shift, int further, bool exists) {
  if (uintptr_t(to) % 16) standin::Fail("misaligned");
  const uint4* source = exists ? static_cast<uint4*>(from + (start + shift + further)) : nullptr;
  if (!ptx_has_async_copies()) return void(*reinterpret_cast<uint4*>(to) = source ? *source : uint4{});
  memset(to, 0xFF, 16);
  standin::lanes[threadIdx.x].groups.back().push_back({to, source});
}

static void ptx_commit() { standin::lanes[threadIdx.x].groups.emplace_back(); }

template <int pending>
void ptx_wait() {
  for (auto& groups = standin::lanes[threadIdx.x].groups; groups.size() > pending + 1; groups.pop_front())
    for (auto copy : groups.front()) *reinterpret_cast<uint4*>(copy.to) = copy.from ? *copy.from : uint4{};
}

// Lanes 8 m to 8 m + 7 name the rows of matrix m. Lane n gets, of each matrix, row n / 4 and columns n % 4 * 2 and next.
__attribute__((noinline)) static void ptx_load_matrices(half* fragment, const half* row, bool transposed) {
  if (uintptr_t(row) % 16) standin::Fail("misaligned");
  standin::AsWarp(fragment, row, nullptr, [&](auto operand) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const uint16_t *rows[8], *banks[8] = {};
      for (int i = 0; i < 8; ++i) {
        rows[i] = static_cast<uint16_t*>(operand(8 * matrix + i, 1));
        auto* other = std::exchange(banks[uintptr_t(rows[i]) / 16 % 8], rows[i]);
        if (other && other != rows[i]) standin::Fail("a bank conflict");
      }
      for (int lane = 0; lane < 32; ++lane) {
        auto* to = static_cast<uint16_t*>(operand(lane, 0)) + 2 * matrix;
        int i = lane / 4, j = lane % 4 * 2;
        to[0] = transposed ? rows[j][i] : rows[i][j], to[1] = transposed ? rows[j + 1][i] : rows[i][j + 1];
      }
    }
  });
}

__attribute__((noinline)) static void ptx_mma(float* sums, const half* left, const half* right) {
  standin::AsWarp(sums, left, right, [](auto operand) {
    typedef float Row __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], products[16] = {};
    for (int lane = 0; lane < 32; ++lane) {
      auto *own_a = static_cast<half*>(operand(lane, 1)), *own_b = static_cast<half*>(operand(lane, 2));
#pragma GCC unroll 8
      for (int e = 0; e < 8; ++e) a[lane / 4 + e / 2 % 2 * 8][lane % 4 * 2 + e % 2 + e / 4 * 8] = own_a[e];
#pragma GCC unroll 4
      for (int e = 0; e < 4; ++e) b[lane % 4 * 2 + e % 2 + e / 2 * 8][lane / 4] = own_b[e];
    }
    for (int k = 0; k < 16; ++k)
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) products[i] += a[i][k] * b[k];
    for (int lane = 0; lane < 32; ++lane)
#pragma GCC unroll 4
      for (int e = 0; e < 4; ++e)
        static_cast<float*>(operand(lane, 0))[e] += products[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
  });
}
