"""Tuning logs: where they are, and their records. docs/tuning.md describes the format."""

import dataclasses
import importlib.metadata
import json
import math
import os
import re
import secrets
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import InputError
from tvm_mrcnn.system import host
from tvm_mrcnn.targets import Target

FORMAT_VERSION = 1
TVM_VERSION = importlib.metadata.version("apache-tvm")
SHIPPED = (Path(__file__).parents[1] / "tuning_logs").resolve()
Notice = Callable[[str], None]
Encoded = dict[str, Any]  # a dataclass: its class's name as "type", and its fields


@dataclass(frozen=True)
class Measurement:
    """One set of knobs, timed in turns with the default ones."""

    hardware: str
    device: str
    threads: int
    op: Encoded
    rows: int  # of the output that it was tuned for
    knobs: Encoded
    default: Encoded
    default_seconds: float = 0.0  # per call
    ratio: float = 0.0  # its time over the default's; 0 if it failed
    pairs: int = 0
    confirmed: bool = False  # it won a second, longer comparison, which `ratio` and `pairs` are then from
    error: str = ""
    tvm: str = TVM_VERSION

    @property
    def key(self) -> tuple[str, int]:
        return canonical(self.op), self.rows

    def content(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def line(self) -> str:
        return json.dumps(self.content(), separators=(",", ":")) + "\n"


def encode_op(op: Any) -> Encoded:
    """Fields at their default are left out, so that an operator can gain fields and keep its records."""

    def changed(value: Any) -> Any:
        if not dataclasses.is_dataclass(value):
            return value
        fields = [f for f in dataclasses.fields(value) if f.compare and getattr(value, f.name) != f.default]
        return {field.name: changed(getattr(value, field.name)) for field in fields}

    return json.loads(json.dumps({"type": type(op).__name__, **changed(op)}))


def encode_knobs(knobs: Any) -> Encoded:
    return {"type": type(knobs).__name__, **dataclasses.asdict(knobs)}


def canonical(encoded: Encoded) -> str:
    return json.dumps(encoded, sort_keys=True)


def hardware_name(target: Target) -> str:
    """Logs serve the targets that have this name in common."""
    if target.device != "cpu":
        name = "-".join([target.device, *(f"sm_{architecture}" for architecture in target.gpu_architectures)])
    else:
        cpu = str(target.tvm.attrs.get("mcpu", "generic"))
        name = f"{target.machine if cpu == 'generic' else cpu}-{32 * target.lanes}bit"
    return re.sub(r"[^\w-]", "_", name)


def user_folder() -> Path:
    base = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".local" / "share") / "tvm_mrcnn" / "tuning_logs"


def default_folder() -> Path:
    """Where a run writes: the project's own folder in a checkout, and the user's once installed."""
    return SHIPPED if SHIPPED.with_name("pyproject.toml").is_file() else user_folder()


def load(target: Target, folder: Path | None, notice: Notice) -> list[Measurement]:
    """A target's records: those in `folder`, or without one the shipped ones and the user's."""
    hardware = hardware_name(target)
    if folder is not None:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give --tuning-logs the folder that `tune` wrote to.")
        return read(folder, hardware, notice)
    shipped = read(SHIPPED / hardware, hardware, notice)
    if target.name == "llvm":  # knobs that suit a few cores may leave many idle
        shipped = [record for record in shipped if host.default_threads() <= 2 * record.threads]
    return shipped + read(user_folder() / hardware, hardware, notice)


def read(folder: Path, hardware: str | None, notice: Notice) -> list[Measurement]:
    """The records anywhere under a folder, for one hardware or for all."""
    records = []
    for path in sorted(folder.rglob("*.jsonl")):
        skipped: Counter[str] = Counter()
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            notice(f"Skipped the tuning log {path}: {error.strerror}.")
            continue
        for line in filter(bytes.strip, lines):
            try:
                record = _parsed(line)
            except _Unusable as error:
                skipped[str(error)] += 1
                continue
            if hardware in (None, record.hardware):
                records.append(record)
        for reason, count in skipped.items():
            notice(f"Skipped {count} {'line' if count == 1 else 'lines'} of {path}: {reason}.")
    return records


class _Unusable(Exception):
    pass


def _parsed(line: bytes) -> Measurement:
    try:
        content = json.loads(line)
        if content["format_version"] != FORMAT_VERSION:
            raise _Unusable(f"the format's version is not {FORMAT_VERSION}")
        record = Measurement(**{field.name: content[field.name] for field in dataclasses.fields(Measurement)})
        kinds = {dict: "op knobs default", int: "threads rows pairs", str: "hardware error", bool: "confirmed"}
        sound = all(type(getattr(record, name)) is kind for kind, names in kinds.items() for name in names.split())
        sound &= bool(re.fullmatch(r"[\w-]+", record.hardware))  # it names a folder
        sound &= record.rows > 0 and 0 <= record.default_seconds < math.inf and 0 <= record.ratio < math.inf
    except (ValueError, KeyError, TypeError, RecursionError):
        sound = False
    if not sound or (record.ratio == 0) != bool(record.error):
        raise _Unusable("damaged or cut off")
    if record.tvm != TVM_VERSION:
        raise _Unusable(f"measured with another TVM than {TVM_VERSION}")
    return record


def winners(records: Iterable[Measurement]) -> list[Measurement]:
    """The confirmed gains, the largest first. Those from before a template gained knobs come after the rest."""
    gains = (record for record in records if record.confirmed and 0 < record.ratio < 1)
    return sorted(gains, key=lambda record: (-len(record.default), record.ratio))


class Writer:
    """Appends to a file that no other run has, so that runs cannot damage each other's logs."""

    def __init__(self, folder: Path, hardware: str) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}.jsonl"
        self.path, self._lock = folder / hardware / name, threading.Lock()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise InputError(
                f"Cannot write logs in {self.path.parent} ({error.strerror}). Give --tuning-logs another folder."
            ) from None

    def append(self, record: Measurement) -> None:
        with self._lock, self.path.open("a", encoding="ascii") as file:
            file.write(record.line())
            file.flush()
            os.fsync(file.fileno())
