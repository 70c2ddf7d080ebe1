"""Adds up gradients over packed micro-batches, for any loss on log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.learner.optimizer import Optimizer
from posttrain.models import Example, Network, PackedBatch, Tape, Transcript, split_by_budget
from posttrain.models.template import packed
from posttrain.quant import Scheme


@dataclass
class Learner:
    network: Network
    scheme: Scheme
    optimizer: Optimizer
    micro_batch_tokens: int
    _tape: Tape | None = field(default=None, init=False)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        return self.network.score(examples, self.scheme, self.micro_batch_tokens)

    @torch.enable_grad()
    def backward(
        self,
        examples: Sequence[Example],
        loss: Callable[[slice, Tensor], Tensor],
        kept: tuple[Tape, Sequence[Sequence[int]]] | None = None,
    ) -> None:
        """`loss` gets a run of the examples and their log-probabilities, and returns their part of the total.

        With `kept`, a tape and each example's rows on it, there is no forward pass. The log-probabilities
        are then zeros, which carry the gradient of the values that were sampled.
        """
        for span in split_by_budget(examples, self.micro_batch_tokens):
            batch = PackedBatch(examples[span], kept[1][span] if kept else None)
            tape = kept[0] if kept else self._own_tape(len(batch.tokens))
            loss(span, self.network.logprobs(batch, self.scheme, tape)).backward()

    def imitate(self, transcripts: Sequence[Transcript], tokens: int, *, recompute: bool = False) -> float:
        """Add the gradient of the trained tokens' summed loss over `tokens`, and return that loss.

        With `recompute`, only each layer's input is kept for the backward pass.
        """
        total = 0.0
        for batch in packed(transcripts, self.micro_batch_tokens):
            tape = None if recompute else self._own_tape(len(batch.tokens))
            total -= float(self.network.backward(batch, self.scheme, -1 / tokens, tape).double().sum())
        return total / tokens

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a checkpoint holds."""
        weights = {f"weights/{name}": each.detach() for name, each in self.optimizer.parameters.items()}
        return weights | {f"optimizer/{name}": each for name, each in self.optimizer.state.items()}

    def _own_tape(self, rows: int) -> Tape:
        if self._tape is None or self._tape.rows < rows:
            self._tape = self.network.tape(max(rows, self.micro_batch_tokens), self.scheme)
        return self._tape
