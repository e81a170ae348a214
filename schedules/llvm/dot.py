"""The dot-product instructions of each CPU, and putting one in place of a vectorised sum of products."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from tvm_mrcnn.ops.coding import BFLOAT16, LARGEST_CODE, Dot
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules.lowering import Loop, Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class Instruction:
    dot: Dot
    speed: float  # its multiply-adds per cycle, over those of float32 on the same CPU
    # From a vector of totals, one 32-bit word of the map in every lane, and a vector of weights, to the new totals.
    emit: Callable[[Expr, Expr, Expr], Expr]
    llvm_ir: str = ""  # what `emit` calls
    unroll: int = 4  # steps of the sum


def instruction_for(dtype: str, target: Target) -> Instruction | None:
    """The instruction that multiplies maps of this type faster than float32, if the target has one."""
    features, bits = set(target.cpu_features), 32 * target.lanes
    if dtype == BFLOAT16:
        if "avx512_bf16" in features:
            return _bfloat16("llvm.x86.avx512bf16.dpbf16ps.512", 16)
        return _bfloat16("llvm.aarch64.neon.bfdot.v4f32.v8bf16", 4) if "bf16" in features else None
    if dtype not in LARGEST_CODE:
        return None
    if "avx512_vnni" in features or ("avx_vnni" in features and bits == 256):
        return _bytes(f"llvm.x86.avx512.vpdpbusd.{bits}", "uint8", target.lanes)
    if "asimddp" in features:
        return _bytes("llvm.aarch64.neon.sdot", "int8", target.lanes)
    # With 512 bits and no VNNI, the multiply and the add share float32's two ports, and gain nothing.
    return _WORDS if "avx2" in features and bits == 256 else None


def instruction_of(op: Conv, target: Target) -> Instruction | None:
    """The instruction for a convolution, or None where it is multiplied in float32."""
    found = None if op.coding is None or op.coding.floating else instruction_for(op.dtype, target)
    whole_words = found is not None and (op.groups == 1 or op.channels // op.groups % found.dot.width == 0)
    fits = op.window.taps * op.channels // op.groups * 255 * 127 < 2**31
    return found if whole_words and (fits or op.dtype == BFLOAT16) else None


def _bytes(name: str, operand: str, lanes: int) -> Instruction:
    def emit(totals: Expr, words: Expr, weights: Expr) -> Expr:
        operands = tirx.reinterpret(f"{operand}x{4 * lanes}", words)
        return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, totals, operands, weights)

    return Instruction(Dot(4, operand, "int8", "int32"), 4, emit)


def _add_pairs(totals: Expr, words: Expr, weights: Expr) -> Expr:
    """AVX2's instruction for bytes saturates at 16 bits, so both sides are widened for the one that cannot."""
    pairs = tirx.reinterpret("int16x16", words), weights.astype("int16x16")
    return totals + tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", *pairs)


# LLVM regroups the additions of more unrolled steps, and then runs out of registers.
_WORDS = Instruction(Dot(2, "int16", "int8", "int32"), 1.6, _add_pairs, unroll=2)


def _bfloat16(intrinsic: str, lanes: int) -> Instruction:
    """TVM cannot spell a vector of bfloat16, so a function in LLVM's own language casts the bits."""
    totals, words, pairs = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    source = f"""
        declare {totals} @{intrinsic}({totals}, {pairs}, {pairs})
        define linkonce_odr {totals} @dot_bfloat16({totals} %totals, {words} %x, {words} %w) alwaysinline {{
          %left = bitcast {words} %x to {pairs}
          %right = bitcast {words} %w to {pairs}
          %sum = call {totals} @{intrinsic}({totals} %totals, {pairs} %left, {pairs} %right)
          ret {totals} %sum
        }}"""

    def emit(sums: Expr, x: Expr, weights: Expr) -> Expr:
        return tirx.call_pure_extern(
            f"float32x{lanes}", "dot_bfloat16", sums, x, tirx.reinterpret(f"int32x{lanes}", weights)
        )

    return Instruction(Dot(2, BFLOAT16, BFLOAT16, "float32"), 2, emit, source)


def use(instruction: Instruction, low: Lowering, lanes: Loop, outermost: Loop) -> None:
    low.replace(lanes, lambda loop: _in_one_step(instruction, loop))
    if instruction.llvm_ir:
        source = tvm.ir.StringImm(instruction.llvm_ir)
        low.replace(outermost, lambda loop: tirx.AttrStmt(0, "pragma_import_llvm", source, loop))


def _in_one_step(instruction: Instruction, loop: tirx.For) -> tirx.Stmt:
    """One instruction for a loop over lanes whose body is `total += x0 * w0 + x1 * w1 + ...`."""
    lanes, width = int(loop.extent), instruction.dot.width
    first_lane = tirx.const(0, str(loop.loop_var.ty))
    store = tvm_ffi.structural_map(loop.body, (tirx.Var, lambda v: first_lane if v.same_as(loop.loop_var) else v))
    loads: list[tvm.ir.TensorLoad] = []

    def note(load: tvm.ir.TensorLoad) -> tvm_ffi.WalkResult:
        loads.append(load)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(store.value, (tvm.ir.TensorLoad, note), order="pre")
    total, x, weight = loads[:3]

    def run_from(load: tvm.ir.TensorLoad, length: int) -> list[Expr]:
        *outer, last = load.indices
        return [*outer, tirx.Ramp(last, tirx.const(1, str(last.ty)), length)]

    word = tirx.reinterpret("int32", tirx.BufferLoad(x.source, run_from(x, width)))
    totals = tirx.BufferLoad(total.source, run_from(total, lanes))
    weights = tirx.BufferLoad(weight.source, run_from(weight, lanes * width))
    return tirx.BufferStore(
        total.source, instruction.emit(totals, tirx.Broadcast(word, lanes), weights), run_from(total, lanes)
    )
