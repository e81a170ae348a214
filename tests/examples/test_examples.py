import contextlib
import http.client
import io
import json
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scripted_engine import scene, scripted, write_artifact
from videos import film

from tvm_mrcnn import Module

ROOT = Path(__file__).parents[2]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@contextlib.contextmanager
def service(artifact):
    limits = ["--port", "0", "--threads", "1", "--max-upload", "50000", "--max-pixels", "100000"]
    command = [sys.executable, ROOT / "examples/serve.py", artifact, *limits]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.kill()


@pytest.fixture(scope="module")
def port(tiny_artifact):
    with service(tiny_artifact) as (_, number):
        yield number


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=240))


def ask(port, body=None, headers=None):
    with connect(port) as connection:
        connection.request(*(("GET", "/health") if body is None else ("POST", "/detect")), body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def photo(seed):
    return png(np.random.default_rng(seed).integers(0, 256, (6 + seed, 120, 3), np.uint8))


@pytest.mark.slow
def test_200_concurrent_requests_equal_single_calls(port, tiny_artifact):
    images = [photo(seed) for seed in range(8)]
    wanted = [found.to_coco() for found in Module.load(tiny_artifact, threads=1)(images)]
    with ThreadPoolExecutor(200) as clients:
        answers = list(clients.map(lambda image: ask(port, image), images * 25))
    assert all(wanted) and [(status, content["detections"]) for status, content in answers] == [
        (200, rows) for rows in wanted * 25
    ]


def test_a_form_is_an_upload_too(port):
    form = b'--x\r\nContent-Disposition: form-data; name="f"; filename="a.png"\r\n\r\n' + photo(0) + b"\r\n--x--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert ask(port, form, headers) == ask(port, photo(0))
    assert ask(port, form[:100], headers)[0] == 400


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not an image"),
        (b"a.png", 400, "not an image"),
        (photo(0)[:500], 400, "cannot be read"),
        (png(np.zeros((400, 400), np.uint8)), 400, "100,000 pixels"),
        (bytes(200_000), 413, "50,000 bytes"),
    ],
    ids=["empty", "text", "cut off", "pixels", "bytes"],
)
def test_bad_uploads(port, body, status, message):
    answer = ask(port, body)
    assert answer[0] == status and message in answer[1]["error"]
    assert ask(port) == (200, {"status": "ok"})


def test_shutdown_answers_the_requests_in_progress(tiny_artifact):
    image = photo(0)
    with service(tiny_artifact) as (process, port), connect(port) as connection:
        connection.request("POST", "/detect", image[:10], {"Content-Length": len(image)})
        wanted = ask(port, image)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            while True:
                ask(port)
        connection.send(image[10:])
        response = connection.getresponse()
        assert (response.status, json.load(response)) == wanted and process.wait(60) == 0


def test_tracking(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    monkeypatch.setattr("scripted_engine.SCORES", (0.9, 0.8, 0.3))
    frames = [
        scene(red=(2 * n, 28, 2 * n + 24, 56), green=(50 - 2 * n, 2, 78 - 2 * n, 22), blue=None) for n in range(9)
    ]
    monkeypatch.setattr(sys, "argv", ["", write_artifact(tmp_path / "model"), film(str(tmp_path / "a.mp4"), frames)])
    with scripted():
        runpy.run_path(str(ROOT / "examples/track.py"))
    seen = [line.split() for line in capsys.readouterr().out.splitlines()]
    tracks = {(identity, name) for _, identity, name, *_ in seen}
    assert sorted(name for _, name in tracks) == ["green", "red"] and len(dict(tracks)) == 2 and len(seen) >= 14
    code = (ROOT / "examples/track.py").read_text().partition("import sys")[2]
    assert code in (ROOT / "docs/streams.md").read_text()
