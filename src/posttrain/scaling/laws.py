"""The scaling laws. To add one, put a `Law` in `_LAWS`: the flag, the reader and the solver follow from it.

A law gives an outcome, a loss or a score, as a sum of terms with one coefficient each. The terms depend on
the inputs `x`, which are named by role (such as `params` or `tokens`), and on a few shape parameters `p`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from posttrain.scaling.points import Points, Values, distinct

REPEAT_DECAY = 15.39
"""R* of Muennighoff et al. (2023): repeats lose their worth over about this many epochs."""
BASE_SCORE = "base_"
"""The prefix of each role that holds a benchmark score of the base model."""
_LEAST_LOSS = 1e-12  # A wild fit may forecast 0, which has no logarithm.


@dataclass(frozen=True)
class Shape:
    """A parameter that the law is not linear in, such as an exponent. It is searched for on a log scale."""

    low: float
    high: float
    role: str
    """The input that has to vary for the data to say anything about this parameter."""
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
    use: str
    """What the law is for, as `--help` lists it."""
    formula: str
    inputs: tuple[str, ...]
    """The roles that the outcome depends on. The last is `progress`, the one that moves along a run."""
    outcome: str
    shape: Mapping[str, Shape]
    terms: Callable[[Values, Values], dict[str, Any]]
    """Gives, from the inputs and the shape, what each coefficient multiplies. No coefficient is negative."""
    per_size: bool = False
    """Whether the law is an RL power law: it has one term, `E`, with a coefficient for each model size."""
    levels: bool = False
    """Whether the coefficients are values of the outcome, such as a ceiling, and keep within its limits."""
    log_huber: float | None = None
    """If set, the fit minimises a Huber loss with this threshold on log residuals, in place of squares."""
    published: Callable[[Values], dict[str, Any]] = dict
    """The parameters as the literature writes them, if another form is easier to search."""
    for_rl: bool = False
    """Whether the training reward can stand in for the outcome, when there are too few evaluations."""
    one_size: bool = False
    """Whether the law describes a single model, so that fitting it to several sizes gets a warning."""
    with_bases: Callable[[list[str]], "Law"] | None = None
    """Builds the law anew with a term for each base score in the data. Such a law needs at least one."""

    @property
    def progress(self) -> str:
        return self.inputs[-1]

    @property
    def setup(self) -> tuple[str, ...]:
        """The inputs that are fixed for a run."""
        return self.inputs[:-1]

    @property
    def direction(self) -> int:
        """1 if `progress` rises as training goes on, and -1 if it falls."""
        return -1 if self.progress == "loss" else 1

    @property
    def better(self) -> int:
        return 1 if self.outcome == "score" else -1

    @property
    def counts_tokens(self) -> bool:
        return self.progress.endswith("tokens")

    def stage(self, inputs: Values) -> Any:
        """Progress in a form that compares across sizes: the same training costs a larger model more."""
        if self.progress == "flops" and "params" in self.inputs:
            return inputs["flops"] / inputs["params"]
        return inputs[self.progress]

    def error(self, forecast: Any, truth: Any) -> Any:
        """Returns the forecast's error on the scale that the law is fitted on. `shifted` is its inverse."""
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


def _exponents(**roles: str) -> dict[str, Shape]:
    return {name: Shape(0.005, 3, role) for name, role in roles.items()}


def efficiency(params: Any, p: Values) -> Any:
    """k(N): the decades of loss that ten times the training removes."""
    return p["k_max"] / (1 + p["n0"] / params)


def _blend(low: str, high: str, logit: Any) -> dict[str, Any]:
    from scipy.special import expit  # `--help` reads this file, and should not wait for scipy.

    share = expit(logit)
    return {low: 1 - share, high: share}


def _rl(name: str, use: str, progress: str) -> Law:
    """Tan et al. (2025), Scaling Behaviors of LLM Reinforcement Learning Post-Training."""
    return Law(
        name,
        use,
        f"log10 loss = E(size) - k_max / (1 + n0/params) * log10 {progress}",
        inputs=("params", progress),
        outcome="loss",
        shape={
            "k_max": Shape(1e-4, 5, progress, needs=2),
            "n0": Shape(1e-3, 100, "params", needs=2, held=1e-3, relative=True),
        },
        terms=lambda x, p: {"E": x[progress] ** -efficiency(x["params"], p)},
        per_size=True,
        for_rl=True,
        published=lambda p: {key: np.log10(value) if key[0] == "E" else value for key, value in p.items()},
    )


def _open_model(bases: list[str]) -> Law:
    """The paper's factor F on the base scores is fixed at 1, since the weights absorb it."""
    base_powers = {f"k_{base}": Shape(0.02, 10, base, held=1) for base in bases}
    return Law(
        "mllm-open-model",
        "multimodal SFT, by the base models' scores",
        "score = sum of w * base_score^k - G/params^delta - H/sft_tokens^zeta",
        inputs=("params", *bases, "sft_tokens"),
        outcome="score",
        shape=_exponents(delta="params", zeta="sft_tokens") | base_powers,
        terms=lambda x, p: {
            "G": -(x["params"] ** -p["delta"]),
            "H": -(x["sft_tokens"] ** -p["zeta"]),
            **{f"w_{base}": x[base] ** p[f"k_{base}"] for base in bases},
        },
        with_bases=_open_model,
    )


