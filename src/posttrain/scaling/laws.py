"""What a law declares. Each is a sum of terms, with one coefficient a term and a few shape parameters.

The laws. `x` holds the inputs by role, and `p` the parameters by name.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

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


BASE_SCORE = "base_"


def exponent(role: str) -> Shape:
    return Shape(0.005, 3, role)


def efficiency(params: Any, p: Values) -> Any:
    """k(N): the decades of loss that ten times the training removes."""
    return p["k_max"] / (1 + p["n0"] / params)


def _blend(low: str, high: str, logit: Any) -> dict[str, Any]:
    share = expit(logit)
    return {low: 1 - share, high: share}


def _rl(name: str, progress: str) -> Law:
    """Tan et al. (2025), Scaling Behaviors of LLM Reinforcement Learning Post-Training."""
    return Law(
        name,
        f"log10 loss = E(size) - k_max / (1 + n0/params) * log10 {progress}",
        inputs=("params", progress),
        outcome="loss",
        shape={
            "k_max": Shape(1e-4, 5, progress, needs=2),
            "n0": Shape(1e-3, 100, "params", needs=2, held=1e-3, relative=True),
        },
        terms=lambda x, p: {"E": x[progress] ** -efficiency(x["params"], p)},
        per_size=True,
        published=lambda p: {key: np.log10(value) if key[0] == "E" else value for key, value in p.items()},
    )


RL_SIGMOID = Law(
    "rl-sigmoid",
    "score = start + (ceiling - start) / (1 + (midpoint/flops)^steepness)",
    inputs=("flops",),
    outcome="score",
    shape={"midpoint": Shape(0.1, 100, "flops", relative=True), "steepness": Shape(0.1, 20, "flops")},
    terms=lambda x, p: _blend("start", "ceiling", p["steepness"] * np.log(x["flops"] / p["midpoint"])),
    levels=True,
)

KNOWN_DATA = Law(
    "mllm-known-data",
    "score = A - B/params^alpha - C/pretrain_tokens^beta - E/sft_tokens^gamma",
    inputs=("params", "pretrain_tokens", "sft_tokens"),
    outcome="score",
    shape={"alpha": exponent("params"), "beta": exponent("pretrain_tokens"), "gamma": exponent("sft_tokens")},
    terms=lambda x, p: {
        "A": 1.0,
        "B": -(x["params"] ** -p["alpha"]),
        "C": -(x["pretrain_tokens"] ** -p["beta"]),
        "E": -(x["sft_tokens"] ** -p["gamma"]),
    },
)


def _open_model(bases: list[str]) -> Law:
    """The paper's factor F on the base scores is fixed at 1, since the weights absorb it."""
    return Law(
        "mllm-open-model",
        "score = sum of w * base_score^k - G/params^delta - H/sft_tokens^zeta",
        inputs=("params", *bases, "sft_tokens"),
        outcome="score",
        shape={
            "delta": exponent("params"),
            "zeta": exponent("sft_tokens"),
            **{f"k_{base}": Shape(0.02, 10, base, held=1) for base in bases},
        },
        terms=lambda x, p: {
            "G": -(x["params"] ** -p["delta"]),
            "H": -(x["sft_tokens"] ** -p["zeta"]),
            **{f"w_{base}": x[base] ** p[f"k_{base}"] for base in bases},
        },
    )


LOSS_TO_SCORE = Law(
    "loss-to-score",
    "score = p_min + (p_max - p_min) / (1 + k * loss^gamma)",
    inputs=("loss",),
    outcome="score",
    # k spans dozens of decades, so the search is for the loss at which the score is half-way up.
    shape={"half_way": Shape(0.1, 10, "loss", relative=True), "gamma": Shape(0.1, 50, "loss")},
    terms=lambda x, p: _blend("p_min", "p_max", p["gamma"] * np.log(p["half_way"] / x["loss"])),
    levels=True,
    published=lambda p: {
        "p_min": p["p_min"],
        "p_max": p["p_max"],
        "k": p["half_way"] ** -p["gamma"],
        "gamma": p["gamma"],
    },
)

CHINCHILLA = Law(
    "chinchilla",
    "loss = E + A/params^alpha + B/tokens^beta",
    inputs=("params", "tokens"),
    outcome="loss",
    shape={"alpha": exponent("params"), "beta": exponent("tokens")},
    terms=lambda x, p: {"E": 1.0, "A": x["params"] ** -p["alpha"], "B": x["tokens"] ** -p["beta"]},
    log_huber=1e-3,
)

# Gadre et al. (2024) give size and tokens one exponent, which small models are enough to find.
OVERTRAINING = replace(
    CHINCHILLA,
    name="overtraining",
    formula="loss = E + A/params^alpha + B/tokens^alpha",
    shape={"alpha": exponent("tokens")},
    terms=lambda x, p: CHINCHILLA.terms(x, {"alpha": p["alpha"], "beta": p["alpha"]}),
)

# The rectified law of Lin et al. (2024), times a power of size. Pre-training counts as d0 of data.
FINE_TUNING = Law(
    "fine-tuning",
    "loss = E + A / (params^alpha * (d0^beta + data^beta))",
    inputs=("params", "data"),
    outcome="loss",
    shape={
        "alpha": Shape(0.002, 3, "params", needs=2, held=0.1),
        "beta": exponent("data"),
        "d0": Shape(1e-6, 100, "data", needs=4, held=1e-6, relative=True),
    },
    terms=lambda x, p: {
        "E": 1.0,
        "A": x["params"] ** -p["alpha"] / (p["d0"] ** p["beta"] + x["data"] ** p["beta"]),
    },
    log_huber=0.05,
)


def law_named(name: str, roles: Iterable[str] = ()) -> Law:
    """`roles` are those that the data hold: the open-model law takes each base score among them."""
    laws = (
        _rl("rl-data", "samples"),
        _rl("rl-compute", "flops"),
        RL_SIGMOID,
        KNOWN_DATA,
        _open_model(sorted(role for role in roles if role.startswith(BASE_SCORE))),
        LOSS_TO_SCORE,
        CHINCHILLA,
        OVERTRAINING,
        FINE_TUNING,
    )
    return {law.name: law for law in laws}[name]
