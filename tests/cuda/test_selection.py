"""Top-k, NMS and the masks' kernels, on the CPU and on the CUDA stand-in, against torchvision or plain NumPy."""

import functools
import itertools

import numpy as np
import torch
import torchvision
from plain_soft_nms import soft_nms
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.roi_heads import paste_masks_in_image

from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.ops import boxes, masks
from tvm_mrcnn.ops.selection import ABSENT, DROPPED, Decay, Nms, TopK

SIDES = (300, 400)
KEPT = boxes.Detections()


def random_boxes(rng, count, reach):
    corners = rng.uniform(0, reach, (count, 2))
    return np.hstack([corners, corners + rng.uniform(5, 40, (count, 2))]).astype("f4")


def check_list(got, references, deltas, weights, scores, groups, least_side):
    """`got` starts with these boxes as torchvision decodes them, and has nothing after them."""
    want = BoxCoder(weights).decode_single(torch.tensor(deltas), torch.tensor(references)).reshape(-1, 4)
    want = torchvision.ops.clip_boxes_to_image(want, SIDES).numpy()
    np.testing.assert_allclose(got[: len(want), :4], want, atol=1e-3)
    np.testing.assert_allclose(got[:, 4], [*scores, *[ABSENT] * (len(got) - len(want))], rtol=1e-5)
    large = (want[:, 2:] - want[:, :2]).min(1) >= least_side
    np.testing.assert_array_equal(got[: len(want), 5], np.where(large, groups, DROPPED))


