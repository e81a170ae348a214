"""The kit's models. Their weights do not travel: each machine makes them, and a recipe says how they are packed."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.resnet import BasicBlock, ResNet

from gpu_kit.bench import Bench, images
from tvm_mrcnn import artifact, checkpoints, reference
from tvm_mrcnn.errors import Error
from tvm_mrcnn.spec import ModelSpec

PRECISIONS = ("fp32", "fp16")
RECIPE = "recipe.npz"
_SPREADS = {"bbox_pred": 0.4, "cls_score": 2.0, "mask_fcn_logits": 3.0}  # of a layer's output; 1 for the others


def as_tensor(image: np.ndarray, device: str = "cpu") -> torch.Tensor:
    return torch.from_numpy(image).to(device).permute(2, 0, 1) / 255


def as_rows(maps: torch.Tensor) -> np.ndarray:
    return maps.permute(0, 2, 3, 1).flatten(0, 2).cpu().numpy()


def allow_tf32(allowed: bool) -> None:
    """For cuDNN's convolutions, where torch has it on by default. For matrix products it is off by default."""
    torch.backends.cudnn.allow_tf32 = allowed


def waiter(place: str) -> Callable[[], None]:
    return torch.cuda.synchronize if place != "cpu" else lambda: None


def source(bench: Bench, name: str) -> tuple[MaskRCNN, ModelSpec]:
    """A model of the kit as torchvision runs it, and its spec."""
    settings = bench.content["settings"][name]
    if name == "demo":
        spec = checkpoints.load("demo", overrides=settings)
        return reference.source_model(spec).to(bench.place), spec
    model, spec = r50(settings, bench.content["scales"], bench.content["small"])
    return model.to(bench.place), spec


@contextlib.contextmanager
def unpacked(bench: Bench, name: str, precision: str, spec: ModelSpec) -> Iterator[Path]:
    """An artifact of the kit, with its weights."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(bench.kit / f"{name}-{precision}", Path(scratch, "artifact"))
        write_weights(folder, spec, artifact.Manifest.read(folder), folder / artifact.WEIGHTS)
        yield folder


@torch.no_grad()
def r50(
    settings: Mapping[str, int], scales: dict[str, float], small: bool, periodic: bool = False
) -> tuple[MaskRCNN, ModelSpec]:
    """R50-FPN from a seed. Empty `scales` are filled, so that each layer's output has a spread as after training.

    `periodic` weights repeat along both channel axes, so that they compress however they are packed or transformed.
    """
    names = {"rpn_post_nms_top_n": "rpn_post_nms_top_n_test", "max_detections": "box_detections_per_img"}
    options: dict[str, Any] = {names.get(key, key): value for key, value in settings.items()}
    if small:
        body, stages = ResNet(BasicBlock, [1] * 4), {f"layer{stage + 1}": str(stage) for stage in range(4)}
        backbone = BackboneWithFPN(body, stages, [64, 128, 256, 512], 32)
        options |= {"mask_head": MaskRCNNHeads(32, [32], 1), "mask_predictor": MaskRCNNPredictor(32, 32, 91)}
        options |= {"box_head": TwoMLPHead(32 * 49, 64), "box_predictor": FastRCNNPredictor(64, 91)}
    else:
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    model = MaskRCNN(backbone, None if small else 91, **options).eval()
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)}

    def seed() -> None:
        random = np.random.RandomState(0)  # the one generator whose numbers NumPy never changes
        for name, layer in layers.items():
            outputs, channels, *window = layer.weight.shape
            periods = (13, 17) if periodic else (outputs, channels)
            values = random.standard_normal((*periods, *window)) * scales.get(name, 1.0)
            if periodic:
                values = values[np.ix_(np.arange(outputs) % periods[0], np.arange(channels) % periods[1])]
            layer.weight.copy_(torch.from_numpy(values))
            if layer.bias is not None:
                layer.bias.zero_()

    def fit(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, inputs: tuple) -> None:
        if (name := next(name for name, known in layers.items() if known is layer)) not in scales:
            scales[name] = _SPREADS.get(name.rpartition(".")[2], 1.0) / float(layer.forward(*inputs).std())
            layer.weight.mul_(scales[name])

    if not scales:
        seed()
        hooks = [layer.register_forward_pre_hook(fit) for layer in layers.values()]
        model([as_tensor(images()[0])])
        for hook in hooks:
            hook.remove()
    seed()
    return model, checkpoints.from_state(model.state_dict(), settings)


def write_recipe(folder: Path, sources: Sequence[np.ndarray]) -> None:
    """`sources` give each packed value's place among the spec's values, from 1, or 0. Their steps repeat."""
    np.savez_compressed(folder / RECIPE, *(np.diff(source.ravel(), prepend=0).astype(np.int32) for source in sources))


def write_weights(folder: Path, spec: ModelSpec, manifest: Any, path: Path) -> None:
    """The weights file of the artifact in `folder`, from its recipe."""
    values = np.concatenate([np.zeros(1, np.float32), *(spec.weights[key].ravel() for key in sorted(spec.weights))])
    with np.load(folder / RECIPE) as recipe, path.open("wb") as file:
        for index, weight in enumerate(manifest.weights):
            file.seek(weight["offset"])
            file.write(values[np.cumsum(recipe[f"arr_{index}"])].astype(weight["dtype"]).data)
    if artifact.describe_file(path) != manifest.files[artifact.WEIGHTS]:
        raise Error(
            f"The weights that were made for {folder} are not those that it was compiled with. Build the kit anew."
        )
