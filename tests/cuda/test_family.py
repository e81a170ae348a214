"""The rest of the family's parts on the CUDA stand-in. The CPU's builds are checked against the frameworks."""

import family_models
import pytest
from test_model import PICTURES, build

from tvm_mrcnn import Module, agreement, compile_model


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("spec", [family_models.hybrid_spec, family_models.point_rend_spec])
def test_same_answers_as_on_the_cpu(spec, precision, driver, tmp_path):
    wanted = Module.load(compile_model(spec := spec(), out=tmp_path / "cpu"))(PICTURES)
    artifact = build(driver, spec, tmp_path / "cuda", precision, real=precision == "fp16")
    report = agreement.compare(driver.call("detect", artifact, PICTURES)[0], wanted, precision)
    assert report.ok and report.expected >= 10, report