def test_top_k_ranks_each_level_with_every_sign_and_ties(run):
    rng, config = np.random.default_rng(2), ModelConfig(rpn_min_size=9)
    op, anchors = TopK(boxes.AnchorScores(config, 2, 3, 16)), random_boxes(rng, 6, 9).reshape(2, 3, 4)
    calls, special = [], [0.0, -0.0, np.inf, np.nan, ABSENT]
    for rows, k in [((1, 1), 1), ((5, 0), 100), ((683, 21), 1), ((682, 22), 64), ((700, 900), 2500), ((2400, 9), 300)]:
        heads = [rng.normal(0, 0.5, (count, 16)).astype("f4") for count in rows]
        for head in heads:
            head[:, :3] = rng.choice([*rng.normal(-3, 2, 200), *special], (len(head), 3))
        calls.append((op, [anchors, *heads, *SIDES, 50, 6, 8, 20, 7, 16], [((2, k, 6), "float32")]))
    for (_, (_, *heads), _), (got,) in zip(calls, run(calls, run_bits=6), strict=True):
        for level, (columns, y_step, x_step) in enumerate([(50, 6, 8), (20, 7, 16)]):
            flat = heads[level][:, :3].ravel()
            best = np.argsort(-flat, kind="stable")[: min(got.shape[1], (flat > ABSENT).sum())]
            shifts = np.tile(np.column_stack([best // 3 % columns * x_step, best // 3 // columns * y_step]), 2)
            references, deltas = anchors[level, best % 3] + shifts.astype("f4"), heads[level][:, 3:15].reshape(-1, 4)
            check_list(got[level], references, deltas[best], (1, 1, 1, 1), flat[best], level, 9)


def test_top_k_of_the_wanted_classes_above_the_threshold(run):
    rng, weights, calls, wanted = np.random.default_rng(5), (10.0, 10.0, 5.0, 5.0), [], []
    heads = [(70, False, True), (1, False, True), (3, True, False)]
    sizes = [(0, 0.0), (1, 0.0), (7, 1.0), (31, 0.0), (150, 0.05)]
    for (classes, shared_box, logits), (count, threshold) in itertools.product(heads, sizes):
        config = ModelConfig(box_min_size=8)
        op = TopK(boxes.ClassScores(config, classes, 5 * classes + 3, weights, shared_box, not logits))
        head, rois = rng.normal(0, 2, (count, 5 * classes + 3)).astype("f4"), random_boxes(rng, count, 280)
        probabilities = torch.tensor(head[:, : classes + 1]).softmax(1).numpy()
        head[:, : classes + 1] = head[:, : classes + 1] if logits else probabilities
        flags = (np.arange(classes) % 3 != 1).astype("u1")
        scores = (probabilities[:, 1:] * flags).ravel()
        row, label = np.divmod(np.argsort(-scores, kind="stable")[: (scores > threshold).sum()], classes)
        deltas = head[row[:, None], classes + 1 + (0 if shared_box else 4 * label[:, None]) + np.arange(4)]
        wanted.append((rois[row], deltas, weights, probabilities[row, 1 + label], label, 8))
        inputs = [head, np.pad(rois, ((0, 0), (1, 0))), np.array([threshold, 9, 9], "f4"), flags]
        calls.append((op, [*inputs, *SIDES], [((1, count * classes, 6), "float32")]))
    for ((got,),), want in zip(run(calls, run_bits=6), wanted, strict=True):
        check_list(got, *want)


def as_list(candidates, slots):
    ordered = candidates[np.argsort(-candidates[:, 4], kind="stable")]
    return np.vstack([ordered, np.tile([np.nan] * 4 + [ABSENT, np.nan], (slots - len(ordered), 1))]).astype("f4")


def suppress(run, cases, **small):
    """The candidates that are kept in each case: (operator, lists of candidates, IoU threshold, limits)."""
    calls = []
    for op, lists, threshold, limits in cases:
        slots = max(map(len, lists)) + len(lists[0]) % 2
        room = slots if op.keep_ties else min(limits[0], len(lists) * slots)
        inputs = [np.stack([as_list(each, slots) for each in lists]), np.array([9, threshold, 9], "f4")]
        outputs = [((room, 5), "float32"), ((room,), "float32"), ((room,), "int64")]
        calls.append((op, [*inputs, *limits], [*outputs, ((1,), "int64")]))
    kept = []
    for rois, scores, labels, (count,) in run(calls, **small):
        assert not rois[:count, 0].any()
        kept.append(np.column_stack([rois[:, 1:], scores, labels])[:count])
    return kept


def test_nms_keeps_what_torchvision_keeps(run):
    rng, cases, wanted = np.random.default_rng(3), [], []
    ops = [Nms(KEPT), Nms(KEPT, across_groups=True), Nms(KEPT, lists=5)]
    sizes = [(0, 5), (64, 99), (65, 200), (900, 128), (900, 130)]
    for op, (count, limit) in [*((op, size) for op in ops for size in sizes), (ops[2], (6500, 10000))]:
        corners, groups = random_boxes(rng, count, count**0.5 * 4), rng.integers(0, 5, count)
        candidates = np.column_stack([corners, rng.permutation(count) - 500, groups]).astype("f4")
        candidates[::11, 5] = DROPPED
        usable = torch.tensor(candidates[candidates[:, 5] != DROPPED])
        by = usable[:, 5] * (not op.across_groups)
        wanted.append(usable[torchvision.ops.boxes._batched_nms_vanilla(usable[:, :4], usable[:, 4], by, 0.4)[:limit]])
        lists = [candidates[groups == group] for group in range(5)] if op.lists > 1 else [candidates]
        cases.append((op, lists, 0.4, [limit]))
    assert len(wanted[-1]) > 4096
    np.testing.assert_equal(suppress(run, cases, team=2, table_words=2), [want.numpy() for want in wanted])


def test_nms_conventions(run):
    scores = [0.9, *[0.8] * 99, 0.7]
    apart = np.array([[20 * i, 0, 20 * i + 10, 10, score, i % 2] for i, score in enumerate(scores)], "f4")
    flat, levels = apart.copy(), [apart[::2], apart[1::2]]
    flat[0, 2] = 0
    # With the last pixel counted, these are 10 x 10 and 10 x 5: an IoU of exactly one half.
    halves = np.array([[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 4, 0.8, 0]], "f4")
    exclusive = halves + np.float32([0, 0, 1, 1, 0, 0])
    soft = functools.partial(Nms, KEPT, decay=Decay("naive", 0.5, 1e-3))
    cases = [
        (Nms(KEPT), [apart], [2], apart[:2]),
        (Nms(KEPT, keep_ties=True), [apart], [2], apart[:100]),
        (Nms(KEPT, lists=2, limit_lists=True), levels, [200, 40], np.vstack([level[:40] for level in levels])),
        (Nms(KEPT, drop_empty=True), [flat], [70], flat[1:70]),
        (Nms(KEPT, inclusive_boxes=True), [halves], [5], halves[:1]),
        (Nms(KEPT), [exclusive], [5], exclusive),
        (soft(keep_ties=True, drop_empty=True), [flat], [2], flat[1:100]),
        (soft(keep_ties=True, drop_empty=True), [exclusive], [5], exclusive[:1]),
    ]
    found = suppress(run, [(op, lists, 0.5, limits) for op, lists, limits, _ in cases])
    np.testing.assert_equal(found, [case[3] for case in cases])


def test_soft_nms(run):
    rng, cases, wanted = np.random.default_rng(6), [], []
    for method, across_groups in [("linear", False), ("gaussian", False), ("naive", False), ("gaussian", True)]:
        op = Nms(KEPT, across_groups=across_groups, decay=Decay(method, 0.3, 0.1))
        for count, limit in [(0, 5), (1, 5), (90, 999), (1100, 40)]:
            columns = [random_boxes(rng, count, 40), rng.uniform(0, 1, count), rng.integers(0, 3, count)]
            candidates = np.column_stack(columns).astype("f4")
            candidates[5::11, 5] = DROPPED
            usable = candidates[candidates[:, 5] != DROPPED]
            kept = soft_nms(usable[:, :4], usable[:, 4], usable[:, 5] * (not across_groups), op.decay, 0.3)
            usable[[*kept], 4] = [*kept.values()]
            wanted.append(usable[[*kept][:limit]])
            cases.append((op, [candidates], 0.3, [limit]))
    for got, want in zip(suppress(run, cases), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_the_predictor_takes_each_detections_own_class(run):
    rng, op = np.random.default_rng(7), masks.Predictor(32, 3, 3, 1)
    weight, bias = rng.normal(0, 0.3, (3, 32)).astype("f4"), rng.normal(0, 1, 3).astype("f4")
    maps, labels = rng.normal(0, 1, (5, 3, 3, 2, 2, 32)).astype("f4"), rng.integers(1, 4, 5)
    calls = [(op, [maps[:n].reshape(-1, 128), labels[:n], weight, bias], [((n, 6, 6), "float32")]) for n in (0, 5)]
    logits = np.einsum("dyxijc,dc->dyixj", maps, weight[labels - 1]).reshape(5, 6, 6) + bias[labels - 1, None, None]
    np.testing.assert_allclose(run(calls)[1][0], 1 / (1 + np.exp(-logits)), atol=1e-6)


def sampled_paste(maps, corners, shape):
    ys, xs = (torch.arange(side) + 0.5 for side in shape)
    pasted = []
    for plane, (x1, y1, x2, y2) in zip(maps, corners, strict=True):
        grid = torch.stack(torch.meshgrid((xs - x1) / (x2 - x1), (ys - y1) / (y2 - y1), indexing="xy"), -1) * 2 - 1
        pasted.append(torch.nn.functional.grid_sample(plane[None], grid[None], align_corners=False)[0])
    return torch.stack(pasted)


def test_paste(run):
    shape, rng = (70, 140), np.random.default_rng(4)
    sources = {masks.Paste(28, "padded"): paste_masks_in_image, masks.Paste(28, "sampled"): sampled_paste}
    corners = np.sort(rng.uniform(0, 1, (130, 2, 2)) * shape[::-1], 1).reshape(-1, 4)
    corners = np.vstack([corners, [0, 0, 140, 70], [139.5, 69.5, 140, 70], [3.2, 4.1, 3.4, 60]]).astype("f4")
    maps, thresholds = rng.uniform(0, 1, (len(corners), 28, 28)).astype("f4"), np.array([9, 9, 0.6], "f4")
    calls = [
        (masks.Windows(op), [corners[:count], *shape], [((count, 4), "int32"), ((count,), "int64"), ((1,), "int64")])
        for count in (0, len(corners))
        for op in sources
    ]
    (*_, nothing), _, *layouts = run(calls)
    assert nothing == 0
    calls = [
        (op, [maps, corners, windows, offsets, thresholds, *shape], [((int(total),), "uint8")])
        for op, (windows, offsets, (total,)) in zip(sources, layouts, strict=True)
    ]
    for source, (windows, offsets, _), (bits,) in zip(sources.values(), layouts, run(calls), strict=True):
        wanted = source(torch.tensor(maps)[:, None], torch.tensor(corners), shape)[:, 0].numpy()
        for (x, y, width, height), own, want in zip(windows, np.split(bits, offsets[1:]), wanted, strict=True):
            rows, got = np.unpackbits(own.reshape(height, -(-width // 8)), 1, bitorder="little"), np.zeros(shape, bool)
            got[y : y + height, x : x + width] = rows[:, :width]
            decided = np.abs(want - 0.6) > 1e-4
            assert not rows[:, width:].any()
            np.testing.assert_array_equal(got[decided], want[decided] > 0.6)
