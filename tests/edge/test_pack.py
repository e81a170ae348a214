import ast
import filecmp
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import tvm_mrcnn
from tvm_mrcnn import pack, verify
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.deployment import wheel
from tvm_mrcnn.errors import Error
from tvm_mrcnn.system import downloads

ROOT = Path(tvm_mrcnn.__file__).parents[1]


def test_the_wheel(packed):
    (path,) = packed.glob("*.whl")
    assert path.stat().st_size < 10e6
    assert path.name.endswith(f"_{os.uname().machine}.whl")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        assert all(archive.read(name) == (ROOT / name).read_bytes() for name in names if name.endswith(".py"))
        assert b"Apache License" in archive.read(next(name for name in names if name.endswith("licenses/tvm/LICENSE")))
    assert [name for name in names if name.endswith(".so")] == ["tvm_mrcnn/runtime/lib/libtvm_runtime.so"]
    assert any(name.endswith("licenses/tvm/NOTICE") for name in names)


def test_the_wheel_holds_all_that_its_files_import():
    sources = wheel.sources()
    for name, source in sources.items():
        if name == "tvm_mrcnn/__init__.py":  # it names the compiler for type checkers alone
            continue
        for node in ast.walk(ast.parse(source)):
            modules = []
            if isinstance(node, ast.ImportFrom):
                modules = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            for stem in (module.replace(".", "/") for module in modules if module.startswith("tvm_mrcnn")):
                for file in (f"{stem}.py", f"{stem}/__init__.py"):
                    assert file in sources or not (ROOT / file).exists(), f"{name} imports {file}"


def test_the_licences_and_the_machines_needs_are_passed_on(packed):
    assert all("Apache License" in (packed / "licenses" / name / "LICENSE").read_text() for name in ("tvm", "tvm-ffi"))
    flags = Manifest.read(packed / "model").target["cpu_features"]
    assert f"(flags: {' '.join(flags)})" in (packed / "README.txt").read_text()


def test_the_packed_artifact_is_whole(packed, command):
    assert command(verify, packed / "model")[0] == 0


def test_packing_again_replaces_the_folder_with_an_equal_one(packed, command, tmp_path):
    out = shutil.copytree(packed, tmp_path / "out")
    (out / "README.txt").write_text("old")
    assert command(pack, out / "model", "-o", out)[0] == 0
    names = [str(path.relative_to(packed)) for path in packed.rglob("*") if path.is_file()]
    assert filecmp.cmpfiles(packed, out, names, shallow=False)[0] == names
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_other_files_are_never_lost(packed, tiny_artifact, command, tmp_path):
    used = shutil.copytree(packed, tmp_path / "used")
    (used / "c/src/mine.cc").write_text("mine")
    (tmp_path / "file").write_text("mine")
    for out, message in [
        (used, "c/src/mine.cc"),
        (tmp_path, "left alone"),
        (tmp_path / "file", "left alone"),
        (tiny_artifact, "a folder of its own"),
        (tiny_artifact / "inside", "a folder of its own"),
    ]:
        status, text = command(pack, tiny_artifact, "-o", out)
        assert status == 1
        assert message in text
    assert (used / "c/src/mine.cc").read_text() == (tmp_path / "file").read_text() == "mine"


def test_a_damaged_artifact_is_not_packed(tiny_artifact, command, tmp_path):
    copy = shutil.copytree(tiny_artifact, tmp_path / "model")
    (copy / "weights.bin").write_bytes((copy / "weights.bin").read_bytes()[::-1])
    status, text = command(pack, copy, "-o", tmp_path / "out")
    assert status == 1
    assert "weights.bin is damaged" in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [["--python", "3.11"], ["--offline", "--python", "3.9"]])
def test_bad_options(tiny_artifact, command, tmp_path, options):
    status, text = command(pack, tiny_artifact, "-o", tmp_path / "out", *options)
    assert status
    assert "--python" in text


def test_a_wheel_that_pip_cannot_find(tmp_path):
    with pytest.raises(Error, match=r"pip could not fetch apache-tvm==0\.0 for aarch64"):
        downloads.download(["apache-tvm==0.0"], "aarch64", "3.10", tmp_path, "--no-index")


def test_an_artifact_that_takes_arrays(command, tmp_path):
    import torch

    model = tvm_mrcnn.compile_model(torch.nn.Linear(4, 3).eval(), out=tmp_path / "a", example_inputs=torch.ones(2, 4))
    status, text = command(pack, model, "-o", tmp_path / "out")
    assert status == 0
    assert "predict" not in text
    status, text = command(verify, tmp_path / "out/model")
    assert status == 0
    assert "not run, since the artifact takes arrays" in text
