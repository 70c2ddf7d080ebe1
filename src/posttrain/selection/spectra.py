"""Measures the singular values of one row's gradient, in each layer's q, k, v and o projections."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from posttrain.data import Example
from posttrain.model import Network
from posttrain.quant import UNPACKED, Scheme
from posttrain.selection.gradients import Factors, GradientFactors
from posttrain.selection.store import ATTENTION

_PARTNERS = {"q": "o", "o": "q", "k": "v", "v": "k"}

LayerScores = dict[tuple[int, str], dict[str, float]]
"""The spectral scores, keyed by layer and projection."""


def singular_values(deltas: Sequence[Tensor], input: Tensor) -> list[Tensor]:
    """Returns those of ΔᵀX for each Δ of shape (tokens, outputs), given their shared X (tokens, inputs)."""
    if len(input) < input.shape[1]:
        # With Xᵀ = QR, Q only rotates, so ΔᵀRᵀ has the same spectrum and is as narrow as the row is short.
        input = torch.linalg.qr(input.T, mode="r").R.T
    return [_by_gram(delta.T @ input) for delta in deltas]


def _by_gram(matrix: Tensor) -> Tensor:
    """Is several times faster than an SVD. Squaring halves the digits, so fp32 would be some 5% off."""
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    return torch.linalg.eigvalsh(wide @ wide.T).clamp(min=0).sqrt()


def nuclear_norm(values: Tensor) -> float:
    return float(values.sum())


def effective_rank(values: Tensor) -> float:
    """Returns the exponential of the entropy of the normalised singular values, or 0 if all are 0."""
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0


_MEASURES = {"nuclear_norm": nuclear_norm, "effective_rank": effective_rank}


class Spectra:
    def __init__(
        self,
        network: Network,
        window: int,
        scheme: Scheme = UNPACKED,
        *,
        mlp: bool = False,
        similarities: bool = False,
    ) -> None:
        self._gradients = GradientFactors(network, scheme, mlp=mlp)
        self._window, self._similarities = window, similarities

    def __call__(self, transcripts: Sequence[Example]) -> dict[str, Any]:
        loss, factors, trained = self._gradients(transcripts)
        count = len(trained)
        window = trained[: self._window] if count >= self._window else None
        with _one_thread_each() if factors[0].input.is_cpu else nullcontext(map) as in_parallel:
            parts = list(in_parallel(partial(_measure, window, count), factors))
        layers = _mean_over_experts(parts)
        if self._similarities:
            _add_cosines(factors, layers)
        attention = [values for (_, kind), values in layers.items() if kind in ATTENTION]
        means = {
            name: fmean(each[name] for each in attention) for name in attention[0] if "cosine" not in name
        }
        lines = [
            {"layer": layer, "projection": kind, **values} for (layer, kind), values in sorted(layers.items())
        ]
        return {"loss": loss, **means, "layers": lines}


def _measure(window: Tensor | None, trained: int, factors: Factors) -> LayerScores:
    deltas = list(factors.deltas.values())
    spectra = {"": singular_values(deltas, factors.input)}
    if window is not None and factors.deltas.keys() <= {*ATTENTION}:
        # Scaled as if the loss were the mean over the window.
        within = [delta[window] * (trained / len(window)) for delta in deltas]
        spectra["_window"] = singular_values(within, factors.input[window])
    return {
        (factors.layer, kind): {
            name + suffix: measure(values[at])
            for suffix, values in spectra.items()
            for name, measure in _MEASURES.items()
        }
        for at, kind in enumerate(factors.deltas)
    }


def _mean_over_experts(parts: Sequence[LayerScores]) -> LayerScores:
    """Averages each projection over the experts that any token went to."""
    grouped = defaultdict(list)
    for key, values in itertools.chain.from_iterable(part.items() for part in parts):
        grouped[key].append(values)
    return {
        key: {name: fmean(each[name] for each in group) for name in group[0]}
        for key, group in grouped.items()
    }


def _add_cosines(factors: Sequence[Factors], layers: LayerScores) -> None:
    """Adds the cosines of flattened gradients: q with o, k with v, and each with itself a layer later."""
    following: dict[str, Tensor] = {}
    last_first = sorted(factors, key=lambda each: -each.layer)
    for layer, group in itertools.groupby(last_first, lambda each: each.layer):
        directions = {
            kind: torch.nn.functional.normalize((delta.T @ each.input).flatten().double(), dim=0)
            for each in group
            for kind, delta in each.deltas.items()
            if kind in ATTENTION
        }
        for kind, own in directions.items():
            others = {"cosine_within": directions.get(_PARTNERS[kind]), "cosine_next": following.get(kind)}
            layers[layer, kind] |= {
                name: float(own @ other)
                for name, other in others.items()
                if other is not None and len(other) == len(own)
            }
        following = directions


@contextmanager
def _one_thread_each() -> Iterator[Callable[..., Iterator[LayerScores]]]:
    """Small decompositions do not split over threads, so they run side by side."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)
