"""Sequences packed end to end with no padding. Neighbours with one prompt compute it once."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from posttrain.data import Example
from posttrain.kernels import round_up

Run = tuple[int, int, int, int]
"""A row of `Recurrence.runs`."""


class PackedBatch:
    """A row for each token that is fed in: a prompt's, then all but the last of each of its responses."""

    def __init__(
        self, examples: Sequence[Example], activation_rows: Sequence[Sequence[int]] | None = None
    ) -> None:
        """`activation_rows` says where each example's tokens are in an activation cache, prompt first."""
        tokens: list[int] = []
        slot_mapping: list[tuple[int, int, int, int]] = []
        logit_indices: list[int] = []
        kept: list[int] = []
        prompt_runs: list[Run] = []
        response_runs: list[Run] = []
        self.slots = self.states = 0
        self.with_images: dict[int, Sequence[int]] = {}

        def append(ids: Sequence[int], prompt_slot: int, prompt_length: int) -> range:
            if ids and prompt_length:
                response_runs.append((len(tokens), len(ids), prompt_runs[-1][3], self.states))
            elif ids:
                prompt_runs.append((len(tokens), len(ids), -1, self.states))
            if min(ids, default=0) < 0:
                self.with_images[self.slots] = ids
            self.states += 1
            tokens.extend(ids)
            slot_mapping.extend((prompt_slot, prompt_length, self.slots, index) for index in range(len(ids)))
            self.slots += round_up(len(ids))
            return range(len(tokens) - len(ids), len(tokens))

        for prompt, family in itertools.groupby(enumerate(examples), lambda pair: pair[1].prompt_ids):
            prompt_slot = self.slots
            prompt_end = append(prompt, 0, 0)[-1]
            for member, (index, example) in enumerate(family):
                own_rows = append(example.token_ids[:-1], prompt_slot, len(prompt))
                logit_indices += example.trained([prompt_end, *own_rows][: len(example.token_ids)])
                if activation_rows is not None:
                    kept += activation_rows[index][len(prompt) if member else 0 :]

        self.tokens = torch.tensor(tokens)
        self.slot_mapping = torch.tensor(slot_mapping, dtype=torch.int32)
        self.prompt_runs, self.response_runs = runs_of(prompt_runs), runs_of(response_runs)
        self.longest_sequence = longest_sequence_of(self.slot_mapping)
        self.activation_rows = None if activation_rows is None else torch.tensor(kept)
        self.lengths = [example.trained_tokens for example in examples]
        # The rest have an entry for each trained token. Its logit index is the row whose logits predict it.
        self.logit_indices = torch.tensor(logit_indices, dtype=torch.int64)
        targets = [token for each in examples for token in each.trained(each.token_ids)]
        self.targets = torch.tensor(targets, dtype=torch.int64)
        temperatures = [each.temperature or 1.0 for each in examples for _ in range(each.trained_tokens)]
        self.temperatures = torch.tensor(temperatures, dtype=torch.float32)
        self.supports = [
            support
            for each in examples
            for support in each.trained(each.supports or [b""] * len(each.token_ids))
        ]

    def to(self, device: torch.device) -> Self:
        moved = copy.copy(self)
        vars(moved).update(
            {name: each.to(device) for name, each in vars(self).items() if torch.is_tensor(each)}
        )
        return moved


def runs_of(runs: Sequence[Run]) -> Tensor:
    return torch.tensor(runs, dtype=torch.int32).view(-1, 4)


def longest_sequence_of(slot_mapping: Tensor) -> int:
    """The length of the longest sequence, with its prompt."""
    return int((slot_mapping[:, 1] + slot_mapping[:, 3]).max()) + 1


def split_by_budget(examples: Sequence[Example], budget: int, together: int = 1) -> Iterator[slice]:
    """Runs of examples that pack into at most `budget` rows, cut only at multiples of `together`.

    A run that cannot be cut and is longer still runs alone.
    """

    def rows_of(index: int, first: int) -> int:
        example = examples[index]
        shares_prompt = index > first and example.prompt_ids == examples[index - 1].prompt_ids
        return len(example.token_ids[:-1]) + (0 if shares_prompt else len(example.prompt_ids))

    start = rows = 0
    for index in range(0, len(examples), together):
        run = range(index, index + together)
        if index > start and rows + sum(rows_of(each, start) for each in run) > budget:
            yield slice(start, index)
            start, rows = index, 0
        rows += sum(rows_of(each, start) for each in run)
    if examples:
        yield slice(start, len(examples))
