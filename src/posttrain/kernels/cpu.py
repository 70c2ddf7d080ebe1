"""The C++ kernels, one back end for each instruction set. They all give the same bits."""

import ctypes
import importlib
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posttrain.kernels import memory
from posttrain.kernels.contract import (
    BLOCK,
    GROUP,
    Activation,
    AdamWStep,
    Attention,
    Backend,
    DeltaRule,
    DenseLayer,
    FusedLayer,
    Norm,
    Packed,
    Recurrence,
    Rounding,
    Sizes,
)

logger = logging.getLogger(__name__)
_native = importlib.import_module("posttrain.kernels._native")

_KEPT_GROUP = 64
_NORM_GRADIENT_PARTS = 16  # fixed, so that the sum has one order on any number of threads


def native_backends() -> list[Backend]:
    _borrow_thread_pool()
    return [CpuBackend(kernels) for kernels in _native.available()]


def _borrow_thread_pool() -> None:
    library = ctypes.CDLL(torch._C.__file__)
    try:
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except AttributeError:
        logger.warning("This build of torch does not lend its threads, so the kernels run on one.")
        return
    _native.borrow_thread_pool(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))


def _view(tensor: Tensor | None) -> Any:
    """An input as NumPy sees it, copied only if its rows are not contiguous."""
    if tensor is None:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    return tensor.numpy()


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def _expert(packed: Packed, expert: int) -> tuple[Any, Any]:
    words, scales = packed.storage
    return words[expert : expert + 1], scales[expert : expert + 1]


def _recurrence(call: Recurrence) -> tuple[Any, ...]:
    shape = call.rule if isinstance(call.rule, DeltaRule) else (0, 0, 0)
    return _view(call.input), _view(call.weights), *shape, call.runs.numpy(), call.states.numpy()


