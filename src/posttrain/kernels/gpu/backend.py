"""The Triton kernels behind the back ends' protocol. The backward pass's products are cuBLAS's, in bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posttrain.kernels.contract import Activation, AdamWStep, Attention, DenseLayer, Norm, Packed, Sizes
from posttrain.kernels.gpu import attention, linear, rowwise
from posttrain.kernels.gpu.common import HALF, INTERPRETED


class TritonBackend:
    name = "triton-interpreter" if INTERPRETED else "triton"
    sizes = Sizes(linear.BULK_ROWS, prefill_tokens=8192, micro_batch_tokens=16384, logits=1 << 28)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_fp8 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)

    def allocate(self, experts: int, outputs: int, inputs: int, bits: int) -> Packed:
        return linear.allocate(experts, outputs, inputs, bits, self.device)

    def buffers(self, packed: Packed) -> Sequence[Tensor]:
        return [each.view(torch.uint8) for each in packed.storage if each is not None]

    def pack(self, parts: Sequence[Tensor], packed: Packed, expert: int) -> None:
        first = 0
        for part in parts:
            linear.pack(part, packed, expert, first)
            first += len(part)

    def unpack(self, packed: Packed, expert: int) -> Tensor:
        return linear.unpack(packed, expert, torch.float32)

    def linear(
        self,
        input: Tensor,
        packed: Packed,
        activation_bits: int,
        expert_ends: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return linear.linear(input, packed, activation_bits, expert_ends, bias, residual)

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        out = gradient.new_empty(len(gradient), packed.inputs)
        return _add_product(out, gradient.to(HALF), linear.unpack(packed, expert, HALF), beta=0)

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        _add_product(total, gradient.to(HALF).T, input.to(HALF), beta=1)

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
        return attention.attend(queries, keys, values, slot_mapping, shape, cache, block_table)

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
        dtype = HALF if low_precision else torch.float32
        return attention.attend_backward((queries, keys, values), slot_mapping, shape, gradient, dtype)

    def rotate(self, input: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
        return rowwise.rotate(input, cos, sin, backward)

    def normalize(self, input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        return rowwise.normalize(input, weight, bias, norm)

    def normalize_backward(
        self, input: Tensor, weight: Tensor, norm: Norm, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        return rowwise.normalize_backward(input, weight, norm, gradient)

    def activate(self, kind: Activation, input: Tensor, gated: bool) -> Tensor:
        return rowwise.activate(kind, input, gated, None)

    def activate_backward(self, kind: Activation, input: Tensor, gated: bool, gradient: Tensor) -> Tensor:
        return rowwise.activate(kind, input, gated, gradient)

    def fuse(self, layer: DenseLayer) -> None:
        return None  # CUDA graphs take the overhead away

    def softmax(self, logits: Tensor) -> Tensor:
        return rowwise.softmax(logits)

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        return tokens, *rowwise.pick(logits, temperatures, uniforms, tokens)

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        return rowwise.pick(logits, temperatures, None, tokens)[0]

    def score_backward(
        self, logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor:
        return rowwise.score_backward(logits, temperatures, tokens, gradient)

    def kept_words(self, width: int) -> int:
        return -(-width // 32) * 16

    def keep(self, values: Tensor, rows: Tensor, kept: Tensor) -> None:
        rowwise.keep(values, rows, kept)

    def recall(self, kept: Tensor, rows: Tensor, width: int) -> Tensor:
        rowwise.recall(kept, rows, out := kept.new_empty(len(rows), width, dtype=torch.float32))
        return out

    def sum_of_squares(self, values: Tensor) -> float:
        return float(torch.linalg.vector_norm(values)) ** 2

    def adamw(self, weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
        rowwise.adamw(weights, gradient, moments, step)
        torch.autograd.graph.increment_version(weights)


@torch.no_grad()
def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> Tensor:
    if not total.is_cuda:  # torch has no product with a wider result there
        return total.addmm_(left.float(), right.float(), beta=beta)
    return torch.addmm(total, left, right, torch.float32, beta=beta, out=total)
