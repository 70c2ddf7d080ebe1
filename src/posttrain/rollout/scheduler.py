"""Decides which sequences run, and in which cache slots. It knows no tensors."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from posttrain.kernels import round_up
from posttrain.rollout.records import FinishReason


@dataclass(eq=False)
class Sequence:
    group: "Group"
    slot: int = -1
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(eq=False)
class Group:
    """A prompt, computed once, and the sequences that continue it."""

    prompt_ids: list[int]
    sequences: list[Sequence] = field(default_factory=list)
    slot: int = -1


class Slots:
    """Hands out the first free run that is long enough."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._taken: dict[int, int] = {}

    def take(self, length: int) -> int | None:
        start, length = 0, round_up(max(length, 1))
        for other in sorted(self._taken):
            if other - start >= length:
                break
            start = other + self._taken[other]
        if start + length > self._count:
            return None
        self._taken[start] = length
        return start

    def give_back(self, start: int) -> None:
        del self._taken[start]


class Scheduler:
    """Finished sequences leave the batch, and waiting ones take their place."""

    def __init__(
        self, groups: Iterable[Group], new_tokens: int, batch: int, slots: int, prefill: int = 1024
    ) -> None:
        """`slots` must hold the longest prompt and one whole response. A pass takes no further prompt once it
        has `prefill` tokens."""
        self._prefill = prefill
        self._unstarted = deque(groups)
        self._new_tokens, self._batch, self._slots = new_tokens, batch, Slots(slots)
        self._started: list[Group] = []
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    def next_pass(self) -> tuple[list[Sequence], list[Group]]:
        """The sequences to advance, and the prompts to compute. Both are empty when all is done."""
        self._retire()
        self._seat_waiting()
        advancing, prompts = list(self._running), list[Group]()
        while (
            self._unstarted
            and not self._waiting
            and len(self._running) < self._batch
            and sum(len(group.prompt_ids) for group in prompts) < self._prefill
            and self._start(self._unstarted[0])
        ):
            prompts.append(self._unstarted.popleft())
        return advancing, prompts

    def _retire(self) -> None:
        for sequence in self._running:
            if sequence.finish_reason:
                self._slots.give_back(sequence.slot)
        self._running = [each for each in self._running if not each.finish_reason]
        self._waiting = deque(each for each in self._waiting if not each.finish_reason)
        for group in [each for each in self._started if all(s.finish_reason for s in each.sequences)]:
            self._slots.give_back(group.slot)
            self._started.remove(group)

    def _seat_waiting(self) -> None:
        while self._waiting and len(self._running) < self._batch:
            if (slot := self._slots.take(self._new_tokens)) is None:
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].slot = slot

    def _start(self, group: Group) -> bool:
        """A group starts only with a seat for one of its sequences, so the rest can never wait for ever."""
        if (slot := self._slots.take(len(group.prompt_ids))) is None:
            return False
        self._waiting.extend(group.sequences)
        self._seat_waiting()
        if len(self._waiting) == len(group.sequences):
            self._waiting.clear()
            self._slots.give_back(slot)
            return False
        group.slot = slot
        self._started.append(group)
        return True
