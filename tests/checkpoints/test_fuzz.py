"""Any input gives a result or our error. One that ran without end would hang these tests."""

import contextlib
import io
import pickle
import random
import re
import struct

import numpy as np
import pytest
import torch
from checkpoints.samples import BENCHMARK_CONFIG, DETECTRON2_CONFIG, MMDET2_CONFIG, MMDET3_CONFIG

from tvm_mrcnn.checkpoints.class_names import naming
from tvm_mrcnn.checkpoints.configs import lazy_file, python_file, sources, yaml_file
from tvm_mrcnn.checkpoints.formats import containers
from tvm_mrcnn.checkpoints.formats.state import find_checkpoint
from tvm_mrcnn.errors import CheckpointError, Error

ROUNDS = [150, pytest.param(5000, marks=pytest.mark.full)]
CODE = """
import copy
from functools import partial
from detectron2.config import LazyCall as L
sizes = [2 ** i * 8 for i in range(5) if i != 9] + list((1, 2))[:1]
a, b = copy.deepcopy(sizes), dict(x=f'{sizes[0]}px', **{'y': round(1.5, -1)})
model = L(partial)(n='${.m.x}', m=b, f=lambda c: partial(c, k=1))
for key, size in zip('ab', sorted(a)):
    b[key] = max(size, sum(a)) if size > 3 or not a else str(size)
b.update(z=len(a)); a += [b.pop('x')]; a.append(b.get('y'))
del a[0]
"""
TAGS = "A: &a {x: !!python/tuple [1, 2]}\nB: {<<: *a, y: !!python/object/apply:eval ['[2 * x for x in [1]]']}\n"
WORDS = (
    *("[]", "{}", "()", "None", "-1", "1e999", "10**30", "b'x'", "'**'", "{1: 2}", "...", "1j", "a", "b", "model", "*"),
    *("_base_", "_delete_", "_BASE_", "'~nouser/x'", "'${..}'", "'\\0'", "\n", ":", ",", "=", "!!bool", "!!set", "*a"),
)


def mutated_text(text, rng):
    words = re.findall(r"'[^'\n]*'|\w+|\s+|.", text)
    values = [i for i, word in enumerate(words) if re.match(r"['\w]", word)]
    for place in rng.sample(values, rng.randint(1, 3)):
        words[place] = rng.choice(WORDS) if rng.random() < 0.6 else words[rng.choice(values)]
    return "".join(words)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("reader", "name", "texts"),
    [
        (python_file, "a.py", [MMDET2_CONFIG, "_base_ = ['base.py']\n_base_.model.x = {{_base_.strides}}\n" + CODE]),
        (lazy_file, "a.py", [CODE, "from .base import model, strides\nmodel.neck.n = '${..type}'\n" + CODE]),
        (yaml_file, "a.yaml", [BENCHMARK_CONFIG, "_BASE_: base.yaml\n" + TAGS]),
    ],
    ids=["mmengine", "lazy", "yaml"],
)
def test_mutated_configs(reader, name, texts, rounds, tmp_path):
    (tmp_path / "base.py").write_text(MMDET3_CONFIG)
    (tmp_path / "base.yaml").write_text(DETECTRON2_CONFIG)
    rng, read = random.Random(0), 0
    for _ in range(rounds):
        (tmp_path / name).write_text(mutated_text(rng.choice(texts), rng))
        with contextlib.suppress(CheckpointError):
            config = reader.read_file(tmp_path / name)
            read += 1
            for key in config.leaves():
                config.get(key)
    assert rounds / 10 < read < rounds


def weights_in(path):
    with containers.opened(path) as container:
        found = find_checkpoint(container.content, "it")
    naming(None, 2, 1, stored=found.class_names)
    return found.state


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("kind", ["legacy", "tensors", 0, 2, 5])
def test_mutated_pickles(kind, rounds, tmp_path):
    weight = torch.ones(2, 3) if isinstance(kind, str) else np.ones((2, 3), np.float32)
    content = ({"model": {"backbone.a": weight, "rpn.b": weight.T}, "classes": np.array(["a", "b"], object)}, {1}, 3)
    file, rng, read = io.BytesIO(), random.Random(0), 0
    if kind == "legacy":
        torch.save(content, file, _use_new_zipfile_serialization=False)
    else:
        pickle.dump(content, file, 4 if kind == "tensors" else kind)
    for _ in range(rounds):
        damaged = bytearray(file.getvalue())
        for _ in range(rng.randint(1, 2)):
            start, other = rng.randrange(len(damaged)), rng.randrange(len(damaged))
            piece = rng.choice([rng.randbytes(1), damaged[other : other + 1], damaged[other : other + 8]])
            damaged[start : start + rng.choice([0, len(piece), len(piece)])] = piece
        (tmp_path / "model").write_bytes(damaged)
        with contextlib.suppress(CheckpointError):
            weights_in(tmp_path / "model")
            read += 1
    assert 0 < read < rounds


