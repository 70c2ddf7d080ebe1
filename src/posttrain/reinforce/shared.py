"""Sampling, grading and rewards, divided among the processes. Each ends with all of the results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from posttrain.distributed import current_group
from posttrain.reinforce import samples
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.task import Item
from posttrain.rewards import Attempt, Reward, Scores
from posttrain.rewards.worker import GaveUp
from posttrain.sampler import ActivationAllocator, Sampler, SamplingParams

_ROWS_SEARCHED_FOR_COLUMNS = 500


class _Foreign(Sample):
    """Drawn by another process, which will also learn from it."""


def own(drawn: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in drawn if not isinstance(sample, _Foreign)]


def draw(
    sampler: Sampler,
    items: Sequence[Item],
    sampling: SamplingParams,
    allocator: ActivationAllocator | None = None,
) -> list[Sample]:
    """The same samples, in the same order, whatever the number of processes."""
    group = current_group()
    # A prompt's copies stay together, as its random streams are told apart by counting them.
    copies = Counter(tuple(item.prompt_ids) for item in items)
    rank_of = dict(zip(copies, group.partition(list(copies.values())), strict=True))
    ranks = [rank_of[tuple(item.prompt_ids)] for item in items]

    share = group.share(items, ranks)
    drawn = samples.draw(sampler, share, sampling, allocator) if share else []
    slots = [(item, rank) for item, rank in zip(items, ranks, strict=True) for _ in range(sampling.n)]
    everyones = group.merge([(each.rollout, each.grade) for each in drawn], [rank for _, rank in slots])
    mine = iter(drawn)
    return [
        next(mine) if rank == group.rank else _Foreign(item, *result, sampler.tokenizer.decode)
        for (item, rank), result in zip(slots, everyones, strict=True)
    ]


def judge(
    function: Reward | None, group_size: int, last_step: int = 0, items: Sequence[Item] = ()
) -> samples.Judge:
    """`items` are the problems, from which it learns the data's columns."""
    if function is None:
        return samples.Judge(None)
    spread = range(0, len(items), 1 + len(items) // _ROWS_SEARCHED_FOR_COLUMNS)
    columns = dict.fromkeys(name for at in spread for name in items[at].problem.columns)
    divided = _SharedReward(function, group_size, function.digest, function.released_digest)
    return samples.Judge(divided, last_step, list(columns))


@dataclass
class _SharedReward:
    """Each process calls the function on whole groups."""

    function: Reward
    group_size: int
    digest: str
    released_digest: str | None

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int, **state: Any) -> Scores:
        group = current_group()
        ranks = [at // self.group_size % group.size for at in range(len(attempts))]
        state |= {"is_world_process_zero": group.is_rank_zero}
        try:
            mine = self.function(group.share(attempts, ranks), step, max_steps, **state)
        except GaveUp:
            mine = None
        shares = [share for share in group.gather(mine) if share]
        if len(shares) < group.size:
            raise GaveUp

        def in_order(by_rank: Sequence[Sequence[float | None]]) -> list[float | None]:
            values = [iter(each) for each in by_rank]
            return [next(values[rank]) for rank in ranks]

        merged, reasons = in_order([each.values for each in shares]), [iter(each.failures) for each in shares]
        failures = [next(reasons[rank]) for rank, value in zip(ranks, merged, strict=True) if value is None]
        parts = {name: in_order([each.parts[name] for each in shares]) for name in shares[0].parts}
        return Scores(merged, failures, _mean_metrics(shares), parts)

    def close(self) -> None:
        self.function.close()


def _mean_metrics(parts: Sequence[Scores]) -> dict[str, float]:
    logged = defaultdict(list)
    for part in parts:
        for name, value in part.metrics.items():
            logged[name].append((value, len(part.values)))
    return {name: fmean(*zip(*pairs, strict=True)) for name, pairs in logged.items()}
