"""The checks that need nothing but the artifact."""

from pathlib import Path

from tvm_mrcnn.agreement import RULES
from tvm_mrcnn.artifact import RECORD, Manifest, check_checksums, info
from tvm_mrcnn.commands.checks import Finding
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.record import Record
from tvm_mrcnn.system import host


def files(folder: Path) -> Finding:
    manifest = Manifest.read(folder)
    check_checksums(folder, manifest)
    return Finding(True, f"{', '.join(manifest.files)} have their checksums")


def machine(engine: Engine) -> Finding:
    """What loading has checked."""
    target = engine.manifest.target
    if host.cpu_features() is None:
        cpu = "its CPU does not list its features"
    else:
        cpu = f"its CPU has the {len(target['cpu_features'])} features that the code needs"
    gpu = "" if target["device"] == "cpu" else f"; GPU {engine.device} took the weights"
    return Finding(
        True, f"compiled for {info.target_name(engine.manifest)}; this machine is {target['machine']}, and {cpu}{gpu}"
    )


def built_in_image(engine: Engine) -> Finding:
    if engine.manifest.arrays:
        return Finding(True, "not run, since the artifact takes arrays")
    if RECORD not in engine.manifest.files:
        raise ArtifactError(f"{engine.folder} holds no recorded results to compare with. Recompile the model.")
    record = Record.read(engine.folder)
    report = record.compare(engine)
    source = "by a host build" if record.host_build else "at compile time"
    if report.ok and not report.expected and not report.found:
        weak = f" over {RULES[report.precision].min_score}" if report.precision != "fp32" else ""
        return Finding(True, f"runs, and has no detection{weak} to compare, as recorded {source}")
    masks = "" if report.mask_iou is None else f", mean mask IoU {report.mask_iou:.4f}"
    text = (
        f"{report.expected_matched} of the {report.expected} best detections recorded {source} are found again, and "
        f"{report.found_matched} of the {report.found} best here are in the record "
        f"(within {report.edge_error:.2g} px and {report.score_error:.2g} in score{masks})"
    )
    remedy = "" if report.ok else ". Do not use it here: recompile it, or compile it on this machine"
    return Finding(report.ok, text + remedy)
