"""Top-k with a heap, NMS against the boxes kept so far, and Soft-NMS."""

from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.script import tirx as T

from tvm_mrcnn.ops.compute import Expr, i64, size
from tvm_mrcnn.ops.kernel import Kernel
from tvm_mrcnn.ops.selection import (
    ABSENT,
    CANDIDATE_WIDTH,
    DROPPED,
    GROUP,
    SCORE,
    Nms,
    Ranking,
    Suppression,
    TopK,
    buffer,
    key_index,
    key_score,
    sort_key,
    stored,
)
from tvm_mrcnn.schedules.lowering import finished

# A part of a kernel, whose buffers and sizes are declared outside it.
fragment = T.prim_func(s_tir=True, private=True, check_well_formed=False)


def emit(stores: tirx.Stmt) -> None:
    """Add one store, or a sequence of them, to the fragment that is being parsed."""
    for store in stores.seq if isinstance(stores, tirx.SeqStmt) else [stores]:
        T.buffer_store(store.buffer, store.value, list(store.indices))


def assembled(name: str, parameters: Sequence[tirx.Var], *statements: tirx.Stmt) -> Kernel:
    func = tirx.PrimFunc(list(parameters), tirx.stmt_seq(*statements))
    return Kernel(finished(func.with_attr("tirx.noalias", True).with_attr("s_tir", True)), name)


def _whole(scratch: tirx.Buffer) -> tirx.Stmt:
    """Its allocation. Stores to both ends keep TVM from shrinking it as if an index that is loaded never changed."""
    ends = [[i64(0) for _ in scratch.shape], [side - 1 for side in scratch.shape]]
    zero = tirx.const(0, str(scratch.dtype))
    return tirx.stmt_seq(tirx.AllocBuffer(scratch), *(tirx.BufferStore(scratch, zero, end) for end in ends))


def top_k(op: TopK) -> Kernel:
    ranking, k = op.source.ranking(), size("k")
    lists = len(ranking.matrices)
    candidates = buffer("candidates", [lists, k, CANDIDATE_WIDTH])
    keys, lengths = buffer("keys", [lists, k + 1], "int64"), buffer("lengths", [lists], "int64")
    steps = [_whole(keys), tirx.AllocBuffer(lengths)]
    for which, matrix in enumerate(ranking.matrices):
        scores = matrix
        if ranking.softmax:
            scores = buffer("scores", [matrix.shape[0], ranking.first + ranking.columns])
            steps += [tirx.AllocBuffer(scores), _softmax(matrix, scores)]
        steps.append(_best_keys(ranking, scores, keys, lengths, i64(which), k))
    return assembled("top_k", [*ranking.parameters, candidates], *steps, _decoded(ranking, keys, lengths, candidates))


def _softmax(logits: tirx.Buffer, scores: tirx.Buffer) -> tirx.Stmt:
    rows, columns = scores.shape

    @fragment
    def func() -> None:
        for row in T.parallel(rows):
            peak = T.alloc_buffer((1,), "float32")
            total = T.alloc_buffer((1,), "float32")
            peak[0] = logits[row, 0]
            total[0] = T.float32(0)
            for column in range(columns):
                peak[0] = T.max(peak[0], logits[row, column])
            for column in range(columns):
                scores[row, column] = T.exp(logits[row, column] - peak[0])
                total[0] = total[0] + scores[row, column]
            for column in range(columns):
                scores[row, column] = scores[row, column] / total[0]

    return func.body


