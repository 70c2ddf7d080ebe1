"""Puts our ops into a `transformers` model, by replacing the `forward` of each module that has a kernel.

A module is recognised by its shapes and by trying it on a probe, so a new model family needs no table. The
modules keep their own weights, so the model saves just as it loaded.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.activations import ACT2CLS
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from posttrain.kernels import Activation, Attention, Backend, DenseLayer, FusedLayer, Norm
from posttrain.model import ops, recurrent
from posttrain.model.activation_cache import Replaying
from posttrain.model.ops import Pass, RotaryTable, current
from posttrain.quant import Matrix, Scheme, Weight

FUSED_LAYERS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


_ATTENTION = "posttrain"

_ACTIVATION_CLASSES: Any = tuple(each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values())


class NormKind(NamedTuple):
    norm: Norm
    offset: float
    """Added to the weight. Gemma stores its own as a difference from 1."""


def swap_ops(decoder: Any, weights: Mapping[str, Weight], backend: Backend, prefix: str) -> list[Matrix]:
    """Swap every module that has a kernel. `weights` is keyed by parameter name, starting with `prefix`."""
    matrices: list[Matrix] = []

    def matrix_in(module_name: str) -> Callable[..., Matrix]:
        def matrix(*names: str, **options: Any) -> Matrix:
            matrices.append(Matrix(backend, [weights[f"{module_name}.{name}"] for name in names], **options))
            return matrices[-1]

        return matrix

    def swap(name: str, module: Any) -> None:
        forward: Callable[..., Any] | None = None
        if type(module).__name__ in FUSED_LAYERS and (activation := activation_of(module.mlp.act_fn)):
            forward = FusedDecoderLayer(module, activation, matrix_in(name))
        if forward is None:
            forward = _replacement_for(module, matrix_in(name))
            for child_name, child in module.named_children():
                swap(f"{name}.{child_name}", child)
        if isinstance(module, GradientCheckpointingLayer):
            attention = getattr(module, "self_attn", None)
            replay = (
                partial(_replayed_sharing_layer, attention) if _shares_keys(attention) else _replayed_layer
            )
            forward = partial(replay, forward or module.forward)
        if forward:
            module.forward = forward

    swap(prefix, decoder)
    decoder.config._attn_implementation = _ATTENTION  # an unknown name also stops masks from being built
    return matrices


def _replacement_for(module: Any, matrix: Callable[..., Matrix]) -> Callable[..., Any] | None:
    """Returns a new `forward` for the module, or None if it keeps its own."""
    if forward := recurrent.FORWARDS.get(type(module).__name__):
        return partial(forward, module)
    if is_experts(module) and (kind := activation_of(module.act_fn)):
        return partial(ops.mix, matrix("gate_up_proj"), kind, matrix("down_proj"))
    if is_router(module):
        normalized = getattr(module, "norm_topk_prob", True)
        return partial(ops.route, matrix("weight", role="router"), module.top_k, normalized)
    if weights_of(module):
        return partial(_by_rows, partial(ops.linear, matrix("weight")))
    if norm := norm_of(module):
        return partial(_by_rows, partial(_normalize, module, norm))
    if activation := activation_of(module):
        return partial(_by_rows, partial(ops.activate, activation))
    if type(module).__name__.endswith("RotaryEmbedding"):
        return RotaryTable(module.forward)
    if isinstance(module, torch.nn.Embedding):
        # A dense gradient is the size of the table, but a GPU adds a sparse one in no fixed order.
        module.sparse = module.weight.is_cpu
    return None


def decoder_of(model: Any) -> Any:
    """The language model's layers: without the head, and without a vision tower or projector."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def has_plain_embedding(model: Any) -> bool:
    """Whether embedding only looks rows up. Gemma's also scales them, in the type of its table."""
    return type(model.get_input_embeddings()) is nn.Embedding and not hasattr(model.config, "vision_config")


def layers_of(decoder: Any) -> list[Any]:
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)]


def name_of(model: Any, part: Any) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def weights_of(module: Any) -> dict[str, Weight]:
    """The matrices that a module multiplies by, by parameter name."""
    rounding, is_conv = getattr(module, "roundings", {}).get, isinstance(module, Conv1D)
    if type(module) in (nn.Linear, Conv1D):
        return {"weight": Weight(module.weight, module.bias, transposed=is_conv, rounding=rounding("weight"))}
    if is_experts(module):
        return {
            name: Weight(getattr(module, name), rounding=rounding(name))
            for name in ("gate_up_proj", "down_proj")
        }
    return {"weight": Weight(module.weight)} if is_router(module) else {}


def is_experts(module: Any) -> bool:
    shapes = {name: parameter.dim() for name, parameter in module.named_parameters(recurse=False)}
    return (
        shapes == {"gate_up_proj": 3, "down_proj": 3}
        and activation_of(getattr(module, "act_fn", None)) is not None
    )


def is_router(module: nn.Module) -> bool:
    names = [name for name, _ in module.named_parameters()]
    return type(module).__name__.endswith("TopKRouter") and names == ["weight"] and hasattr(module, "top_k")


def activation_of(module: object) -> Activation | None:
    """Returns the kernel's name for an activation module, or None if no kernel gives its values."""
    if not isinstance(module, _ACTIVATION_CLASSES) or list(module.parameters()):
        return None
    probe = torch.linspace(-6, 6, 49)
    known: dict[Activation, torch.Tensor] = {
        "silu": functional.silu(probe),
        "gelu_tanh": functional.gelu(probe, approximate="tanh"),
    }
    result = type(module).forward(module, probe.clone())  # the instance's own may be swapped already
    return next((kind for kind, values in known.items() if torch.allclose(result, values, atol=1e-5)), None)


