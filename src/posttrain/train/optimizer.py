"""The optimiser step: gradients are summed over the processes, clipped, and applied by AdamW or Muon."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.distributed import RANK_ZERO, current_group
from posttrain.kernels import AdamWStep, Backend, memory
from posttrain.policy import Policy
from posttrain.quant import gradient_of, spread_masters
from posttrain.train.settings import TrainerSettings
from posttrain.train.sharding import Shards

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


class DistributedOptimizer:
    """Each parameter has an owner among the processes, which keeps its state, steps it and sends it back."""

    def __init__(
        self, policy: Policy, shards: Shards, settings: TrainerSettings, lr_factors: Mapping[str, float]
    ) -> None:
        self._policy, self.shards, network = policy, shards, policy.network
        spread_masters(network.matrices, policy.scheme)
        self.local = Optimizer(
            network.backend,
            network.parameters(),
            settings.max_grad_norm,
            settings.weight_decay,
            small_state=settings.optimizer_state == "bf16",
            muon=network.hidden_matrices() if settings.optimizer == "muon" else (),
            lr_factors=lr_factors,
            owners=shards.owners_of(network.parameters()),
        )
        self.publish()

    def step(self, lr: float) -> float:
        """Updates every process's weights by the sum of their gradients, and returns its norm."""
        group, optimizer = self.shards.group, self.local
        self.shards.wait_for_passes()
        gradients = [
            (gradient_of(parameter), optimizer.owners[name])
            for name, parameter in optimizer.parameters.items()
            if parameter not in self.shards.owners
        ]
        group.reduce(gradients)
        for gradient, owner in gradients:
            if owner != group.rank:
                gradient.zero_()
        norm = optimizer.step(lr)
        if math.isfinite(norm):
            self.publish()
        return norm

    def publish(self) -> None:
        """Gives every process the owners' weights: a sharded matrix's packed copy, and the rest whole."""
        group, parameters = self.shards.group, self.local.parameters
        group.barrier()
        group.broadcast(
            [
                (parameter.detach(), self.local.owners[name])
                for name, parameter in parameters.items()
                if parameter not in self.shards.packed_only
            ]
        )
        torch.autograd.graph.increment_version(list(parameters.values()))
        for matrix in (each for each in self._policy.network.matrices if each.shard):
            for scheme in (self._policy.learner_scheme, self._policy.scheme):
                matrix.refresh(scheme)

    def state(self) -> dict[str, Tensor]:
        """Returns every tensor of a checkpoint. Those of other processes may have only a shape and a type."""
        weights = {f"weights/{name}": each.detach() for name, each in self.local.parameters.items()}
        return weights | {f"optimizer/{name}": each for name, each in self.local.state.items()}

    def collect(self) -> Iterator[Tensor]:
        """Yields the values of `state`, each brought to rank 0 when it is asked for."""
        for name, tensor in self.state().items():
            yield self.shards.group.send(tensor, self._owner(name), RANK_ZERO)

    def distribute(self, values: Iterable[Tensor]) -> None:
        """Sends each value of `state` from rank 0 to its owner."""
        group = self.shards.group
        for (name, tensor), value in zip(self.state().items(), values, strict=True):
            arrived = group.send(value, RANK_ZERO, self._owner(name))
            if self._owner(name) == group.rank:
                tensor.copy_(arrived)
        self.publish()

    @contextmanager
    def with_all_masters(self, stored: Callable[[str], Tensor]) -> Iterator[None]:
        """Fills in the masters that other processes hold. `stored` gives a tensor of `state` by its name."""
        absent = {
            name: (parameter, parameter.data)
            for name, parameter in self.local.parameters.items()
            if parameter in self.shards.packed_only and self.local.owners[name] != self.shards.group.rank
        }
        try:
            for name, (parameter, _) in absent.items():
                parameter.data = stored(f"weights/{name}")
            yield
        finally:
            for parameter, placeholder in absent.values():
                parameter.data = placeholder

    def _owner(self, name_in_state: str) -> int:
        return self.local.owners[name_in_state.partition("/")[2]]


@dataclass
class Optimizer:
    """AdamW, or Muon for the decoder's matrices and AdamW for the rest, behind one gradient clip."""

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
    """The process that keeps each parameter's state and steps it. Default: rank 0."""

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
        """Applies and clears the gradients, and returns their norm. If that is not finite, it only clears."""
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
            state = self.state[name].view(torch.float32)
            decay = self.weight_decay if parameter.dim() > 1 else 0.0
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
