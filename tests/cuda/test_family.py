"""The rest of the family's parts on the CUDA stand-in. The CPU's builds are checked against the frameworks."""

import family_models
import pytest
from test_model import PICTURES, build

from tvm_mrcnn import Module, agreement, compile_model

SPECS = [family_models.hybrid_spec, family_models.point_rend_spec]
pytestmark = pytest.mark.full


def compared(driver, spec, precision, folder):
    wanted = Module.load(compile_model(spec, out=folder / "cpu"))(PICTURES)
    artifact = build(driver, spec, folder / "cuda", precision, real=precision == "fp16")
    return agreement.compare(driver.call("detect", artifact, PICTURES)[0], wanted, precision)


@pytest.mark.parametrize("spec", SPECS)
def test_same_answers_as_on_the_cpu(spec, driver, tmp_path):
    report = compared(driver, spec(), "fp32", tmp_path)
    assert report.ok and report.expected >= 10, report


@pytest.mark.parametrize("spec", SPECS)
def test_fp16_builds_and_finds_most_of_them(spec, driver, tmp_path):
    """Not the fp16 rule, which these random weights miss: a check that every part takes float16 maps."""
    report = compared(driver, spec(), "fp16", tmp_path)
    assert report.expected_matched > 0.75 * report.expected >= 10 and report.edge_error < 1.5, report
