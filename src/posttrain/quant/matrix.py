"""A linear map on packed weights, which follow their masters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from posttrain.kernels import Backend, Packed
from posttrain.quant.schemes import Scheme
from posttrain.quant.weights import Weight

Role = Literal["body", "head", "router"]


def _add_float_product(left: Tensor, right: Tensor, total: Tensor) -> None:
    total.addmm_(left.T, right)


class Matrix:
    """Several weights that read one input, such as q, k and v, run as one product."""

    def __init__(self, backend: Backend, weights: Sequence[Weight], role: Role = "body") -> None:
        self.backend, self.weights, self.role = backend, weights, role
        self.experts, _, self.inputs = weights[0].shape
        self.widths = [weight.shape[1] for weight in weights]
        self._packed: dict[int, Packed] = {}
        self._versions: dict[int, int] = {}
        self.bias = None if weights[0].bias is None else torch.empty(sum(self.widths), dtype=torch.float32)

    def bits(self, scheme: Scheme) -> int:
        return {"body": scheme.weight_bits, "head": scheme.head_bits, "router": 32}[self.role]

    def packed(self, scheme: Scheme) -> Packed:
        return self._packed[self.bits(scheme)]

    def refresh(self, scheme: Scheme) -> None:
        """Quantize again if a master has changed. The packed copy and the bias keep their addresses."""
        if self._versions.get(self.bits(scheme)) != self._version():
            self.repack(scheme)

    def repack(self, scheme: Scheme, disturb: Callable[[Tensor], Tensor] | None = None) -> None:
        """With `disturb`, the copy holds disturbed values until the next repack. The masters do not."""
        bits = self.bits(scheme)
        if bits not in self._packed:
            self._packed[bits] = self.backend.allocate(self.experts, sum(self.widths), self.inputs, bits)
        for expert in range(self.experts):
            parts = [weight.values(expert) for weight in self.weights]
            self.backend.pack([*map(disturb, parts)] if disturb else parts, self._packed[bits], expert)
        if self.bias is not None:
            torch.cat([each.bias.detach() for each in self.weights if each.bias is not None], out=self.bias)
        self._versions[bits] = self._version()

    def forward(
        self, input: Tensor, scheme: Scheme, expert_ends: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        packed = self.packed(scheme)
        return self.backend.linear(input, packed, scheme.activation_bits, expert_ends, self.bias, residual)

    def backward(self, gradient: Tensor, input: Tensor, scheme: Scheme, expert_ends: Tensor | None) -> Tensor:
        """Straight through: add to the masters' gradients, and give the input's by the packed weights."""
        packed, integer = self.packed(scheme), scheme.integer_backward
        add_product = self.backend.add_weight_gradient if integer else _add_float_product
        results = []
        ends = [len(input)] if expert_ends is None else expert_ends.tolist()
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            if start == end:
                continue
            rows = gradient[start:end]
            for weight, part in zip(self.weights, rows.split(self.widths, dim=1), strict=True):
                weight.add_gradient(expert, part, input[start:end], add_product)
            if integer:
                results.append(self.backend.input_gradient(rows, packed, expert))
            else:
                results.append(rows @ self.backend.unpack(packed, expert))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _version(self) -> int:
        return sum(weight.version for weight in self.weights)
