"""Decides which tokens each forward pass computes, and where their results are kept. It touches no tensors.

The KV cache is handed out in blocks as a sequence grows. When it is full, blocks are taken back from
sequences that are not running, and their tokens are computed again later. The kernels give the same bits the
second time, so nothing that is decided here can change a sample.
"""

import heapq
import operator
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from posttrain.kernels import BLOCK
from posttrain.model import ActivationCache
from posttrain.model.batch import Run
from posttrain.sampler.sampling import Completion, SamplingParams


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(eq=False, kw_only=True)
class Cached:
    """Tokens whose keys and values go in the KV cache: a prompt's, or a response's."""

    token_ids: list[int] = field(default_factory=list)
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0
    """How many of the tokens are in the cache now."""
    shared_blocks: int = 0
    """How many of its first blocks other prompts read too. They are never taken back."""
    state: int = -1
    """Where layers that carry a state keep its own, for as long as it has blocks."""
    kept_rows: list[int] | None = None
    """The activation cache's row for each token computed so far, or None if they are not kept."""


@dataclass(eq=False, kw_only=True)
class Group(Cached):
    """A prompt, which is computed once, and the sequences that continue it."""

    sampling: SamplingParams
    pauses: bool = False
    sequences: list["Sequence"] = field(default_factory=list, repr=False)

    @property
    def most_rows(self) -> int:
        """The most tokens that the group can feed to the model. A response's last token is never fed."""
        return len(self.token_ids) + self.sampling.n * (self.sampling.max_new_tokens - 1)


@dataclass(eq=False, kw_only=True)
class Sequence(Cached, Completion):
    """One response to a prompt, from when it is added until it has finished."""

    group: Group
    finished: bool = False

    @property
    def paused(self) -> bool:
        return self.finish_reason is not None and not self.finished

    @property
    def activation_rows(self) -> list[int] | None:
        """The activation cache's rows for the prompt and then all but the last token, or None if not kept."""
        if self.group.kept_rows is None or self.kept_rows is None:
            return None
        return self.group.kept_rows + self.kept_rows


class BlockAllocator:
    """Hands out blocks of the KV cache. It keeps an owner's side by side if it can, as that reads faster."""

    def __init__(self, carries_state: bool = False) -> None:
        self.total = self.free = 0
        self.states = 0
        """The most owners that have had blocks at once."""
        self.carries_state = carries_state
        self._free_states: list[int] = []
        self._is_free = bytearray()
        self._next_start = 0

    @property
    def owners(self) -> int:
        return self.states - len(self._free_states)

    def grow(self, total: int) -> None:
        self._is_free += b"\1" * (total - self.total)
        self.free, self.total = self.free + total - self.total, total

    def take(self, owner: Cached, most_tokens: int) -> None:
        """Gives `owner` one more block. The next new owner starts past where this one may grow to."""
        is_new = len(owner.blocks) == owner.shared_blocks
        block = self._is_free.find(1, self._next_start if is_new else owner.blocks[-1])
        if block < 0:
            block = self._is_free.index(1)
        if is_new:
            self._next_start = block + blocks_for(most_tokens) - owner.shared_blocks
            owner.state = self._free_states.pop() if self._free_states else self.states
            self.states = max(self.states, owner.state + 1)
        owner.blocks.append(block)
        self._is_free[block] = 0
        self.free -= 1

    def take_back(self, owner: Cached, keep: int = 0) -> None:
        """Frees all but the first `keep` of the owner's blocks, or all of them, as a state cannot go back."""
        keep = 0 if self.carries_state else max(keep, owner.shared_blocks)
        if keep == owner.shared_blocks < len(owner.blocks):
            self._free_states.append(owner.state)
        while len(owner.blocks) > keep:
            self._is_free[owner.blocks.pop()] = 1
            self.free += 1
        owner.computed = min(owner.computed, keep * BLOCK)


