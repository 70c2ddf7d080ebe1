"""Absurd numbers are refused at once, and large but sensible ones are not."""

import pytest

import posttrain
from posttrain import UserError
from posttrain.config.base import alternatives, flag
from posttrain.model import ModelSource
from posttrain.train.settings import RLSettings
from posttrain.train.sft import SFTSettings

GIVEN = {"model": "m", "data": "d", "out": "o"}
NUMBERS = [
    (settings, name)
    for settings in (RLSettings, SFTSettings)
    for name, field in settings.model_fields.items()
    if {int, float} & {*alternatives(field.annotation)}
]


@pytest.mark.parametrize(("settings", "name"), NUMBERS)
def test_every_number_has_a_limit(settings, name):
    with pytest.raises(UserError, match=f"{flag(name)} .*: should be less than"):
        settings(**GIVEN, **{name: 10**31})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts_per_step": 500_000, "group_size": 4}, "2,000,000 responses a step, and the limit is"),
        ({"steps": 10**9, "eval_every": 10, "eval_data": "e"}, "at most 1,000,000 evaluations"),
    ],
)
def test_products_have_limits_too(changes, message):
    with pytest.raises(UserError, match=message):
        RLSettings(**GIVEN, **changes)


@pytest.mark.parametrize("changes", [{"eval_points": 5}, {"eval_every": 2}])
def test_steps_that_come_from_epochs_are_limited_before_weights_load(jobs, monkeypatch, changes):
    monkeypatch.setattr(ModelSource, "load", None)
    with pytest.raises(UserError, match=r"This is 5,000,000 steps.*Lower --epochs"):
        posttrain.sft(**jobs.sft("run", steps=None, epochs=10**6, eval_data=jobs.pairs, **changes))
    assert not (jobs.folder / "run").exists()


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (RLSettings, {"steps": 999_999_999, "prompts_per_step": 512, "group_size": 512, "clip_high": 1e9}),
        (SFTSettings, {"epochs": 10_000, "batch_size": 100_000, "max_tokens": 10**9}),
    ],
)
def test_large_but_sensible_numbers_are_taken(settings, changes):
    assert settings(**GIVEN, **changes).model_dump(include=set(changes)) == changes
