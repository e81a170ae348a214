"""What `compile` refuses, and what it leaves alone."""

import shutil

import pytest
import torch
from tiny_models import picture

from tvm_mrcnn import Module, artifact, compile
from tvm_mrcnn.commands import ending
from tvm_mrcnn.compiler import export, pipeline


@pytest.fixture
def command(capsys, tiny_checkpoint, tmp_path):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            ending.run(compile.main, list(map(str, ["--weights", tiny_checkpoint, "-o", tmp_path / "out", *arguments])))
        return end.value.code, capsys.readouterr().err

    return run


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "x86-64-3"], "Did you mean x86-64-v3"),
        (["--target", '{"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "zenver3"}'], "znver3"),
        (["--target", '{"kind": "llvm",'], "not valid JSON"),
        (["--target", '{"kind": "metal"}'], "metal"),
        (["--set", "score_treshold=0.5"], "Did you mean score_threshold"),
        (["--set", "score_threshold"], "KEY=VALUE"),
        (["--set", "score_threshold=2"], "from 0 to 1"),
        (["--set", "max_detections=many"], "a whole number"),
        (["--set", "aspect_ratios=[1]"], "anchors"),
        (["--min-size", "0"], "positive"),
        (["--precision", "fp16"], "Use --precision fp32"),
        (["--weights", "missing.pth"], "missing.pth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(command, tmp_path, arguments, message):
    status, text = command(*arguments)
    assert status == 1 and message in text
    assert list(tmp_path.iterdir()) == []


def test_bad_checkpoints(command, tiny_checkpoint, tiny_model, tmp_path):
    state, key = tiny_model.state_dict(), "roi_heads.box_head.fc7.weight"
    broken = {
        "cut.pth": None,
        "fc7.weight": {name: value for name, value in state.items() if name != key},
        "surplus.weight": {**state, "surplus.weight": torch.ones(1)},
        "NaN": {**state, key: state[key] * torch.nan},
    }
    for message, content in broken.items():
        if content is None:
            (path := tmp_path / message).write_bytes(tiny_checkpoint.read_bytes()[:50000])
        else:
            torch.save(content, path := tmp_path / "model.pth")
        status, text = command("--weights", path)
        assert status == 1 and message in text.partition("error: ")[2]


@pytest.mark.parametrize("beside_an_artifact", [False, True])
def test_the_users_files_are_never_replaced(command, tiny_artifact, tmp_path, beside_an_artifact):
    out = tmp_path / "out"
    shutil.copytree(tiny_artifact, out) if beside_an_artifact else out.mkdir()
    (out / "thesis.txt").write_text("the only copy")
    before = contents(tmp_path)
    status, text = command()
    assert status == 1 and "left alone" in text
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 1)])
@pytest.mark.slow
def test_a_failed_compile_leaves_the_last_artifact(command, tiny_artifact, tmp_path, monkeypatch, failure, status):
    def half_written(_module, path, *_):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(pipeline, "executable", lambda *_: pipeline.Executable(None, []))
    monkeypatch.setattr(export, "write_library", half_written)
    shutil.copytree(tiny_artifact, tmp_path / "out")
    before = contents(tmp_path)
    assert command()[0] == status
    assert contents(tmp_path) == before
    assert len(Module.load(tmp_path / "out")(picture(96, 128))) > 0


def test_an_artifact_is_replaced_whole(tiny_artifact, tmp_path):
    shutil.copytree(tiny_artifact, tmp_path / "out")
    with artifact.replacing(tmp_path / "out") as folder:
        (folder / "new").write_text("new")
    assert [str(path) for path in contents(tmp_path)] == ["out/new"]
