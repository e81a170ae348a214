"""Artifacts of each released format, as scripts/freeze_artifact.py wrote them. They are never rebuilt."""

import platform
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tvm_mrcnn import Module, agreement, artifact, verify

ARCHIVES = sorted(Path(__file__).with_name("artifacts").glob("*.tar.xz"))


def test_there_is_one_of_the_current_format():
    assert any(path.name.startswith(f"format-{artifact.FORMAT_VERSION}-") for path in ARCHIVES)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="hardware: they hold x86 code")
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_it_loads_and_gives_the_answers_of_torchvision(archive, command, tmp_path):
    (tmp_path / "model").mkdir()
    with tarfile.open(archive) as tar:
        for entry in filter(tarfile.TarInfo.isfile, tar):
            (tmp_path / entry.name).write_bytes(tar.extractfile(entry).read())
    expected = dict(np.load(tmp_path / "torchvision.npz"))
    found = Module.load(tmp_path / "model")(expected.pop("picture"))
    report = agreement.compare(found, agreement.Answers(**expected))
    assert report.ok, report
    assert report.expected == 12
    status, text = command(verify, tmp_path / "model")
    assert status == 0
    assert "10 of the 10" in text  # though format 1's best scores are all 1
