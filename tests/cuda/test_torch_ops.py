"""The operators' own tests, with the CUDA kernels in place of the CPU's, forwards and backwards."""

from pathlib import Path

import pytest
from operator_cases import RECORDED

OPERATORS = Path(__file__).resolve().parents[1] / "operators"


def passes(driver, tmp_path, monkeypatch, tests, arguments):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # these kernels hold no machine code
    status, output, launches, on_current_stream = driver.beside_torch.call("with_torch_ops", tests, arguments)
    assert status == 0, output
    assert launches > 0 and on_current_stream
    return output


@pytest.mark.shared
@pytest.mark.parametrize("operator", ["roi_align", "deform_roi_pool", pytest.param("dcn", marks=pytest.mark.full)])
def test_mmcvs_recorded_outputs_and_gradients(driver, shared, tmp_path, monkeypatch, operator):
    cases = [f"test_output_and_gradients[{operator}/{path.stem}]" for path in RECORDED if path.parent.name == operator]
    tests = [f"{OPERATORS / 'test_recorded.py'}::{case}" for case in cases]
    assert f"{len(cases)} passed" in passes(driver, tmp_path, monkeypatch, tests, ["-m", "shared"])
