"""A user's data and reward, read before torch is imported, so that a fault in them is reported at once."""

from dataclasses import dataclass
from typing import Self

from posttrain.config import TaskSettings
from posttrain.data import Dataset, Problem, Problems, Reading
from posttrain.rewards import Reward, load_reward
from posttrain.tables import Split
from posttrain.train.settings import RLSettings


@dataclass(frozen=True)
class Inputs:
    data: Dataset[Problem]
    eval_data: Dataset[Problem] | None
    reward: Reward | None

    @classmethod
    def read(cls, settings: RLSettings) -> Self:
        return cls(
            read_problems(settings, settings.data, "train", settings.limit, settings.check_rows),
            read_problems(settings, settings.eval_data, "test", settings.eval_limit)
            if settings.eval_data
            else None,
            read_reward(settings),
        )


def read_problems(
    settings: TaskSettings, source: str, split: Split, limit: int | None, check_rows: int | None = None
) -> Dataset[Problem]:
    reader = Problems(source, split, Reading.of(vars(settings)), need_answers=not settings.reward)
    dataset = Dataset(reader, limit=limit, check_rows=check_rows, digest_columns=bool(settings.reward))
    reader.commas.warn()
    return dataset


def read_reward(settings: TaskSettings) -> Reward | None:
    if not settings.reward:
        return None
    return load_reward(settings.reward, settings.reward_weight, settings.reward_timeout)
