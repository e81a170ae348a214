"""Detectron2's LazyConfig, read as data."""

import pytest

from tvm_mrcnn.checkpoints.configs import lazy_file
from tvm_mrcnn.errors import CheckpointError

IMPORTS = """\
import functools
import torch.nn as nn
from detectron2 import model_zoo, modeling
from detectron2.config import LazyCall as Lazy, LazyConfig
from detectron2.layers import NaiveSyncBatchNorm, ShapeSpec
from detectron2.modeling import Cascade, Head
from omegaconf import OmegaConf
"""
MODEL = """\
from ..numbers import numbers
model = Lazy(modeling.Detector)(
    mean=numbers.mean,
    net=Lazy(modeling.ViT)(depth=12, norm=functools.partial(nn.LayerNorm, eps=1e-6), out="last"),
    feature="${.net.out}",
    heads=Lazy(Head)(classes=80, box=Lazy(Head)(classes="${..classes}", shape=ShapeSpec(channels=256)), extra=1),
)
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "configs/common").mkdir(parents=True)
    (tmp_path / "projects").mkdir()
    (tmp_path / "configs/numbers.py").write_text("numbers = dict(mean=[1, 2, 3])")
    (tmp_path / "configs/common/model.py").write_text(IMPORTS + MODEL)

    def run(text, start="from ..configs.common.model import model"):
        (path := tmp_path / "projects/mine.py").write_text(f"{IMPORTS}{start}\n{text}")
        assert lazy_file.is_lazy(path)
        return lazy_file.read_file(path)

    return run


@pytest.mark.parametrize(
    "start",
    [
        "from ..configs.common.model import model",
        "from ..configs.common.model import *",
        "model = model_zoo.get_config('common/model.py').model",
        "model = LazyConfig.load_rel('../configs/common/model.py').model",
    ],
)
def test_calls_become_dicts(start, read):
    model = read("", start).section("model")
    assert (model.kind("_target_"), model.get("mean"), model.get("feature")) == ("Detector", [1, 2, 3], "last")
    assert model.get("net.norm") == {"_target_": "torch.nn.LayerNorm", "_partial_": True, "eps": 1e-6}
    assert model.get("heads.box.shape") == {"_target_": "ShapeSpec", "channels": 256}


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("model.heads.classes = 3", "heads.box.classes", 3),
        ("model.n = model.heads.box.classes + 1\nmodel.heads.classes = 3", "n", 81),
        ("model.a = model.b = [1]\nmodel.a.append(2)", "b", [1]),
        ("model.other = model.net\nmodel.other.depth = 1", "net.depth", 12),
        ("net = model.net\nnet.depth *= 2", "net.depth", 24),
        ("del model.heads.extra", "heads.extra", None),
        ("[model.heads.pop(k) for k in ['box']]\nmodel.heads.update(_target_=Cascade)", "heads._target_", "Cascade"),
        (
            "model.heads.all = [Lazy(Head)(n='${...classes}') for _ in range(2)]\nmodel.n = '${.heads.all[1].n}'",
            "n",
            80,
        ),
        ("data = OmegaConf.create()\ndata.size = 5\nmodel.name = 'r${data.size}_${.feature}'", "name", "r5_last"),
        (
            "model.norm = lambda c: NaiveSyncBatchNorm(c, stats_mode='N')",
            "norm",
            {"_target_": "NaiveSyncBatchNorm", "_partial_": True, "stats_mode": "N"},
        ),
    ],
)
def test_changes_follow_omegaconf(text, key, value, read):
    assert read(text).get(f"model.{key}") == value


@pytest.mark.parametrize(
    "text",
    [
        "model.x = '${oc.env:HOME}'",
        "model.x = '${.x}'",
        "model.x = '${.absent}'",
        "model.x = '${......x}'",
        "model.x = lambda c: nn.GroupNorm(32, c)",
        "model.x = functools.partial(nn.GroupNorm, 32)",
        "model.x = 1\nadjust(model)",
        "class Mine: pass\nmodel.x = Lazy(Mine)()",
    ],
)
def test_what_only_running_would_tell(text, read):
    with pytest.raises(CheckpointError, match="depends on code"):
        read(text).get("model.x")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("from .absent import model", r"absent\.py, which .*mine\.py names, is missing"),
        ("from .mine import model", "inherits from itself"),
        ("model = model_zoo.get_config('common/absent.py').model", r"common/absent\.py .*config\.yaml"),
        ("x = 1", "no `model`"),
    ],
)
def test_bad_config(start, message, read):
    with pytest.raises(CheckpointError, match=message):
        read("", start)


def test_the_yaml_that_training_saves(tmp_path):
    (path := tmp_path / "config.yaml").write_text("""\
model:
  _target_: detectron2.modeling.GeneralizedRCNN
  classes: 3
  head:
    classes: ${..classes}
    late: !!python/name:None.%3Clambda%3E ''
    shape: !!python/object:detectron2.layers.shape_spec.ShapeSpec {channels: 256, height: null}
    norm: !!python/object/apply:functools.partial
      args: [&id001 !!python/name:torch.nn.modules.normalization.LayerNorm '']
      state: !!python/tuple
      - *id001
      - !!python/tuple []
      - {eps: 1.0e-06}
      - null
""")
    assert lazy_file.is_lazy(path)
    head = lazy_file.read_file(path).section("model.head")
    assert (head.get("classes"), head.get("shape.channels")) == (3, 256)
    assert (head.kind("norm._target_"), head.get("norm.eps")) == ("LayerNorm", 1e-6)
    with pytest.raises(CheckpointError, match="depends on code"):
        head.kind("late")
    path.write_text("MODEL: {MASK_ON: True}")
    assert not lazy_file.is_lazy(path)