def _best_keys(
    ranking: Ranking, scores: tirx.Buffer, heap: tirx.Buffer, filled: tirx.Buffer, at: Expr, k: Expr
) -> tirx.Stmt:
    """The heap holds the best so far with the worst of them on top, so most values cost one comparison."""
    rows, first, columns, passes = scores.shape[0], ranking.first, ranking.columns, ranking.passes

    @fragment
    def func() -> None:
        hole = T.alloc_buffer((1,), "int64")
        count = T.alloc_buffer((1,), "int64")
        worst = T.alloc_buffer((1,), "float32")

        @T.inline
        def sink(key: T.int64) -> None:
            hole[0] = T.int64(0)
            while 2 * hole[0] + 1 < count[0]:
                left: T.let = 2 * hole[0] + 1
                child: T.let = left + T.Cast("int64", T.And(left + 1 < count[0], heap[at, left + 1] < heap[at, left]))
                if heap[at, child] >= key:
                    break
                heap[at, hole[0]] = heap[at, child]
                hole[0] = child
            heap[at, hole[0]] = key

        count[0] = T.int64(0)
        worst[0] = T.float32(ABSENT)
        for row, column in T.grid(rows, T.int64(columns)):
            score: T.let = scores[row, first + column]
            if T.if_then_else(score > worst[0], passes(column, score), T.bool(False)):
                key: T.let = sort_key(score, row * columns + column)
                if count[0] < k:
                    hole[0] = count[0]
                    count[0] = count[0] + 1
                    while hole[0] > 0:
                        if heap[at, (hole[0] - 1) >> 1] <= key:
                            break
                        heap[at, hole[0]] = heap[at, (hole[0] - 1) >> 1]
                        hole[0] = (hole[0] - 1) >> 1
                    heap[at, hole[0]] = key
                else:
                    sink(key)
                if count[0] == k:
                    worst[0] = key_score(heap[at, 0])
        filled[at] = count[0]
        while count[0] > 1:
            count[0] = count[0] - 1
            last: T.let = heap[at, count[0]]
            heap[at, count[0]] = heap[at, 0]
            sink(last)

    return func.body


def _decoded(ranking: Ranking, keys: tirx.Buffer, lengths: tirx.Buffer, candidates: tirx.Buffer) -> tirx.Stmt:
    lists, k, _ = candidates.shape

    def decode(which: Expr, slot: Expr, key: Expr, values: tirx.Buffer) -> tirx.Stmt:
        row, column = key_index(key) // ranking.columns, key_index(key) % ranking.columns
        candidate = ranking.decode(which, column, key_score(key), [values[at] for at in range(8)])
        return tirx.stmt_seq(
            stored(values, [], ranking.fetch(which, row, column)), stored(candidates, [which, slot], candidate)
        )

    @fragment
    def func() -> None:
        values = T.alloc_buffer((8,), "float32")
        for which, slot in T.grid(lists, k):
            if slot < lengths[which]:
                emit(decode(which, slot, keys[which, slot], values))
            else:
                candidates[which, slot, SCORE] = T.float32(ABSENT)

    return func.body


def nms(op: Nms) -> Kernel:
    call = Suppression(op)
    return assembled("nms", call.parameters, _soft(call) if op.decay else _greedy(call, op.lists))


def _row(read: Callable[[int], Expr]) -> list[Expr]:
    return [read(field) for field in range(CANDIDATE_WIDTH)]


