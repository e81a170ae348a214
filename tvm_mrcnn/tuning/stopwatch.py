"""Checking a candidate kernel against the default one, and timing the two in turns. This needs no compiler."""

import io
import lzma
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tvm_mrcnn.tuning import samples

Case = dict[str, Any]  # one call: inputs and output (recipes), sizes, and its share of the time (0: only checked)
Built = dict[str, Any]  # a kernel's files: library, weights; and overwrites, as in `Kernel`

# The largest difference from the default's output, as a share of that output's largest value.
_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "uint16": 2e-2, "uint8": 2e-2, "int8": 2e-2}
LEAST_GAIN = 0.02
_CHANCE = 0.01  # of a candidate that is no faster winning enough pairs
_HOPELESS = (2.0, 1.1, 1.0)  # screening stops if every one of the first 1, 2, or more pairs has a ratio above this
_WRONG = {"error": "its output differs from the default's"}


class Device(Protocol):
    def load(self, library: Path) -> Any: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def weight(self, array: np.ndarray) -> Any: ...

    def download(self, tensor: Any) -> np.ndarray: ...

    def run(self, kernel: Any, arguments: list[Any]) -> None: ...

    def seconds(self, kernel: Any, arguments: list[Any], weights: list[Any]) -> float:
        """The time of one call that finds its weights out of the caches, as it does in a model."""


@dataclass(frozen=True)
class _Loaded:
    kernel: Any
    weights: list[Any]
    overwrites: int | None


class Stopwatch:
    """`cases` are a task's calls. Candidates are first tried on `quick` ones, where those differ."""

    def __init__(self, device: Device, folder: Path, cases: list[Case], quick: list[Case], default: Built) -> None:
        self._device, self._folder, self._cases = device, folder, cases
        self._default = self._load(default)
        self._quick = _Course(device, quick or cases, self._default)
        self._whole = None if quick else self._quick
        self.default_seconds = self._quick.default_seconds

    def measure_default(self) -> dict[str, Any]:
        seconds = statistics.median(self._full().seconds(self._default) for _ in range(3))
        return {"default_seconds": _rounded(seconds), "ratio": 1.0}

    def trial(self, built: Built, bar: float) -> dict[str, Any]:
        """The measured fields of a record. A candidate whose ratio is under `bar` gets a second contest."""
        candidate = self._load(built)
        if not self._quick.agrees(candidate):
            return _WRONG
        pairs = self._quick.screen(candidate)
        if _ratio(pairs) >= bar:
            return _fields(pairs, confirmed=False) | ({} if self._quick is self._whole else {"default_seconds": 0.0})
        if self._full() is not self._quick and not self._full().agrees(candidate):
            return _WRONG
        # What picked the candidate was partly luck, so none of it counts towards the verdict.
        pairs, won = self._full().contest(candidate)
        return _fields(pairs, confirmed=won and _ratio(pairs) <= 1 - LEAST_GAIN)

    def ratio(self, built: Built, pairs: int) -> float:
        candidate = self._load(built)
        return _ratio([self._full().pair(candidate, turn) for turn in range(pairs)])

    def _full(self) -> "_Course":
        self._whole = self._whole or _Course(self._device, self._cases, self._default)
        return self._whole

    def _load(self, built: Built) -> _Loaded:
        weights = [self._device.weight(_read_array(self._folder / name)) for name in built["weights"]]
        return _Loaded(self._device.load(self._folder / built["library"]), weights, built["overwrites"])


class _Course:
    """Some cases, with their data on the device and the default kernel's answers."""

    def __init__(self, device: Device, cases: list[Case], default: _Loaded) -> None:
        self._device, self._cases, self._default = device, cases, default
        self._inputs = [[device.upload(samples.make(r, i)) for i, r in enumerate(case["inputs"])] for case in cases]
        self._outputs: list[Any] = []
        self._expected = self._answers(default)
        self.default_seconds = self.seconds(default)

    def agrees(self, candidate: _Loaded) -> bool:
        tolerances = (case.get("tolerance", 0) for case in self._cases)
        return all(map(_agree, self._answers(candidate), self._expected, tolerances))

    def screen(self, candidate: _Loaded) -> list[tuple[float, float]]:
        pairs = []
        for turn in range(self._pairs_in(0.3, least=5, most=21)):
            pairs.append(self.pair(candidate, turn))
            if min(own / default for own, default in pairs) > _HOPELESS[min(turn, len(_HOPELESS) - 1)]:
                break
        return pairs

    def contest(self, candidate: _Loaded) -> tuple[list[tuple[float, float]], bool]:
        """A sign test, which needs no assumption about the noise. It stops once it is lost."""
        count, pairs = self._pairs_in(1.0, least=14, most=61), []
        for turn in range(count):
            pairs.append(self.pair(candidate, turn))
            losses = sum(own >= default for own, default in pairs)
            if sum(math.comb(count, fewer) for fewer in range(losses + 1)) / 2**count > _CHANCE:
                return pairs, False
        return pairs, True

    def pair(self, candidate: _Loaded, turn: int) -> tuple[float, float]:
        """The candidate's time and the default's. They take turns to go first."""
        if turn % 2:
            return self.seconds(candidate), self.seconds(self._default)
        default = self.seconds(self._default)
        return self.seconds(candidate), default

    def seconds(self, loaded: _Loaded) -> float:
        return sum(
            case["share"] * self._device.seconds(loaded.kernel, self._arguments(loaded, index), loaded.weights)
            for index, case in enumerate(self._cases)
            if case["share"]
        )

    def _pairs_in(self, seconds: float, least: int, most: int) -> int:
        return max(least, min(most, int(seconds / (2 * self.default_seconds))))

    def _answers(self, loaded: _Loaded) -> list[np.ndarray]:
        """Outputs start as NaN, so that a gap shows, or as the input whose memory they take over in a model."""
        self._outputs = []
        for index, case in enumerate(self._cases):
            if loaded.overwrites is None:
                start = np.empty(case["output"]["shape"], case["output"]["dtype"])
                start.view(np.uint8).fill(0xFF)  # NaN, in any floating-point type
            else:
                start = samples.make(case["inputs"][loaded.overwrites], loaded.overwrites)
            self._outputs.append(self._device.upload(start))
            self._device.run(loaded.kernel, self._arguments(loaded, index))
        return [self._device.download(output) for output in self._outputs]

    def _arguments(self, loaded: _Loaded, index: int) -> list[Any]:
        output = self._outputs[index]
        inputs = [output if at == loaded.overwrites else tensor for at, tensor in enumerate(self._inputs[index])]
        return [*inputs, *loaded.weights, *self._cases[index]["sizes"], output]


def _read_array(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="c")
    return np.load(io.BytesIO(lzma.decompress(path.read_bytes())))


def _agree(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Within a share of the largest value: `tolerance`, or that of the type if it is more."""
    tolerance = max(tolerance, _TOLERANCES[expected.dtype.name])
    found, expected = samples.numbers(found), samples.numbers(expected)
    largest = max(float(expected.max()), -float(expected.min()))
    difference = np.subtract(found, expected, out=found)
    limit = tolerance * largest
    return bool(difference.max() <= limit and difference.min() >= -limit)  # not so with NaN


def _ratio(pairs: list[tuple[float, float]]) -> float:
    return statistics.median(own / default for own, default in pairs)


def _fields(pairs: list[tuple[float, float]], confirmed: bool) -> dict[str, Any]:
    seconds = _rounded(statistics.median(default for _, default in pairs))
    return {"default_seconds": seconds, "ratio": _rounded(_ratio(pairs)), "pairs": len(pairs), "confirmed": confirmed}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
