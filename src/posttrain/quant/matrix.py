"""A linear map on packed weights, which follow their masters."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from posttrain.kernels import Backend, Packed
from posttrain.quant.schemes import Scheme
from posttrain.quant.weights import Weight

Role = Literal["body", "head", "router"]


class Shard(Protocol):
    """A matrix's place among the processes that have divided a model between them."""

    has_masters: bool

    def share(self, packed: Packed) -> None:
        """Make every process's copy the owner's."""

    def gradient_is_ready(self) -> None: ...


def _add_float_product(left: Tensor, right: Tensor, total: Tensor) -> None:
    total.addmm_(left.T, right)


def _rows_by_expert(rows: int, expert_ends: Tensor | None) -> list[tuple[int, slice]]:
    spans = itertools.pairwise([0, rows] if expert_ends is None else [0, *expert_ends.tolist()])
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(spans) if start < end]


class Matrix:
    """Several weights that read one input, such as q, k and v, run as one product."""

    def __init__(self, backend: Backend, weights: Sequence[Weight], role: Role = "body") -> None:
        self.backend, self.weights, self.role = backend, weights, role
        self.experts, _, self.inputs = weights[0].shape
        self.widths = [weight.shape[1] for weight in weights]
        self._packed: dict[int, Packed] = {}
        self._versions: dict[int, int] = {}
        self.bias = (
            None
            if weights[0].bias is None
            else torch.empty(sum(self.widths), dtype=torch.float32, device=backend.device)
        )
        self.shard: Shard | None = None
        """With one, every process must repack at the same time."""

    @property
    def has_masters(self) -> bool:
        return self.shard is None or self.shard.has_masters

    def bits(self, scheme: Scheme) -> int:
        return {"body": scheme.body_bits, "head": scheme.head_bits, "router": 32}[self.role]

    def packed(self, scheme: Scheme) -> Packed:
        return self._packed[self.bits(scheme)]

    def refresh(self, scheme: Scheme) -> None:
        """Quantize again if a master has changed. The packed copy and the bias keep their addresses."""
        if not scheme.on_masters and self._versions.get(self.bits(scheme)) != self._version():
            self.repack(scheme)

    def repack(self, scheme: Scheme, disturb: Callable[[Tensor], Tensor] | None = None) -> None:
        """With `disturb`, the copy holds disturbed values until the next repack. The masters do not."""
        bits = self.bits(scheme)
        if bits not in self._packed:
            self._packed[bits] = self.backend.allocate(self.experts, sum(self.widths), self.inputs, bits)
        for expert in range(self.experts if self.has_masters else 0):
            parts = [weight.values(expert) for weight in self.weights]
            self.backend.pack([*map(disturb, parts)] if disturb else parts, self._packed[bits], expert)
        if self.shard:
            self.shard.share(self._packed[bits])
        if self.bias is not None:
            torch.cat([each.bias.detach() for each in self.weights if each.bias is not None], out=self.bias)
        self._versions[bits] = self._version()

    def forward(
        self, input: Tensor, scheme: Scheme, expert_ends: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        if not scheme.on_masters:
            packed, bits = self.packed(scheme), scheme.activation_bits
            return self.backend.linear(input, packed, bits, expert_ends, self.bias, residual)
        output = input.new_empty(len(input), sum(self.widths))
        for expert, rows in _rows_by_expert(len(input), expert_ends):
            for weight, part in zip(self.weights, output[rows].split(self.widths, dim=1), strict=True):
                torch.mm(input[rows], weight.values(expert).T, out=part)
                if weight.bias is not None:
                    part += weight.bias
        return output if residual is None else output.add_(residual)

    def backward(self, gradient: Tensor, input: Tensor, scheme: Scheme, expert_ends: Tensor | None) -> Tensor:
        """Straight through: add to the masters' gradients, and give the input's by the packed weights."""
        add_product = self.backend.add_weight_gradient if scheme.integer_backward else _add_float_product
        results = []
        for expert, rows in _rows_by_expert(len(input), expert_ends):
            for weight, part in zip(self.weights, gradient[rows].split(self.widths, dim=1), strict=True):
                weight.add_gradient(expert, part, input[rows], add_product)
            results.append(self._input_gradient(gradient[rows], scheme, expert))
        if self.shard:
            self.shard.gradient_is_ready()
        return results[0] if len(results) == 1 else torch.cat(results)

    def _input_gradient(self, gradient: Tensor, scheme: Scheme, expert: int) -> Tensor:
        if scheme.integer_backward:
            return self.backend.input_gradient(gradient, self.packed(scheme), expert)
        if not scheme.on_masters:
            return gradient @ self.backend.unpack(self.packed(scheme), expert)
        parts = gradient.split(self.widths, dim=1)
        total = parts[0] @ self.weights[0].values(expert)
        for weight, part in zip(self.weights[1:], parts[1:], strict=True):
            total.addmm_(part, weight.values(expert))
        return total

    def _version(self) -> int:
        return sum(weight.version for weight in self.weights)
