"""Runs `predict` on the scripted artifact of the fixture `workplace`, and reads what it wrote."""

import json
from pathlib import Path

from scripted_engine import ScriptedEngine

from tvm_mrcnn import predict


def run(*arguments):
    return predict.main(["model", *arguments])


def rows(name="out.json"):
    return json.loads(Path(name).read_text())


def pictures_in(name="out.json"):
    return list(dict.fromkeys((row["image_id"], row["file_name"]) for row in rows(name)))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def on_call(monkeypatch, number, action, owner=ScriptedEngine, name="run"):
    """Do `action` before that call of the model. Returns a list that gets the arguments of every call."""
    calls, real = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == number:
            action()
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls
