"""The forward passes of modules that carry a state, and of two others from the same families.

To add another, give the back ends its rule (see `Recurrence`), and list its forward pass in `FORWARDS`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from posttrain.kernels import Convolution, DeltaRule, Norm
from posttrain.model import ops

_UNIT_EPSILON = 1e-6


def rules_of(module: Any) -> list[Convolution | DeltaRule]:
    """Returns the rules by which this module itself carries a state."""
    forward = FORWARDS.get(type(module).__name__)
    if forward is _short_convolution:
        return [_rule_of(module.conv)]
    return [_rule_of(module.conv1d), _delta_rule_of(module)] if forward is _gated_delta_net else []


def _rule_of(convolution: Any) -> Convolution:
    return Convolution(convolution.kernel_size[0], convolution.out_channels)


def _delta_rule_of(module: Any) -> DeltaRule:
    return DeltaRule(module.num_v_heads, module.head_k_dim, module.head_v_dim)


def _convolve(convolution: Any, rows: Tensor) -> Tensor:
    mixed = ops.recur(convolution, _rule_of(convolution), rows, convolution.weight[:, 0].T.contiguous())
    return mixed if convolution.bias is None else mixed + convolution.bias


def _short_convolution(module: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    before, after, values = module.in_proj(hidden_states[0]).chunk(3, dim=1)
    return module.out_proj(after * _convolve(module.conv, before * values))[None]


def _gated_delta_net(module: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    rows, rule = hidden_states[0], _delta_rule_of(module)
    mixed = ops.activate("silu", _convolve(module.conv1d, module.in_proj_qkv(rows)))
    queries, keys, values = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=1)

    def of_length(length: float, heads: Tensor) -> Tensor:
        """Scales each head to this length, and repeats it for the value heads that share it."""
        weight = heads.new_full((rule.key_dim,), length * rule.key_dim**-0.5)
        norm = Norm(_UNIT_EPSILON / rule.key_dim, centred=False)
        scaled = ops.normalize(heads.reshape(-1, rule.key_dim), weight, None, norm)
        return scaled[:, None].expand(-1, rule.heads // module.num_k_heads, -1).reshape(len(rows), -1)

    log_decays = -module.A_log.exp() * ops.activate("softplus", module.in_proj_a(rows) + module.dt_bias)
    strengths = ops.activate("sigmoid", module.in_proj_b(rows))
    parts = of_length(rule.key_dim**-0.5, queries), of_length(1, keys), values, log_decays, strengths
    read = ops.recur(module, rule, torch.cat(parts, dim=1)).view(-1, rule.value_dim)
    read = ops.normalize(read, module.norm.weight, None, Norm(module.norm.variance_epsilon, centred=False))
    return module.out_proj(read.view(len(rows), -1) * ops.activate("silu", module.in_proj_z(rows)))[None]


# The models' own code for these two calls torch's sigmoid, whose last bit depends on a value's place.


def _gated_feed_forward(module: Any, hidden_states: Tensor) -> Tensor:
    rows = hidden_states[0]
    return module.w2(ops.activate("silu", module.w1(rows)) * module.w3(rows))[None]


def _gated_attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> tuple[Tensor, None]:
    rows, (cos, sin) = hidden_states[0], (each[0] for each in position_embeddings)
    by_head, turned = (len(rows), -1, module.head_dim), cos.shape[1]

    def placed(heads: Tensor) -> Tensor:
        front = ops.rotate(heads[..., :turned].flatten(1), cos, sin).view(len(rows), -1, turned)
        return torch.cat([front, heads[..., turned:]], dim=2)

    queries, gates = module.q_proj(rows).view(len(rows), -1, 2, module.head_dim).unbind(2)
    keys, values = module.k_proj(rows).view(by_head), module.v_proj(rows).view(by_head)
    heads = placed(module.q_norm(queries)), placed(module.k_norm(keys)), values
    attend = AttentionInterface()[module.config._attn_implementation]
    attended = attend(module, *(each.transpose(0, 1)[None] for each in heads), None, scaling=module.scaling)[
        0
    ]
    return module.o_proj(attended.view(len(rows), -1) * ops.activate("sigmoid", gates.flatten(1)))[None], None


FORWARDS: dict[str, Callable[..., Any]] = {
    "Lfm2ShortConv": _short_convolution,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Lfm2MLP": _gated_feed_forward,
    "Qwen3_5Attention": _gated_attention,
}
