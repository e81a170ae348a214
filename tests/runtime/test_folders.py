"""Writing an artifact's folder: wherever it is, and however the writing ends."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tvm_mrcnn import artifact
from tvm_mrcnn.commands import ending
from tvm_mrcnn.errors import ArtifactError

MANIFEST = '{\n "format": "tvm_mrcnn artifact",\n "format_version": 2\n}'
NAMES = ["manifest.json", "model.so", "record.npz", "weights.bin"]

BUSY = """
import ctypes, pathlib, sys, time
from tvm_mrcnn import artifact
from tvm_mrcnn.commands import ending

def main(_):
    with artifact.replacing(pathlib.Path(sys.argv[1])) as folder:
        (folder / "weights.bin").write_text("half")
        try:
            print(flush=True)
            if sys.argv[2] == "native":  # no signal ends this wait
                libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
                libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
            time.sleep(100)
        except KeyboardInterrupt:
            print("a complaint", file=sys.stderr)
            raise RuntimeError("as TVM passes it on")

ending.run(main)
"""


def write(out, text):
    with artifact.replacing(out) as folder:
        for name in NAMES:
            (folder / name).write_text(MANIFEST if name == "manifest.json" else text)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def holds(folder, text):
    return tree(folder) == dict.fromkeys(NAMES, text) | {"manifest.json": MANIFEST}


@pytest.fixture(params=["free", "mount point", "read-only parent", "current folder"])
def out(request, tmp_path, monkeypatch):
    """An empty folder."""
    (folder := tmp_path / "out").mkdir()
    if code := {"mount point": errno.EXDEV, "read-only parent": errno.EROFS}.get(request.param):
        for real, position in ((Path.rename, 1), (Path.mkdir, 0)):

            def confined(*arguments, real=real, position=position, **options):
                if folder not in (arguments[position], *arguments[position].parents):
                    raise OSError(code, os.strerror(code))
                return real(*arguments, **options)

            monkeypatch.setattr(Path, real.__name__, confined)
    if request.param != "current folder":
        return folder
    monkeypatch.chdir(folder)
    return Path()


def test_writing_and_replacing_keep_the_permissions(out, tmp_path):
    out.chmod(0o750)
    write(out, "first")
    assert holds(out, "first")
    (out / "weights.bin").chmod(0o600)
    write(out, "second")
    assert holds(out, "second") and [path.name for path in tmp_path.iterdir()] == ["out"]
    assert [path.stat().st_mode & 0o777 for path in (out, out / "weights.bin")] == [0o750, 0o600]


@pytest.mark.parametrize("parent", ["rw", "ro"])
def test_a_real_mount_point(tmp_path, parent):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "mount", "--bind", tmp_path, tmp_path]).returncode:
        pytest.skip("hardware: this system allows no private mounts")
    for name in ("volume", "parent/out"):
        (tmp_path / name).mkdir(parents=True)
    write(tmp_path / "volume", "first")
    mounts = f"mount --bind -o {parent} parent parent && mount --bind volume parent/out"
    code = "from test_folders import *; write(Path('parent/out'), 'second')"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [*private, "sh", "-c", f'{mounts} && "$0" -c "$1"', sys.executable, code]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, check=True)
    assert holds(tmp_path / "volume", "second") and tree(tmp_path / "parent") == {"out": False}


@pytest.mark.parametrize("step", range(8))
def test_an_interruption_while_files_move_restores_the_last_artifact(tmp_path, monkeypatch, step):
    monkeypatch.chdir(tmp_path)
    write(Path(), "first")
    moves, real = [], Path.rename

    def rename(source, target):
        moves.append(real(source, target))
        names = [path.name for path in artifact.entries(tmp_path)]
        assert "manifest.json" not in names or names == NAMES
        if len(moves) == step + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        write(Path(), "second")
    assert holds(tmp_path, "first")


def test_an_empty_file_system_keeps_its_own_folder(tmp_path):
    (tmp_path / "lost+found").mkdir()
    write(tmp_path, "first")
    write(tmp_path, "second")
    (tmp_path / "lost+found").rmdir()
    assert holds(tmp_path, "second")


@pytest.mark.parametrize("damage", [MANIFEST[:40], MANIFEST[:5], "", "\0" * 99, "[" * 10**5, "[]", None], ids=range(7))
def test_recompiling_cures_a_damaged_manifest(tmp_path, damage):
    write(tmp_path, "first")
    (tmp_path / "manifest.json").unlink() if damage is None else (tmp_path / "manifest.json").write_text(damage)
    write(tmp_path, "second")
    assert holds(tmp_path, "second")


@pytest.mark.parametrize(
    "files",
    [{"manifest.json": '{"name": "an app"}'}, {"manifest.json": "{cut"}, {"model.so": "x", "weights.bin": "x"}],
)
def test_other_programs_files_of_the_same_names_stay(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ArtifactError, match="left alone"):
        write(tmp_path, "new")
    assert tree(tmp_path) == files


@pytest.mark.parametrize("error", [OSError(28, os.strerror(28)), RuntimeError(f"ld: final link: {os.strerror(28)}")])
def test_a_full_disk_is_named_and_nothing_is_left(tmp_path, error):
    with pytest.raises(ArtifactError, match=r"is full, so .*deep/out was not written"):  # noqa: SIM117
        with artifact.replacing(tmp_path / "deep/out"):
            raise error
    assert tree(tmp_path) == {}


def busy(out, where):
    process = subprocess.Popen([sys.executable, "-c", BUSY, out, where], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    while where == "native" and Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] != "S":
        os.sched_yield()
    return process


@pytest.mark.parametrize("where", ["Python", "native"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_one_line_and_leaves_nothing(tmp_path, number, where):
    with busy(tmp_path / "deep/out", where) as process:
        process.send_signal(number)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"interrupted\n", 128 + number)
    assert tree(tmp_path) == {}


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_run_clears_what_a_kill_left_but_not_what_is_in_use(tmp_path, monkeypatch, exists):
    if exists:
        write(tmp_path / "out", "first")
        monkeypatch.chdir(tmp_path / "out")
    with busy(tmp_path / "out", "Python") as process:
        write(tmp_path / "out", "second")
        in_use = "half" in tree(tmp_path).values()
        process.kill()
    write(tmp_path / "out", "third")
    assert in_use and holds(tmp_path / "out", "third") and len(list(tmp_path.iterdir())) == 1


def test_an_error_cannot_drive_the_terminal_and_handlers_are_restored(capsys):
    def main(_):
        raise ArtifactError("a\x1b[2Jb\rc\nerror: d\udce9")

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match=r"^1$"):
        ending.run(main)
    assert capsys.readouterr().err == "error: a\\x1b[2Jb\\rc\n  error: d\\udce9\n"
    assert signal.getsignal(signal.SIGTERM) == before