class ActivationAllocator:
    """Assigns rows of the activation cache to each prompt's group while it is sampled.

    A group is kept whole or not at all, so it is kept only if there is room for its longest possible
    responses. Rows that a response did not need go to later groups.
    """

    def __init__(self, activation_cache: ActivationCache) -> None:
        self.activation_cache = activation_cache
        self._used = self._reserved = 0
        self._worst_case = 0  # The rows needed if every response added so far ran to its limit.

    def on_add(self, group: Group) -> None:
        """A group that pauses is decided now, by the worst case, so that a slow tool cannot change it."""
        if group.pauses:
            if self._worst_case + group.most_rows > self.activation_cache.rows:
                return
            self._reserve(group)
        self._worst_case += group.most_rows

    def on_start(self, group: Group) -> None:
        if not group.pauses and self._reserved + group.most_rows <= self.activation_cache.rows:
            self._reserve(group)

    def on_finish(self, sequence: Sequence) -> None:
        if sequence.kept_rows is not None:
            self._reserved -= sequence.sampling.max_new_tokens - len(sequence.token_ids)

    def rows_for(self, owner: Cached) -> list[int]:
        """Returns a row for each token that is about to be computed, or -1 where nothing is to be written."""
        count = len(owner.token_ids) - owner.computed
        if owner.kept_rows is None:
            return [-1] * count
        # Tokens that are computed again after a preemption already have their rows.
        new = range(self._used, self._used + len(owner.token_ids) - len(owner.kept_rows))
        self._used += len(new)
        owner.kept_rows += new
        return [-1] * (count - len(new)) + list(new)

    def _reserve(self, group: Group) -> None:
        self._reserved += group.most_rows
        for owner in (group, *group.sequences):
            owner.kept_rows = []


@dataclass
class Batch:
    """The inputs of one forward pass, as plain lists."""

    advancing: list[Sequence]
    """Each of these draws from its own row of logits. Their rows come first."""
    starting: list[Group]
    """Each of these has one row of logits, from which all its sequences draw their first token."""
    tokens: list[int] = field(default_factory=list)
    slot_mapping: list[tuple[int, int, int, int]] = field(default_factory=list)
    """For each token: its prompt's first slot and length, then its sequence's first slot and its index."""
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    """The slots in `slot_mapping` count along this list of the cache's blocks."""
    logit_indices: list[int] = field(default_factory=list)
    activation_rows: list[int] = field(default_factory=list)
    prompts: dict[int, list[int]] = field(default_factory=dict)
    """The ids of the prompts that this pass reads, by their first slots."""
    prompt_runs: list[Run] = field(default_factory=list)
    response_runs: list[Run] = field(default_factory=list)


