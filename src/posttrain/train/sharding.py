"""Divides the decoder's matrices among the processes, as ZeRO does, but so that the packed copy travels.

Only a matrix's owner holds its masters and its gradient. It packs them and sends the result to the others,
who sample and learn on that alone. They hold a gradient only from computing it until it has been sent.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.distributed import ProcessGroup, current_group
from posttrain.kernels import Packed
from posttrain.model import Network
from posttrain.quant import Matrix, Scheme, gradient_of, placeholder_for


@dataclass(eq=False)
class MatrixShard:
    matrix: Matrix
    owner: int
    shards: "Shards"
    has_masters: bool

    def share(self, packed: Packed) -> None:
        self.shards.group.broadcast([(each, self.owner) for each in self.matrix.backend.buffers(packed)])

    def gradient_is_ready(self) -> None:
        self.shards.send_up_to(self)


@dataclass(eq=False)
class Shards:
    """With no call of `divide`, it holds nothing and does nothing."""

    group: ProcessGroup = field(default_factory=current_group)
    owners: dict[Tensor, int] = field(default_factory=dict)
    """The rank that owns each divided parameter."""
    packed_only: set[Tensor] = field(default_factory=set)
    """The parameters whose masters are with their owners alone."""
    _trained: list[MatrixShard] = field(default_factory=list)
    _unsent: deque[MatrixShard] | None = None
    """In the order of a backward pass, once one is under way."""
    _ready: set[MatrixShard] = field(default_factory=set)

    def divide(self, network: Network, scheme: Scheme) -> None:
        """Takes a network whose matrices are still as saved, so that no process ever holds all in fp32."""
        self.group.barrier()
        matrices = [matrix for matrix in network.matrices if matrix.role == "body"]
        costs = [sum(weight.parameter.numel() for weight in matrix.weights) for matrix in matrices]
        for matrix, owner in zip(matrices, self.group.partition(costs), strict=True):
            matrix.shard = shard = MatrixShard(
                matrix, owner, self, scheme.on_masters or owner == self.group.rank
            )
            parameters = [weight.parameter for weight in matrix.weights]
            self.owners |= dict.fromkeys(parameters, owner)
            if not scheme.on_masters:
                self.packed_only.update(parameters)
            if parameters[0].requires_grad:
                self._trained.append(shard)

        device = network.backend.device
        for parameter in (weight.parameter for weight in network.weights.values()):
            if parameter in self.packed_only and self.owners[parameter] != self.group.rank:
                parameter.data = placeholder_for(parameter, network.backend)
            else:
                dtype = torch.float32 if parameter.requires_grad else parameter.dtype
                parameter.data = parameter.data.to(device, dtype).contiguous()

    def owners_of(self, parameters: Mapping[str, Tensor]) -> dict[str, int]:
        """Those that were not divided are dealt out too, as each has an optimiser state."""
        loads = [0] * self.group.size
        for parameter, owner in self.owners.items():
            if parameter.requires_grad:
                loads[owner] += parameter.numel()
        rest = [each for each in parameters.values() if each not in self.owners]
        dealt = dict(zip(rest, self.group.partition([each.numel() for each in rest], loads), strict=True))
        owners = self.owners | dealt
        return {name: owners[each] for name, each in parameters.items()}

    def send_up_to(self, ready: MatrixShard) -> None:
        """All must send in one order, so a gradient that is ready early waits for those before it."""
        if self._trained:
            self._ready.add(ready)
            unsent = self._pass_under_way()
            while unsent and unsent[0] in self._ready:
                self._send(unsent.popleft())

    def end_pass(self) -> None:
        if self._trained:
            for shard in self._pass_under_way():
                self._send(shard)
            self._unsent, self._ready = None, set()

    def wait_for_passes(self) -> None:
        """While any process has another micro-batch, add zeros to its gradients."""
        while self.group.any(False):
            self._unsent = deque(reversed(self._trained))
            self.end_pass()

    def _pass_under_way(self) -> deque[MatrixShard]:
        if self._unsent is None:
            self.group.any(True)  # answers those that wait for passes
            self._unsent = deque(reversed(self._trained))
        return self._unsent

    def _send(self, shard: MatrixShard) -> None:
        parameters = [weight.parameter for weight in shard.matrix.weights]
        self.group.reduce([(gradient_of(each), shard.owner) for each in parameters])
        if shard.owner != self.group.rank:
            for parameter in parameters:
                parameter.grad = None
