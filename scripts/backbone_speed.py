"""Time full-size Mask R-CNNs on Swin-T and ConvNeXt-T beside ONNX Runtime and OpenVINO, and ViTDet-B by itself.

The weights are seeded. Each runtime has its own process, and they take turns. What takes long is kept in the work
folder, so a second run only times.
"""

import argparse
import contextlib
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tvm_mrcnn
from tvm_mrcnn import agreement
from tvm_mrcnn.benchmarks import ours, peers
from tvm_mrcnn.benchmarks.process import Remote

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

MODELS = ["swin_t", "convnext_t", "vitdet_b"]
PEERS = ["onnxruntime", "openvino"]


def photo(height: int, width: int) -> np.ndarray:
    with Image.open(Path(tvm_mrcnn.__file__).parent / "demo" / "sample.jpg") as image:
        return np.array(image.convert("RGB").resize((width, height)))


def torchvision_model(name: str) -> Any:
    import backbone_models
    import torch

    torch.manual_seed(0)
    if name == "swin_t":
        backbone = backbone_models.swin(96, [2, 2, 6, 2], [3, 6, 12, 24], 7, 256)
    else:
        backbone = backbone_models.conv_next([96, 192, 384, 768], [3, 3, 9, 3], 256)
    model = backbone_models.detector(backbone, 81, photo(256, 341), min_size=256, rpn_post_nms_top_n_test=100)
    model.transform.min_size, model.rpn._post_nms_top_n["testing"] = (800,), 1000
    return model


def vitdet_state() -> dict[str, np.ndarray]:
    from checkpoints import backbone_samples, samples

    state = samples.State()
    state.update(backbone_samples.vitdet_body(768, 12, (14, 14, 64) * 4, 256))
    rpn, box, mask = "proposal_generator.rpn_head", "roi_heads.box", "roi_heads.mask_head"
    for name in [f"{box}_head.conv{i}" for i in range(1, 5)] + [f"{mask}.mask_fcn{i}" for i in range(1, 5)]:
        state.fill(f"{name}.weight", 256, 256, 3, 3)
        state.layer(f"{name}.norm", 256)
    for name, shape in {
        **{f"{rpn}.conv.conv{i}": (256, 256, 3, 3) for i in range(2)},
        **{f"{rpn}.objectness_logits": (3, 256, 1, 1), f"{rpn}.anchor_deltas": (12, 256, 1, 1)},
        **{f"{box}_head.fc1": (1024, 256 * 49), f"{box}_predictor.cls_score": (81, 1024)},
        **{f"{box}_predictor.bbox_pred": (320, 1024), f"{mask}.deconv": (256, 256, 2, 2)},
        f"{mask}.predictor": (80, 256, 1, 1),
    }.items():
        state.layer(name, *shape)
    for key, array in state.items():
        array *= array[0].size ** -0.5 * (0.1 if "deltas" in key else 1)
    return dict(state)


def write_source(name: str, folder: Path, image: np.ndarray) -> None:
    """The checkpoint comes last, so that it marks a folder as complete."""
    folder.mkdir(parents=True, exist_ok=True)
    if name == "vitdet_b":
        content = {"state_dict": vitdet_state(), "settings": {}}
    else:
        import backbone_models

        from tvm_mrcnn.benchmarks.peers import graph

        graph.export_onnx(model := torchvision_model(name), image, folder / "model.onnx")
        content = {
            "state_dict": backbone_models.mmdet_state(model),
            "settings": backbone_models.torchvision_settings(model),
        }
    (folder / "settings.pkl").write_bytes(pickle.dumps(content["settings"]))
    (folder / "model.pkl").write_bytes(pickle.dumps(content["state_dict"]))


def compiled(folder: Path, precision: str) -> Path:
    if not (out := folder / precision).exists():
        started, settings = time.perf_counter(), pickle.loads((folder / "settings.pkl").read_bytes())
        tvm_mrcnn.compile_model(folder / "model.pkl", out=out, precision=precision, settings=settings)
        print(f"  {precision} compiled in {time.perf_counter() - started:.0f} s", flush=True)
    return out


def race(runtimes: dict[str, Remote], image: np.ndarray, rounds: int) -> None:
    """The last runtime's answers are the reference."""
    answers, names = {name: remote.call("detect", image) for name, remote in runtimes.items()}, list(runtimes)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(runtimes[name].call("seconds", image))
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    rival = min((medians[name] for name in names if name in PEERS), default=None)
    for name, remote in runtimes.items():
        remote.call("end_warmup")
        speed = f", {rival / medians[name]:.2f}x the faster peer" if rival else ""
        print(f"  {name}: {medians[name] * 1000:.0f} ms{speed}, peak {remote.call('peaks')['peak_bytes'] / 1e6:.0f} MB")
        if name != names[-1]:
            own = "fp32" if name in PEERS else name
            print(f"    against {names[-1]}, {agreement.compare(answers[name], answers[names[-1]], own)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the checkpoints, exports and artifacts")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "int16", "bf16"], default=["int16", "fp32"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="0 only prepares (default: %(default)s)")
    args = parser.parse_args()
    for name in args.only:
        print(name, flush=True)
        folder, image = args.work.resolve() / name, photo(1024, 1024) if name == "vitdet_b" else photo(800, 1067)
        if not (folder / "model.pkl").exists():
            write_source(name, folder, image)
        with contextlib.ExitStack() as stack:
            runtimes = {p: stack.enter_context(ours.start(compiled(folder, p), args.threads)) for p in args.precisions}
            for peer in args.peers if name != "vitdet_b" else []:
                remote = peers.start(peers.PEERS[peer], folder / "model.onnx", image, args.threads, 0.5, avx2=False)
                runtimes[peer] = stack.enter_context(remote)
            if args.rounds:
                race(runtimes, image, args.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
