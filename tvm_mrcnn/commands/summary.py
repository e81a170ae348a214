"""What `compile` says about what it built."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Any

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.spec import ModelSpec

_NAMES_SHOWN = 5


def describe(spec: ModelSpec, manifest: Manifest, folder: Path) -> str:
    config, target, names = spec.config, manifest.target, spec.class_names
    megabytes = sum(file["size"] for file in manifest.files.values()) / 1e6
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    kernels = len({call["kernel"] for call in manifest.calls})
    rows = [
        ("Model", f"{_architecture(spec)}, from {_origin(spec)}"),
        ("Classes", f"{len(names)} ({shown}), numbered from {config.first_class_id}"),
        ("Pictures", f"any size, resized to {config.min_size} on the short side and at most {config.max_size}"),
        ("Anchors", f"anchor_sizes={json.dumps(config.anchor_sizes)} aspect_ratios={json.dumps(config.aspect_ratios)}"),
        ("Limits", " ".join(f"{name}={getattr(config, name)}" for name in _LIMITS)),
        ("Target", f"{target['name']}: {target['machine']}, {manifest.precision}, {_instructions(manifest)}"),
        ("Kernels", f"{kernels}, of which {manifest.tuned_kernels} tuned"),
        *_calibration(manifest),
        *(("Assumed", sentence) for sentence in spec.assumed),
        ("Next", f"tvm-mrcnn predict {shlex.quote(str(folder))} PICTURE --draw drawn"),
    ]
    if manifest.arrays:
        rows = [*_arrays(manifest.arrays), *(row for row in rows if row[0] in ("Target", "Kernels"))]
        rows.append(("Next", f"tvm_mrcnn.Module.load({str(folder)!r})(...)"))
    lines = [
        textwrap.fill(text, 120, initial_indent=f"  {label:9}", subsequent_indent=" " * 11, break_long_words=False)
        for label, text in rows
    ]
    return "\n".join([f"Built {folder} ({megabytes:.0f} MB)", *lines])


_LIMITS = ("rpn_pre_nms_top_n", "rpn_post_nms_top_n", "score_threshold", "nms_threshold", "max_detections")


def _arrays(arrays: dict[str, Any]) -> list[tuple[str, str]]:
    def shown(array: dict[str, Any]) -> str:
        sides = ", ".join("?" if side is None else str(side) for side in array["shape"])
        return f"{array['name']}: {array['dtype']} ({sides})"

    return [(side.title(), "; ".join(map(shown, arrays[side]))) for side in ("inputs", "outputs")]


def _origin(spec: ModelSpec) -> str:
    family = spec.source.get("family", "native")
    return f"its {family} graph" if spec.imported else f"a {family} checkpoint"


def _architecture(spec: ModelSpec) -> str:
    if spec.imported:
        return f"{'Mask' if 'mask.logits.weight' in spec.weights else 'Faster'} R-CNN on an imported backbone"
    layers = [key.removesuffix(".weight") for key in spec.weights if key.endswith(".weight")]
    depth = 2 + sum(name.startswith("stage") and name[:-1].endswith(".conv") for name in layers)
    deformable = sum(name.endswith(".offset") for name in layers)
    parts = [f"{'Mask' if 'mask.logits' in layers else 'Faster'} R-CNN on a {depth}-layer backbone with an FPN"]
    parts += [f"{deformable} deformable convolutions"] if deformable else []
    parts += ["deformable RoI pooling"] if any(name.endswith(".offset0") for name in layers) else []
    return ", ".join(parts)


def _calibration(manifest: Manifest) -> list[tuple[str, str]]:
    if (summary := manifest.source.get("calibration")) is None:
        return []
    rows = [
        (
            "Accuracy",
            f"against fp32 on {summary['held_out']} pictures set aside, {summary['agreement'] or 'not measured'}",
        )
    ]
    if manifest.precision == "int8":
        sensitive = ", ".join(summary["kept_float"]) or "none"
        rows.insert(
            0,
            ("Ranges", f"from {summary['pictures']} pictures; layers left in floating point as sensitive: {sensitive}"),
        )
    return rows


def _instructions(manifest: Manifest) -> str:
    if architectures := manifest.target.get("gpu_architectures"):
        newer = ", and PTX for newer GPUs" if manifest.target["ptx"] else ""
        return f"machine code for {', '.join(f'sm_{architecture}' for architecture in architectures)}{newer}"
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "asimd": "NEON"}
    return next((name for flag, name in names.items() if flag in manifest.target["cpu_features"]), "SSE")
