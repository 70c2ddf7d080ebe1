"""Runs simulated from each law. The formulas are written out again here, apart from the code under test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from posttrain.scaling.points import Points

CORRELATION = 0.7
"""Between the errors of neighbouring checkpoints."""


@dataclass(frozen=True)
class World:
    law: str
    truth: dict[str, float]
    setups: Sequence[dict[str, float]]
    """What is fixed in each run."""
    progress: tuple[str, np.ndarray]
    outcome: str
    formula: Callable[..., np.ndarray]
    noise: float
    offset: float = 0.0
    """The spread of a shift that a whole run shares."""

    def mean(self, inputs: dict) -> np.ndarray:
        return self.formula(**inputs, **self.truth)

    def points(self, seed: int, noise: float = 1.0) -> Points:
        random, (role, along), runs = np.random.default_rng(seed), self.progress, []
        for setup in self.setups:
            inputs = {name: np.full(len(along), value) for name, value in setup.items()} | {role: along}
            shocks = random.standard_normal(len(along))
            shocks[1:] *= np.sqrt(1 - CORRELATION**2)
            errors = self.noise * lfilter([1], [1, -CORRELATION], shocks) + random.normal(0, self.offset)
            runs.append(inputs | {self.outcome: self.mean(inputs) + noise * errors})
        columns = {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
        names = np.repeat([f"run {number}" for number in range(len(runs))], len(along))
        return Points(columns, names, (0, 1 if self.outcome == "score" else np.inf))


def _rl(law: str, role: str, along: np.ndarray, sizes: Sequence[float], seeds: int = 1) -> World:
    def loss(params, k_max, n0, **progress):
        start = 0.95 * (params / 5e8) ** -0.05
        return start * (progress[role] / along[0]) ** -(k_max / (1 + n0 / params))

    setups = [{"params": size} for size in sizes for _ in range(seeds)]
    return World(law, {"k_max": 0.14, "n0": 13e9}, setups, (role, along), "loss", loss, 0.008, 0.004)


def known_data(models: int = 20, checkpoints: int = 12) -> World:
    def score(params, pretrain_tokens, sft_tokens, A, B, C, E, alpha, beta, gamma):
        return A - B / params**alpha - C / pretrain_tokens**beta - E / sft_tokens**gamma

    truth = {"A": 0.95, "B": 40.0, "C": 50.0, "E": 6.0, "alpha": 0.3, "beta": 0.25, "gamma": 0.2}
    pretraining = np.geomspace(1e10, 2e12, 4)
    sizes = np.geomspace(5e7, 8e9, models // 2)
    setups = [
        {"params": size, "pretrain_tokens": pretraining[(number + turn) % 4]}
        for number, size in enumerate(sizes)
        for turn in (0, 2)
    ]
    along = ("sft_tokens", np.geomspace(1e6, 1e10, checkpoints))
    return World("mllm-known-data", truth, setups, along, "score", score, 0.004, 0.002)


def open_model(setups: Sequence[dict[str, float]] = ()) -> World:
    """Each setup has `params`, `base_inference` and `base_reasoning`. By default they are made up too."""

    def score(params, sft_tokens, base_inference, base_reasoning, G, H, delta, zeta, **base):
        inference = base["w_base_inference"] * base_inference ** base["k_base_inference"]
        reasoning = base["w_base_reasoning"] * base_reasoning ** base["k_base_reasoning"]
        return inference + reasoning - G / params**delta - H / sft_tokens**zeta

    random = np.random.default_rng(0)
    setups = setups or [
        {
            "params": size,
            "base_inference": random.uniform(0.3, 0.9),
            "base_reasoning": random.uniform(0.2, 0.8),
        }
        for size in np.geomspace(1e8, 3e10, 20)
    ]
    truth = {
        "G": 30.0,
        "H": 5.0,
        "delta": 0.3,
        "zeta": 0.25,
        "w_base_inference": 0.6,
        "k_base_inference": 0.5,
    }
    truth |= {"w_base_reasoning": 0.4, "k_base_reasoning": 1.5}
    along = ("sft_tokens", np.geomspace(1e6, 1e10, 8))
    return World("mllm-open-model", truth, setups, along, "score", score, 0.004, 0.002)


_QWEN = (5e8, 1.5e9, 3e9, 7e9, 14e9, 32e9, 72e9)
_STEPS = np.arange(1.0, 41)
_EIGHT_SIZES = [{"params": size} for size in np.geomspace(5e7, 6.4e9, 8)]

WORLDS = {
    world.law: world
    for world in (
        _rl("rl-data", "samples", 512 * _STEPS, _QWEN),
        _rl("rl-compute", "flops", 1e17 * _STEPS, _QWEN[1::2], seeds=3),
        World(
            "rl-sigmoid",
            {"start": 0.2, "ceiling": 0.7, "midpoint": 2e19, "steepness": 1.5},
            [{}],
            ("flops", 1e18 * np.arange(1.0, 201)),
            "score",
            lambda flops, start, ceiling, midpoint, steepness: (
                start + (ceiling - start) / (1 + (midpoint / flops) ** steepness)
            ),
            0.008,
        ),
        known_data(),
        open_model(),
        World(
            "loss-to-score",
            {"p_min": 0.25, "p_max": 0.85, "k": 0.05, "gamma": 4.0},
            [{}] * 6,
            ("loss", np.geomspace(4.5, 1.0, 20)),
            "score",
            lambda loss, p_min, p_max, k, gamma: p_min + (p_max - p_min) / (1 + k * loss**gamma),
            0.01,
            0.005,
        ),
        World(
            "chinchilla",
            {"E": 1.8172, "A": 477.8, "B": 2143.9, "alpha": 0.3473, "beta": 0.3672},
            _EIGHT_SIZES,
            ("tokens", np.geomspace(1e9, 1e12, 10)),
            "loss",
            lambda params, tokens, E, A, B, alpha, beta: E + A / params**alpha + B / tokens**beta,
            0.01,
            0.005,
        ),
        World(
            "overtraining",
            {"E": 1.5, "A": 140.0, "B": 190.0, "alpha": 0.25},
            _EIGHT_SIZES,
            ("tokens", np.geomspace(1e9, 1e12, 10)),
            "loss",
            lambda params, tokens, E, A, B, alpha: E + A / params**alpha + B / tokens**alpha,
            0.01,
            0.005,
        ),
        World(
            "fine-tuning",
            {"E": 1.0, "A": 3000.0, "alpha": 0.15, "beta": 0.45, "d0": 8000.0},
            _EIGHT_SIZES,
            ("data", 200 * 2.0 ** np.arange(14)),
            "loss",
            lambda params, data, E, A, alpha, beta, d0: E + A / (params**alpha * (d0**beta + data**beta)),
            0.015,
            0.008,
        ),
    )
}

SPARSE = {"three-sizes": _rl("rl-data", "samples", 512 * _STEPS[:20], _QWEN[1::2])}
"""About the least that anyone would fit across sizes."""
