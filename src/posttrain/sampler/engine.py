"""The sampling engine. `add` queues a prompt, and each `step` draws one token for every running sequence."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from posttrain.data import Rollout
from posttrain.kernels import BLOCK
from posttrain.model import KVCache, Network, Tokenizer
from posttrain.model.batch import runs_of
from posttrain.quant import Scheme
from posttrain.sampler.sampling import Completion, SamplingParams, TokenSampler, random_streams
from posttrain.sampler.scheduler import ActivationAllocator, Batch, Group, Scheduler, Sequence


@dataclass(frozen=True)
class Request:
    """Asks for `sampling.n` responses to one prompt."""

    prompt_ids: list[int]
    sampling: SamplingParams
    first_sample: int = 0
    """Samples are numbered from this. The same prompt, seed and number always give the same sample."""
    pauses: bool = False
    """Whether a stop token or string pauses a sequence, until `Sampler.extend` or `Sampler.finish`."""


class Interlocutor(Protocol):
    """The other side of conversations, which are known by their places among the sampler's results."""

    def hear(self, index: int, completion: Completion) -> None:
        """Is told that a turn has ended. The sequence stays paused until it is given a reply."""

    def replies(self, wait: bool) -> Iterable[tuple[int, list[int] | None]]:
        """Returns the replies that are ready: token ids, or None to end that conversation.

        `wait` says that the sampler has nothing else to do.
        """


