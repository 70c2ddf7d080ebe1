"""Which of a decoder's weights are each layer's q, k, v and o, and its MLP. Fused ones are split."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.quality.fields import ATTENTION
from posttrain.quant import Weight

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
    """Several, if they are fused into one weight."""
    widths: list[int]
    interleaved_heads: int = 1
    """GPT-NeoX lays its outputs out head by head, each with its own q, k and v."""

    def split(self, delta: Tensor) -> dict[str, Tensor]:
        heads = self.interleaved_heads
        parts = delta.unflatten(1, (heads, -1)).split([width // heads for width in self.widths], dim=2)
        return {kind: part.flatten(1) for kind, part in zip(self.kinds, parts, strict=True)}


def find(weights: Mapping[str, Weight], config: Any, *, mlp: bool) -> dict[Weight, Projection]:
    found = {}
    heads = config.num_attention_heads
    for name, weight in weights.items():
        if not (match := _NAME.search(name)):
            continue
        layer, owner, own = match.groups()
        known = _IN_ATTENTION if re.search("attn|attention", owner) else _IN_MLP if mlp else {}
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
