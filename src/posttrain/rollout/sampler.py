"""The sampling loop: each pass advances the running sequences and computes newly started prompts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from posttrain.kernels import round_up
from posttrain.models import Cache, Network, Tokens
from posttrain.quant import Scheme
from posttrain.rollout.draws import Draws
from posttrain.rollout.keeper import Keeper
from posttrain.rollout.records import Rollout, Sampling
from posttrain.rollout.scheduler import Group, Scheduler, Sequence

BATCH = 128  # products are at full speed from about 32 rows; more only evens out the tail


@dataclass
class Sampler:
    network: Network
    tokens: Tokens
    scheme: Scheme
    cache_slots: int
    """The most tokens to cache at once. It limits the batch, and never changes a sample."""
    batch: int = BATCH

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
        cache = Cache(self._slots_for(prompts, sampling))
        scheduler = Scheduler(draws.groups, sampling.max_new_tokens, self.batch, cache.slots)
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
