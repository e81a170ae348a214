import contextlib
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tvm_mrcnn import tune
from tvm_mrcnn.errors import Error
from tvm_mrcnn.tuning import remote

CONV = ["--op", "conv2d", "--shape", "1,16,9,11"]


@contextlib.contextmanager
def serving(*arguments):
    with subprocess.Popen([sys.executable, "-m", "tvm_mrcnn.rpc", *arguments], stdout=subprocess.PIPE) as process:
        try:
            assert b"listens on 127.0.0.1:" in process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def tracker():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving("tracker", "--port", str(port)):
        yield "127.0.0.1", port


def worker(tracker, key):
    return serving("worker", "--tracker", "{}:{}".format(*tracker), "--key", key)


def tune_on(address, key, folder, trials):
    where = ["--rpc", "{}:{}".format(*address), "--rpc-key", key, "--tuning-logs", str(folder)]
    return tune.main([*CONV, *where, "--trials", str(trials)])


def test_a_run_goes_on_when_one_of_two_workers_is_killed(tracker, tmp_path, logged):
    killed = threading.Event()

    def kill_in_a_session(process):
        while process.poll() is None:
            # Beside its server, a worker has a process for the session that it is in.
            if any(tmp_path.rglob("*.jsonl")) and len(psutil.Process(process.pid).children(recursive=True)) > 1:
                time.sleep(0.1)
                killed.set()
                process.kill()
                return
            time.sleep(0.02)

    with worker(tracker, "pair") as first, worker(tracker, "pair"):
        threading.Thread(target=kill_in_a_session, args=[first], daemon=True).start()
        assert tune_on(tracker, "pair", tmp_path, 8) == 0
        assert killed.is_set() and remote.Tracker(tracker, "pair", "cpu").workers() == 1
    records = logged(tmp_path)
    assert len(records) == 9 and sum(record["ratio"] > 0 for record in records) >= 8


def test_no_worker_for_the_key(tracker, tmp_path):
    with pytest.raises(Error, match="no worker with the key 'absent'"):
        tune_on(tracker, "absent", tmp_path, 1)


@pytest.mark.parametrize("listens", [False, True])
def test_no_tracker(tmp_path, monkeypatch, listens):
    monkeypatch.setattr(remote, "_ANSWER_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        with pytest.raises(Error, match="No RPC tracker answers"):
            tune_on(silent.getsockname(), "any", tmp_path, 1)
