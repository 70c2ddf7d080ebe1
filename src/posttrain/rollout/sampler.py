"""The sampling loop: each pass advances the running sequences and computes newly started prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posttrain.kernels import round_up
from posttrain.models import Cache, Network, Tokens
from posttrain.quant import Scheme
from posttrain.rollout.draws import Draws
from posttrain.rollout.keeper import Keeper
from posttrain.rollout.records import Rollout, Sampling
from posttrain.rollout.scheduler import Group, Scheduler, Sequence


@dataclass
class Sampler:
    network: Network
    tokens: Tokens
    scheme: Scheme
    cache_slots: int
    """The most tokens to cache at once. It limits the batch, and never changes a sample."""
    batch: int
    _kept_cache: Cache | None = field(default=None, init=False)

    def sample(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        keeper: Keeper | None = None,
        on_finished: Callable[[int], None] = lambda count: None,
    ) -> list[Rollout]:
        """`sampling.n` rollouts for each prompt, in order. A `keeper` gets their activations."""
        if not prompts:
            return []
        draws = Draws(self.network.backend, self.tokens, sampling, prompts)
        cache, prefill = (
            self._cache(self._slots_for(prompts, sampling)),
            self.network.backend.sizes.prefill_tokens,
        )
        scheduler = Scheduler(draws.groups, sampling.max_new_tokens, self.batch, cache.slots, prefill)
        while any(work := scheduler.next_pass()):
            advancing, starting = work
            logits = self._logits(advancing, starting, cache, keeper, sampling.max_new_tokens)
            drawing = [(advancing, logits[: len(advancing)])] if advancing else []
            for group, row in zip(starting, logits[len(advancing) :], strict=True):
                for first in range(0, sampling.n, self.batch):
                    sequences = group.sequences[first : first + self.batch]
                    drawing.append((sequences, row.expand(len(sequences), -1)))
            for sequences, rows in drawing:
                draws.extend(sequences, rows)
            finished = [each for sequences, _ in drawing for each in sequences if each.finish_reason]
            if keeper:
                for sequence in finished:
                    keeper.release(sequence, sampling.max_new_tokens)
            on_finished(len(finished))

        sequences = [sequence for group in draws.groups for sequence in group.sequences]
        if keeper:
            for sequence in sequences:
                keeper.note(sequence)
        return [draws.rollout(sequence) for sequence in sequences]

    def _cache(self, slots: int) -> Cache:
        """On a GPU it is kept for the next call, with room to spare, as its graphs are slow to capture."""
        if self.network.backend.device.type == "cpu":
            return Cache(slots)
        if not self._kept_cache or self._kept_cache.slots < slots:
            self._kept_cache = Cache(max(slots, min(slots * 5 // 4, self.cache_slots)))
        return self._kept_cache

    def _slots_for(self, prompts: list[list[int]], sampling: Sampling) -> int:
        lengths = sorted((round_up(len(prompt)) for prompt in prompts), reverse=True)
        response = round_up(sampling.max_new_tokens)
        enough = sum(lengths[: self.batch]) + min(self.batch, len(prompts) * sampling.n) * response
        return max(lengths[0] + response, min(enough, self.cache_slots))

    def _logits(
        self,
        advancing: list[Sequence],
        starting: list[Group],
        cache: Cache,
        keeper: Keeper | None,
        limit: int,
    ) -> Tensor:
        """A row for each advancing sequence, then one for each starting prompt."""
        tokens = [each.token_ids[-1] for each in advancing]
        places = [(s.group.slot, len(s.group.prompt_ids), s.slot, len(s.token_ids) - 1) for s in advancing]
        sources = list(range(len(advancing)))
        kept = [keeper.row_for_token(each) for each in advancing] if keeper else []
        for group in starting:
            tokens += group.prompt_ids
            places += [(0, 0, group.slot, index) for index in range(len(group.prompt_ids))]
            sources.append(len(tokens) - 1)
            kept += keeper.rows_for_prompt(group, limit) if keeper else []
        inputs = torch.tensor(tokens), torch.tensor(places, dtype=torch.int32), torch.tensor(sources)
        taping = (keeper.tape, torch.tensor(kept)) if keeper and max(kept) >= 0 else (None, None)
        return self.network.next_logits(*inputs, self.scheme, cache, *taping)
