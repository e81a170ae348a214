"""The dot-product instructions of each CPU, and putting one in place of a vectorised sum of products."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from tvm_mrcnn.ops.coding import BFLOAT16, FLOAT32, LARGEST_CODE, Dot
from tvm_mrcnn.ops.compute import Expr
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.rounding import INT16
from tvm_mrcnn.schedules.lowering import Loop, Lowering
from tvm_mrcnn.targets import Target


@dataclass(frozen=True)
class Instruction:
    dot: Dot
    speed: float  # its multiply-adds per cycle, over those of float32 on the same CPU
    # From a vector of totals, one 32-bit word of the map in every lane, and a vector of weights, to the new totals.
    emit: Callable[[Expr, Expr, Expr], Expr]
    llvm_ir: str = ""  # what `emit` calls


def instruction_for(dtype: str, target: Target) -> Instruction | None:
    """The instruction that multiplies maps of this type faster than float32, if the target has one."""
    features, bits = set(target.cpu_features), 32 * target.lanes
    if dtype == BFLOAT16:
        if "avx512_bf16" in features:
            return _bfloat16("llvm.x86.avx512bf16.dpbf16ps.512", 16)
        return _bfloat16("llvm.aarch64.neon.bfdot.v4f32.v8bf16", 4) if "bf16" in features else None
    vnni = "avx512_vnni" in features or ("avx_vnni" in features and bits == 256)
    # With 512 bits and no VNNI, the multiply and the add share float32's two ports, and gain nothing.
    avx2 = "avx2" in features and bits == 256
    if dtype == "int16":
        return _fused_pairs(target.lanes) if vnni else _PAIRS if avx2 else None
    if dtype not in LARGEST_CODE:
        return None
    if vnni:
        return _bytes(f"llvm.x86.avx512.vpdpbusd.{bits}", "uint8", target.lanes)
    if "asimddp" in features:
        return _bytes("llvm.aarch64.neon.sdot", "int8", target.lanes)
    return _WIDENED_BYTES if avx2 else None


def int16_of(op: Conv, target: Target) -> Instruction | None:
    """The instruction for int16 products, if a convolution may have them. They are finer than a narrow map's own."""
    narrow = op.coding is not None and not op.coding.floating and op.dtype != "float32"
    allowed = (op.int16 or narrow) and op.groups == 1 and not op.dense_channels
    return instruction_for("int16", target) if allowed else None


def instruction_of(op: Conv, target: Target) -> Instruction | None:
    """The instruction that takes a convolution's map as it is stored, or None where that is multiplied in float32."""
    found = None if op.coding is None or op.coding.floating else instruction_for(op.dtype, target)
    whole_words = found is not None and (op.groups == 1 or op.channels // op.groups % found.dot.width == 0)
    fits = op.window.taps * op.channels // op.groups * 255 * 127 < 2**31
    # On Intel's CPUs vdpbf16ps is slower than float32, so it is never the only choice: int16 is the other.
    forced = op.dtype == BFLOAT16 and target.machine == "x86_64" and int16_of(op, target) is None
    return found if whole_words and not forced and (fits or op.dtype == BFLOAT16) else None


def _bytes(name: str, operand: str, lanes: int) -> Instruction:
    def emit(totals: Expr, words: Expr, weights: Expr) -> Expr:
        operands = tirx.reinterpret(f"{operand}x{4 * lanes}", words)
        return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, totals, operands, weights)

    return Instruction(Dot(4, operand, "int8", "int32"), 4, emit)


def _fused_pairs(lanes: int) -> Instruction:
    """In assembly: given the intrinsic, LLVM splits most of them into a multiply and an add, at half the rate."""
    words, (prefix, register) = f"<{lanes} x i32>", ("", "v") if lanes == 16 else ("{vex} ", "x")
    source = f"""
        define linkonce_odr {words} @dot_int16({words} %totals, {words} %x, {words} %w) alwaysinline {{
          %sum = call {words} asm "{prefix}vpdpwssd $3, $2, $0", "={register},0,{register},{register}"
            ({words} %totals, {words} %x, {words} %w) memory(none)
          ret {words} %sum
        }}"""

    def emit(totals: Expr, x: Expr, weights: Expr) -> Expr:
        return tirx.call_pure_extern(
            f"int32x{lanes}", "dot_int16", totals, x, tirx.reinterpret(f"int32x{lanes}", weights)
        )

    return Instruction(INT16, 2, emit, source)


def _add_pairs(totals: Expr, words: Expr, weights: Expr) -> Expr:
    pairs = tirx.reinterpret("int16x16", words), weights.astype("int16x16")
    products = tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", *pairs)
    return tirx.call_pure_extern("int32x8", "add_in_order", totals, products)


# LLVM would regroup the plain additions of unrolled steps, and then run out of registers.
_ADD_IN_ORDER = """
    define linkonce_odr <8 x i32> @add_in_order(<8 x i32> %totals, <8 x i32> %products) alwaysinline {
      %sum = call <8 x i32> asm "vpaddd $2, $0, $0", "=x,0,x"(<8 x i32> %totals, <8 x i32> %products) memory(none)
      ret <8 x i32> %sum
    }"""
_PAIRS = Instruction(INT16, 1.5, _add_pairs, _ADD_IN_ORDER)
# AVX2's instruction for bytes saturates at 16 bits, so both sides are widened for the one that cannot.
_WIDENED_BYTES = Instruction(Dot(2, "int16", "int8", "int32"), 1.4, _add_pairs, _ADD_IN_ORDER)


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


def in_order(instruction: Instruction | None, target: Target) -> Instruction:
    """An instruction, by default float32's, that stays where it is written.

    Where addresses come from a list, LLVM would load the inputs of many steps first, and run out of registers.
    """
    plain = instruction or Instruction(FLOAT32, 1, lambda totals, x, w: tirx.reinterpret(str(w.ty), x) * w + totals)
    vector = f"<{target.lanes} x {'float' if plain.dot.total == 'float32' else 'i32'}>"
    register = "w" if target.machine == "aarch64" else "v" if target.lanes == 16 else "x"
    source = f"""
        define linkonce_odr {vector} @pinned({vector} %totals) alwaysinline {{
          %same = call {vector} asm sideeffect "", "={register},0"({vector} %totals) memory(inaccessiblemem: readwrite)
          ret {vector} %same
        }}"""

    def emit(totals: Expr, x: Expr, weights: Expr) -> Expr:
        return tirx.call_pure_extern(str(totals.ty), "pinned", plain.emit(totals, x, weights))

    return replace(plain, emit=emit, llvm_ir=plain.llvm_ir + source)


def use(instruction: Instruction, low: Lowering, lanes: Loop, outermost: Loop) -> None:
    low.replace(lanes, lambda loop: _in_one_step(instruction, loop))
    if instruction.llvm_ir:
        link(instruction.llvm_ir, low, outermost)


def link(llvm_ir: str, low: Lowering, outermost: Loop) -> None:
    """Make functions in LLVM's own language known to a kernel."""
    low.replace(outermost, lambda loop: tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(llvm_ir), loop))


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
        return [*outer, tirx.Ramp(last, tirx.const(1, str(last.ty)), length) if length > 1 else last]

    word = tirx.reinterpret("int32", tirx.BufferLoad(x.source, run_from(x, width)))
    totals = tirx.BufferLoad(total.source, run_from(total, lanes))
    weights = tirx.BufferLoad(weight.source, run_from(weight, lanes * width))
    return tirx.BufferStore(
        total.source, instruction.emit(totals, tirx.Broadcast(word, lanes), weights), run_from(total, lanes)
    )
