"""Puts our ops into a `transformers` model. Its modules keep their weights, so it saves as it loaded."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from posttrain.kernels import Attention, Backend
from posttrain.models import experts, fused, ops, recognise
from posttrain.models.rotary import RotaryTable
from posttrain.quant import Matrix, Weight

_ATTENTION = "posttrain"


def swap_ops(decoder: Any, weights: Mapping[str, Weight], backend: Backend, prefix: str) -> list[Matrix]:
    """Swap every module that has a kernel. `weights` is keyed by parameter name, starting with `prefix`."""
    matrices: list[Matrix] = []

    def matrix_in(module_name: str) -> Callable[..., Matrix]:
        def matrix(*names: str, **options: Any) -> Matrix:
            matrices.append(Matrix(backend, [weights[f"{module_name}.{name}"] for name in names], **options))
            return matrices[-1]

        return matrix

    def swap(name: str, module: Any) -> None:
        forward: Callable[..., Any] | None = fused.layer(module, matrix_in(name))
        if forward is None:
            forward = _own_op(module, matrix_in(name))
            for child_name, child in module.named_children():
                swap(f"{name}.{child_name}", child)
        if isinstance(module, GradientCheckpointingLayer):
            forward = partial(_replayed_layer, forward or module.forward)
        if forward:
            module.forward = forward

    swap(prefix, decoder)
    decoder.config._attn_implementation = _ATTENTION  # an unknown name also stops masks from being built
    return matrices


def _own_op(module: Any, matrix: Callable[..., Matrix]) -> Callable[..., Any] | None:
    if recognise.is_experts(module) and (kind := recognise.activation_of(module.act_fn)):
        return partial(experts.mix, matrix("gate_up_proj"), kind, matrix("down_proj"))
    if recognise.is_router(module):
        normalized = getattr(module, "norm_topk_prob", True)
        return partial(experts.route, matrix("weight", role="router"), module.top_k, normalized)
    if recognise.weights_of(module):
        return partial(_by_rows, partial(ops.linear, matrix("weight")))
    if norm := recognise.norm_of(module):
        return partial(_by_rows, partial(_normalize, module, norm))
    if activation := recognise.activation_of(module):
        return partial(_by_rows, partial(ops.activate, activation))
    if type(module).__name__.endswith("RotaryEmbedding"):
        return RotaryTable(module.forward)
    if isinstance(module, torch.nn.Embedding):
        # A dense gradient is the size of the table, but a GPU adds a sparse one in no fixed order.
        module.sparse = module.weight.is_cpu
    return None


def _by_rows(op: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return op(input.reshape(-1, input.shape[-1])).view(*input.shape[:-1], -1)


def _normalize(module: Any, kind: recognise.NormKind, rows: Tensor) -> Tensor:
    weight = module.weight + kind.offset if kind.offset else module.weight
    return ops.normalize(rows, weight, getattr(module, "bias", None), kind.norm)


def _replayed_layer(forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return ops.replayed(lambda input: forward(input, *args, **kwargs), hidden)


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    _, heads, tokens, width = queries.shape
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    shape = Attention(
        width, window or 0, options.get("scaling") or width**-0.5, options.get("softcap") or 0.0
    )
    rows = [each[0].transpose(0, 1).reshape(tokens, -1) for each in (queries, keys, values)]
    return ops.attend(module, rows[0], rows[1], rows[2], shape).view(1, tokens, heads, width), None


def _configured_window(module: Any) -> int | None:
    """Some families say so only through their mask."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


AttentionInterface.register(_ATTENTION, _attend)