class Scheduler:
    """Continuous batching: sequences that finish or pause leave the batch, and waiting ones take over."""

    def __init__(
        self,
        batch: int,
        prefill_tokens: int = 1024,
        activations: ActivationAllocator | None = None,
        carries_state: bool = False,
    ) -> None:
        """At most `batch` sequences run at once. A pass takes no more prompts once at `prefill_tokens`.

        In a model that `carries_state`, their prompts count towards `batch` too, as each holds a state.
        """
        self.blocks = BlockAllocator(carries_state)
        self._batch, self._prefill_tokens, self._activations = batch, prefill_tokens, activations
        self._unstarted: deque[Group] = deque()
        self._started: list[Group] = []
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._paused: dict[Sequence, None] = {}  # A set that keeps its order.
        self._tokens_drawn = self._turns_ended = 0
        self._blocks_to_share = 0
        self._shared_rows: list[int] = []

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting or self._unstarted)

    @property
    def is_empty(self) -> bool:
        return not (self._started or self._unstarted)

    @property
    def states_wanted(self) -> int:
        """The most states that are held at once. Beyond that, an idle sequence gives its state up."""
        return min(self._batch + 1, sum(1 + each.sampling.n for each in (*self._started, *self._unstarted)))

    def blocks_wanted(self) -> tuple[int, int]:
        """Returns the fewest blocks with which every sequence can finish, and the most that are of use."""
        prompts, responses, fewest, for_pauses = [], [], 0, 0
        for group in (*self._started, *self._unstarted):
            prompt, response = blocks_for(len(group.token_ids)), blocks_for(group.sampling.max_new_tokens)
            fewest = max(fewest, prompt + response)
            if group.pauses:  # Paused sequences hold blocks though they are not in the batch.
                for_pauses += prompt + group.sampling.n * response
            else:
                prompts.append(prompt)
                responses += [response] * group.sampling.n
        return fewest, for_pauses + sum(
            heapq.nlargest(self._batch, prompts) + heapq.nlargest(self._batch, responses)
        )

    def add(self, group: Group) -> None:
        self._unstarted.append(group)
        if self._activations:
            self._activations.on_add(group)

    def share_beginning(self) -> None:
        """Computes only once the whole blocks with which every prompt begins, such as a list of tools.

        It comes after the last `add` and before the first pass. Each prompt is still counted in full against
        both caches, so what fitted before fits now.
        """
        prompts = [group.token_ids for group in self._unstarted]
        if len(prompts) > 1 and not self.blocks.carries_state:
            first, last = min(prompts), max(prompts)  # What these two share, all those between them do.
            alike = len([*takewhile(bool, map(operator.eq, first, last))])
            self._blocks_to_share = min(alike, min(map(len, prompts)) - 1) // BLOCK

    def schedule(self) -> Batch:
        """Chooses the next pass, and gives its tokens their blocks and rows."""
        self._preempt()
        starting = self._admit()
        advancing = [each for each in self._running if each.token_ids]
        groups = list(dict.fromkeys(each.group for each in self._running))
        self._allocate(groups, advancing)
        batch = self._lay_out(groups, Batch(advancing, starting))
        if self._blocks_to_share:
            self._share_blocks_of(starting[0])
        return batch

    def retire(self, drawn: list[Sequence]) -> list[Sequence]:
        """Of the sequences that just drew a token, pauses or finishes those that stopped and returns them."""
        stopped = [each for each in drawn if each.finish_reason]
        self._tokens_drawn += len(drawn)
        self._turns_ended += len(stopped)
        if stopped:
            self._running = [each for each in self._running if not each.finish_reason]
            self._waiting = deque(each for each in self._waiting if not each.finish_reason)
        for sequence in stopped:
            if sequence.group.pauses and sequence.finish_reason == "stop":
                self._paused[sequence] = None
            else:
                self.finish(sequence)
        return stopped

    def is_paused(self, sequence: Sequence) -> bool:
        return sequence in self._paused

    def resume(self, sequence: Sequence) -> None:
        del self._paused[sequence]
        self._waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        self._paused.pop(sequence, None)
        self.blocks.take_back(sequence)
        if self._activations:
            self._activations.on_finish(sequence)
        if all(each.finished for each in sequence.group.sequences):
            self.blocks.take_back(sequence.group)
            self._started.remove(sequence.group)

    def _preempt(self) -> None:
        """Sends the newest sequences back to wait until the rest fit. The oldest fits, so work goes on."""
        # None of them adds more to the block table than one new block, and a second listing of shared ones.
        if self.blocks.free >= sum(1 + each.group.shared_blocks for each in self._running):
            return
        while self._blocks_of_running(growth=0) > self.blocks.total:
            self._waiting.appendleft(self._running.pop())

    def _admit(self) -> list[Group]:
        """Fills the batch with waiting sequences and then with new prompts, and returns those prompts."""
        starting = list[Group]()
        if len(self._running) == self._batch or not (self._waiting or self._unstarted):
            return starting
        # Leaving room for each sequence to grow by an average turn makes preemption rare. Until a turn has
        # ended, they are all expected to run to their limits.
        growth = self._tokens_drawn // self._turns_ended if self._turns_ended else self.blocks.total * BLOCK
        needed, groups = self._blocks_of_running(growth), {each.group for each in self._running}
        prefill = 0
        while len(self._running) < self._batch and (self._waiting or self._unstarted):
            if self.blocks.carries_state and len(self._running) + len(groups) >= self._batch:
                break
            sequence = self._waiting[0] if self._waiting else self._unstarted[0].sequences[0]
            group = sequence.group
            tokens = max(0, len(sequence.token_ids) - sequence.computed - 1)
            needed += _expected_blocks(sequence, growth)
            if group not in groups:
                tokens += len(group.token_ids) - group.computed
                needed += blocks_for(len(group.token_ids))
            must_wait = prefill >= self._prefill_tokens or (starting and self._blocks_to_share)
            if needed > self.blocks.total or (tokens and must_wait):
                break
            if not self._waiting:
                starting.append(self._start_next_group())
            self._running.append(self._waiting.popleft())
            groups.add(group)
            prefill += tokens
        return starting

    def _start_next_group(self) -> Group:
        group = self._unstarted.popleft()
        self._started.append(group)
        self._waiting += group.sequences
        if self._activations:
            self._activations.on_start(group)
        if group.kept_rows is not None:
            group.kept_rows += self._shared_rows
        return group

    def _share_blocks_of(self, first: Group) -> None:
        count, self._blocks_to_share = self._blocks_to_share, 0
        if self._activations and first.kept_rows is None:  # Others may need the activations that it dropped.
            return
        first.shared_blocks, self._shared_rows = count, (first.kept_rows or [])[: count * BLOCK]
        for group in self._unstarted:
            group.blocks, group.shared_blocks, group.computed = first.blocks[:count], count, count * BLOCK

    def _blocks_of_running(self, growth: int) -> int:
        prompts = sum(blocks_for(len(group.token_ids)) for group in {each.group for each in self._running})
        return prompts + sum(_expected_blocks(each, growth) for each in self._running)

    def _allocate(self, groups: list[Group], sequences: list[Sequence]) -> None:
        idle = self._idle_owners(groups)
        for owner in (*groups, *sequences):
            while len(owner.blocks) * BLOCK < len(owner.token_ids):
                lacks_state = self.blocks.carries_state and not owner.blocks
                if not self.blocks.free or (lacks_state and self.blocks.owners > self._batch):
                    victim = next(idle)
                    self.blocks.take_back(victim, keep=len(victim.blocks) - 1)
                most = owner.sampling.max_new_tokens if isinstance(owner, Sequence) else len(owner.token_ids)
                self.blocks.take(owner, most)

    def _idle_owners(self, running: list[Group]) -> Iterator[Cached]:
        """Yields the owner of each block that this pass does not read, starting with those needed last."""
        prompts = [group for group in reversed(self._started) if group not in running]
        for owner in (*reversed(self._paused), *reversed(self._waiting), *prompts):
            while len(owner.blocks) > owner.shared_blocks:
                yield owner

    def _lay_out(self, groups: list[Group], batch: Batch) -> Batch:
        first_slot: dict[Cached, int] = {}
        for owner in (*groups, *batch.advancing):
            first_slot[owner] = len(batch.block_table) * BLOCK
            batch.block_table += owner.blocks

        def feed(owner: Cached, prompt: Group | None = None) -> None:
            prompt_slot, prompt_length = (first_slot[prompt], len(prompt.token_ids)) if prompt else (0, 0)
            if self.blocks.carries_state and (count := len(owner.token_ids) - owner.computed):
                source = owner.state if owner.computed else prompt.state if prompt else -1
                runs = batch.response_runs if prompt else batch.prompt_runs
                runs.append((len(batch.tokens), count, source, owner.state))
            for index in range(owner.computed, len(owner.token_ids)):
                batch.tokens.append(owner.token_ids[index])
                batch.slot_mapping.append((prompt_slot, prompt_length, first_slot[owner], index))
            if self._activations:
                batch.activation_rows += self._activations.rows_for(owner)
            owner.computed = len(owner.token_ids)

        for sequence in batch.advancing:
            feed(sequence, sequence.group)
            batch.logit_indices.append(len(batch.tokens) - 1)
        for group in groups:
            batch.prompts[first_slot[group]] = group.token_ids
            feed(group)  # This adds nothing unless the prompt is new or lost blocks.
            if group in batch.starting:
                batch.logit_indices.append(len(batch.tokens) - 1)
        return batch


def _expected_blocks(sequence: Sequence, growth: int) -> int:
    return blocks_for(min(len(sequence.token_ids) + growth, sequence.sampling.max_new_tokens))