def _greedy(call: Suppression, lists: int) -> tirx.Stmt:
    """Each list's kept boxes are stored field by field, so that LLVM vectorises the test of a candidate on them all."""
    slots, candidates = call.slots, call.candidates
    box, kept = buffer("box", [CANDIDATE_WIDTH]), buffer("kept", [lists, CANDIDATE_WIDTH, slots + 1])
    own = _row(lambda field: box[field])

    def suppresses(which: Expr, index: Expr) -> Expr:
        other = _row(lambda field: kept[which, field, index])
        return call.rivals(own, other).astype("int32") & call.overlaps(own, other).astype("int32")

    @fragment
    def func() -> None:
        taken = T.alloc_buffer((lists,), "int64")
        per_list = T.alloc_buffer((lists,), "int64")
        best = T.alloc_buffer((1,), "int64")
        accepted = T.alloc_buffer((1,), "int64")
        returned = T.alloc_buffer((1,), "int64")
        lowest = T.alloc_buffer((1,), "float32")
        hits = T.alloc_buffer((1,), "int32")

        accepted[0] = T.int64(0)
        returned[0] = T.int64(0)
        lowest[0] = T.float32(0)
        for which in range(lists):
            taken[which] = T.int64(0)
            per_list[which] = T.int64(0)
        for _ in range(lists * slots):
            best[0] = T.int64(0)
            box[SCORE] = T.float32(ABSENT)
            for which in range(T.int64(lists)):
                if taken[which] < slots:  # noqa: SIM102 (`and` would evaluate both sides)
                    if candidates[which, taken[which], SCORE] > box[SCORE]:
                        box[SCORE] = candidates[which, taken[which], SCORE]
                        best[0] = which
            if T.Or(box[SCORE] <= T.float32(ABSENT), call.full(accepted[0], box[SCORE], lowest[0])):
                break
            emit(stored(box, [], call.candidate(best[0], taken[best[0]])))
            taken[best[0]] = taken[best[0]] + 1
            if T.And(box[GROUP] != DROPPED, call.list_has_room(per_list[best[0]])):
                hits[0] = 0
                for index in range(per_list[best[0]]):
                    hits[0] = hits[0] | suppresses(best[0], index)
                if hits[0] == 0:
                    for field in T.unroll(CANDIDATE_WIDTH):
                        kept[best[0], field, per_list[best[0]]] = box[field]
                    per_list[best[0]] = per_list[best[0]] + 1
                    accepted[0] = accepted[0] + 1
                    lowest[0] = box[SCORE]
                    if call.returned(own):
                        emit(call.keep(returned[0], own))
                        returned[0] = returned[0] + 1
        emit(call.finish(returned[0], lowest[0]))

    return tirx.stmt_seq(tirx.AllocBuffer(box), _whole(kept), func.body)


def _soft(call: Suppression) -> tirx.Stmt:
    """Each round keeps the best that is left, and lowers the scores of the others."""
    slots, candidates, box = call.slots, call.candidates, buffer("box", [CANDIDATE_WIDTH])
    scores = buffer("scores", [slots + 1])
    own = _row(lambda field: box[field])

    @fragment
    def func() -> None:
        length = T.alloc_buffer((1,), "int64")
        best = T.alloc_buffer((1,), "int64")
        returned = T.alloc_buffer((1,), "int64")
        lowest = T.alloc_buffer((1,), "float32")
        iou = T.alloc_buffer((1,), "float32")

        length[0] = T.int64(0)
        returned[0] = T.int64(0)
        lowest[0] = T.float32(0)
        for slot in range(slots):
            if candidates[0, slot, SCORE] <= T.float32(ABSENT):
                break
            dropped: T.let = candidates[0, slot, GROUP] == DROPPED
            scores[slot] = T.Select(dropped, T.float32(ABSENT), candidates[0, slot, SCORE])
            length[0] = slot + 1
        for accepted in range(length[0]):
            best[0] = T.int64(0)
            for slot in range(length[0]):
                if scores[slot] > scores[best[0]]:
                    best[0] = slot
            if T.Or(scores[best[0]] <= T.float32(ABSENT), call.full(accepted, scores[best[0]], lowest[0])):
                break
            emit(stored(box, [], call.candidate(0, best[0])))
            box[SCORE] = scores[best[0]]
            lowest[0] = box[SCORE]
            scores[best[0]] = T.float32(ABSENT)
            if call.returned(own):
                emit(call.keep(returned[0], own))
                returned[0] = returned[0] + 1
            for slot in range(length[0]):
                if scores[slot] > T.float32(ABSENT):
                    iou[0] = call.iou(call.candidate(0, slot), own)
                    scores[slot] = call.decayed(scores[slot], iou[0], call.rivals(call.candidate(0, slot), own))
        emit(call.finish(returned[0], lowest[0]))

    return tirx.stmt_seq(tirx.AllocBuffer(box), _whole(scores), func.body)
