"""An artifact's manifest, and the checksums that it lists."""

import dataclasses
import hashlib
import json
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import ArtifactError

FORMAT = "tvm_mrcnn artifact"
FORMAT_VERSION = 2
MANIFEST, LIBRARY, WEIGHTS, RECORD = "manifest.json", "model.so", "weights.bin", "record.npz"
ALIGNMENT = 64  # bytes; kernels assume it of every tensor and nothing checks it
MASK_OUTPUTS = ("probabilities", "windows", "bits")
REMEDY = "Copy the artifact again, or recompile it."
_MOST_BYTES, _MOST_DEPTH = 64 << 20, 32


@dataclass(frozen=True)
class Manifest:
    versions: dict[str, str]  # of tvm_mrcnn, tvm and tvm_ffi
    target: dict[str, Any]  # name, device ("cpu" or "cuda"), machine, cpu_features (as /proc/cpuinfo spells them)
    precision: str
    source: dict[str, Any]
    config: dict[str, Any]  # ModelConfig's fields
    channels: int  # of the input image
    class_names: list[str]  # without the background, from config["first_class_id"] on
    has_masks: bool
    tuned_kernels: int
    files: dict[str, dict[str, Any]]  # name -> size, sha256
    weights: list[dict[str, Any]]  # name, dtype, shape, offset; in the order in which `main` takes them
    calls: list[dict[str, Any]]  # kernel, layer, stage, flops_per_row; in the order in which `main` runs them
    arrays: dict[str, Any] | None = None  # inputs, outputs and ranges, if `main` takes arrays and not an image
    # The names of what a detector's `main` takes before the workspace, and of what it returns. Format 1 has neither.
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()

    def __post_init__(self) -> None:
        inputs = ("picture", "score_threshold", "max_detections")
        outputs = ("boxes", "scores", "class_ids", *(MASK_OUTPUTS if self.has_masks else ()))
        object.__setattr__(self, "inputs", list(self.inputs or (() if self.arrays else inputs)))
        object.__setattr__(self, "outputs", list(self.outputs or (() if self.arrays else outputs)))

    @property
    def pixel_type(self) -> str:
        return self.config.get("pixel_type", "uint8")

    def require_detector(self, folder: Path) -> None:
        if self.arrays:
            raise ArtifactError(f"{folder} takes arrays, not images. Call it from Python: Module.load(path)(...).")

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        # A path that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes for them.
        text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
        (folder / MANIFEST).write_text(text, encoding="utf-8", errors="backslashreplace")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            near = [*folder.parent.glob(MANIFEST)] if folder.is_file() else sorted(folder.glob(f"[!.]*/{MANIFEST}"))
            hint = f", such as {near[0].parent}" if near else ""
            raise ArtifactError(f"{folder} {cause}. Give the folder that `compile -o` wrote{hint}.")
        try:
            content = read_json(folder / MANIFEST)
            if content.get("format") != FORMAT:
                raise ValueError("it describes something else")
            if content["format_version"] > FORMAT_VERSION:
                raise ArtifactError(
                    f"{folder} has format version {content['format_version']}, and this tvm_mrcnn reads up to "
                    f"{FORMAT_VERSION}. Upgrade tvm_mrcnn, or compile the model with this version."
                )
            if content["format_version"] == 1:
                content = {"arrays": None, **content, "inputs": [], "outputs": []}
            for field in dataclasses.fields(cls):
                kind: Any = dict | None if field.name == "arrays" else typing.get_origin(field.type) or field.type
                if not isinstance(content[field.name], kind):
                    raise ValueError(f"{field.name} has the wrong type")
            return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})
        except KeyError as error:
            raise damaged(folder, f"it lacks {error}") from None
        except (ValueError, TypeError) as error:
            raise damaged(folder, error) from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object of bounded size and depth, or ValueError."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level = [content]
    for _ in range(_MOST_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for group in groups for item in group]
    if level or not isinstance(content, dict):
        raise ValueError("it is nested too deeply" if level else "it describes something else")
    return content


def damaged(folder: Path, cause: object) -> ArtifactError:
    return ArtifactError(f"{folder / MANIFEST} is damaged ({cause}). {REMEDY}")


def describe_file(path: Path) -> dict[str, Any]:
    """The entry of `Manifest.files` for a file."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return {"size": path.stat().st_size, "sha256": digest.hexdigest()}


def check_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise ArtifactError(f"{path} is missing. {REMEDY}")
    if path.stat().st_size != size:
        raise ArtifactError(f"{path} has {path.stat().st_size} bytes, and should have {size}. {REMEDY}")


def check_checksums(folder: Path, manifest: Manifest) -> None:
    """Raise unless every file is as it was written. This reads all the weights, which loading does not."""
    try:
        entries = {name: manifest.files[name] for name in (LIBRARY, WEIGHTS, *manifest.files)}
        wanted = {name: (entry["size"], entry["sha256"]) for name, entry in entries.items()}
        if any(Path(name).name != name for name in wanted):
            raise ValueError("it names a file outside the folder")
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder, repr(error)) from None
    for name, (size, sha256) in wanted.items():
        check_size(path := folder / name, size)
        if describe_file(path)["sha256"] != sha256:
            raise ArtifactError(f"{path} is damaged: its checksum differs from the manifest's. {REMEDY}")
