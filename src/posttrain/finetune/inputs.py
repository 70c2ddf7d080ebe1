"""A user's data, read before torch is imported, so that a fault in it is reported at once."""

from dataclasses import dataclass
from typing import Self

from posttrain.data import Conversation, Conversations, Dataset, Problem, Problems, Reading
from posttrain.train.settings import SFTSettings


@dataclass(frozen=True)
class Inputs:
    train: Dataset[Conversation]
    held_out: Dataset[Conversation] | None
    benchmarks: dict[str, Dataset[Problem]]

    @classmethod
    def read(cls, settings: SFTSettings) -> Self:
        reading = Reading.of(vars(settings))
        train = Conversations(settings.data, "train", reading)
        held_out = Conversations(settings.eval_data, "test", reading) if settings.eval_data else None
        return cls(
            Dataset(train, limit=settings.limit, limit_counts_rejected=True, check_rows=settings.check_rows),
            Dataset(held_out, limit=settings.eval_limit, limit_counts_rejected=True) if held_out else None,
            {
                source: Dataset(Problems(source, "test", reading), limit=settings.eval_limit)
                for source in settings.benchmark
            },
        )
