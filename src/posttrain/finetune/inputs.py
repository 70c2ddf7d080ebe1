"""A user's data, read before torch is imported, so that a fault in it is reported at once."""

import itertools
from dataclasses import dataclass
from typing import Self

from posttrain.core import progress
from posttrain.data import Conversation, Conversations, ProblemSet, Reading, Rejected, load_problems
from posttrain.data.rejected import report
from posttrain.settings import SFTSettings
from posttrain.tables import Split


@dataclass(frozen=True)
class Rows:
    source: str
    conversations: list[Conversation]
    rejected: list[Rejected]
    digest: str
    formatted: bool

    @classmethod
    def read(cls, source: str, split: Split, reading: Reading, limit: int | None) -> Self:
        data, usable, rejected = Conversations(source, split, reading), [], []
        with progress.task(f"Reading {source}") as task:
            for row in itertools.islice(data, limit):
                if isinstance(row, Rejected):
                    rejected.append(row)
                else:
                    usable.append(Conversation(row.messages, row.tools, row.row, row.where))  # not its source
                task.advance()
        if not usable:
            report(source, 0, rejected)
        return cls(source, usable, rejected, data.digest, data.layout.formatted)


@dataclass(frozen=True)
class Inputs:
    train: Rows
    held_out: Rows | None
    benchmarks: dict[str, ProblemSet]

    @classmethod
    def read(cls, settings: SFTSettings) -> Self:
        reading = Reading.of(vars(settings))
        return cls(
            Rows.read(settings.data, "train", reading, settings.limit),
            Rows.read(settings.eval_data, "test", reading, settings.eval_limit)
            if settings.eval_data
            else None,
            {source: load_problems(source, split="test", **vars(reading)) for source in settings.benchmark},
        )
