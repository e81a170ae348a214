"""Weights that have a name instead of a path, and torchvision's published files under any name."""

import hashlib
import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path

from tvm_mrcnn.errors import CheckpointError

DEMO = Path(__file__).resolve().parents[1] / "demo" / "person.safetensors"

# A file's name ends in the start of its SHA-256.
COCO = {"coco": "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth", "coco-v2": "maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth"}
# The BatchNorm epsilon that torchvision's builder gives each. All else is at its defaults.
EPSILONS = {
    COCO["coco"]: 0.0,
    COCO["coco-v2"]: 1e-5,
    "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth": 0.0,
    "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth": 1e-5,
    "keypointrcnn_resnet50_fpn_coco-fc266e95.pth": 0.0,
    "keypointrcnn_resnet50_fpn_coco-9f466800.pth": 1e-5,
}
_SERVER = "https://download.pytorch.org/models"
_PATIENCE = 60  # seconds of silence from the server


def recognised(path: Path) -> str | None:
    """The name under which torchvision publishes this very file."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return next((name for name in EPSILONS if name.endswith(f"-{digest.hexdigest()[:8]}.pth")), None)


def located(weights: str | Path) -> Path:
    """The file that `--weights` stands for. torchvision's are kept in PyTorch's cache, and downloaded on first use."""
    if not isinstance(weights, str) or weights not in COCO:
        return DEMO if weights == "demo" else Path(weights)
    path = _hub_folder() / "checkpoints" / COCO[weights]
    if not path.exists():
        url = f"{_SERVER}/{path.name}"
        try:
            _download(url, path)
        except (OSError, http.client.HTTPException) as error:
            raise CheckpointError(
                f"The {weights} weights cannot be downloaded ({error}). Fetch {url} on another machine and put it "
                f"at {path}."
            ) from error
    return path


def _hub_folder() -> Path:
    if torch := sys.modules.get("torch"):  # the program may have moved it
        return Path(torch.hub.get_dir())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("TORCH_HOME") or cache / "torch").expanduser() / "hub"


def _download(url: str, path: Path) -> None:
    from rich import console, progress

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        with urllib.request.urlopen(url, timeout=_PATIENCE) as answer, staged.open("wb") as file:
            shown = {"description": f"Downloading {path.name}", "console": console.Console(stderr=True)}
            with progress.wrap_file(answer, answer.length or 0, **shown) as source:  # type: ignore[arg-type]
                shutil.copyfileobj(source, file)
        if recognised(staged) != path.name:
            raise OSError("what arrived has another checksum")
        staged.replace(path)
