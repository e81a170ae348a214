"""Measure this round of candidate kernels. It needs NumPy and apache-tvm-ffi, and no compiler."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_mrcnn.errors import Error
from tvm_mrcnn.tuning.local import Here
from tvm_mrcnn.tuning.measurer import Job, Measurer

ROUND, KERNELS, RESULTS = "round.json", "kernels", "results.jsonl"


def main(folder: Path, argv: Sequence[str] | None = None) -> int:
    started, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, metavar="M", help="stop after this long (default: 9)")
    parser.add_argument("--out", type=Path, default=folder, metavar="DIR", help=f"for {RESULTS} (default: the round)")
    args = parser.parse_args(argv)
    try:
        content = json.loads((folder / ROUND).read_text(encoding="utf-8"))
    except ValueError:
        raise Error(f"{folder / ROUND} is damaged. Copy the round again.") from None
    results = args.out / RESULTS
    args.out.mkdir(parents=True, exist_ok=True)
    measurer = Measurer(Here(content["target"]), folder / KERNELS)
    try:
        _measure(measurer, content["jobs"], results, started + 60 * args.minutes)
    finally:
        measurer.close()
    print(f"Bring {results} back, and give its folder to `tvm-mrcnn tune --import`.")
    return 0


def _measure(measurer: Measurer, entries: list[dict[str, Any]], results: Path, deadline: float) -> None:
    """An entry is a job, with the start of each candidate's record. Those that have a result already are left out."""
    (device, threads), done = measurer.describe(), _done(results)
    with results.open("a", encoding="ascii", buffering=1) as file:
        if file.tell() and not results.read_bytes().endswith(b"\n"):
            file.write("\n")

        def write(record: dict[str, Any]) -> None:
            file.write(json.dumps({**record, "device": device, "threads": threads}, separators=(",", ":")) + "\n")

        for number, entry in enumerate(entries, 1):
            if time.monotonic() >= deadline:
                print("Time is up. Another run goes on from here.", file=sys.stderr)
                break
            print(f"{number}/{len(entries)} {entry['job']['name']}", file=sys.stderr, flush=True)
            for record in entry["failed"]:
                if _identity(record) not in done:
                    write(record)
            records = entry["records"]
            waiting = [
                built for built in entry["job"]["candidates"] if _identity(records[built["library"]]) not in done
            ]
            for built, fields in measurer.run(Job(**{**entry["job"], "candidates": waiting}), deadline):
                write(records[built["library"]] | fields)


def _identity(record: dict[str, Any]) -> str:
    return json.dumps([record[name] for name in ("hardware", "op", "rows", "knobs")], sort_keys=True)


def _done(results: Path) -> set[str]:
    done = set()
    for line in results.read_bytes().splitlines() if results.exists() else ():
        try:
            done.add(_identity(json.loads(line)))
        except (ValueError, KeyError, TypeError):
            continue  # torn by a kill, so it is measured again
    return done
