import contextlib
import dataclasses
import gc
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from toy_artifact import write_toy

from tvm_mrcnn import Error, Module, artifact, info
from tvm_mrcnn.errors import ArtifactError, InputError
from tvm_mrcnn.runtime import libraries, worker
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.system import host

PICTURE = np.zeros((6, 9, 3), np.uint8)


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    return write_toy(folder / "first", 1, 0.25), write_toy(folder / "second", 2, 0.75)


@pytest.fixture
def toy(toys, tmp_path):
    return shutil.copytree(toys[0], tmp_path / "modèle 1")


def answer(module):
    found = module(PICTURE)
    assert found.xyxy.tolist() == [[0, 0, 9, 6]]
    return found.class_name[0], found.confidence[0]


def replace(folder, source):
    with artifact.replacing(folder) as staging:
        shutil.copytree(source, staging, dirs_exist_ok=True)


def edit_manifest(folder, edit):
    content = json.loads((folder / "manifest.json").read_text())
    edit(content)
    (folder / "manifest.json").write_text(json.dumps(content))


@pytest.fixture
def no_code_is_loaded(monkeypatch):
    monkeypatch.setattr(libraries, "load_model", lambda path: pytest.fail(f"{path} was loaded"))


@pytest.mark.usefixtures("no_code_is_loaded")
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["target"].update(cpu_features=["avx9000"]), r"lacks \(avx9000\).*--target (x86-64-v.|aarch64)"),
        (lambda m: m["target"].update(machine="riscv64"), f"for riscv64, and this machine is {os.uname().machine}"),
        (lambda m: m["versions"].update(tvm="0.99.0"), "compiled with tvm 0.99.0"),
        (lambda m: m["versions"].update(tvm_ffi="2.0.0"), "compiled with tvm_ffi 2.0.0"),
        (lambda m: m.update(format_version=99), "Upgrade"),
        (lambda m: m["weights"][0].update(offset=64), "damaged"),
        (lambda m: m.update(target=None), "damaged"),
        (lambda m: m["config"].pop("max_detections"), "damaged"),
        (lambda m: m["files"].clear(), "damaged"),
        (lambda m: m["inputs"].append("weather"), "input weather is unknown"),
        (lambda m: m["outputs"].remove("scores"), "lacks the output scores"),
    ],
)
def test_manifests_that_do_not_fit(toy, edit, message):
    edit_manifest(toy, edit)
    with pytest.raises(ArtifactError, match=message):
        Module.load(toy)


@pytest.mark.usefixtures("no_code_is_loaded")
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.so", lambda data: data[: len(data) // 2], "model.so has .* bytes"),
        ("model.so", lambda data: data[::-1], "checksum"),
        ("model.so", None, "model.so is missing"),
        ("weights.bin", lambda data: b"", "weights.bin has 0 bytes"),
        ("weights.bin", None, "weights.bin is missing"),
        ("manifest.json", lambda data: data[:50], "damaged"),
        ("manifest.json", lambda data: b"[" * 10**6, "nested too deeply"),
        ("manifest.json", lambda data: data.replace(b"{}", b'{"a":' * 99 + b"1" + b"}" * 99), "nested too deeply"),
        ("manifest.json", None, "has no manifest.json"),
    ],
)
def test_damaged_files(toy, name, damage, message):
    if damage:
        (toy / name).write_bytes(damage((toy / name).read_bytes()))
    else:
        (toy / name).unlink()
    with pytest.raises(ArtifactError, match=message):
        Module.load(toy)


def test_a_library_that_the_system_refuses(toy):
    (toy / "model.so").write_bytes(b"no library" * 100)
    edit_manifest(toy, lambda m: m["files"].update({"model.so": artifact.describe_file(toy / "model.so")}))
    with pytest.raises(ArtifactError, match=r"Cannot load .*invalid ELF header"):
        Module.load(toy)


def test_a_manifest_that_does_not_describe_its_library(toy):
    edit_manifest(toy, lambda m: m.update(weights=[]))
    with pytest.raises(Error, match="failed"):
        Module.load(toy)(PICTURE)


