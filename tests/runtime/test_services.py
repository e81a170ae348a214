"""Threads, processes and imports. Whatever could hang or abort runs in a process of its own."""

import json
import os
import pickle
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tvm_mrcnn import Module
from tvm_mrcnn.runtime import libraries
from tvm_mrcnn.runtime.engine import Engine

PICTURES = [np.random.default_rng(side).integers(0, 256, (side, 64, 3), np.uint8) for side in (40, 64, 90)]

PREAMBLE = """
import sys
import numpy as np
from tvm_mrcnn import Module

path, picture = sys.argv[1], np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)

def rows(module):
    found = module(picture).to_coco()
    assert found
    return found
"""


@pytest.fixture
def script(tmp_path, tiny_artifact):
    def run(source, *arguments, preamble=PREAMBLE):
        (tmp_path / "script.py").write_text(preamble + textwrap.dedent(source))
        command = [sys.executable, "script.py", tiny_artifact, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_one_module_from_many_threads(tiny_artifact):
    module = Module.load(tiny_artifact, threads=2)
    wanted = [found.to_coco() for found in module(PICTURES)]
    with ThreadPoolExecutor(4) as pool:
        assert [found.to_coco() for found in pool.map(module, PICTURES * 4)] == wanted * 4


def test_kernels_run_without_the_gil(tiny_artifact):
    engine, seen, inside, done = Engine(tiny_artifact, threads=1), set(), False, threading.Event()
    vm = engine._program._vm

    def main(*arguments, real=vm["main"]):
        nonlocal inside
        inside = True
        results = real(*arguments)
        inside = False
        return results

    def watch():
        while not done.wait(1e-4):
            seen.add(inside)

    engine._program._vm = {"workspace_size": vm["workspace_size"], "main": main}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the watcher can now run only where another thread gives the GIL up
    try:
        threading.Thread(target=watch).start()
        for _ in range(200):
            if True not in seen:
                engine.run(PICTURES[2])
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert True in seen


def test_it_pickles_as_its_path(tiny_artifact, monkeypatch):
    monkeypatch.chdir(Path(tiny_artifact).parent)
    module = Module.load(Path(tiny_artifact).name, threads=1)
    data = pickle.dumps(module)
    monkeypatch.chdir("/")
    copy = pickle.loads(data)
    assert len(data) < 1000 and copy.threads == 1
    assert copy(PICTURES[0]).to_coco() == module(PICTURES[0]).to_coco()


def test_processes_share_the_weights(tiny_artifact):
    module = Module.load(tiny_artifact, threads=1)
    module(PICTURES[0])
    mappings = re.findall(r"weights\.bin\n.*?Anonymous: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.DOTALL)
    assert set(mappings) == {"0"}  # no page has become this process's own copy


def test_fork_and_spawn_even_in_the_middle_of_a_call(script):
    script("""
        import multiprocessing, threading

        def inherited(_):
            return rows(module)

        if __name__ == "__main__":
            module = Module.load(path, threads=2)
            wanted, stop = rows(module), threading.Event()

            def keep_busy():
                while not stop.is_set():
                    assert rows(module) == wanted

            busy = threading.Thread(target=keep_busy)
            busy.start()
            with multiprocessing.get_context("fork").Pool(2) as pool:
                stop.set()
                assert pool.map(inherited, range(2)) == [wanted] * 2
                assert pool.apply(rows, [module]) == wanted
            busy.join()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(rows, [module]) == wanted
            assert rows(module) == wanted
    """)


def test_calls_while_the_interpreter_ends(script):
    output = script("""
        import atexit, threading

        atexit.register(lambda: print("handler", bool(rows(module))) if sys.version_info < (3, 12) else None)
        module = Module.load(path, threads=2)
        rows(module)

        def late():
            threading.main_thread().join()
            print("late", bool(rows(module)))

        def for_ever():
            while True:
                rows(module)

        threading.Thread(target=late).start()
        threading.Thread(target=for_ever, daemon=True).start()
    """)
    assert "late True" in output and ("handler True" in output or sys.version_info >= (3, 12))


@pytest.mark.slow
def test_the_compiler_and_torch_can_be_imported_afterwards(script):
    # The other order is that of every test in this process.
    script("""
        first = Module.load(path, threads=1)
        wanted = rows(first)
        assert not [name for name in sys.modules if name.split(".")[0] in ("torch", "tvm")]
        import torch, tvm
        from tvm_mrcnn import compile_model

        assert tvm.runtime.from_dlpack(torch.ones(2)).numpy().sum() == 2
        assert rows(first) == rows(Module.load(path, threads=1)) == wanted
    """)


def test_predict_needs_only_numpy_pillow_and_a_copy_of_the_runtime(script, tmp_path):
    folder, version = libraries.runtime_home()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtvm_runtime.so").write_bytes((folder / "libtvm_runtime.so").read_bytes())
    (tmp_path / "lib/VERSION").write_text(version)
    Image.fromarray(PICTURES[0]).save(tmp_path / "a.jpg")
    source = """
        import importlib.metadata, pathlib, sys

        kept = {"numpy", "PIL", "tvm_ffi", "typing_extensions", "tvm_mrcnn", *sys.modules}
        sys.modules.update({name: None for name in importlib.metadata.packages_distributions() if name not in kept})
        assert sys.modules["tvm"] is sys.modules["rich"] is None
        from tvm_mrcnn import predict
        from tvm_mrcnn.runtime import libraries

        libraries.BUNDLED = pathlib.Path("lib").resolve()
        sys.exit(predict.main([sys.argv[1], "a.jpg", "--json", "a.json", "--draw", "drawn", "--masks", "masks"]))
    """
    script(source, preamble="")
    assert json.loads((tmp_path / "a.json").read_text())
    assert (tmp_path / "drawn/a.jpg").exists() and (tmp_path / "masks/a.png").exists()


def test_the_dask_recipe_of_the_docs(script, tiny_artifact, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", os.fspath(tmp_path))
    page = (Path(__file__).parents[2] / "docs/services.md").read_text()
    paths = [str(tmp_path / f"{index}.jpg") for index in range(len(PICTURES))]
    for path, picture in zip(paths, PICTURES, strict=True):
        Image.fromarray(picture).save(path)
    output = script(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], tmp_path, preamble="")
    got = sorted(map(json.loads, output.splitlines()), key=lambda row: row["image_id"])
    module = Module.load(tiny_artifact, threads=1)
    assert got == [
        {"file_name": path, **row} for index, path in enumerate(paths) for row in module(path).to_coco(index)
    ]
    assert got
