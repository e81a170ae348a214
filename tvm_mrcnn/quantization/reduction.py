"""Building at a reduced precision. With photos, a float32 build for this machine comes first, as the yardstick."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm_mrcnn import agreement, targets
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.ops.coding import BFLOAT16
from tvm_mrcnn.quantization import calibration, sensitivity
from tvm_mrcnn.quantization.policy import Reduced, without_photos
from tvm_mrcnn.runtime import Detections, Module
from tvm_mrcnn.schedules.llvm.dot import instruction_for
from tvm_mrcnn.spec import ModelSpec

_DTYPES = {"int16": "int16", "bf16": BFLOAT16, "int8": "uint8"}
Build = Callable[[targets.Target, str, Path, Reduced | None], Manifest]


def precisions(target: targets.Target) -> list[str]:
    """Those that the target has faster kernels for than float32, after fp32 itself."""
    if target.device == "cuda":
        return ["fp32", "fp16"]
    return ["fp32", *(name for name, dtype in _DTYPES.items() if instruction_for(dtype, target))]


def _runnable_here(precision: str) -> targets.Target | None:
    """A target with kernels of this precision that this machine can run, however slowly."""
    host = targets.resolve("llvm")
    options = [host, targets.resolve("x86-64-v3")] if "avx512f" in host.cpu_features else [host]
    return next((target for target in options if precision in precisions(target)), None)


def check_calibration(precision: str, folder: Path | None) -> None:
    if precision == "int8" and folder is None:
        raise InputError("--precision int8 needs --calibrate DIR: a folder of photos like those the model will see.")
    if precision not in _DTYPES and folder is not None:
        raise InputError(f"--calibrate serves --precision int16, bf16 and int8, not {precision}. Leave it out.")


def plan_for_arrays(precision: str, folder: Path | None) -> Reduced | None:
    """A graph of arrays has no photos, and its results are float32."""
    if precision not in ("fp32", "int16"):
        raise InputError(
            f"A graph of arrays cannot be compiled at {precision}. Use --precision fp32, or int16 on a CPU."
        )
    if folder is not None:
        raise InputError("--calibrate takes photos, and so serves only detectors. Leave it out.")
    return without_photos(precision, ())


class Reduction:
    """The steps before and after the build itself. At any other precision they do nothing."""

    def __init__(self, spec: ModelSpec, precision: str, folder: Path | None, notice: Callable[[str], None]) -> None:
        check_calibration(precision, folder)
        self._precision, self._notice, self._spec = precision, notice, spec
        self._photos = None if folder is None else calibration.find_photos(folder, spec.config, notice)
        self._expected: list[Detections] = []
        self.plan = without_photos(precision, spec.detector.backbone.sections)  # at int8, `calibrate` replaces it

    def calibrate(self, build: Build, beside: Path, progress: Callable[[str], None]) -> None:
        if self.plan and self.plan.float_parts:
            progress(f"Keeping {', '.join(self.plan.float_parts)} in float32: deformable layers amplify rounding noise")
        if self._photos is None:
            return
        with tempfile.TemporaryDirectory(dir=beside) as scratch:  # /tmp is often too small for weights
            progress("Building at fp32 for this machine, as the yardstick")
            yardstick = Path(scratch, "fp32")
            build(targets.resolve("llvm"), "fp32", yardstick, None)
            if self._precision == "int8":
                progress(f"Calibrating on {len(self._photos.calibration)} images")
                self.plan = self._int8_plan(self._photos.calibration, yardstick, build, progress)
            self._expected = self._detect(yardstick)

    def _int8_plan(
        self, pictures: list[Path], yardstick: Path, build: Build, progress: Callable[[str], None]
    ) -> Reduced:
        statistics = calibration.measure(yardstick, pictures)
        if (here := _runnable_here("int8")) is None:
            return Reduced(statistics)

        def trial(plan: Reduced) -> Path:
            kept = f" with {', '.join(plan.float_parts)} in float32" if plan.float_parts else ""
            progress(f"Measuring the rounding noise of a trial build{kept}")
            shutil.rmtree(folder := yardstick.with_name("trial"), ignore_errors=True)
            build(here, "int8", folder, plan)
            return folder

        return sensitivity.quiet_plan(statistics, sensitivity.float_parts(self._spec), pictures, yardstick, trial)

    def with_agreement(
        self, manifest: Manifest, folder: Path, build: Build, progress: Callable[[str], None]
    ) -> Manifest:
        """`manifest`, with what the artifact in `folder` loses against fp32 on the images that were set aside."""
        if self._photos is None or self.plan is None:
            return manifest
        progress(f"Comparing with fp32 on the {len(self._photos.held_out)} images set aside")
        summary: dict[str, Any] = {
            "folder": str(self._photos.folder.resolve()),
            "pictures": len(self._photos.calibration),
            "held_out": len(self._photos.held_out),
            "kept_float": [*self.plan.float_parts, *sorted(self.plan.kept_float)],
            "agreement": None,
        }
        if (found := self._detect_here(folder, build)) is None:
            self._notice(f"This machine cannot run {self._precision} kernels, so the agreement with fp32 is not known.")
        else:
            report = agreement.compare(found, self._expected, self._precision)
            summary["agreement"] = str(report)
            if not report.expected:
                self._notice("At fp32 the model is sure of nothing in the images set aside, so they show no loss.")
            elif not report.ok:
                self._notice(f"The agreement with fp32 is poor: {report}. Check it with `evaluate`, or keep to fp32.")
        manifest = dataclasses.replace(manifest, source={**manifest.source, "calibration": summary})
        manifest.write(folder)
        return manifest

    def host_precision(self) -> str:
        """The nearest to this build's that this machine can run."""
        return self._precision if self._precision in precisions(targets.resolve("llvm")) else "fp32"

    def _detect_here(self, folder: Path, build: Build) -> list[Detections] | None:
        try:
            return self._detect(folder)
        except ArtifactError:
            if (here := _runnable_here(self._precision)) is None:
                return None
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            build(here, self._precision, Path(scratch, "host"), self.plan)
            return self._detect(Path(scratch, "host"))

    def _detect(self, artifact: Path) -> list[Detections]:
        assert self._photos is not None
        with Module.load(artifact) as module:
            return [module(path) for path in self._photos.held_out]
