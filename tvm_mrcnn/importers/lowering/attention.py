"""Softmax, and attention over sequences."""

import math

from tvm import tirx

from tvm_mrcnn.graph import transformer
from tvm_mrcnn.graph.builder import Tensor
from tvm_mrcnn.importers.lowering import indexing
from tvm_mrcnn.importers.lowering.elementwise import apply
from tvm_mrcnn.importers.lowering.emitter import Emitter, Operand, in_matrix
from tvm_mrcnn.importers.lowering.registry import lowers
from tvm_mrcnn.importers.lowering.sizes import Shape, Unfit, axes_in, is_fixed, product, ravel, unravel
from tvm_mrcnn.importers.lowering.values import Index, Value, broadcast_index, from_array, replaced, view
from tvm_mrcnn.ops.attention import Attention
from tvm_mrcnn.ops.compute import f32


@lowers("Softmax")
def softmax(low: Emitter, x: Operand, *, axis: int = -1, to_the_end: bool = False) -> Value:
    """`to_the_end`: over `axis` and all later ones, as before opset 13."""
    x = low.value(x)
    (first,) = axes_in(axis, x.rank)
    end = x.rank if to_the_end else first + 1
    runs = [slice(0, first), slice(first, end), slice(end, x.rank)]
    shape = tuple(product(x.shape[run]) for run in runs)
    flat = view(
        x, shape, lambda index: [i for at, run in zip(index, runs, strict=True) for i in unravel(at, x.shape[run])]
    )
    shares = from_array(transformer.softmax(low.graph, low.array(flat)), shape, "float32")
    return view(shares, x.shape, lambda index: [ravel(index[run], x.shape[run]) for run in runs])


@lowers("ScaledDotProductAttention")
def attention(
    low: Emitter,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    """As in PyTorch. `grouped`: several heads of queries share one of keys and values."""
    q, k, v = map(low.value, (query, key, value))
    if not all(is_fixed(x.shape[-1]) for x in (q, k, v)):
        raise Unfit("the depth of its heads must be fixed")
    if grouped:
        k, v = (_shared(x, q.shape[-3]) for x in (k, v))
    outer = indexing.broadcast_shape(low, [x.shape[:-2] for x in (q, k, v)])
    queries, keys = q.shape[-2], low.equal(k.shape[-2], v.shape[-2], "its keys and values do not fit")
    batch, heads = (outer[:-1], outer[-1]) if outer and is_fixed(outer[-1]) else (outer, 1)
    order, dtype, depth = tuple(range(len(outer) + 2)), low.graph.dtype, q.shape[-1]
    inputs = [low.matrix(_broadcast(x, (*outer, *x.shape[-2:])), order) for x in (q, k, v)]
    if mask is not None:
        inputs.append(_mask(low, low.value(mask), batch, (*outer, queries, keys)))
    terms = "causal" if causal else "none" if mask is None else "mask"
    scale = depth**-0.5 if scale is None else scale
    op = Attention(heads, depth, v.shape[-1], scale, terms=terms, dtype=dtype, output_dtype=dtype)  # type: ignore[arg-type]
    tensor = transformer.sequence_attention(low.graph, op, low.unique(low.layer), inputs, product(batch), queries, keys)
    return in_matrix(tensor, (*outer, queries, v.shape[-1]), order)


def _broadcast(x: Value, shape: Shape) -> Value:
    return view(x, shape, lambda index: broadcast_index(x, index))


def _shared(x: Value, heads: int) -> Value:
    axis = x.rank - 3
    if not (is_fixed(heads) and is_fixed(x.shape[axis])):
        raise Unfit("with enable_gqa, its numbers of heads must be fixed")
    return view(x, replaced(x.shape, axis, heads), lambda i: replaced(i, axis, i[axis] // (heads // x.shape[axis])))


def _mask(low: Emitter, mask: Value, batch: Shape, scores: Shape) -> Tensor:
    """(sequence, head, query, key), as short as it can be along each."""
    indexing.broadcast_shape(low, [mask.shape, scores])  # checks its sides
    if mask.dtype == "bool":
        mask = apply(low, lambda kept: tirx.Select(kept, f32(0), f32(-math.inf)), mask, dtype="float32")
    sides = (1,) * (len(scores) - mask.rank) + tuple(mask.shape)
    outer, inner = sides[: len(batch)], sides[len(batch) :]
    outer = outer if all(is_fixed(side, 1) for side in outer) else batch

    def source(index: Index) -> Index:
        return broadcast_index(mask, [*unravel(index[0], outer), *index[4 - len(inner) :]])

    return low.array(view(mask, (product(outer), *(1, *inner)[-3:]), source))
