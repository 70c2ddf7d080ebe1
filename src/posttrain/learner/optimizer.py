"""AdamW, or Muon for the decoder's matrices with AdamW for the rest, behind one gradient clip."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.distributed import RANK_ZERO, current_group
from posttrain.kernels import AdamWStep, Backend, memory
from posttrain.quant import gradient_of

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


@dataclass
class Optimizer:
    backend: Backend
    parameters: Mapping[str, Tensor]
    max_norm: float
    weight_decay: float = 0.0
    small_state: bool = True
    """AdamW's two moments in bf16, rounded stochastically: 4 bytes a parameter rather than 8."""
    muon: Collection[str] = ()
    steps: int = 0
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    """For the parameters that have a learning rate of their own."""
    owners: Mapping[str, int] = field(default_factory=dict)
    """The process that keeps each parameter's state and steps it. Default: the leader."""

    def __post_init__(self) -> None:
        self.owners = dict.fromkeys(self.parameters, RANK_ZERO) | dict(self.owners)
        rank = current_group().rank
        self._own = {name: each for name, each in self.parameters.items() if self.owners[name] == rank}
        # As int32, because a pair of bf16 values need not be a float that survives being copied.
        self.state = {
            name: memory.zeros(
                1 if self.small_state or name in self.muon else 2,
                *each.shape,
                dtype=torch.int32,
                device=each.device if name in self._own else torch.device("meta"),
            )
            for name, each in self.parameters.items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply and clear the gradients, and return their norm. If that is not finite, only clear them."""
        gradients = {name: gradient_of(parameter) for name, parameter in self._own.items()}
        own_squares = sum(map(self.backend.sum_of_squares, gradients.values()))
        norm = math.sqrt(sum(current_group().gather(own_squares)))
        if not math.isfinite(norm):
            for gradient in gradients.values():
                gradient.zero_()
            return norm
        self.steps += 1
        scale = self.max_norm / norm if norm > self.max_norm > 0 else 1.0
        for name, parameter in self._own.items():
            state, decay = (
                self.state[name].view(torch.float32),
                self.weight_decay if parameter.dim() > 1 else 0.0,
            )
            rate = lr * self.lr_factors.get(name, 1.0)
            if name in self.muon:
                _muon(parameter, gradients[name].mul_(scale), state[0], rate, decay)
            else:
                seed = zlib.crc32(f"{name} {self.steps}".encode())
                step = AdamWStep(scale, rate, *_BETAS, _EPSILON, decay, self.steps, seed)
                self.backend.adamw(parameter, gradients[name], state, step)
        return norm


def _muon(weights: Tensor, gradient: Tensor, momentum: Tensor, lr: float, decay: float) -> None:
    """Scaled to the size of an AdamW step (Liu et al., 2025), so that one learning rate serves both."""
    momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
    direction = _orthogonalized(gradient.lerp_(momentum, _MUON_MOMENTUM))
    weights.mul_(1 - lr * decay).sub_(direction, alpha=lr * 0.2 * math.sqrt(max(weights.shape[-2:])))
    gradient.zero_()


def _orthogonalized(matrices: Tensor) -> Tensor:
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