def norm_of(module: Any) -> NormKind | None:
    weight = getattr(module, "weight", None if getattr(module, "with_scale", True) else torch.ones(8))
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not type(module).__name__.endswith("Norm") or weight is None or weight.dim() != 1 or epsilon is None:
        return None
    probe = torch.linspace(-1, 3, len(weight), device=weight.device)[None]
    with torch.no_grad():
        result = module(probe)
        for centred, function in ((False, functional.rms_norm), (True, functional.layer_norm)):
            for offset in (0.0, 1.0):
                expected = function(probe, weight.shape, weight + offset, eps=epsilon)
                if getattr(module, "bias", None) is not None:
                    expected += module.bias
                if torch.allclose(result, expected, rtol=1e-4, atol=1e-4):
                    return NormKind(Norm(epsilon, centred), offset)
    return None


def _by_rows(op: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    return op(input.reshape(-1, input.shape[-1])).view(*input.shape[:-1], -1)


def _normalize(module: Any, kind: NormKind, rows: Tensor) -> Tensor:
    weight = module.weight if hasattr(module, "weight") else rows.new_ones(rows.shape[1])
    weight = weight + kind.offset if kind.offset else weight
    return ops.normalize(rows, weight, getattr(module, "bias", None), kind.norm)


def _replayed_layer(forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return ops.replayed(lambda input: forward(input, *args, **kwargs), hidden)


def _shares_keys(attention: Any) -> bool:
    return hasattr(attention, "store_full_length_kv")


def _replayed_sharing_layer(
    attention: Any,
    forward: Callable[..., Tensor],
    hidden: Tensor,
    per_layer_input: Tensor | None = None,
    *,
    shared_kv_states: MutableMapping[str, Sequence[Tensor]],
    **kwargs: Any,
) -> Tensor:
    """A layer of Gemma 4 has an input of its own, and may lend its keys and values, or borrow another's."""
    kind, own = attention.layer_type, () if per_layer_input is None else (per_layer_input,)

    def run(hidden: Tensor, *others: Tensor) -> Tensor:
        shared = {kind: others[len(own) :]}
        output = forward(hidden, *others[: len(own)], shared_kv_states=shared, **kwargs)
        if not attention.store_full_length_kv:
            return output
        return torch.cat([output, *(each.transpose(1, 2).flatten(2) for each in shared[kind])], dim=2)

    result = ops.replayed(
        run, hidden, *own, *(shared_kv_states[kind] if attention.is_kv_shared_layer else ())
    )
    if not attention.store_full_length_kv:
        return result
    output, lent = result.tensor_split([hidden.shape[2]], dim=2)
    shared_kv_states[kind] = lent.unflatten(2, (-1, attention.head_dim)).transpose(1, 2).chunk(2, dim=1)
    return output


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Adapts `ops.attend` to `transformers`, which passes [1, heads, tokens, head_dim] tensors."""
    _, heads, tokens, head_dim = queries.shape
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    scale = options.get("scaling") or head_dim**-0.5
    shape = Attention(head_dim, window or 0, scale, options.get("softcap") or 0.0)
    rows = [each[0].transpose(0, 1).reshape(tokens, -1) for each in (queries, keys, values)]
    is_shared = _shares_keys(module) and (module.store_full_length_kv or module.is_kv_shared_layer)
    attended = ops.attend(module, rows[0], rows[1], rows[2], shape, module.layer_type if is_shared else None)
    return attended.view(1, tokens, heads, head_dim), None


def _configured_window(module: Any) -> int | None:
    """Reads the sliding window from the config, for families that pass it only through their mask."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


class FusedDecoderLayer:
    """A Llama-like layer with q, k and v in one product, and gate and up in another.

    It computes what the layer would with its modules swapped one by one, in far less Python.
    """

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
        is_plain = not (now.scheme.on_masters or self._products[0].side_branch)
        fused = self._fuse(now) if only_computes and is_plain else None
        return (self._in_one_call(fused, now, *inputs) if fused else self._op_by_op(*inputs)).unsqueeze(0)

    def _op_by_op(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        (qkv, output, gate_up, down), (first, second, for_queries, for_keys) = self._products, self._norms
        projected = ops.linear(qkv, self._normalize(hidden, first))
        queries, keys, values = projected.split_with_sizes(qkv.widths, 1)
        queries = ops.rotate(self._normalize(queries, for_queries), cos, sin)
        keys = ops.rotate(self._normalize(keys, for_keys), cos, sin)
        hidden = ops.linear(output, ops.attend(self, queries, keys, values, self._attention), residual=hidden)
        inner = ops.linear(gate_up, self._normalize(hidden, second))
        return ops.linear(down, ops.activate(self._activation, inner, gated=True), residual=hidden)

    def _in_one_call(self, fused: FusedLayer, now: Pass, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        assert now.slot_mapping is not None
        qkv, output, gate_up, down = self._products
        cache, block_table = now.cache_of(self, qkv.widths[1], cos.shape[1])
        results = fused(hidden, cos, sin, now.slot_mapping, cache, block_table)
        if now.activations:
            for key, values in zip((qkv, self, output, gate_up, down), results, strict=True):
                now.kept_result(key, values.detach)
        return results[-1]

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


AttentionInterface.register(_ATTENTION, _attend)
