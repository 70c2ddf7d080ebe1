"""Where a matrix's values come from, and where its gradient goes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from posttrain.kernels import memory

AddProduct = Callable[[Tensor, Tensor, Tensor], None]
"""Given (left, right, total), does `total += left.T @ right`."""


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = memory.zeros(*parameter.shape, device=parameter.device)
    return parameter.grad


@dataclass(frozen=True)
class LowRank:
    """LoRA's `scale * b @ a`, with a as [experts, rank, inputs] and b as [experts, outputs, rank]."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass(eq=False)
class Weight:
    """A parameter of the model, seen as [experts, outputs, inputs], with its adapter if it has one."""

    parameter: Tensor
    bias: Tensor | None = None
    transposed: bool = False
    adapter: LowRank | None = None
    observer: Callable[[int, Tensor, Tensor], None] | None = None
    """Is shown the two factors of each gradient: (expert, gradient of the output, input)."""

    @property
    def shape(self) -> torch.Size:
        return self._by_expert(self.parameter).shape

    @property
    def version(self) -> int:
        """Grows whenever the values are changed in place."""
        own = self.parameter._version + (0 if self.bias is None else self.bias._version)
        return own + (self.adapter.a._version + self.adapter.b._version if self.adapter else 0)

    def values(self, expert: int) -> Tensor:
        """In fp32. An adapter is merged afresh each time, so the base never drifts."""
        base = self._by_expert(self.parameter.detach())[expert].float()
        if self.adapter is None:
            return base
        a, b = self.adapter.a.detach()[expert], self.adapter.b.detach()[expert]
        return torch.addmm(base, b, a, alpha=self.adapter.scale)

    def add_gradient(self, expert: int, gradient: Tensor, input: Tensor, add_product: AddProduct) -> None:
        if self.observer:
            self.observer(expert, gradient, input)
        if self.adapter:
            a, b, scale = self.adapter.a, self.adapter.b, self.adapter.scale
            gradient_of(a)[expert].addmm_((gradient @ b[expert]).T, input, alpha=scale)
            gradient_of(b)[expert].addmm_(gradient.T, input @ a[expert].T, alpha=scale)
        if self.parameter.requires_grad:
            total = gradient_of(self.parameter).view(-1, *self.parameter.shape[-2:])[expert]
            if self.transposed:
                add_product(input, gradient, total)
            else:
                add_product(gradient, input, total)
        if self.bias is not None and self.bias.requires_grad:
            gradient_of(self.bias).add_(gradient.sum(0))

    def _by_expert(self, tensor: Tensor) -> Tensor:
        oriented = tensor.mT if self.transposed else tensor
        return oriented if oriented.dim() == 3 else oriented[None]
