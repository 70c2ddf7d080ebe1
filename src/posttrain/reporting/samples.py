"""Chooses the samples that a page holds, in one pass and in memory that does not grow with the log."""

import heapq
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from posttrain.core.text import counted
from posttrain.reporting.runs import Run, SampleLine, lines_of


@dataclass(frozen=True)
class Samples:
    total: int
    shown: list[tuple[str, SampleLine]]
    """Each with its run's name."""

    @classmethod
    def of(cls, runs: Sequence[Run], most: int) -> Self:
        total, shown = 0, list[tuple[str, SampleLine]]()
        # The smallest first, so that the others get the room which it does not need.
        waiting = sorted((run for run in runs if run.is_rl), key=lambda run: run.total("samples"))
        for done, run in enumerate(waiting):
            count, chosen = _choose(_logged(run), (most - len(shown)) // (len(waiting) - done))
            total += count
            shown += [(run.name, line) for line in chosen]
        return cls(total, shown)

    @property
    def coverage(self) -> str:
        if len(self.shown) == self.total:
            return f"The page holds every sample, {self.total:,} in all."
        return (
            f"The page holds {len(self.shown):,} of {counted(self.total, 'sample')}: a random draw, in which "
            "those with error tokens get up to half the room. --samples sets the limit."
        )

    def for_script(self) -> dict[str, Any]:
        """A group's samples share their prompt, so it is stored once."""
        prompts = {text: at for at, text in enumerate(dict.fromkeys(line.prompt for _, line in self.shown))}
        rows = [
            line.model_dump(exclude={"response", "error_characters"}, exclude_none=True)
            | {"run": run, "prompt": prompts[line.prompt], "pieces": _pieces(line)}
            for run, line in self.shown
        ]
        return {"prompts": list(prompts), "samples": rows}


def _logged(run: Run) -> Iterator[SampleLine]:
    """Up to the step that the charts show, however far the run has gone since."""
    lines = lines_of(run.folder / "samples.jsonl", SampleLine)
    return itertools.takewhile(lambda line: line.step <= run.step, lines)


def _choose(lines: Iterator[SampleLine], room: int) -> tuple[int, list[SampleLine]]:
    """How many there are, and those with the highest random tickets, in their order in the log."""
    tickets, count = random.Random(0), 0
    anyone: list[tuple[float, int, SampleLine]] = []
    with_errors: list[tuple[float, int, SampleLine]] = []
    for count, line in enumerate(lines, 1):
        entry = (tickets.random(), count, line)
        for heap, size in ((anyone, room), (with_errors, room // 2))[: 2 if line.error_spans else 1]:
            if len(heap) < size:
                heapq.heappush(heap, entry)
            else:
                heapq.heappushpop(heap, entry)
    by_claim = {number: line for _, number, line in [*with_errors, *sorted(anyone, reverse=True)]}
    return count, [by_claim[number] for number in sorted(list(by_claim)[:room])]


def _pieces(line: SampleLine) -> list[tuple[str, str]]:
    """Its parts, each with its kind of error or "". Cut here, as JavaScript counts characters otherwise."""
    pieces, done = [], 0
    for span, (start, end) in zip(line.error_spans, line.error_characters, strict=False):
        start, end = max(start, done), max(start, end, done)
        pieces += [(line.response[done:start], ""), (line.response[start:end], span.kind)]
        done = end
    return [(text, kind) for text, kind in [*pieces, (line.response[done:], "")] if text]
