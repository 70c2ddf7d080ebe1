"""A plan as `--json` prints it."""

from dataclasses import dataclass

from posttrain.core.statistics import Interval
from posttrain.core.text_table import text_table
from posttrain.core.words import some_of
from posttrain.scaling.quantities import shown
from posttrain.scaling.text import span

_OPTIONS_SHOWN = 10


@dataclass(frozen=True)
class Option:
    name: str
    at: dict[str, float]
    value: float
    interval: Interval
    flops: float | None
    """None if the runs count only steps."""
    steps: int | None
    hours: float | None
    """At the pace of the fitted runs, if they are posttrain's own."""
    reuse: float | None
    """How often each problem would be used."""
    chance: float
    """That this option is the best."""
    intervals: dict[str, Interval]
    """For whichever of `at` and `flops` the plan chose. An end that is out of reach is infinite."""
    extrapolation: dict[str, float]


@dataclass(frozen=True)
class Plan:
    law: str
    outcome: str
    budget: float | None
    target: float | None
    best: Option
    others: tuple[Option, ...]
    """Best first."""
    left_out: tuple[str, ...]
    """The models that cannot reach the target, or on which the budget buys less than was ever measured."""
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        best = self.best
        goal = (
            f"Best for {self.budget:.3g} FLOPs"
            if self.target is None
            else f"Cheapest way to a {self.outcome} of {shown(self.target)}"
        )
        chosen = best.at | ({"flops": best.flops} if best.flops else {})
        rows = [
            [role, shown(value), self._interval(role), self._beyond(role)] for role, value in chosen.items()
        ]
        rows += [[name, cell, "", ""] for name, cell in _practical(best).items() if cell]
        rows.append([self.outcome, shown(best.value), span(*best.interval), ""])
        sections = [
            f"{goal}: {best.name}".removesuffix(": "),
            text_table([["", "Plan", "90% interval", ""], *rows]),
        ]
        if self.others:
            options = [best, *self.others][:_OPTIONS_SHOWN]
            heading = ["Model", "Chance best", self.outcome, "90% interval", "flops", *_practical(best)]
            sections.append(text_table([heading, *map(_row, options)]))
        if (hidden := len(self.others) + 1 - _OPTIONS_SHOWN) > 0:
            sections.append(f"--json lists {hidden} more.")
        if self.left_out:
            cause = "Too dear for this budget" if self.target is None else "Out of reach for"
            sections.append(f"{cause}: {some_of(self.left_out, ', ')}.")
        return "\n\n".join(sections)

    def _interval(self, role: str) -> str:
        return span(*self.best.intervals[role]) if role in self.best.intervals else ""

    def _beyond(self, role: str) -> str:
        factor = self.best.extrapolation.get(role, 1)
        return "" if factor == 1 else f"{factor:.3g}× the {'most' if factor > 1 else 'least'} measured"


def _practical(option: Option) -> dict[str, str]:
    return {
        "steps": f"{option.steps:,}" if option.steps else "",
        "hours": shown(option.hours) if option.hours else "",
        "reuse": f"{option.reuse:,.1f}×" if option.reuse else "",
    }


def _row(option: Option) -> list[str]:
    forecast = [shown(option.value), span(*option.interval)]
    return [
        option.name,
        f"{option.chance:.0%}",
        *forecast,
        f"{option.flops:.3g}",
        *_practical(option).values(),
    ]
