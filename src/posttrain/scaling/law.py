"""What a law declares. Each is a sum of terms, with one coefficient a term and a few shape parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from posttrain.scaling.points import Points, Values, distinct

REPEAT_DECAY = 15.39
"""R* of Muennighoff et al. (2023): repeats lose their worth over about this many epochs."""
_LEAST_LOSS = 1e-12  # a wild fit may forecast 0, which has no logarithm


@dataclass(frozen=True)
class Shape:
    """A parameter that the law is not linear in. It is searched for on a log scale."""

    low: float
    high: float
    role: str
    """The input that has to vary for it to show."""
    needs: int = 3
    """With fewer values of that input, the parameter is held at `held`."""
    held: float = 0.3
    relative: bool = False
    """Whether `low` and `held` are multiples of the input's least value, and `high` of its greatest."""

    def bounds(self, points: Points) -> tuple[float, float]:
        values = points[self.role] if self.relative else np.ones(1)
        return float(self.low * values.min()), float(self.high * values.max())

    def held_at(self, points: Points) -> float | None:
        values = points[self.role]
        if len(distinct(values) if self.role == "params" else np.unique(values)) >= self.needs:
            return None
        return float(self.held * (values.min() if self.relative else 1))


@dataclass(frozen=True)
class Law:
    name: str
    formula: str
    inputs: tuple[str, ...]
    """The last is the one that moves along a run."""
    outcome: str
    shape: Mapping[str, Shape]
    terms: Callable[[Values, Values], dict[str, Any]]
    """From the inputs and the shape, what each coefficient multiplies. No coefficient is negative."""
    per_size: bool = False
    """There is one term, each size has its own coefficient, and all sizes weigh the same."""
    levels: bool = False
    """The coefficients are values of the outcome, such as a ceiling, and keep within its limits."""
    log_huber: float | None = None
    """Minimise this Huber loss on log residuals, in place of plain squares."""
    published: Callable[[Values], dict[str, Any]] = dict
    """The parameters as the literature writes them, if another form is easier to search."""

    @property
    def progress(self) -> str:
        return self.inputs[-1]

    @property
    def setup(self) -> tuple[str, ...]:
        """The inputs that are fixed for a run."""
        return self.inputs[:-1]

    @property
    def direction(self) -> int:
        """The way that `progress` moves as training goes on."""
        return -1 if self.progress == "loss" else 1

    @property
    def better(self) -> int:
        return 1 if self.outcome == "score" else -1

    @property
    def counts_tokens(self) -> bool:
        return self.progress.endswith("tokens")

    def stage(self, inputs: Values) -> Any:
        """Progress in a form that compares across sizes: the same training costs a larger model more."""
        per_parameter = self.progress == "flops" and "params" in self.inputs
        return inputs[self.progress] / (inputs["params"] if per_parameter else 1)

    def error(self, forecast: Any, truth: Any) -> Any:
        """On the scale that the law is fitted on."""
        if not self.log_huber:
            return forecast - truth
        return np.log(np.maximum(forecast, _LEAST_LOSS) / np.maximum(truth, _LEAST_LOSS))

    def shifted(self, value: Any, error: Any) -> Any:
        return value * np.exp(error) if self.log_huber else value + error

    def effective(self, inputs: Values) -> Values:
        """The inputs with repeated tokens discounted, where `unique_tokens` says that there are some."""
        if not self.counts_tokens or "unique_tokens" not in inputs:
            return inputs
        tokens = inputs[self.progress]
        unique = np.fmin(inputs["unique_tokens"], tokens)
        worth = 1 - REPEAT_DECAY * np.expm1((1 - tokens / unique) / REPEAT_DECAY)
        return {**inputs, self.progress: unique * worth}
