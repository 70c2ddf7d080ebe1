"""Adds up gradients over packed micro-batches, for any loss on log-probabilities, and over processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.distributed import RANK_ZERO
from posttrain.learner.optimizer import Optimizer
from posttrain.learner.shards import Shards
from posttrain.model import ActivationCache, Example, Network, PackedBatch, Transcript, split_by_budget
from posttrain.model.template import packed
from posttrain.quant import Scheme, gradient_of


@dataclass
class Learner:
    """Each process goes backward over its own examples, if it has any. Then all must `step`."""

    network: Network
    scheme: Scheme
    optimizer: Optimizer
    micro_batch_tokens: int
    shards: Shards = field(default_factory=Shards)
    sampling_scheme: Scheme | None = None
    _activation_cache: ActivationCache | None = field(default=None, init=False)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        return self.network.score(examples, self.scheme, self.micro_batch_tokens)

    @torch.enable_grad()
    def backward(
        self,
        examples: Sequence[Example],
        loss: Callable[[slice, Tensor], Tensor],
        kept: tuple[ActivationCache, Sequence[Sequence[int]]] | None = None,
    ) -> None:
        """`loss` gets a run of the examples and their log-probabilities, and returns their part of the total.

        With `kept`, a tape and each example's rows on it, there is no forward pass. The log-probabilities
        are then zeros, which carry the gradient of the values that were sampled.
        """
        for span in split_by_budget(examples, self.micro_batch_tokens):
            batch = PackedBatch(examples[span], kept[1][span] if kept else None)
            activation_cache = kept[0] if kept else self._own_activation_cache(len(batch.tokens))
            loss(span, self.network.logprobs(batch, self.scheme, activation_cache)).backward()
            self.shards.end_pass()

    def imitate(self, transcripts: Sequence[Transcript], tokens: int, *, recompute: bool = False) -> float:
        """Add the gradient of the trained tokens' summed loss over `tokens`, and return that loss.

        With `recompute`, only each layer's input is kept for the backward pass.
        """
        total = 0.0
        for batch in packed(transcripts, self.micro_batch_tokens):
            activation_cache = None if recompute else self._own_activation_cache(len(batch.tokens))
            total -= float(
                self.network.backward(batch, self.scheme, -1 / tokens, activation_cache).double().sum()
            )
            self.shards.end_pass()
        return total / tokens

    def step(self, lr: float) -> float:
        """Update every process's weights by the sum of their gradients, and return its norm."""
        group, optimizer = self.shards.group, self.optimizer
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
        """Give every process the owners' weights: the packed copy of a divided matrix, and the rest whole."""
        group, parameters = self.shards.group, self.optimizer.parameters
        group.barrier()
        group.broadcast(
            [
                (parameter.detach(), self.optimizer.owners[name])
                for name, parameter in parameters.items()
                if parameter not in self.shards.packed_only
            ]
        )
        torch.autograd.graph.increment_version(list(parameters.values()))
        for matrix in (each for each in self.network.matrices if each.shard):
            for scheme in (self.scheme, self.sampling_scheme or self.scheme):
                matrix.refresh(scheme)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint holds. Those of other processes may have only a shape and a type."""
        weights = {f"weights/{name}": each.detach() for name, each in self.optimizer.parameters.items()}
        return weights | {f"optimizer/{name}": each for name, each in self.optimizer.state.items()}

    def collect(self) -> Iterator[Tensor]:
        """The values of `state`, each brought to the leader when it is asked for."""
        for name, tensor in self.state().items():
            yield self.shards.group.send(tensor, self._owner(name), RANK_ZERO)

    def distribute(self, values: Iterable[Tensor]) -> None:
        """The inverse of `collect`."""
        group = self.shards.group
        for (name, tensor), value in zip(self.state().items(), values, strict=True):
            arrived = group.send(value, RANK_ZERO, self._owner(name))
            if self._owner(name) == group.rank:
                tensor.copy_(arrived)
        self.publish()

    @contextmanager
    def with_all_masters(self, stored: Callable[[str], Tensor]) -> Iterator[None]:
        """Fill in the masters that other processes hold. `stored` gives a tensor of `state` by its name."""
        absent = {
            name: (parameter, parameter.data)
            for name, parameter in self.optimizer.parameters.items()
            if parameter in self.shards.packed_only and self.optimizer.owners[name] != self.shards.group.rank
        }
        try:
            for name, (parameter, _) in absent.items():
                parameter.data = stored(f"weights/{name}")
            yield
        finally:
            for parameter, placeholder in absent.values():
                parameter.data = placeholder

    def _owner(self, name_in_state: str) -> int:
        return self.optimizer.owners[name_in_state.partition("/")[2]]

    def _own_activation_cache(self, rows: int) -> ActivationCache:
        if self._activation_cache is None or self._activation_cache.rows < rows:
            self._activation_cache = self.network.activation_cache(
                max(rows, self.micro_batch_tokens), self.scheme
            )
        return self._activation_cache
