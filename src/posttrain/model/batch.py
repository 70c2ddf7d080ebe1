"""Sequences packed end to end with no padding. Neighbours with one prompt compute it once."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor

from posttrain.kernels import round_up


class Example(Protocol):
    """A prompt, and the tokens after it that are to be scored."""

    @property
    def prompt_ids(self) -> Sequence[int]: ...
    @property
    def token_ids(self) -> Sequence[int]: ...
    @property
    def temperature(self) -> float: ...
    @property
    def supports(self) -> Sequence[bytes] | None: ...


class PackedBatch:
    """A row for each token that is fed in: a prompt's, then all but the last of each of its responses."""

    def __init__(
        self, examples: Sequence[Example], activation_rows: Sequence[Sequence[int]] | None = None
    ) -> None:
        """`activation_rows` gives, for each example, where its prompt's and its own rows are on a tape."""
        tokens: list[int] = []
        slot_mapping: list[tuple[int, int, int, int]] = []
        logit_indices: list[int] = []
        kept: list[int] = []
        self.slots = 0

        def append(ids: Sequence[int], prompt_slot: int, prompt_length: int) -> range:
            tokens.extend(ids)
            slot_mapping.extend((prompt_slot, prompt_length, self.slots, index) for index in range(len(ids)))
            self.slots += round_up(len(ids))
            return range(len(tokens) - len(ids), len(tokens))

        for prompt, family in itertools.groupby(enumerate(examples), lambda pair: pair[1].prompt_ids):
            prompt_slot = self.slots
            prompt_end = append(prompt, 0, 0)[-1]
            for member, (index, example) in enumerate(family):
                own_rows = append(example.token_ids[:-1], prompt_slot, len(prompt))
                logit_indices += [prompt_end, *own_rows][: len(example.token_ids)]
                if activation_rows is not None:
                    kept += activation_rows[index][len(prompt) if member else 0 :]

        self.tokens = torch.tensor(tokens)
        self.slot_mapping = torch.tensor(slot_mapping, dtype=torch.int32)
        self.longest_sequence = longest_sequence_of(self.slot_mapping)
        self.activation_rows = None if activation_rows is None else torch.tensor(kept)
        self.lengths = [len(example.token_ids) for example in examples]
        # The rest have one entry for each scored token. A source is the row whose logits predict it.
        self.logit_indices = torch.tensor(logit_indices, dtype=torch.int64)
        self.targets = torch.tensor(
            [token for each in examples for token in each.token_ids], dtype=torch.int64
        )
        self.temperatures = torch.tensor(
            [each.temperature or 1.0 for each in examples for _ in each.token_ids], dtype=torch.float32
        )
        self.supports = [
            support for each in examples for support in each.supports or [b""] * len(each.token_ids)
        ]

    def to(self, device: torch.device) -> Self:
        moved = copy.copy(self)
        vars(moved).update(
            {name: each.to(device) for name, each in vars(self).items() if torch.is_tensor(each)}
        )
        return moved

    def only(self, scored: Tensor) -> Self:
        """Feed every token as before, but score only those that the mask keeps. `lengths` no longer holds."""
        self.logit_indices, self.targets = self.logit_indices[scored], self.targets[scored]
        self.temperatures = self.temperatures[scored]
        self.supports = list(itertools.compress(self.supports, scored.tolist()))
        return self


def longest_sequence_of(slot_mapping: Tensor) -> int:
    """The length of the longest sequence, with its prompt."""
    return int((slot_mapping[:, 1] + slot_mapping[:, 3]).max()) + 1


def split_by_budget(examples: Sequence[Example], budget: int) -> Iterator[slice]:
    """Runs of examples that pack into at most `budget` rows. One that is longer still runs alone."""
    start = rows = 0
    for index, example in enumerate(examples):
        own, prompt = len(example.token_ids[:-1]), len(example.prompt_ids)
        needed = (
            own if index > start and example.prompt_ids == examples[index - 1].prompt_ids else own + prompt
        )
        if index > start and rows + needed > budget:
            yield slice(start, index)
            start, rows, needed = index, 0, own + prompt
        rows += needed
    if examples:
        yield slice(start, len(examples))
