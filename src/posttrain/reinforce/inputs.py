"""A user's data and reward, read before torch is imported, so that a fault in them is reported at once."""

from dataclasses import dataclass
from typing import Self

from posttrain.data import ProblemSet, load_problems
from posttrain.rewards import Reward, load_reward
from posttrain.settings import RLSettings, TaskSettings
from posttrain.tables import Split


@dataclass(frozen=True)
class Inputs:
    data: ProblemSet
    eval_data: ProblemSet | None
    reward: Reward | None

    @classmethod
    def read(cls, settings: RLSettings) -> Self:
        return cls(
            read_problems(settings, settings.data, "train"),
            read_problems(settings, settings.eval_data, "test") if settings.eval_data else None,
            read_reward(settings),
        )


def read_problems(settings: TaskSettings, source: str, split: Split) -> ProblemSet:
    return load_problems(
        source,
        split=split,
        columns=settings.column,
        prompt_format=settings.prompt_format,
        need_answers=settings.reward is None,
        image_folder=settings.image_folder,
    )


def read_reward(settings: TaskSettings) -> Reward | None:
    if not settings.reward:
        return None
    return load_reward(settings.reward, settings.reward_weight, settings.reward_timeout)
