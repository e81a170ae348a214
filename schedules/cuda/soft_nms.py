"""Soft-NMS. Each box kept changes which is the next, so one block finds them one by one."""

from tvm import tirx

from tvm_mrcnn.ops.compute import Expr, f32, i64
from tvm_mrcnn.ops.selection import ABSENT, DROPPED, GROUP, SCORE, Suppression, key_index, key_score, sort_key
from tvm_mrcnn.schedules.code import Code, i32, load
from tvm_mrcnn.schedules.cuda.scans import block_max
from tvm_mrcnn.schedules.cuda.top_k import NO_KEY


def function(call: Suppression, threads: int) -> tirx.PrimFunc:
    """Each slot's score is read and written by one thread alone."""
    code = Code()
    slots = code.on_host("slot_count", call.slots)
    scores = code.array("remaining", [slots + 1], "float32", "global")
    with code.launch(1, threads, roomy=True) as (_, thread):
        end, own_best = code.variable("end", i32(0)), code.variable("own_best", i64(NO_KEY))

        def note(slot: Expr, score: Expr) -> None:
            code.store(scores, slot, score)
            with code.when(score > f32(ABSENT)):
                code.store(own_best, 0, tirx.max(own_best[0], sort_key(score, slot)))

        with code.strided(thread, slots, threads, "slot") as slot:
            box = call.candidate(0, slot)
            with code.when(box[SCORE] > f32(ABSENT)):
                note(slot, code.let("score", tirx.Select(box[GROUP] == DROPPED, f32(ABSENT), box[SCORE])))
                code.store(end, 0, slot + 1)

        accepted, returned = code.variable("accepted", i32(0)), code.variable("returned", i32(0))
        lowest, going = code.variable("lowest", f32(0)), code.variable("going", i32(1))
        with code.repeat_while(going[0] == 1):
            key = block_max(code, own_best[0], thread, threads)
            with code.when(tirx.any(key == i64(NO_KEY), call.full(accepted[0], key_score(key), lowest[0]))):
                code.store(going, 0, 0)
            with code.otherwise():
                best = code.let("best", i32(key_index(key)))
                winner = [code.let("winner", value) for value in call.candidate(0, best)]
                winner[SCORE] = code.let("score", key_score(key))
                code.store(lowest, 0, winner[SCORE])
                code.store(accepted, 0, accepted[0] + 1)
                with code.when(call.returned(winner)):
                    with code.when(thread == 0):
                        code.emit(call.keep(returned[0], winner))
                    code.store(returned, 0, returned[0] + 1)
                code.store(own_best, 0, NO_KEY)
                with code.strided(thread, end[0], threads, "slot") as slot, code.when(load(scores, slot) > f32(ABSENT)):
                    box = call.candidate(0, slot)
                    score = call.decayed(
                        load(scores, slot), code.let("iou", call.iou(box, winner)), call.rivals(box, winner)
                    )
                    note(slot, code.let("score", tirx.Select(slot == best, f32(ABSENT), score)))
            code.barrier()
        with code.when(thread == 0):
            code.emit(call.finish(returned[0], lowest[0]))
    return code.function(call.parameters)