@dataclass(eq=False)
class Sampler:
    network: Network
    tokenizer: Tokenizer
    scheme: Scheme
    cache_slots: int
    """The most tokens to cache at once, or one prompt and its whole response if that is more."""
    batch: int
    """The most sequences to run at once. Neither this nor `cache_slots` ever changes a sample."""
    frees_cache: bool = False
    """Whether a GPU frees its cache after each run, as a CPU does. It must then capture its graphs again."""

    def __post_init__(self) -> None:
        self._activations: ActivationAllocator | None = None
        self._cache = KVCache(0)
        self._in_run = self._has_new_requests = False
        self._reset()

    def sample(self, prompts: list[list[int]], sampling: SamplingParams) -> list[Rollout]:
        """Returns `sampling.n` rollouts for each prompt, in order."""
        return [self.rollout(each) for each in self.generate(prompts, sampling)]

    def generate(
        self,
        prompts: list[list[int]],
        sampling: SamplingParams,
        activations: ActivationAllocator | None = None,
        on_finished: Callable[[int], None] | None = None,
        interlocutor: Interlocutor | None = None,
        on_step: Callable[[list[Sequence]], None] | None = None,
    ) -> list[Sequence]:
        """Runs `sampling.n` sequences for each prompt to their ends, and returns them in order."""
        sequences, samples = list[Sequence](), Counter[tuple[int, ...]]()
        # Conversations come one to a prompt, and equal neighbours are joined to share its computation.
        runs = (
            [(p, len([*same])) for p, same in groupby(prompts)] if interlocutor else [(p, 1) for p in prompts]
        )
        with self.running(activations):
            for prompt, copies in runs:
                several = replace(sampling, n=sampling.n * copies)
                sequences += self.add(Request(prompt, several, samples[tuple(prompt)], bool(interlocutor)))
                samples[tuple(prompt)] += several.n  # A repeated prompt gets new samples.
            self._scheduler.share_beginning()
            index_of = {each: at for at, each in enumerate(sequences)}
            while not self._scheduler.is_empty:
                stopped = self.step()
                if on_step:
                    on_step(sequences)
                if interlocutor:
                    stopped += self._converse(interlocutor, {index_of[s]: s for s in stopped}, sequences)
                if on_finished:
                    on_finished(len({each for each in stopped if each.finished}))
        return sequences

    def _converse(
        self, interlocutor: Interlocutor, stopped: dict[int, Sequence], sequences: list[Sequence]
    ) -> list[Sequence]:
        """Passes on the turns that have just ended, and returns the sequences whose replies have come."""
        for index, sequence in stopped.items():
            if sequence.paused:
                interlocutor.hear(index, sequence)
        answered = []
        for index, reply in interlocutor.replies(wait=not self.has_work):
            answered.append(sequences[index])
            if reply is None:
                self.finish(sequences[index])
            else:
                self.extend(sequences[index], reply)
        return answered

    @contextmanager
    def running(self, activations: ActivationAllocator | None = None) -> Iterator[None]:
        """Brackets a run of `add` and `step`, whose activations are kept if `activations` is given.

        Unfinished sequences are dropped at both ends, so a run that is abandoned leaves nothing behind.
        The weights must not change during a run.
        """
        if self._in_run:
            raise RuntimeError("The sampler is already in a run. Use `add` to join it.")
        try:
            self._in_run, self._activations = True, activations
            self._reset()
            yield
        finally:
            self._in_run, self._activations = False, None
            self._reset()

    def add(self, request: Request) -> list[Sequence]:
        """Queues a request, at any time, and returns its sequences. They share the prompt's computation."""
        if not request.prompt_ids:
            raise ValueError("A prompt needs at least one token.")
        if self._scheduler.is_empty:
            self._reset()
        sampling = request.sampling
        group = Group(token_ids=list(request.prompt_ids), sampling=sampling, pauses=request.pauses)
        numbers = range(request.first_sample, request.first_sample + sampling.n)
        for random in random_streams(group.token_ids, numbers, sampling.seed):
            group.sequences.append(Sequence(sampling, random, group=group))
        self._scheduler.add(group)
        self._has_new_requests = True
        return list(group.sequences)

    @property
    def has_work(self) -> bool:
        """Whether a step would do anything. Paused sequences wait for the caller, and do not count."""
        return self._scheduler.has_work

    def step(self) -> list[Sequence]:
        """Runs one forward pass, and returns the sequences that finished or paused in it.

        If it raises, every unfinished sequence is dropped, as the cache may be half written.
        """
        if not self.has_work:
            return []
        try:
            self._size_cache()
            batch = self._scheduler.schedule()
            logits = self._forward(batch)
            drawn = self._draw(batch, logits)
            return self._scheduler.retire(drawn)
        except BaseException:
            self._reset()
            raise

    def extend(self, sequence: Sequence, token_ids: Iterable[int]) -> None:
        """Appends at most `sequence.room` given tokens to a paused sequence, which then draws a new turn."""
        given = list(token_ids)
        self._require_paused(sequence)
        if len(given) > sequence.room:
            raise ValueError(f"{len(given)} more tokens would leave none of max_new_tokens to draw.")
        sequence.start_turn(given)
        self._scheduler.resume(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a paused sequence, and frees its blocks. One that has finished already is left as it is."""
        if not sequence.finished:
            self._require_paused(sequence)
            self._scheduler.finish(sequence)

    def rollout(self, sequence: Sequence) -> Rollout:
        """Returns the record of a sequence that has finished or paused."""
        return TokenSampler(self.network.backend, self.tokenizer).rollout(sequence.group.token_ids, sequence)

    def _forward(self, batch: Batch) -> Tensor:
        """Returns logits, [advancing sequences + starting prompts, vocabulary]."""
        block_table = torch.frombuffer(batch.block_table, dtype=torch.int32)
        self._cache.set_block_table(block_table, self.network.backend.device)
        tokens, slot_mapping = torch.tensor(batch.tokens), torch.tensor(batch.slot_mapping, dtype=torch.int32)
        activation_cache = rows = None
        if self._activations and max(batch.activation_rows) >= 0:
            activation_cache, rows = self._activations.activation_cache, torch.tensor(batch.activation_rows)
        indices, runs = torch.tensor(batch.logit_indices), tuple[Tensor, ...]()
        if self.network.carries_state:
            runs = runs_of(batch.prompt_runs), runs_of(batch.response_runs)
            if self._scheduler.blocks.states > self._cache.states:
                self._cache.grow_states(self._scheduler.states_wanted)
        shifts, vision = None, self.network.vision
        if vision and vision.positions:
            with_images = {slot: ids for slot, ids in batch.prompts.items() if min(ids) < 0}
            shifts = vision.positions.shifts(slot_mapping, with_images)
        return self.network.next_logits(
            tokens, slot_mapping, indices, self.scheme, self._cache, activation_cache, rows, runs, shifts
        )

    def _draw(self, batch: Batch, logits: Tensor) -> list[Sequence]:
        """Draws a token for each sequence that has logits, and returns those sequences."""
        token_sampler, drawn = TokenSampler(self.network.backend, self.tokenizer), list(batch.advancing)
        if batch.advancing:
            token_sampler.draw(batch.advancing, logits[: len(batch.advancing)])
        for group, row in zip(batch.starting, logits[len(batch.advancing) :], strict=True):
            for first in range(0, len(group.sequences), self.batch):
                sequences = group.sequences[first : first + self.batch]
                token_sampler.draw(sequences, row.expand(len(sequences), -1))
            drawn += group.sequences
        return drawn

    def _size_cache(self) -> None:
        """Grows the cache to what the requests can use, within `cache_slots`."""
        if not self._has_new_requests:
            return
        self._has_new_requests = False
        fewest, most = (blocks * BLOCK for blocks in self._scheduler.blocks_wanted())
        if self._cache.slots < max(fewest, min(most, self.cache_slots)):
            # Growing copies the cache and loses its CUDA graphs, so room to spare makes that rare.
            may_grow_again = self._cache.slots > 0 or self.network.backend.device.type != "cpu"
            self._cache.grow(max(fewest, min(most * 5 // 4 if may_grow_again else most, self.cache_slots)))
        self._scheduler.blocks.grow(self._cache.slots // BLOCK)

    def _reset(self) -> None:
        """Drops every sequence."""
        backend = self.network.backend
        self._scheduler = Scheduler(
            self.batch, backend.sizes.prefill_tokens, self._activations, self.network.carries_state
        )
        if self.frees_cache or backend.device.type == "cpu":
            self._cache = KVCache(0)

    def _require_paused(self, sequence: Sequence) -> None:
        if not self._scheduler.is_paused(sequence):
            raise ValueError("This sequence is not paused: it is running, has finished, or was dropped.")
