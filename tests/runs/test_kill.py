"""A killed process runs no clean-up: it leaves the folder as it is at that instant. So copy every instant."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import posttrain.runs
from posttrain.runs import RunFolder, resolve_model
from posttrain.runs.checkpoints import RECORD


def train(out, steps):
    weight = torch.zeros(4)
    with RunFolder.open(out, {"steps": steps}, {"data": "abc"}, may_change={"steps"}) as run:
        done = 0
        if checkpoint := run.resume():
            [weight] = checkpoint.read(["weight"])
            done = checkpoint.step
        for step in range(done + 1, steps + 1):
            weight += step
            run.record({"step": step, "weight": weight[0]}, [{"response": "a"}, {"response": "b"}])
            if step % 2 == 0:
                run.save_checkpoint(step, {"weight": weight}, {})
        with run.replacing_model() as folder:
            for name in ("first", "second"):
                (folder / name).write_text(str(int(weight[0])))


def read_tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def write_tree(folder, tree):
    folder.mkdir()
    for name, data in sorted(tree.items()):
        (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)


def every_instant(folder, work):
    """Each state of `folder` between two lines of the code that writes it, and each write half done."""
    watched = (str(Path(posttrain.runs.__file__).parent), shutil.__file__, __file__)
    states = [{}]

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(watched):
            return None
        old, new = states[-1], read_tree(folder)
        if new != old:
            for name, data in new.items():
                if data and data != old.get(name) and data not in old.values():  # written, not renamed
                    states.append(new | {name: data[: (len(old.get(name) or b"") + len(data)) // 2]})
            states.append(new)
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(tracer)
    return states


def test_the_same_command_finishes_a_run_that_was_killed_at_any_point(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut needs it
    whole = tmp_path / "whole"
    states = every_instant(whole, lambda: (train(whole, 2), (whole / "model/mine").touch(), train(whole, 6)))
    expected = read_tree(whole)
    assert expected["model/first"] == b"21"  # 1 + 2 + ... + 6
    assert any(".model.previous" in state and "model" not in state for state in states)

    had_model = had_mine = False
    for number, state in enumerate(states):
        killed = tmp_path / str(number)
        write_tree(killed, state)
        had_model |= "model" in state
        if had_model:
            model = read_tree(Path(resolve_model(killed)))
            step, _ = json.loads(model.pop(RECORD))["step"], model.pop("mine", None)
            assert int(model["first"]) == sum(range(step + 1))
            assert model in ({"first": b"3", "second": b"3"}, {"first": b"21", "second": b"21"})
        train(killed, 6)
        had_mine |= "model/mine" in state
        assert ("model/mine" in read_tree(killed)) == had_mine
        assert read_tree(killed) | {"model/mine": b""} == expected, sorted(state)