class CpuBackend:
    device, sizes, has_fp8 = memory.CPU, Sizes(), False

    def __init__(self, kernels: Any) -> None:
        self.name = f"cpu-{kernels.name}"
        self._kernels = kernels

    def allocate(self, experts: int, outputs: int, inputs: int, bits: int) -> Packed:
        panels, groups = -(-outputs // BLOCK), -(-inputs // GROUP)
        words = memory.zeros(experts, panels, groups, bits, BLOCK, dtype=torch.int32)
        scales = memory.zeros(experts, panels, 0 if bits == 32 else groups, BLOCK, dtype=torch.int16)
        return Packed(experts, outputs, inputs, bits, (words.numpy(), scales.numpy()))

    def pack(
        self, parts: Sequence[Tensor], packed: Packed, expert: int, roundings: Sequence[Rounding] = ()
    ) -> None:
        scales = [_view(each.scales.flatten(1).view(torch.int16)) for each in roundings]
        offsets = [_view(each.offsets.flatten(1)) for each in roundings]
        self._kernels.pack([_view(part) for part in parts], scales, offsets, *_expert(packed, expert))

    def unpack(self, packed: Packed, expert: int) -> Tensor:
        out = _empty(packed.outputs, packed.inputs)
        self._kernels.unpack(*_expert(packed, expert), out.numpy())
        return out

    def buffers(self, packed: Packed) -> Sequence[Tensor]:
        return [torch.from_numpy(array) for array in packed.storage]

    def linear(
        self,
        input: Tensor,
        packed: Packed,
        activation_bits: int,
        expert_ends: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = _empty(input.shape[0], packed.outputs)
        extras = _view(expert_ends), _view(bias), _view(residual)
        self._kernels.linear(_view(input), *packed.storage, activation_bits, *extras, out.numpy())
        return out

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        out = _empty(gradient.shape[0], packed.inputs)
        self._kernels.input_gradient(_view(gradient), *_expert(packed, expert), out.numpy())
        return out

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        self._kernels.add_weight_gradient(_view(gradient), _view(input), total.numpy())

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        shape: Attention,
        cache: Tensor,
        block_table: Tensor | None = None,
    ) -> Tensor:
        out = _empty(*queries.shape)
        inputs = _view(queries), _view(keys), _view(values), slot_mapping.numpy()
        self._kernels.attend(*inputs, *shape, cache.numpy(), _view(block_table), out.numpy())
        return out

    def attend_backward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        shape: Attention,
        gradient: Tensor,
        low_precision: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        outs = _empty(*queries.shape), _empty(*keys.shape), _empty(*values.shape)
        inputs = _view(queries), _view(keys), _view(values), slot_mapping.numpy()
        self._kernels.attend_backward(*inputs, *shape, _view(gradient), *(out.numpy() for out in outs))
        return outs

    def recur(self, call: Recurrence, out: Tensor) -> None:
        self._kernels.recur(*_recurrence(call), out.numpy())

    def recur_backward(
        self, call: Recurrence, gradient: Tensor, for_states: Tensor, for_input: Tensor
    ) -> Tensor | None:
        parts = torch.zeros(len(call.runs), 0 if call.weights is None else call.weights.numel())
        outs = for_states.numpy(), for_input.numpy(), parts.numpy()
        self._kernels.recur_backward(*_recurrence(call), _view(gradient), *outs)
        return None if call.weights is None else parts.sum(0).view_as(call.weights)

    def rotate(self, input: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
        out = _empty(*input.shape)
        self._kernels.rotate(_view(input), _view(cos), _view(sin), backward, out.numpy())
        return out

    def normalize(self, input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        out = _empty(*input.shape)
        self._kernels.normalize(_view(input), _view(weight), _view(bias), *norm, out.numpy())
        return out

    def normalize_backward(
        self, input: Tensor, weight: Tensor, norm: Norm, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, parts = _empty(*input.shape), _empty(_NORM_GRADIENT_PARTS, input.shape[1])
        self._kernels.normalize_backward(
            _view(input), _view(weight), *norm, _view(gradient), out.numpy(), parts.numpy()
        )
        return out, parts.sum(0)

    def activate(self, kind: Activation, input: Tensor, gated: bool) -> Tensor:
        out = _empty(input.shape[0], input.shape[1] // 2 if gated else input.shape[1])
        self._kernels.activate(_native.Activation[kind], _view(input), gated, out.numpy())
        return out

    def activate_backward(self, kind: Activation, input: Tensor, gated: bool, gradient: Tensor) -> Tensor:
        out = _empty(*input.shape)
        self._kernels.activate_backward(
            _native.Activation[kind], _view(input), gated, _view(gradient), out.numpy()
        )
        return out

    def fuse(self, layer: DenseLayer) -> FusedLayer:
        packed, biases = zip(*layer.products, strict=True)
        (qkv, output, _, down), (words, scales) = packed, zip(*(each.storage for each in packed), strict=True)
        widths = qkv.inputs, output.inputs, (qkv.outputs - output.inputs) // 2, down.inputs
        weights = words, scales, [*map(_view, biases)], [*map(_view, layer.norms)]
        numbers = layer.epsilon, _native.Activation[layer.activation], layer.activation_bits
        fused = self._kernels.fuse(*weights, widths, *numbers, *layer.attention[:3])
        inner_widths = [qkv.outputs, output.inputs, output.outputs, 2 * down.inputs]

        def run(
            hidden: Tensor,
            cos: Tensor,
            sin: Tensor,
            slot_mapping: Tensor,
            cache: Tensor,
            block_table: Tensor | None,
        ) -> Sequence[Tensor]:
            inner, out = _empty(hidden.shape[0], fused.inner_width), _empty(*hidden.shape)
            fused.run(*map(_view, (hidden, cos, sin, slot_mapping, cache, block_table, inner, out)))
            return *inner.split_with_sizes(inner_widths, 1), out

        return run

    def softmax(self, logits: Tensor) -> Tensor:
        out = _empty(*logits.shape)
        self._kernels.softmax(_view(logits), out.numpy())
        return out

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = torch.empty(len(logits), dtype=torch.int64)
        return tokens, *self._pick(logits, temperatures, uniforms, tokens)

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        return self._pick(logits, temperatures, None, tokens)[0]

    def _pick(
        self, logits: Tensor, temperatures: Tensor, uniforms: Tensor | None, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies = _empty(len(logits)), _empty(len(logits))
        inputs = _view(logits), _view(temperatures), _view(uniforms), _view(tokens)
        self._kernels.pick(*inputs, logprobs.numpy(), entropies.numpy())
        return logprobs, entropies

    def score_backward(
        self, logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor:
        out = _empty(*logits.shape)
        self._kernels.pick_backward(*map(_view, (logits, temperatures, tokens, gradient)), out.numpy())
        return out

    def kept_words(self, width: int) -> int:
        return -(-width // _KEPT_GROUP) * (_KEPT_GROUP // 2 + 1)

    def keep(self, values: Tensor, rows: Tensor, kept: Tensor) -> None:
        self._kernels.keep(_view(values), _view(rows), kept.numpy())

    def recall(self, kept: Tensor, rows: Tensor, width: int) -> Tensor:
        out = _empty(len(rows), width)
        self._kernels.recall(kept.numpy(), _view(rows), out.numpy())
        return out

    def sum_of_squares(self, values: Tensor) -> float:
        return float(self._kernels.sum_of_squares(_view(values.reshape(-1))))

    def adamw(self, weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
        arrays = (tensor.detach().view(-1).numpy() for tensor in (weights, gradient, moments))
        self._kernels.adamw(*arrays, moments.numel() == weights.numel(), *step)
        torch.autograd.graph.increment_version(weights)
