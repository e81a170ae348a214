import json

import pytest

from tvm_mrcnn import targets


@pytest.fixture(scope="session")
def target():
    return targets.resolve("llvm")


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """And so one builder."""
    monkeypatch.setenv("TVM_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def logged():
    """logged(folder) is the content of every line of its logs."""
    return lambda folder: [
        json.loads(line) for path in sorted(folder.rglob("*.jsonl")) for line in path.read_text().splitlines()
    ]
