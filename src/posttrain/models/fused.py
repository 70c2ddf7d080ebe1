"""A Llama-like layer in ten kernel calls: q, k and v in one product, gate and up in another.

It gives the same bits as the layer with its modules swapped one by one, with a third of the Python.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from posttrain.kernels import Attention
from posttrain.models import ops, recognise
from posttrain.quant import Matrix

LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def normalizer(module: Any, kind: recognise.NormKind | None = None) -> Callable[[Tensor], Tensor]:
    kind = kind or recognise.norm_of(module)
    assert kind
    (norm, offset), weight, bias = kind, module.weight, getattr(module, "bias", None)
    return lambda input: ops.normalize(input, weight + offset if offset else weight, bias, norm)


def layer(module: Any, matrix: Callable[..., Matrix]) -> Callable[..., Tensor] | None:
    """The layer's forward function, or None for any other kind of module."""
    if type(module).__name__ not in LAYERS or not (activation := recognise.activation_of(module.mlp.act_fn)):
        return None
    attention = module.self_attn
    qkv = matrix(*(f"self_attn.{name}_proj.weight" for name in "qkv"))
    output = matrix("self_attn.o_proj.weight")
    gate_up, down = matrix("mlp.gate_proj.weight", "mlp.up_proj.weight"), matrix("mlp.down_proj.weight")
    first_norm, second_norm = normalizer(module.input_layernorm), normalizer(module.post_attention_layernorm)
    query_norm, key_norm = (_head_normalizer(getattr(attention, name, None)) for name in ("q_norm", "k_norm"))
    slides_by_config = type(module).__name__ == "MistralDecoderLayer"
    window = getattr(attention.config if slides_by_config else attention, "sliding_window", None)
    shape = Attention(attention.head_dim, window or 0, attention.scaling, soft_cap=0.0)

    def forward(states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        hidden, cos, sin = (each.squeeze(0) for each in (states, *position_embeddings))
        queries, keys, values = ops.linear(qkv, first_norm(hidden)).split_with_sizes(qkv.widths, dim=1)
        queries, keys = ops.rotate(query_norm(queries), cos, sin), ops.rotate(key_norm(keys), cos, sin)
        hidden = ops.linear(output, ops.attend(attention, queries, keys, values, shape), residual=hidden)
        gated = ops.activate(activation, ops.linear(gate_up, second_norm(hidden)), gated=True)
        return ops.linear(down, gated, residual=hidden).unsqueeze(0)

    return forward


def _head_normalizer(module: Any) -> Callable[[Tensor], Tensor]:
    if module is None:
        return lambda rows: rows
    normalize, width = normalizer(module), len(module.weight)
    return lambda rows: normalize(rows.reshape(-1, width)).view(len(rows), -1)
