"""From a checkpoint to an artifact."""

import dataclasses
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tvm_mrcnn
from tvm_mrcnn import artifact, checkpoints, importers, targets
from tvm_mrcnn.compiler import cuda_compilers, export, logs, pipeline, recording
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.config import ModelConfig
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.model import detector
from tvm_mrcnn.quantization.policy import Reduced
from tvm_mrcnn.quantization.reduction import Reduction, plan_for_arrays, precisions
from tvm_mrcnn.spec import ModelSpec

if TYPE_CHECKING:
    import torch

DEFAULT_OUT = "artifacts/model"
PathLike = str | os.PathLike[str]
Progress = Callable[[str], None]
Model = ModelSpec | importers.ArrayGraph  # a detector, or a plain graph


def compile_model(
    model: "PathLike | ModelSpec | torch.nn.Module | torch.export.ExportedProgram" = "demo",
    target: str = "llvm",
    out: PathLike = DEFAULT_OUT,
    *,
    config: PathLike | None = None,
    precision: str = "fp32",
    calibrate: PathLike | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | PathLike | None = None,
    weights_key: str | None = None,
    tuning_logs: PathLike | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    backbone: "torch.nn.Module | None" = None,
) -> Path:
    """Compile a model into the folder `out`, which `Module.load` opens, and return that folder.

    `model` is a checkpoint's path, "demo", "coco" or "coco-v2". The other arguments are those of the `compile`
    command, with `settings` for `--set`. Doubts about the checkpoint are raised as warnings.

    `model` can also be an ONNX file's path, a live torchvision MaskRCNN or FasterRCNN, or any other module together
    with `example_inputs` and, as `torch.export` takes it, `dynamic_shapes`. docs/importing.md has the details.

    `backbone` takes the place of a checkpoint's backbone and neck. It gets the normalised, padded batch, and returns
    the pyramid's levels, finest first, as a sequence or a dict.
    """
    resolved = check_request(target, precision, Path(out))
    records = logs.load(resolved, None if tuning_logs is None else Path(tuning_logs), warnings.warn)
    spec = load_spec(
        model, config, min_size, max_size, settings, class_names, example_inputs, dynamic_shapes, weights_key, backbone
    )
    for doubt in (*doubts(spec), *resolved.assumed):
        warnings.warn(doubt, stacklevel=2)
    photos = None if calibrate is None else Path(calibrate)
    build_artifact(spec, resolved, precision, Path(out), records=records, calibrate=photos)
    return Path(out)


def doubts(spec: Model) -> tuple[str, ...]:
    return spec.warnings if isinstance(spec, ModelSpec) else ()


def check_request(target: str, precision: str, out: Path) -> targets.Target:
    """Raise what can be raised before any long step."""
    resolved = check_target(target, precision)
    artifact.check_replaceable(out)
    return resolved


def check_target(target: str, precision: str) -> targets.Target:
    resolved = targets.resolve(target)
    if precision not in (faster := precisions(resolved)):
        raise InputError(f"The target {target} cannot speed up {precision}. Use --precision {' or '.join(faster)}.")
    if resolved.device == "cuda":
        cuda_compilers.find(resolved, precision)
    export.find_linker(resolved)
    return resolved


def load_spec(
    model: Any,
    config: PathLike | None,
    min_size: int | None,
    max_size: int | None,
    settings: Mapping[str, Any] | None,
    class_names: Sequence[str] | PathLike | None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    weights_key: str | None = None,
    backbone: Any = None,
) -> Model:
    sizes = {"min_size": min_size, "max_size": max_size}
    overrides = {**(settings or {}), **{name: value for name, value in sizes.items() if value is not None}}
    if backbone is not None and (isinstance(model, ModelSpec) or importers.holds_graph(model)):
        raise InputError("backbone goes with a checkpoint's path. A live model or an ONNX file holds its own.")
    if isinstance(model, ModelSpec):
        return dataclasses.replace(model, config=model.config.replace(overrides))
    names = Path(class_names) if isinstance(class_names, str | os.PathLike) else class_names
    if importers.holds_graph(model):
        if config is not None:
            raise InputError(f"A graph holds its own settings, so {config} cannot apply. Use --set instead.")
        if weights_key is not None:
            raise InputError("A graph has one set of weights. Leave out --weights-key.")
        return importers.load(model, overrides, names, example_inputs, dynamic_shapes)
    weights = model if isinstance(model, str) else Path(model)
    config_file = None if config is None else Path(config)
    load = functools.partial(checkpoints.load, weights, config_file, overrides, names, weights_key)
    return load() if backbone is None else importers.with_backbone(backbone, load)


