"""The PTX instructions that the kernels use directly, as functions of `SOURCE`.

A fragment is an array of registers, with the layout that the PTX manual gives for `mma.m16n8k16`.
"""

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, i64
from tvm_mrcnn.schedules.code import Code, i32
from tvm_mrcnn.targets import Target

MATRIX_LOADS, ASYNC_COPIES = 75, 80  # the first architectures with `ldmatrix` and `mma.sync`, and with `cp.async`

SOURCE = r"""
#define PTX static __device__ __forceinline__
PTX bool ptx_has_async_copies() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}
PTX void ptx_copy(half* to, const half* from, int64_t start, int shift, int further, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm("mad.wide.s32 %0, %1, 2, %2;" : "=l"(from) : "r"(shift), "l"(from + start));  // the compiler would take four
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}"
               :: "r"((uint)__cvta_generic_to_shared(to)), "l"(from + further), "r"((uint)exists) : "memory");
#else
  *(uint4*)to = exists ? *(const uint4*)(from + start + shift + further) : make_uint4(0, 0, 0, 0);
#endif
}
PTX void ptx_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int pending>
PTX void ptx_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
#endif
}
PTX void ptx_load_matrices(half* fragment, const half* row, bool transposed) {
  uint *to = (uint*)fragment, from = __cvta_generic_to_shared(row);
  if (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from) : "memory");
}
PTX void ptx_mma(float* sums, const half* left, const half* right) {
  const uint *a = (const uint*)left, *b = (const uint*)right;
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int k = 0; k < 2; ++k)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
}
"""


def loads_matrices(target: Target) -> bool:
    return min(target.gpu_architectures) >= MATRIX_LOADS


def has_async_copies() -> Expr:
    """A constant of each architecture's code."""
    return tirx.call_extern("bool", "ptx_has_async_copies")


def copy(code: Code, to: Expr, source: tirx.Buffer, place: tuple[Expr, Expr, int], exists: Expr = True) -> None:
    """Start a copy of 8 values from global to shared memory; of zeros, with nothing read, unless they exist.

    Their place is the sum of a part that loops leave alone, one of 32 bits that they change, and a constant.
    """
    start, *shifts = place
    _call(code, "copy", tirx.address_of(to), source.data, i64(start), *map(i32, shifts), tirx.convert(exists))


def commit(code: Code) -> None:
    """End a group of copies."""
    _call(code, "commit")


def wait(code: Code, pending: int) -> None:
    """Until all but so many of the thread's groups have landed. Other threads see them after a barrier."""
    _call(code, f"wait<{pending}>")


def load_matrices(code: Code, fragment: Expr, row: Expr, transposed: bool = False) -> None:
    """A 16 x 16 matrix as a left operand, or `transposed` as two right ones. Lane n names row n % 16, half n // 16."""
    _call(code, "load_matrices", tirx.address_of(fragment), tirx.address_of(row), tirx.convert(transposed))


def mma(code: Code, sums: Expr, left: Expr, right: Expr) -> None:
    """Add 16 x 16 times 16 x 8. Sum e of lane n is in row n // 4 + e // 2 * 8 and column n % 4 * 2 + e % 2."""
    _call(code, "mma", *map(tirx.address_of, (sums, left, right)))


def _call(code: Code, name: str, *arguments: Expr) -> None:
    code.emit(tirx.call_extern("void", f"ptx_{name}", *arguments))
