"""`bench --operators`, at toy sizes."""

import functools
import json

import pytest
import torch

from tvm_mrcnn import bench, torch_ops
from tvm_mrcnn.benchmarks import operators
from tvm_mrcnn.errors import InputError


@pytest.fixture
def run(monkeypatch, tmp_path):
    def status_and_rows(stages):
        monkeypatch.setattr(operators, "Sizes", functools.partial(operators.Sizes, (5, 30, 30), 9, stages))
        threads = str(torch.get_num_threads())
        status = bench.main(["--operators", "--threads", threads, "--runs", "2", "--json", str(tmp_path / "out.json")])
        return status, {row["name"]: row for row in json.loads((tmp_path / "out.json").read_text())["operators"]}

    return status_and_rows


def test_every_row_is_checked_and_timed(run, capsys):
    status, rows = run(((4, 5, 6),))
    assert status == 0 and len(rows) == 8 and all(row["same_answers"] for row in rows.values())
    columns = ("kernel", "plain", "torch_ops", "torchvision")
    assert [len(rows["DCNv2 4x5x6"][column]["seconds"]) for column in columns] == [2] * 4
    assert "DCNv2 4x5x6, backward" in capsys.readouterr().out


@pytest.mark.full
def test_wrong_answers_earn_no_ratio(run, monkeypatch, capsys):
    right = torch_ops.roi_align
    monkeypatch.setattr(torch_ops, "roi_align", lambda *args, **kwargs: 1.01 * right(*args, **kwargs))
    assert run(())[0] == 1
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("RoIAlign")]
    assert [line[-4:] for line in lines] == [["-", "-", "-", "NO"]] * 4


def test_it_takes_no_artifact(tmp_path):
    with pytest.raises(InputError, match="no artifact"):
        bench.main([str(tmp_path), "--operators"])
    with pytest.raises(SystemExit):
        bench.main([])
