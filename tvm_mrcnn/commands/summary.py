"""What `compile` says about what it built."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Any

from tvm_mrcnn import targets
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler.build import Model
from tvm_mrcnn.quantization.reduction import precisions
from tvm_mrcnn.spec import ModelSpec
from tvm_mrcnn.system.terminal import printable

_NAMES_SHOWN = 5


def describe(spec: Model, manifest: Manifest, folder: Path) -> str:
    target, megabytes = manifest.target, sum(file["size"] for file in manifest.files.values()) / 1e6
    kernels = len({call["kernel"] for call in manifest.calls})
    build = [
        ("Target", f"{target['name']}: {target['machine']}, {manifest.precision}, {_instructions(manifest)}"),
        ("Kernels", f"{kernels}, of which {manifest.tuned_kernels} tuned"),
    ]
    if manifest.precision == "fp32" and "int16" in precisions(targets.resolve(target["name"])):
        build.append(("Faster", "--precision int16 is faster on this target, and needs no calibration"))
    if isinstance(spec, ModelSpec):
        rows = [*_model(spec), *build, *_calibration(manifest), *(("Assumed", sentence) for sentence in spec.assumed)]
        command = f"tvm-mrcnn predict {shlex.quote(str(folder))} IMAGE --draw drawn"
    else:
        rows, command = [*_arrays(manifest.arrays or {}), *build], f"tvm_mrcnn.Module.load({str(folder)!r})(...)"
    lines = [
        textwrap.fill(
            printable(text), 120, initial_indent=f"  {label:9}", subsequent_indent=" " * 11, break_long_words=False
        )
        for label, text in rows
    ]
    return "\n".join([printable(f"Built {folder} ({megabytes:.0f} MB)"), *lines, printable(f"  {'Next':9}{command}")])


def _model(spec: ModelSpec) -> list[tuple[str, str]]:
    config, names, family = spec.config, spec.class_names, spec.source.get("family", "native")
    origin = f"its {family} graph" if spec.imported_backbone else f"a {family} checkpoint"
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    size = (
        f"by {config.scale:g}"
        if config.scale
        else f"to {config.min_size} on the short side and at most {config.max_size}"
    )
    return [
        ("Model", f"{spec.detector.summary}, from {origin}"),
        ("Classes", f"{len(names)} ({shown}), numbered from {config.first_class_id}"),
        ("Images", f"any size, resized {size}"),
        ("Anchors", f"anchor_sizes={json.dumps(config.anchor_sizes)} aspect_ratios={json.dumps(config.aspect_ratios)}"),
        ("Limits", " ".join(f"{name}={getattr(config, name)}" for name in _LIMITS)),
    ]


_LIMITS = ("rpn_pre_nms_top_n", "rpn_post_nms_top_n", "score_threshold", "nms_threshold", "max_detections")


def _arrays(arrays: dict[str, Any]) -> list[tuple[str, str]]:
    def shown(array: dict[str, Any]) -> str:
        sides = ", ".join("?" if side is None else str(side) for side in array["shape"])
        return f"{array['name']}: {array['dtype']} ({sides})"

    return [(side.title(), "; ".join(map(shown, arrays[side]))) for side in ("inputs", "outputs")]


def _calibration(manifest: Manifest) -> list[tuple[str, str]]:
    if (summary := manifest.source.get("calibration")) is None:
        return []
    rows = [
        (
            "Accuracy",
            f"against fp32 on {summary['held_out']} images set aside, {summary['agreement'] or 'not measured'}",
        )
    ]
    if manifest.precision == "int8":
        sensitive = ", ".join(summary["kept_float"]) or "none"
        rows.insert(
            0,
            ("Ranges", f"from {summary['pictures']} images; layers left in floating point as sensitive: {sensitive}"),
        )
    return rows


def _instructions(manifest: Manifest) -> str:
    if architectures := manifest.target.get("gpu_architectures"):
        newer = ", and PTX for newer GPUs" if manifest.target["ptx"] else ""
        return f"machine code for {', '.join(f'sm_{architecture}' for architecture in architectures)}{newer}"
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "asimd": "NEON"}
    return next((name for flag, name in names.items() if flag in manifest.target["cpu_features"]), "SSE")
