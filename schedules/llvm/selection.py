"""Top-k with a heap, and NMS against the list of boxes kept so far."""

from tvm.script import tirx as T

from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import ABSENT, CANDIDATE_WIDTH, GROUP, SCORE, Nms, TopK
from tvm_mrcnn.schedules.lowering import finished

_LAST_INDEX = 2**31 - 1


def top_k(op: TopK) -> Kernel:
    """The heap holds the best so far with the worst of them on top, so most values cost one comparison.

    A key is the value's bits, made to order as the value does, above the index counted downwards.
    """

    @T.prim_func(s_tir=True, private=True)
    def func(values_: T.handle, order_: T.handle) -> None:
        T.func_attr({"tirx.noalias": True})
        rows, k = T.int64(), T.int64()
        values = T.match_buffer(values_, (rows, op.width), "float32")
        order = T.match_buffer(order_, (k,), "int32")
        heap = T.alloc_buffer((k + 1,), "int64")
        filled = T.alloc_buffer((1,), "int64")
        hole = T.alloc_buffer((1,), "int64")
        worst = T.alloc_buffer((1,), "float32")

        @T.inline
        def sink(key: T.int64) -> None:
            hole[0] = T.int64(0)
            while 2 * hole[0] + 1 < filled[0]:
                left: T.let = 2 * hole[0] + 1
                child: T.let = left + T.Cast("int64", T.And(left + 1 < filled[0], heap[left + 1] < heap[left]))
                if heap[child] >= key:
                    break
                heap[hole[0]] = heap[child]
                hole[0] = child
            heap[hole[0]] = key

        filled[0] = T.int64(0)
        worst[0] = T.float32(ABSENT)
        for row, column in T.grid(rows, T.int64(op.columns)):
            if values[row, op.first + column] > worst[0]:
                bits: T.let = T.reinterpret("int32", values[row, op.first + column])
                ordered: T.let = T.Cast("int64", T.Select(bits < 0, -(bits & _LAST_INDEX), bits))
                key: T.let = (ordered << 32) | (_LAST_INDEX - (row * op.columns + column))
                if filled[0] < k:
                    hole[0] = filled[0]
                    filled[0] = filled[0] + 1
                    while hole[0] > 0:
                        if heap[(hole[0] - 1) >> 1] <= key:
                            break
                        heap[hole[0]] = heap[(hole[0] - 1) >> 1]
                        hole[0] = (hole[0] - 1) >> 1
                    heap[hole[0]] = key
                else:
                    sink(key)
                if filled[0] == k:
                    top: T.let = _LAST_INDEX - (heap[0] & _LAST_INDEX)
                    worst[0] = values[top // op.columns, op.first + top % op.columns]
        for slot in range(k):
            order[slot] = -1
        while filled[0] > 0:
            filled[0] = filled[0] - 1
            order[filled[0]] = T.Cast("int32", _LAST_INDEX - (heap[0] & _LAST_INDEX))
            last: T.let = heap[filled[0]]
            sink(last)

    return Kernel(finished(func), "top_k")


def nms(op: Nms) -> Kernel:
    """The boxes kept are stored field by field, so that LLVM vectorises the test of a candidate against them all."""
    extra, area_field = float(op.inclusive_boxes), SCORE
    group_limit = op.group_limit or _LAST_INDEX

    def overlaps(iou: T.float32) -> T.bool:
        return iou >= op.threshold if op.inclusive_boxes else iou > op.threshold

    @T.prim_func(s_tir=True, private=True)
    def func(candidates_: T.handle, order_: T.handle, limit: T.int64, kept_: T.handle, count_: T.handle) -> None:
        T.func_attr({"tirx.noalias": True})
        rows, slots = T.int64(), T.int64()
        boxes = T.match_buffer(candidates_, (rows, CANDIDATE_WIDTH), "float32")
        order = T.match_buffer(order_, (slots,), "int32")
        kept = T.match_buffer(kept_, (slots,), "int32")
        count = T.match_buffer(count_, (1,), "int64")
        fields = T.alloc_buffer((CANDIDATE_WIDTH, slots + 1), "float32")
        per_group = T.alloc_buffer((op.groups,), "int32")
        accepted = T.alloc_buffer((1,), "int64")
        lowest = T.alloc_buffer((1,), "float32")
        hits = T.alloc_buffer((1,), "int32")

        count[0] = T.int64(0)
        accepted[0] = T.int64(0)
        lowest[0] = T.float32(0)
        for group in range(op.groups):
            per_group[group] = 0
        for slot in range(slots):
            row: T.let = order[slot]
            if row < 0:
                break
            if T.And(accepted[0] >= limit, T.Or(T.bool(not op.keep_ties), boxes[row, SCORE] < lowest[0])):
                break
            area: T.let = (boxes[row, 2] - boxes[row, 0] + extra) * (boxes[row, 3] - boxes[row, 1] + extra)
            own: T.let = T.Cast("int32", boxes[row, GROUP])
            hits[0] = T.Cast("int32", per_group[own] >= group_limit)
            for j in range(accepted[0]):
                w: T.let = T.min(boxes[row, 2], fields[2, j]) - T.max(boxes[row, 0], fields[0, j]) + extra
                h: T.let = T.min(boxes[row, 3], fields[3, j]) - T.max(boxes[row, 1], fields[1, j]) + extra
                common: T.let = T.max(w, 0.0) * T.max(h, 0.0)
                same: T.let = T.Cast("int32", fields[GROUP, j] == boxes[row, GROUP])
                hits[0] = hits[0] | (same & T.Cast("int32", overlaps(common / (area + fields[area_field, j] - common))))
            if hits[0] == 0:
                for field in T.unroll(CANDIDATE_WIDTH):
                    fields[field, accepted[0]] = T.Select(field == area_field, area, boxes[row, field])
                accepted[0] = accepted[0] + 1
                per_group[own] = per_group[own] + 1
                lowest[0] = boxes[row, SCORE]
                if T.Or(T.bool(not op.drop_empty), area > 0.0):
                    kept[count[0]] = row
                    count[0] = count[0] + 1

    return Kernel(finished(func), "nms")
