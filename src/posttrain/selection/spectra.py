"""Measures the singular values of one row's gradient, in each layer's q, k, v and o projections.

A weight's gradient is ΔᵀX, where X is its input and Δ is the gradient of its output. Both are captured in a
backward pass that the row has to itself, so the network computes no gradients of weights.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.data import Example, UnusableRow
from posttrain.model import ActivationCache, Network, PackedBatch
from posttrain.quant import UNPACKED, Weight
from posttrain.selection.store import ATTENTION

_NAME = re.compile(r"\.(\d+)\.(\w+)\.(?:\w+\.)*?(\w+?)(?:\.weight)?$")
_IN_ATTENTION = {
    **{f"{kind}_proj": (kind,) for kind in ATTENTION},
    **dict.fromkeys(("out_proj", "c_proj", "dense"), ("o",)),
    **dict.fromkeys(("c_attn", "qkv_proj", "query_key_value"), ("q", "k", "v")),
}
_IN_MLP = {
    "gate_proj": ("gate",),
    "gate_up_proj": ("gate", "up"),
    **dict.fromkeys(("up_proj", "c_fc", "fc1", "dense_h_to_4h"), ("up",)),
    **dict.fromkeys(("down_proj", "c_proj", "fc2", "dense_4h_to_h"), ("down",)),
}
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


@dataclass(frozen=True)
class Projection:
    layer: int
    kinds: tuple[str, ...]
    """The projections in this weight, such as ("q",), or ("q", "k", "v") if they are fused."""
    widths: list[int]
    interleaved_heads: int = 1
    """GPT-NeoX lays its outputs out head by head, each with its own q, k and v."""

    def split(self, delta: Tensor) -> dict[str, Tensor]:
        heads = self.interleaved_heads
        parts = delta.unflatten(1, (heads, -1)).split([width // heads for width in self.widths], dim=2)
        return {kind: part.flatten(1) for kind, part in zip(self.kinds, parts, strict=True)}


def find_projections(weights: Mapping[str, Weight], config: Any, *, mlp: bool) -> dict[Weight, Projection]:
    found = {}
    heads = config.num_attention_heads
    for name, weight in weights.items():
        if not (match := _NAME.search(name)):
            continue
        layer, owner, own = match.groups()
        known = _IN_ATTENTION if re.search("(?<!linear_)attn|attention", owner) else _IN_MLP if mlp else {}
        by_head = own == "query_key_value"
        if (kinds := known.get(own)) and (not by_head or weight.shape[1] == 3 * weight.shape[2]):
            shares = [1] * len(kinds)
            if kinds[0] == "q" and len(kinds) > 1 and not by_head:
                shares = [heads, *2 * [getattr(config, "num_key_value_heads", None) or heads]]
            widths = [weight.shape[1] * share // sum(shares) for share in shares]
            found[weight] = Projection(int(layer), kinds, widths, heads if by_head else 1)
    if not {kind for each in found.values() for kind in each.kinds} >= {*ATTENTION}:
        raise UserError(
            f"A {config.model_type} model has no q, k, v and o projections that posttrain knows, so it "
            "has no spectrum. Score with another --model, or leave spectrum out of --metrics."
        )
    return found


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
        """`network` must be frozen. Observers are attached to the weights that are measured."""
        self._network, self._window, self._similarities = network, window, similarities
        self._activation_cache: ActivationCache | None = None
        self._factors: dict[tuple[int, int], _Factors] = {}
        config = network.model.config.get_text_config()
        for weight, projection in find_projections(network.weights, config, mlp=mlp).items():
            weight.observer = partial(self._observe, projection)

    def __call__(self, transcripts: Sequence[Example]) -> dict[str, Any]:
        """Scores one row, which is one transcript unless the template rewrites earlier turns."""
        tokens = sum(map(len, transcripts))
        batch = PackedBatch(transcripts)
        if self._activation_cache is None or self._activation_cache.rows < tokens:
            self._activation_cache = self._network.activation_cache(tokens, UNPACKED)
        count = sum(each.trained_tokens for each in transcripts)
        logprobs = self._network.backward(batch, UNPACKED, -1 / count, self._activation_cache)
        loss = -float(logprobs.double().mean())
        factors, self._factors = list(self._factors.values()), {}
        if not all(delta.sum().isfinite() for each in factors for delta in each.deltas.values()):
            raise UnusableRow("its gradient is not finite")

        window = batch.logit_indices[: self._window] if count >= self._window else None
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


def _measure(window: Tensor | None, trained: int, factors: _Factors) -> LayerScores:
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


def _add_cosines(factors: Sequence[_Factors], layers: LayerScores) -> None:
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
