"""Shares a tape out among groups. A group is kept whole or not at all."""

from collections.abc import Hashable

from posttrain.models import Tape
from posttrain.rollout.scheduler import Group, Sequence


class Keeper:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.rows: list[list[int] | None] = []
        """For each rollout since this keeper was made, the rows of its prompt and then its own, if kept."""
        self._used = self._promised = 0
        self._rows_of: dict[Hashable, list[int]] = {}

    def rows_for_prompt(self, group: Group, new_tokens: int) -> list[int]:
        """Promises room for the group's longest possible responses, if there is that much."""
        needed = len(group.prompt_ids) + len(group.sequences) * (new_tokens - 1)
        if self._promised + needed > self.tape.rows:
            return [-1] * len(group.prompt_ids)
        self._promised += needed
        self._rows_of |= {owner: [] for owner in (group, *group.sequences)}
        return self._take(group, len(group.prompt_ids))

    def row_for_token(self, sequence: Sequence) -> int:
        return self._take(sequence, 1)[0] if sequence in self._rows_of else -1

    def release(self, sequence: Sequence, new_tokens: int) -> None:
        """Take back what a finished sequence did not use."""
        if sequence in self._rows_of:
            self._promised -= new_tokens - len(sequence.token_ids)

    def note(self, sequence: Sequence) -> None:
        own = self._rows_of.get(sequence)
        self.rows.append(None if own is None else self._rows_of[sequence.group] + own)

    def _take(self, owner: Hashable, count: int) -> list[int]:
        rows = list(range(self._used, self._used + count))
        self._used += count
        self._rows_of[owner] += rows
        return rows
