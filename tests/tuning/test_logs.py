import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tvm_mrcnn import targets
from tvm_mrcnn.compiler import logs
from tvm_mrcnn.compiler.dispatch import Dispatcher
from tvm_mrcnn.errors import InputError
from tvm_mrcnn.ops.conv import Conv
from tvm_mrcnn.ops.deform_sampling import Deformation
from tvm_mrcnn.ops.window import Window
from tvm_mrcnn.schedules import backend_for
from tvm_mrcnn.schedules.llvm.winograd import WinogradKnobs

OP, ROWS = Conv(16, 16, Window.square(3)), 1000


@pytest.fixture
def record(target):
    default = logs.encode_knobs(backend_for(target).default_knobs(OP, ROWS, target))
    knobs = logs.encode_knobs(WinogradKnobs(6, 4, 1, 3, shared=False))
    hardware = logs.hardware_name(target)
    return logs.Measurement(
        hardware, "a CPU", 2, logs.encode_op(OP), ROWS, knobs, default, 1e-3, 0.9, 20, confirmed=True
    )


def outcome(target, records, rows=ROWS):
    dispatcher = Dispatcher(target, "fp32", records)
    return dispatcher.kernel(OP, rows).name.startswith("winograd6"), dispatcher.tuned_kernels, dispatcher.notices


def test_an_operator_keeps_its_key_when_it_gains_a_field():
    grown = dataclasses.make_dataclass("Conv", [("novel", int, 3)], bases=(Conv,), frozen=True)
    assert logs.encode_op(grown(16, 16, Window.square(3))) == logs.encode_op(OP)
    assert logs.encode_op(grown(16, 16, Window.square(3), novel=4)) != logs.encode_op(OP)
    assert logs.encode_op(dataclasses.replace(OP, deformation=Deformation())) != logs.encode_op(OP)


def test_runs_at_once_merge(tmp_path, target, record):
    def run(number):
        writer = logs.Writer(tmp_path, record.hardware)
        for rows in range(1, 21):
            writer.append(dataclasses.replace(record, rows=100 * number + rows))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert len({each.rows for each in logs.load(target, tmp_path, pytest.fail)}) == 60


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format_version": 2}, "version"),
        ({"tvm": "0.1"}, "another TVM"),
        ({"rows": "many"}, "damaged"),
        ({"ratio": float("nan")}, "damaged"),
        ({"knobs": [1]}, "damaged"),
        ({"hardware": "../elsewhere"}, "damaged"),
    ],
)
def test_unusable_lines_are_skipped_with_a_notice(tmp_path, target, record, change, reason):
    (tmp_path / "a.jsonl").write_text(json.dumps(record.content() | change) + "\n" + record.line())
    notices = []
    assert logs.load(target, tmp_path, notices.append) == [record]
    assert len(notices) == 1 and reason in notices[0]


def test_a_torn_line_loses_no_other(tmp_path, target, record):
    (tmp_path / "a.jsonl").write_bytes((2 * record.line()).encode()[:-30] + b"\xff\0")
    notices = []
    assert logs.load(target, tmp_path, notices.append) == [record]
    assert "1 line of" in notices[0]


def test_other_hardware_is_not_served(tmp_path, record):
    logs.Writer(tmp_path, record.hardware).append(record)
    assert logs.load(targets.resolve("x86-64-v2"), tmp_path, pytest.fail) == []


def test_an_installed_package_writes_to_the_users_folder_and_reads_both(tmp_path, monkeypatch, target, record):
    monkeypatch.setattr(logs, "SHIPPED", tmp_path / "site-packages" / "tvm_mrcnn" / "tuning_logs")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert logs.default_folder() == tmp_path / "data" / "tvm_mrcnn" / "tuning_logs"
    own = dataclasses.replace(record, rows=7)
    logs.Writer(logs.SHIPPED, record.hardware).append(record)
    logs.Writer(logs.default_folder(), record.hardware).append(own)
    assert logs.load(target, None, pytest.fail) == [record, own]
    monkeypatch.setattr(logs.host, "default_threads", lambda: 32)
    assert logs.load(target, None, pytest.fail) == [own]


def test_a_missing_folder_is_an_error(tmp_path, target):
    with pytest.raises(InputError, match="is not a folder"):
        logs.load(target, tmp_path / "typo", pytest.fail)


def test_a_record_serves_sizes_near_its_own(target, record):
    assert outcome(target, [record], 1300) == (True, 1, [])
    assert outcome(target, [record], 4000) == (False, 0, [])


def test_an_unconfirmed_gain_is_not_used(target, record):
    assert outcome(target, [dataclasses.replace(record, confirmed=False, ratio=0.5)]) == (False, 0, [])


def test_a_record_from_before_a_knob_existed_still_serves(target, record):
    del record.knobs["unroll"], record.default["unroll"]
    assert outcome(target, [record]) == (True, 1, [])


def test_an_older_record_serves_until_the_default_uses_a_newer_knob(target):
    op, rows = Conv(256, 256), 3400
    default = {"type": "DirectKnobs", "rows": 4, "vectors": 1, "tiles": 8, "panels": 1, "depth": 0, "unroll": 4}
    hardware, knobs = logs.hardware_name(target), default | {"tiles": 4}
    record = logs.Measurement(hardware, "a CPU", 2, logs.encode_op(op), rows, knobs, default, 1e-3, 0.9, 20, True)
    for rectified in (False, True):
        dispatcher = Dispatcher(target, "fp32", [record])
        assert (
            dispatcher.kernel(dataclasses.replace(op, rectified=rectified), rows).name.endswith("sparse") == rectified
        )
        assert (dispatcher.tuned_kernels, dispatcher.notices) == (not rectified, [])


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("knobs", {"type": "Gone"}),
        ("knobs", {"gone": 1}),
        ("knobs", {"tiles": 0}),
        ("knobs", {"rows": 4.0}),
        ("knobs", {"vectors": 6}),
        ("default", {"tiles": 99}),
    ],
)
def test_a_record_that_no_longer_fits_gives_way_with_a_notice(target, record, field, change):
    stale = dataclasses.replace(record, ratio=0.5, **{field: getattr(record, field) | change})
    used, count, (notice,) = outcome(target, [stale, record])
    assert (used, count) == (True, 1) and "no longer fit" in notice
