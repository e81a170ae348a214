"""Weights that have a name instead of a path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import CheckpointError

DEMO = Path(__file__).resolve().parents[1] / "demo" / "person.safetensors"

# torchvision's name for the weights, and the BatchNorm epsilon that its builder gives them.
COCO = {"coco": ("MaskRCNN_ResNet50_FPN_Weights", 0.0), "coco-v2": ("MaskRCNN_ResNet50_FPN_V2_Weights", 1e-5)}


def coco_state(name: str) -> tuple[Mapping[str, Any], float]:
    """The weights, from PyTorch's cache or else downloaded into it, and their epsilon."""
    import torch  # seconds that no other checkpoint should pay
    from torchvision.models import detection

    enum, eps = COCO[name]
    weights = getattr(detection, enum).COCO_V1
    cached = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rpartition("/")[2]
    try:
        return weights.get_state_dict(progress=True, check_hash=True, weights_only=True, map_location="cpu"), eps
    except Exception as error:  # urllib, the hash check and torch.load share no base class
        if cached.exists():
            raise CheckpointError(f"{cached} is damaged. Delete it, and it will be downloaded again.") from error
        raise CheckpointError(
            f"The {name} weights cannot be downloaded ({error}). Fetch {weights.url} on another machine and put it "
            f"at {cached}."
        ) from error
