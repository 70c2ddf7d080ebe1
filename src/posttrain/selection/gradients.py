"""Captures one row's gradient in each layer's projections, as its two factors.

A weight's gradient is ΔᵀX, where X is its input and Δ is the gradient of its output. Both are captured in a
backward pass that the row has to itself, so the network computes no gradients of weights.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.data import Example, UnusableRow
from posttrain.model import ActivationCache, Network, PackedBatch
from posttrain.quant import Scheme, Weight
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
            "has no spectrum or gradient to score. Use another --model, or other --metrics."
        )
    return found


@dataclass
class Factors:
    """The projections of one layer that read one input."""

    layer: int
    input: Tensor
    deltas: dict[str, Tensor] = field(default_factory=dict)


class GradientFactors:
    def __init__(self, network: Network, scheme: Scheme, *, mlp: bool = False) -> None:
        """`network` must be frozen."""
        self._network, self._scheme = network, scheme
        self._projections = find_projections(network.weights, network.model.config.get_text_config(), mlp=mlp)
        self._activation_cache: ActivationCache | None = None

    def __call__(self, transcripts: Sequence[Example]) -> tuple[float, list[Factors], Tensor]:
        """Returns a row's loss, its factors, and the rows of those that predict its trained tokens.

        A row is one transcript, unless the template rewrites earlier turns.
        """
        tokens, batch = sum(map(len, transcripts)), PackedBatch(transcripts)
        if self._activation_cache is None or self._activation_cache.rows < tokens:
            self._activation_cache = self._network.activation_cache(tokens, self._scheme)
        factors: dict[tuple[int, int], Factors] = {}

        def observe(projection: Projection, expert: int, gradient: Tensor, input: Tensor) -> None:
            key, new = (projection.layer, input.data_ptr()), Factors(projection.layer, input.detach())
            # Autograd may add to the gradient in place.
            factors.setdefault(key, new).deltas.update(projection.split(gradient.clone()))

        for weight in self._network.weights.values():
            is_wanted = weight in self._projections
            weight.observer = partial(observe, self._projections[weight]) if is_wanted else None
        logprobs = self._network.backward(
            batch, self._scheme, -1 / len(batch.targets), self._activation_cache
        )
        if not all(delta.sum().isfinite() for each in factors.values() for delta in each.deltas.values()):
            raise UnusableRow("its gradient is not finite")
        return -float(logprobs.double().mean()), list(factors.values()), batch.logit_indices
