"""scripts/gpu_check.py on the stand-in, with torchvision on the CPU. The times that it prints mean nothing here."""

import json
import runpy
from pathlib import Path
from unittest import mock

import pytest

from tvm_mrcnn.compiler import recording

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "gpu_check.py"


@pytest.mark.full
def test_a_small_kit(driver, nvcc, tmp_path):
    kit, results = tmp_path / "kit", tmp_path / "results.json"
    with (
        driver.beside_torch.twins(real=False),
        mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest),
    ):
        assert runpy.run_path(SCRIPT)["main"](["build", str(kit), "--target", "cuda:sm_75", "--small"]) == 0
    assert not [*kit.rglob("weights.bin")]
    arguments = ["run", str(kit), "--torch-device", "cpu", "--seconds", "0", "--json", str(results)]
    status, output = driver.beside_torch.call("script", str(SCRIPT), arguments)
    rows = json.loads(results.read_text())["rows"]
    judged = {row["name"]: row["ok"] for row in rows if "ok" in row}
    assert [ok for name, ok in judged.items() if name.endswith("answers")] == [True] * 8, output
    assert status == 1 and not judged["r50 fp16 speed"]  # an emulated GPU is slower than any CPU