def build_artifact(
    spec: Model,
    target: targets.Target,
    precision: str,
    out: Path,
    progress: Progress = lambda step: None,
    extra_outputs: Sequence[str] = (),
    records: Sequence[logs.Measurement] = (),
    notice: logs.Notice = warnings.warn,
    calibrate: Path | None = None,
) -> artifact.Manifest:
    if not isinstance(spec, ModelSpec):
        plan = plan_for_arrays(precision, calibrate)
        with artifact.replacing(out) as folder:
            return _write(spec, target, precision, folder, plan, progress, (), records, notice)
    host, reduction = targets.resolve("llvm"), Reduction(spec, precision, calibrate, notice)
    side_build = functools.partial(_write, spec)

    def for_host(folder: Path) -> None:
        same = reduction.host_precision()
        written = side_build(host, same, folder, reduction.plan if same == precision else None)
        recording.add_record(folder, written, for_host, lambda step: None)

    with artifact.replacing(out) as folder:
        for sentence in target.assumed:
            progress(sentence)
        reduction.calibrate(side_build, folder, progress)
        manifest = _write(spec, target, precision, folder, reduction.plan, progress, extra_outputs, records, notice)
        manifest = reduction.with_agreement(manifest, folder, side_build, progress)
        return manifest if extra_outputs else recording.add_record(folder, manifest, for_host, progress)


def _write(
    spec: Model,
    target: targets.Target,
    precision: str,
    folder: Path,
    reduced: Reduced | None,
    progress: Progress = lambda step: None,
    extra_outputs: Sequence[str] = (),
    records: Sequence[logs.Measurement] = (),
    notice: logs.Notice = warnings.warn,
) -> artifact.Manifest:
    """The library, the weights and the manifest."""
    folder.mkdir(exist_ok=True)
    progress("Scheduling kernels and packing weights")
    dispatcher = Dispatcher(target, precision, records)
    if isinstance(spec, ModelSpec):
        program = detector.build(spec, dispatcher, extra_outputs, reduced)
        config, names, inputs, outputs = spec.config, spec.class_names, program.inputs, program.outputs
    else:
        program, config, names, inputs, outputs = spec.program(dispatcher, reduced), ModelConfig(), (), [], []
    for text in dispatcher.notices:
        notice(text)
    progress(f"Generating code for {len({call['kernel'] for call in program.calls})} kernels")
    executable = pipeline.executable(program, target)
    progress(("Compiling for the GPU, linking" if target.device == "cuda" else "Linking") + " and writing the artifact")
    export.write_library(executable.module, folder / artifact.LIBRARY, target, executable.objects)
    weights = export.write_weights(program.weights, folder / artifact.WEIGHTS)
    manifest = artifact.Manifest(
        versions={
            "tvm_mrcnn": tvm_mrcnn.__version__,
            "tvm": importlib.metadata.version("apache-tvm"),
            "tvm_ffi": importlib.metadata.version("apache-tvm-ffi"),
        },
        target=export.describe_target(target),
        precision=precision,
        source=dict(spec.source),
        config=dataclasses.asdict(config),
        channels=len(config.pixel_mean),
        class_names=list(names),
        has_masks=isinstance(spec, ModelSpec) and spec.detector.has_masks,
        tuned_kernels=dispatcher.tuned_kernels,
        files={name: artifact.describe_file(folder / name) for name in (artifact.LIBRARY, artifact.WEIGHTS)},
        weights=weights,
        calls=program.calls,
        arrays=program.arrays,
        inputs=inputs,
        outputs=outputs,
    )
    manifest.write(folder)
    return manifest
