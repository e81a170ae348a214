"""The kit's models. Their weights do not travel: each machine makes them, and a recipe says how they are packed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import tvm_mrcnn
from tvm_mrcnn import artifact, checkpoints
from tvm_mrcnn.errors import Error
from tvm_mrcnn.spec import ModelSpec

PRECISIONS = ("fp32", "fp16")
RECIPE = "recipe.npz"
_SPREADS = {"bbox_pred": 0.4, "cls_score": 2.0, "mask_fcn_logits": 3.0}  # of a layer's output; 1 for the others


def pictures() -> list[np.ndarray]:
    """The first is 640 x 480, which R50 resizes to 1066 x 800."""
    with Image.open(Path(tvm_mrcnn.__file__).with_name("demo") / "sample.jpg") as image:
        return [np.array(image.convert("RGB").resize(size)) for size in ((640, 480), (375, 501))]


def as_tensor(picture: np.ndarray, device: str = "cpu") -> torch.Tensor:
    return torch.from_numpy(picture).to(device).permute(2, 0, 1) / 255


@torch.no_grad()
def r50(settings: Mapping[str, int], scales: dict[str, float]) -> tuple[MaskRCNN, ModelSpec]:
    """R50-FPN from a seed. Empty `scales` are filled, so that each layer's output has a spread as after training."""
    names = {"rpn_post_nms_top_n": "rpn_post_nms_top_n_test", "max_detections": "box_detections_per_img"}
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    model = MaskRCNN(backbone, 91, **{names.get(key, key): value for key, value in settings.items()}).eval()
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)}

    def seed() -> None:
        random = np.random.RandomState(0)  # the one generator whose numbers NumPy never changes
        for name, layer in layers.items():
            values = random.standard_normal(layer.weight.shape) * scales.get(name, 1.0)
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
        model([as_tensor(pictures()[0])])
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
