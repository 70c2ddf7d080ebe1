"""The spectra of one row's gradients. No weight's gradient is formed, and each row has a pass to itself."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from posttrain.data import UnusableRow
from posttrain.models import Network, Tape, Transcript
from posttrain.models.template import packed
from posttrain.quality import projections
from posttrain.quality.fields import ATTENTION
from posttrain.quality.projections import Projection
from posttrain.quality.spectrum import effective_rank, nuclear_norm, singular_values
from posttrain.quant import UNPACKED

_MEASURES = {"nuclear_norm": nuclear_norm, "effective_rank": effective_rank}
_PARTNERS = {"q": "o", "o": "q", "k": "v", "v": "k"}

Measures = dict[tuple[int, str], dict[str, float]]
"""By layer and projection."""


@dataclass
class _Factors:
    """The projections of one layer that read one input."""

    layer: int
    input: Tensor
    deltas: dict[str, Tensor] = field(default_factory=dict)


class Spectra:
    def __init__(
        self, network: Network, window: int, *, mlp: bool = False, similarities: bool = False
    ) -> None:
        """`network` is frozen."""
        self._network, self._window, self._similarities = network, window, similarities
        self._tape: Tape | None = None
        self._factors: dict[tuple[int, int], _Factors] = {}
        config = network.model.config.get_text_config()
        for weight, projection in projections.find(network.weights, config, mlp=mlp).items():
            weight.observer = partial(self._observe, projection)

    def __call__(self, transcripts: Sequence[Transcript]) -> dict[str, Any]:
        """Of the gradient of one row, which is one transcript unless the template rewrites earlier turns."""
        tokens = sum(map(len, transcripts))
        [batch] = packed(transcripts, tokens)
        if self._tape is None or self._tape.rows < tokens:
            self._tape = self._network.tape(tokens, UNPACKED)
        count = sum(each.trained_tokens for each in transcripts)
        loss = -float(self._network.backward(batch, UNPACKED, -1 / count, self._tape).double().mean())
        factors, self._factors = list(self._factors.values()), {}
        if not all(delta.sum().isfinite() for each in factors for delta in each.deltas.values()):
            raise UnusableRow("its gradient is not finite")

        window = batch.sources[: self._window] if count >= self._window else None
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

    def _observe(self, projection: Projection, expert: int, gradient: Tensor, input: Tensor) -> None:
        factors = self._factors.setdefault(
            (projection.layer, input.data_ptr()), _Factors(projection.layer, input.detach())
        )
        factors.deltas |= projection.split(gradient.clone())  # autograd may add to it in place


def _measure(window: Tensor | None, trained: int, factors: _Factors) -> Measures:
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


def _mean_over_experts(parts: Sequence[Measures]) -> Measures:
    """Over those that any token went to."""
    grouped = defaultdict(list)
    for key, values in itertools.chain.from_iterable(part.items() for part in parts):
        grouped[key].append(values)
    return {
        key: {name: fmean(each[name] for each in group) for name in group[0]}
        for key, group in grouped.items()
    }


def _add_cosines(factors: Sequence[_Factors], layers: Measures) -> None:
    """Of flattened gradients: q with o and k with v, and each with its like in the next layer."""
    following: dict[str, Tensor] = {}
    for layer, group in itertools.groupby(
        sorted(factors, key=lambda each: -each.layer), lambda each: each.layer
    ):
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
def _one_thread_each() -> Iterator[Callable[..., Iterator[Measures]]]:
    """Small decompositions do not split over threads, so they run side by side."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)