@pytest.mark.parametrize("rounds", ROUNDS)
def test_mutated_class_names(rounds, tmp_path):
    texts = ["0: a\n1: b", "['a', 'b']", "names:\n  0: a\n  1: b", "{'categories': [{'id': 1, 'name': 'a'}]}"]
    rng, read = random.Random(0), 0
    for _ in range(rounds):
        (tmp_path / "names").write_text(mutated_text(rng.choice(texts) + " \n#  x", rng))
        with contextlib.suppress(Error):
            read += len(naming(tmp_path / "names", 2, 0, "mmdet").names) == 2
    assert 0 < read < rounds


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02}r\xff\xff\xff\xff.",  # a memo of 2**32 entries
        b"\x80\x05\x96" + struct.pack("<Q", 2**36),  # a bytearray of 64 GB
        b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",  # a key that holds 2**60 tuples
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # a key that is nested deeper than the stack
    ],
    ids=["memo", "bytearray", "wide", "deep"],
)
def test_small_pickles_that_ask_for_much(content, tmp_path):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"holds no Mask R-CNN|damaged"):
        weights_in(tmp_path / "model")


def test_a_tensor_that_repeats_one_element(tmp_path):
    torch.save({"backbone.a": torch.ones(1).expand(2**18, 2**18)}, tmp_path / "model")
    with pytest.raises(CheckpointError, match="far larger than its storage"):
        weights_in(tmp_path / "model")


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sources.Budget.__init__, "__defaults__", (20_000,))


DOUBLED = "a = b = (1,)\n" + "a = (a, a)\nb = (b, b)\n" * 60


@pytest.mark.parametrize("reader", [python_file, lazy_file])
@pytest.mark.parametrize(
    "text",
    [
        *(DOUBLED + use for use in ("", "a == b", "str(a)", "f'{a}'", "{a: 1}", "{}.get(a)", "dict([(a, 1)])", "f(a)")),
        "model = round(1, -10**9) + unknown",
        "model = b'%999999999999d' % 1",
        "model = sum([[0]] * 9999, [])",
        "model = 2\nfor i in range(99):\n    model = (model + 1) * model",
        "model = [[0] * 99999 for i in range(99999)]",
        "model = [1]\nfor i in range(60):\n    model[:0] = model",
        "model = []\nfor i in range(900):\n    model = [model]",
        "model = " + "[" * 5000,
        "model = " + "1 + " * 5000 + "1",
    ],
    ids=lambda text: text[-24:],
)
def test_small_python_that_asks_for_much(reader, text, tmp_path, small_budget):
    (tmp_path / "a.py").write_text(text)
    with pytest.raises(CheckpointError, match="--config"):
        reader.read_file(tmp_path / "a.py").get("model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "steps"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)),
            "steps|MODEL",
        ),
        ("MODEL: &a [*a]", "contain themselves"),
        ("MODEL: " + "{a: " * 500, "nested too deeply"),
        ("_BASE_: ~nouser/x", "~nouser/x, which .* is missing"),
        ("_BASE_: " + "x" * 300, "cannot be read"),
        ('_BASE_: "\\0"', "is missing"),
        ("MODEL: 1 # caf\xe9", "line 1 has the byte 0xe9. Save the config as UTF-8"),
        ("#" * 1_000_001, "can have 1,000,000 bytes"),
    ],
    ids=range(9),
)
def test_bad_yaml(text, message, tmp_path, small_budget):
    (tmp_path / "a.yaml").write_text(text, "latin1")
    with pytest.raises(CheckpointError, match=message):
        yaml_file.read_file(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("reader", "suffix", "text"),
    [
        (python_file, "py", "_base_ = ['{0}.py', '{0}.py']"),
        (lazy_file, "py", "from .{0} import *\nfrom .{0} import *"),
        (yaml_file, "yaml", "_BASE_: [{0}.yaml, {0}.yaml]"),
    ],
)
def test_bases_that_each_list_the_last_twice(reader, suffix, text, tmp_path, small_budget):
    (tmp_path / f"a0.{suffix}").write_text("{}")
    for i in range(40):
        (tmp_path / f"a{i + 1}.{suffix}").write_text(text.format(f"a{i}"))
    with pytest.raises(CheckpointError, match="inherits too much"):
        reader.read_file(tmp_path / f"a40.{suffix}")
