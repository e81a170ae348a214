import gc
import io
import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
from predicting import on_call
from scripted_engine import save, scene, scripted, write_artifact
from videos import film, moving

from tvm_mrcnn import Detections, InputError, Module
from tvm_mrcnn.runtime import video

WAIT = 30  # seconds; only a test that fails waits so long


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scripted():
        yield Module.load(write_artifact(tmp_path / "model"))


def steps(results):
    """The number of each frame, after a check that it is that frame."""
    numbers = []
    for found in results:
        assert found.xyxy[0, 0] == pytest.approx(2 * found.frame, abs=1)
        numbers.append(found.frame)
    return numbers


def decoders():
    return [thread for thread in threading.enumerate() if thread.name == "decode"]


def test_a_result_per_frame_of_a_file(module):
    results = list(module.stream(film("a.mkv", moving(4), [0, 1, 5, 6]), masks=False))
    assert steps(results) == [0, 1, 2, 3] and [found.time for found in results] == pytest.approx([0, 0.1, 0.5, 0.6])
    last = results[-1][:1]
    assert isinstance(last, Detections) and last.box_masks is None and last.draw(last.image).size == (80, 60)
    assert steps(module.stream(Path("a.mkv"), every=2)) == [0, 2]
    assert steps(module.stream(io.BytesIO(Path("a.mkv").read_bytes()))) == [0, 1, 2, 3]


@pytest.mark.parametrize("named", [False, True])
def test_a_pipe_loses_no_frame(module, named):
    data = Path(film("a.ts", moving(12))).read_bytes()
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as feeder:
        feeder.submit(Path("pipe").write_bytes, data)
        if named:
            assert steps(module.stream("pipe")) == list(range(12))
        else:
            with Path("pipe").open("rb") as file:
                assert steps(module.stream(file)) == list(range(12))


def test_a_program_can_end_while_its_standard_input_is_silent(module):
    source = """if True:
        import sys, scripted_engine, tvm_mrcnn
        with scripted_engine.scripted():
            results = tvm_mrcnn.Module.load("model").stream(sys.stdin.buffer)
        print([next(results).frame for _ in range(79)][-1])
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", source], stdin=PIPE, stdout=PIPE, env=environment) as process:
        process.stdin.write(Path(film("a.mkv", [scene()] * 80, codec="ffv1")).read_bytes())
        process.stdin.flush()
        assert process.wait(2 * WAIT) == 0 and process.stdout.read() == b"78\n"


def test_an_iterable_of_any_images(module):
    def camera(buffer):
        for frame in moving(6):
            buffer[:] = frame
            yield buffer

    assert steps(list(module.stream(camera(scene())))) == list(range(6))
    assert steps(module.stream([frame[..., ::-1] for frame in moving(3)], bgr=True, classes=["red"])) == [0, 1, 2]
    assert steps(module.stream(film("a.mp4", moving(2)), bgr=True, classes=["red"])) == [0, 1]
    assert steps(module.stream([save(Path("a.png"), moving(1)[0]), "not read", moving(3)[2]], every=2)) == [0, 2]
    assert steps(module.stream(moving(2), tile=48)) == [0, 1]


def test_it_is_lazy_and_decodes_while_the_model_runs(module, monkeypatch):
    drawn, ahead = [], threading.Event()

    def endless():
        for index in itertools.count():
            drawn.append(index)
            if index == 2:
                ahead.set()
            yield scene()

    waits = []
    calls = on_call(monkeypatch, 1, lambda: waits.append(ahead.wait(WAIT)))
    results = module.stream(endless())
    assert not drawn
    images = [weakref.ref(found.image) for found in itertools.islice(results, 50)]
    calls.clear()
    assert waits == [True] and len(drawn) <= 52 and sum(image() is not None for image in images) <= 2
    results.close()
    assert not decoders()


def test_leaving_the_loop_closes_the_file(module):
    film("a.mp4", moving(12))
    gc.collect()
    before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in module.stream("a.mp4"):
        break
    assert not decoders() and len(list(Path("/proc/self/fd").iterdir())) == before


@pytest.fixture
def address():
    """address(data) is that of a server on loopback which sends `data` to one client, and hangs up if it has any."""
    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(WAIT)

        def send(data):
            with server.accept()[0] as client:
                client.sendall(data) if data else client.recv(1)

        yield lambda data: pool.submit(send, data) and f"tcp://127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize("kind", ["address", "iterable"])
def test_a_live_source_drops_late_frames(module, address, monkeypatch, kind):
    on_call(monkeypatch, 1, lambda: [thread.join(WAIT) for thread in decoders()])  # a model slower than the source
    if kind == "address":
        results = module.stream(address(Path(film("a.ts", moving(12))).read_bytes()))
    else:
        results = module.stream(moving(12), live=True)
    numbers = steps(results)
    assert len(numbers) <= 2 and numbers[-1] == 11


def test_an_address_can_keep_every_frame(module, address):
    assert steps(module.stream(address(Path(film("a.ts", moving(12))).read_bytes()), live=False)) == list(range(12))


def test_a_silent_address_is_given_up_without_naming_its_password(module, address, monkeypatch):
    monkeypatch.setattr(video, "TIMEOUT", 0.2)
    with pytest.raises(InputError, match=r"^tcp://127\.0\.0\.1:\d+ "):
        next(module.stream(address(b"").replace("//", "//me:secret@")))


def test_an_error_comes_after_the_frames_before_it(module):
    results = module.stream([*moving(2), b"no image"])
    assert steps(itertools.islice(results, 2)) == [0, 1]
    with pytest.raises(InputError, match="not an image"):
        next(results)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [(None, {}, "NoneType"), ([], {"every": 0}, "every"), ([], {"classes": ["cat"]}, "cat")],
)
def test_bad_arguments_are_refused_at_once(module, source, options, message):
    with pytest.raises(InputError, match=message):
        module.stream(source, **options)


def test_videos_that_are_refused(module):
    with pytest.raises(InputError, match=r"gone\.mp4 cannot be read"):
        next(module.stream("gone.mp4"))
    with pytest.raises(InputError, match="past the limit of 100 pixels"):
        next(Module.load("model", max_pixels=100).stream(film("a.mp4", [np.zeros((16, 16, 3), np.uint8)])))
    with pytest.raises(InputError, match=r"module\.stream"):
        module("a.mp4")
