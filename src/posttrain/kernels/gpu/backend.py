"""The Triton kernels behind the back ends' protocol. The backward pass's products are cuBLAS's, in bf16."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from posttrain.kernels.contract import Activation, AdamWStep, Attention, DenseLayer, FusedLayer, Packed, Sizes
from posttrain.kernels.gpu import attention, layer, recurrence, rowwise
from posttrain.kernels.gpu import linear as products
from posttrain.kernels.gpu.attention_backward import attend_backward
from posttrain.kernels.gpu.common import HALF, INTERPRETED


class TritonBackend:
    name = "triton-interpreter" if INTERPRETED else "triton"
    sizes = Sizes(sequences=512, prefill_tokens=8192, micro_batch_tokens=16384, logits=1 << 28)

    # These kernels already have the protocol's signatures.
    pack = staticmethod(products.pack)
    linear = staticmethod(products.linear)
    attend = staticmethod(attention.attend)
    recur = staticmethod(recurrence.recur)
    recur_backward = staticmethod(recurrence.recur_backward)
    rotate = staticmethod(rowwise.rotate)
    normalize = staticmethod(rowwise.normalize)
    normalize_backward = staticmethod(rowwise.normalize_backward)
    softmax = staticmethod(rowwise.softmax)
    score_backward = staticmethod(rowwise.score_backward)
    keep = staticmethod(rowwise.keep)
    recall = staticmethod(rowwise.recall)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_fp8 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)

    def allocate(self, experts: int, outputs: int, inputs: int, bits: int) -> Packed:
        return products.allocate(experts, outputs, inputs, bits, self.device)

    def buffers(self, packed: Packed) -> Sequence[Tensor]:
        return [each.view(torch.uint8) for each in packed.storage if each is not None]

    def unpack(self, packed: Packed, expert: int) -> Tensor:
        return products.unpack(packed, expert, torch.float32)

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        out = gradient.new_empty(len(gradient), packed.inputs)
        return _add_product(out, gradient.to(HALF), products.unpack(packed, expert, HALF), beta=0)

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        _add_product(total, gradient.to(HALF).T, input.to(HALF), beta=1)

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
        return attend_backward((queries, keys, values), slot_mapping, shape, gradient, dtype)

    def activate(self, kind: Activation, input: Tensor, gated: bool) -> Tensor:
        return rowwise.activate(kind, input, gated, None)

    def activate_backward(self, kind: Activation, input: Tensor, gated: bool, gradient: Tensor) -> Tensor:
        return rowwise.activate(kind, input, gated, gradient)

    def fuse(self, dense: DenseLayer) -> FusedLayer:
        return partial(layer.run, dense)

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        return tokens, *rowwise.pick(logits, temperatures, uniforms, tokens)

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        return rowwise.pick(logits, temperatures, None, tokens)[0]

    def kept_words(self, width: int) -> int:
        return -(-width // 32) * 16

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
