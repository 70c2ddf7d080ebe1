"""A Llama-like layer with q, k and v in one product, and gate and up in another.

It gives the bits of the same layer with its modules swapped one by one, in far less Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from posttrain.kernels import Activation, Attention, DenseLayer, FusedLayer, Norm
from posttrain.model import ops
from posttrain.model.activation_cache import Replaying
from posttrain.model.ops import Pass, current
from posttrain.quant import Matrix, Scheme

LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


class Layer:
    def __init__(self, module: Any, activation: Activation, matrix: Callable[..., Matrix]) -> None:
        attention, self._activation = module.self_attn, activation
        self._products = (
            matrix(*(f"self_attn.{name}_proj.weight" for name in "qkv")),
            matrix("self_attn.o_proj.weight"),
            matrix("mlp.gate_proj.weight", "mlp.up_proj.weight"),
            matrix("mlp.down_proj.weight"),
        )
        head_norms = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
        norms = module.input_layernorm, module.post_attention_layernorm, *head_norms
        self._norms = [None if norm is None else norm.weight for norm in norms]
        self._norm = Norm(module.input_layernorm.variance_epsilon, centred=False)
        slides_by_config = type(module).__name__ == "MistralDecoderLayer"
        window = getattr(attention.config if slides_by_config else attention, "sliding_window", None)
        self._attention = Attention(attention.head_dim, window or 0, attention.scaling, soft_cap=0.0)
        self._fused: dict[Scheme, FusedLayer | None] = {}

    def __call__(self, states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        now, (cos, sin) = current(), position_embeddings
        inputs = states.squeeze(0), cos[0], sin[0]
        only_computes = not (torch.is_grad_enabled() or isinstance(now.activations, Replaying))
        fused = self._fuse(now) if only_computes and not now.scheme.on_masters else None
        return (self._in_one_call(fused, now, *inputs) if fused else self._op_by_op(*inputs)).unsqueeze(0)

    def _op_by_op(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (qkv, output, gate_up, down), (first, second, for_queries, for_keys) = self._products, self._norms
        queries, keys, values = ops.linear(qkv, self._normalize(hidden, first)).split_with_sizes(
            qkv.widths, 1
        )
        queries = ops.rotate(self._normalize(queries, for_queries), cos, sin)
        keys = ops.rotate(self._normalize(keys, for_keys), cos, sin)
        hidden = ops.linear(output, ops.attend(self, queries, keys, values, self._attention), residual=hidden)
        inner = ops.linear(gate_up, self._normalize(hidden, second))
        return ops.linear(down, ops.activate(self._activation, inner, gated=True), residual=hidden)

    def _in_one_call(self, fused: FusedLayer, now: Pass, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        assert now.slot_mapping is not None
        qkv, output, gate_up, down = self._products
        inner, result = fused(
            hidden, cos, sin, now.slot_mapping, *now.cache_of(self, qkv.widths[1], cos.shape[1])
        )
        if now.activations:
            parts = inner.split_with_sizes([sum(qkv.widths), output.inputs, qkv.inputs, 2 * down.inputs], 1)
            for key, values in zip((qkv, self, output, gate_up, down), (*parts, result), strict=True):
                now.kept_result(key, values.detach)
        return result

    def _fuse(self, now: Pass) -> FusedLayer | None:
        if now.scheme not in self._fused:
            products = [(matrix.packed(now.scheme), matrix.bias) for matrix in self._products]
            numbers = self._norm.epsilon, self._activation, now.scheme.activation_bits, self._attention
            self._fused[now.scheme] = now.backend.fuse(DenseLayer(products, self._norms, *numbers))
        return self._fused[now.scheme]

    def _normalize(self, rows: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return rows
        return ops.normalize(rows.reshape(-1, len(weight)), weight, None, self._norm).view(len(rows), -1)
