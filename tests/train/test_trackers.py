import sys
from importlib.machinery import ModuleSpec
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import posttrain
from posttrain import UserError
from tests.jobs import metrics


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", Mock(__spec__=ModuleSpec("wandb", None)))
    return sys.modules["wandb"]


def test_trackers_get_each_steps_numbers_and_follow_a_resumed_run(jobs, wandb):
    for steps in (2, 3):
        out = posttrain.sft(**jobs.sft("run", steps=steps, log_to=["tensorboard", "wandb"])).out
    losses = [(line["step"], pytest.approx(line["loss"])) for line in metrics(out)]

    events = EventAccumulator(f"{out}/tensorboard").Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == losses
    run = wandb.init.return_value
    assert [(call.kwargs["step"], call.args[0]["loss"]) for call in run.log.call_args_list] == losses
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["config"]["steps"] == 3 and run.finish.call_count == 2


def test_a_tracker_that_cannot_start_is_explained(jobs, wandb, monkeypatch):
    wandb.init.side_effect = RuntimeError("no key")
    with pytest.raises(UserError, match="no key\nRun `wandb login`"):
        posttrain.sft(**jobs.sft("run", log_to="wandb"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        posttrain.sft(**jobs.sft("other", log_to="wandb"))
    assert not (jobs.folder / "other").exists()