_LAWS = (
    _rl("rl-data", "RL, by samples", "samples"),
    _rl("rl-compute", "RL, by FLOPs", "flops"),
    Law(
        "rl-sigmoid",
        "RL that levels off",
        "score = start + (ceiling - start) / (1 + (midpoint/flops)^steepness)",
        inputs=("flops",),
        outcome="score",
        shape={"midpoint": Shape(0.1, 100, "flops", relative=True), "steepness": Shape(0.1, 20, "flops")},
        terms=lambda x, p: _blend("start", "ceiling", p["steepness"] * np.log(x["flops"] / p["midpoint"])),
        levels=True,
        for_rl=True,
        one_size=True,
    ),
    Law(
        "mllm-known-data",
        "multimodal SFT, by pre-training tokens",
        "score = A - B/params^alpha - C/pretrain_tokens^beta - E/sft_tokens^gamma",
        inputs=("params", "pretrain_tokens", "sft_tokens"),
        outcome="score",
        shape=_exponents(alpha="params", beta="pretrain_tokens", gamma="sft_tokens"),
        terms=lambda x, p: {
            "A": 1.0,
            "B": -(x["params"] ** -p["alpha"]),
            "C": -(x["pretrain_tokens"] ** -p["beta"]),
            "E": -(x["sft_tokens"] ** -p["gamma"]),
        },
    ),
    _open_model([]),
    Law(
        "loss-to-score",
        "a benchmark score from a loss",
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
    ),
    Law(
        "chinchilla",
        "pre-training",
        "loss = E + A/params^alpha + B/tokens^beta",
        inputs=("params", "tokens"),
        outcome="loss",
        shape=_exponents(alpha="params", beta="tokens"),
        terms=lambda x, p: {"E": 1.0, "A": x["params"] ** -p["alpha"], "B": x["tokens"] ** -p["beta"]},
        log_huber=1e-3,
    ),
    # Gadre et al. (2024) give size and tokens one exponent, which small models are enough to find.
    Law(
        "overtraining",
        "pre-training, from a few small models",
        "loss = E + A/params^alpha + B/tokens^alpha",
        inputs=("params", "tokens"),
        outcome="loss",
        shape=_exponents(alpha="tokens"),
        terms=lambda x, p: {"E": 1.0, "A": x["params"] ** -p["alpha"], "B": x["tokens"] ** -p["alpha"]},
        log_huber=1e-3,
    ),
    # The rectified law of Lin et al. (2024), times a power of size. Pre-training counts as d0 of data.
    Law(
        "fine-tuning",
        "SFT of one model family",
        "loss = E + A / (params^alpha * (d0^beta + data^beta))",
        inputs=("params", "data"),
        outcome="loss",
        shape={
            "alpha": Shape(0.002, 3, "params", needs=2, held=0.1),
            **_exponents(beta="data"),
            "d0": Shape(1e-6, 100, "data", needs=4, held=1e-6, relative=True),
        },
        terms=lambda x, p: {
            "E": 1.0,
            "A": x["params"] ** -p["alpha"] / (p["d0"] ** p["beta"] + x["data"] ** p["beta"]),
        },
        log_huber=0.05,
    ),
)
LAWS = {law.name: law for law in _LAWS}


def _of_a_curve(name: str, shape: Mapping[str, Shape], terms: Callable[[Any, Values], dict[str, Any]]) -> Law:
    levels = name != "power"  # A power law's coefficient lies before the curve, and may be out of its range.
    return Law(name, "", "", ("step",), "loss", shape, lambda x, p: terms(x["step"], p), levels=levels)


CURVE_LAWS = (
    _of_a_curve("power", {"k": Shape(1e-4, 2, "step")}, lambda step, p: {"E": step ** -p["k"]}),
    _of_a_curve(
        "sigmoid",
        {"midpoint": Shape(0.1, 10, "step", relative=True), "steepness": Shape(0.3, 5, "step")},
        lambda step, p: _blend("start", "floor", p["steepness"] * np.log(step / p["midpoint"])),
    ),
    _of_a_curve(
        "exponential",
        {"time": Shape(0.3, 3, "step", relative=True)},
        lambda step, p: {"start": np.exp(-step / p["time"]), "floor": -np.expm1(-step / p["time"])},
    ),
    _of_a_curve("flat", {}, lambda step, p: {"floor": 1.0}),
)
"""What one run's loss may do with further steps. `trend.py` weighs these, so `--law` does not offer them."""


def law_named(name: str, roles: Iterable[str] = ()) -> Law:
    """Returns the law for data that hold `roles`, among which may be scores of the base models."""
    law, bases = LAWS[name], sorted(role for role in roles if role.startswith(BASE_SCORE))
    return law.with_bases(bases) if law.with_bases else law
