"""The artifact folder and its manifest. docs/artifact-format.md describes both."""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import ArtifactError

FORMAT = "tvm_mrcnn artifact"
FORMAT_VERSION = 1
MANIFEST, LIBRARY, WEIGHTS, RECORD = "manifest.json", "model.so", "weights.bin", "record.npz"
ALIGNMENT = 64  # bytes; kernels assume it of every tensor and nothing checks it


@dataclass(frozen=True)
class Manifest:
    versions: dict[str, str]  # of tvm_mrcnn, tvm and tvm_ffi
    target: dict[str, Any]  # name, device ("cpu" or "cuda"), machine, cpu_features (as /proc/cpuinfo spells them)
    precision: str
    source: dict[str, Any]
    config: dict[str, Any]  # ModelConfig's fields
    channels: int  # of the input picture
    class_names: list[str]  # without the background, from config["first_class_id"] on
    has_masks: bool
    tuned_kernels: int
    files: dict[str, dict[str, Any]]  # name -> size, sha256
    weights: list[dict[str, Any]]  # name, dtype, shape, offset; in the order in which `main` takes them
    calls: list[dict[str, Any]]  # kernel, layer, stage, flops_per_row; in the order in which `main` runs them
    arrays: dict[str, Any] | None = None  # inputs, outputs and ranges, if `main` takes arrays and not a picture

    def require_detector(self, folder: Path) -> None:
        if self.arrays:
            raise ArtifactError(f"{folder} takes arrays, not pictures. Call it from Python: Module.load(path)(...).")

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            near = [*folder.parent.glob(MANIFEST)] if folder.is_file() else sorted(folder.glob(f"[!.]*/{MANIFEST}"))
            hint = f", such as {near[0].parent}" if near else ""
            raise ArtifactError(f"{folder} {cause}. Give the folder that `compile -o` wrote{hint}.")
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            if content["format"] != FORMAT:
                raise ValueError("it describes something else")
            if content["format_version"] > FORMAT_VERSION:
                raise ArtifactError(
                    f"{folder} has format version {content['format_version']}, and this tvm_mrcnn reads up to "
                    f"{FORMAT_VERSION}. Upgrade tvm_mrcnn, or compile the model with this version."
                )
            content.setdefault("arrays", None)
            return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})
        except (ValueError, KeyError, TypeError) as error:
            raise ArtifactError(f"{path} is damaged ({error!r}). Copy the artifact again, or recompile it.") from None


def describe_file(path: Path) -> dict[str, Any]:
    """The entry of `Manifest.files` for a file."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return {"size": path.stat().st_size, "sha256": digest.hexdigest()}


def check_checksums(folder: Path, manifest: Manifest) -> None:
    """Raise unless every file is as it was written. This reads all the weights, which loading does not."""
    remedy = "Copy the artifact again, or recompile it."
    try:
        entries = {name: manifest.files[name] for name in (LIBRARY, WEIGHTS, *manifest.files)}
        wanted = {name: (entry["size"], entry["sha256"]) for name, entry in entries.items()}
        if any(Path(name).name != name for name in wanted):
            raise ValueError("it names a file outside the folder")
    except (KeyError, TypeError, ValueError) as error:
        raise ArtifactError(f"{folder / MANIFEST} is damaged ({error!r}). {remedy}") from None
    for name, (size, sha256) in wanted.items():
        if not (path := folder / name).is_file():
            raise ArtifactError(f"{path} is missing. {remedy}")
        if path.stat().st_size != size:
            raise ArtifactError(f"{path} has {path.stat().st_size} bytes, and should have {size}. {remedy}")
        if describe_file(path)["sha256"] != sha256:
            raise ArtifactError(f"{path} is damaged: its checksum differs from the manifest's. {remedy}")


def check_replaceable(folder: Path) -> None:
    """Raise unless `folder` is absent, empty, or an artifact with nothing else in it."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ArtifactError(f"{folder} is a file. Give -o a new folder, or an artifact to replace.")
    names = {path.name for path in folder.iterdir()}
    if not names:
        return
    try:
        content = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        own = {MANIFEST, *content["files"]} if content["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise ArtifactError(f"{folder} is not empty and not an artifact, so it is left alone. Give -o a new folder.")
    if foreign := sorted(names - own):
        raise ArtifactError(
            f"{folder} holds files that are not the artifact's ({', '.join(foreign[:5])}), so it is left alone. "
            "Move them out, or give -o a new folder."
        )


@contextlib.contextmanager
def replacing(folder: Path, check: Callable[[Path], None] = check_replaceable) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, whole, if the block ends without an error."""
    folder = folder.resolve()
    check(folder)
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise ArtifactError(f"Cannot write in {folder.parent} ({error.strerror}). Give -o another folder.") from None
    try:
        yield staging
        check(folder)
        if folder.exists():
            _exchange(staging, folder)
        else:
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders, in one step where the file system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 and renameat2(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), rename_exchange) == 0:
        return
    aside = first.with_suffix(".old")
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