@pytest.mark.parametrize("options", [*({"threads": n} for n in (0, 1.5, 100000)), {"device": -1}, {"device": 1}])
def test_bad_load_options(toy, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Module.load(toy, **options)


@pytest.mark.parametrize("limits", [{"score_threshold": v} for v in (50, np.nan, "0.5")] + [{"max_detections": 0}])
def test_bad_limits(toy, limits):
    with pytest.raises(InputError, match="must be"):
        Module.load(toy)(PICTURE, **limits)


def test_recompiling_to_a_loaded_path(toys, toy):
    old = Module.load(toy)
    replace(toy, toys[1])
    new = Module.load(toy)
    assert (answer(old), answer(new)) == (("first", 0.25), ("second", 0.75))
    old.close()
    replace(toy, toys[0])
    assert (answer(Module.load(toy)), answer(new)) == (("first", 0.25), ("second", 0.75))


def test_a_swap_in_the_middle_of_loading_mixes_nothing(toys, toy, monkeypatch):
    real = libraries.load_model

    def load_then_swap(path):
        monkeypatch.undo()
        library = real(path)
        replace(toy, toys[1])
        return library

    monkeypatch.setattr(libraries, "load_model", load_then_swap)
    assert answer(Module.load(toy)) == ("second", 0.75)


def threads():
    return set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_frees_the_mappings(toy, how):
    module = Module.load(toy)
    found = module(PICTURE)
    with pytest.raises(InputError) as kept:
        module(PICTURE, max_detections=-1)
    assert all(f"{toy}/{name}" in Path("/proc/self/maps").read_text() for name in ("model.so", "weights.bin"))
    if how == "close":
        module.close()
        module.close()
        with pytest.raises(Error, match="closed"):
            module(PICTURE)
    else:
        del module, kept
        gc.collect()
    assert str(toy) not in Path("/proc/self/maps").read_text()
    assert found.confidence.tolist() == [0.25]


def test_each_module_has_its_own_count_of_unpinned_threads(toy):
    allowed, modules = os.sched_getaffinity(0), []
    for count in (1, 3, 2, None):
        before = threads()
        modules.append(Module.load(toy, threads=count))
        answer(modules[-1])
        started = threads() - before
        assert len(started) == (count or host.default_threads())
        assert all(os.sched_getaffinity(thread) == allowed for thread in (0, *started))


def test_profile(toy):
    times = Engine(toy).profile(PICTURE)
    assert [call.rows for call in times] == [1, 1, 1]
    assert all(call.seconds > 0 for call in times)


@pytest.mark.parametrize("threads", [1, 4])
def test_every_thread_takes_subnormals_for_zero_and_the_caller_does_not(toy, threads, monkeypatch):
    np.array([1e-40], np.float32).tofile(toy / "weights.bin")
    assert Module.load(toy, threads)(PICTURE).xyxy.tolist() == [[0, 0, 9, 6]]
    assert np.float32(1e-30) * np.float32(1e-10) * np.float32(1e30) > 0
    monkeypatch.setattr(worker, "_flush_subnormals", lambda: None)
    assert Module.load(toy, threads)(PICTURE).xyxy.tolist() == [[1, 1, 10, 7]]


def test_paths_that_are_not_utf8(toy):
    folder = toy.rename(toy.with_name(os.fsdecode(b"caf\xe9")))
    dataclasses.replace(artifact.Manifest.read(folder), source={"weights": str(folder)}).write(folder)
    module = Module.load(folder)
    assert answer(module) == ("first", 0.25) and module.info["source"] == {"weights": str(folder)}


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cpu"])
def test_a_named_device_gets_a_hint(toy, device):
    with pytest.raises(InputError, match="--target cpu or --target cuda"):
        Module.load(toy, device=device)


def test_info(toys, toy, capsys):
    edit_manifest(toy, lambda m: m.update(class_names=["a\x1b[2J", "b"]))
    facts = Module.load(toy).info
    assert (facts["classes"], facts["settings"]["min_size"]) == ({1: "a\x1b[2J", 2: "b"}, 800)
    assert facts["checksum"] == Module.load(toys[0]).info["checksum"] != Module.load(toys[1]).info["checksum"]
    assert info.main([str(toy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(facts))
    edit_manifest(toy, lambda m: m["target"].update(machine="x86_64", cpu_features=["avx2", "avx512f", "avx9000"]))
    assert info.main([str(toy)]) == 0
    text = capsys.readouterr().out
    assert "x86_64 CPU with AVX-512" in text and "1 a\\x1b[2J, 2 b" in text and facts["checksum"] in text


ODD = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "x", "\udce9", [], [[]], [2**62, 0], {}, {"a": 1}]


def mutated(text, rng):
    if rng.random() < 0.2:
        at = rng.randrange(len(text))
        return text[:at] + rng.choice([b"", b"[" * 5000, b"9" * 5000, b"\xff", b'"']) + text[at + rng.randrange(9) :]
    node = content = json.loads(text)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.25:
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD)
    return json.dumps(content).encode()


def test_any_manifest_gives_a_result_or_our_error(toy):
    rng, text, ran = random.Random(0), (toy / "manifest.json").read_bytes(), []
    for _ in range(600):
        (toy / "manifest.json").write_bytes(mutated(text, rng))
        with contextlib.suppress(Error):
            artifact.check_replaceable(toy)
        with contextlib.suppress(Error), contextlib.redirect_stdout(None):
            info.main([str(toy)])
            with Module.load(toy, threads=1) as module:
                ran.append(len(module(PICTURE)))
    assert 50 < len(ran) < 300
