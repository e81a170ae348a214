"""How any command ends when the system, or a path, is at fault."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripted_engine import write_artifact

from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.commands import ending
from tvm_mrcnn.errors import ArtifactError

ENDLESS = """
from tvm_mrcnn.commands import ending

def main(_):
    while True:
        print("a line")

ending.run(main)
"""


def test_a_reader_that_leaves_is_no_error():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_another_broken_pipe_is_one(capsys):
    def main(_):
        raise BrokenPipeError(32, "Broken pipe")

    with pytest.raises(SystemExit, match=r"^1$"):
        ending.run(main)
    assert capsys.readouterr().err == "error: Broken pipe.\n"


def test_a_full_disk(capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        ending.run(lambda _: Path("/dev/full").write_text("results"))
    assert capsys.readouterr().err.startswith("error: No space left on device. Free some space")


@pytest.mark.parametrize("given", [".", "model/manifest.json"])
def test_an_artifact_next_to_the_given_path_is_named(tmp_path, given):
    artifact = write_artifact(tmp_path / "model")
    with pytest.raises(ArtifactError, match=re.escape(f"such as {artifact}.")):
        Manifest.read(tmp_path / given)
