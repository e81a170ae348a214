"""The stand-in itself: faults that are planted in a kernel's source must show."""

import re

import numpy as np
import pytest

from tvm_mrcnn import targets
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.schedules import backend_for

ROWS = 45


def product(driver, dtype, edit, gpu=75):
    """Whether a matrix product is right after an edit of its source."""
    op, rng = Conv(224, 64, dtype=dtype, float32_output=True), np.random.default_rng(0)
    cuda = backend_for(target := targets.resolve(f"cuda:sm_{gpu}"))
    kernel = cuda.build(op, cuda.default_knobs(op, ROWS, target), target)
    x, weight = rng.integers(-3, 4, (ROWS, 224)).astype(dtype), rng.integers(-3, 4, (64, 224, 1, 1))
    arguments = [x, *kernel.pack(weight, np.zeros(64)), 1, 1, ROWS, np.zeros((ROWS, 64), "f4")]
    library = driver.library({"product": kernel.func}, edit=edit)
    ((*_, got),) = driver.call("kernels", library, [("product", arguments)], gpus=gpu)
    return np.array_equal(got, x.astype(float) @ weight[:, :, 0, 0].T)


def replacing(pattern, new, occurrence=0):
    def edit(source):
        found = [*re.finditer(pattern, source)][occurrence]
        return source[: found.start()] + found.expand(new) + source[found.end() :]

    return edit


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.slow
def test_a_removed_barrier_gives_a_wrong_result(driver, dtype):
    assert product(driver, dtype, lambda source: source)
    for barrier in (0, 1):
        assert not product(driver, dtype, replacing(r"__syncthreads\(\);", "", barrier))


PIPELINE_FAULTS = {
    "a wait that leaves one group too many": (r"ptx_wait<2>", "ptx_wait<3>", 1),
    "no barrier in the loop": (r"__syncthreads\(\);", "", 1),
    "a copy into the stage that is being read": (r"= spare_ptr\[0\]", "= now_ptr[0]", 0),
}


@pytest.mark.parametrize("fault", PIPELINE_FAULTS)
@pytest.mark.slow
def test_a_fault_in_the_pipeline_gives_a_wrong_result(driver, fault):
    assert not product(driver, "float16", replacing(*PIPELINE_FAULTS[fault]), 86)


def test_the_pipeline_is_right_until_its_last_wait_is_removed(driver):
    assert product(driver, "float16", lambda source: source, 86)
    with pytest.raises(RuntimeError, match="a copy that nothing waits for"):
        product(driver, "float16", replacing(r"ptx_wait<0>\(\);", ""), 86)


FAULTS = {
    "a read past the input": (r"\(rows - 1\)", "rows", "out of bounds"),
    "a write past the output": (r"< rows\)", "<= rows)", "out of bounds"),
    "too little shared memory": (r"(float right\w*)\[(\d+)\]", r"\1[1000]", "out of bounds"),
    "a vector off its alignment": (r"\(x_ptr \+ ", "(x_ptr + 1 + ", "misaligned"),
    "a barrier for some threads": (r"__syncthreads\(\);", "if (threadIdx.x < 64) __syncthreads();", "only some"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_ends_the_launch(driver, fault):
    pattern, new, report = FAULTS[fault]
    with pytest.raises(RuntimeError, match=f"{report}.* in product_kernel"):
        product(driver, "float32", replacing(pattern, new))
