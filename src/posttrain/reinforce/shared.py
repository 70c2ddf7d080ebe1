"""Sampling, grading and rewards, divided among the processes. Each ends with all of the results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from posttrain.parallel import current_team
from posttrain.reinforce import samples
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.task import Item
from posttrain.rewards import Attempt, Reward, Scores
from posttrain.rollout import Keeper, Sampler, Sampling


class _Foreign(Sample):
    """Drawn by another process, which will also learn from it."""


def own(drawn: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in drawn if not isinstance(sample, _Foreign)]


def draw(
    sampler: Sampler, items: Sequence[Item], sampling: Sampling, keeper: Keeper | None = None
) -> list[Sample]:
    """The same samples, in the same order, whatever the number of processes."""
    team = current_team()
    # A prompt's copies stay together, as its random streams are told apart by counting them.
    copies = Counter(tuple(item.prompt_ids) for item in items)
    rank_of = dict(zip(copies, team.deal(list(copies.values())), strict=True))
    ranks = [rank_of[tuple(item.prompt_ids)] for item in items]

    share = team.share(items, ranks)
    drawn = samples.draw(sampler, share, sampling, keeper) if share else []
    slots = [(item, rank) for item, rank in zip(items, ranks, strict=True) for _ in range(sampling.n)]
    everyones = team.merge([(each.rollout, each.grade) for each in drawn], [rank for _, rank in slots])
    mine = iter(drawn)
    return [
        next(mine) if rank == team.rank else _Foreign(item, *result, sampler.tokens.decode)
        for (item, rank), result in zip(slots, everyones, strict=True)
    ]


def judge(function: Reward | None, group_size: int, last_step: int = 0) -> samples.Judge:
    return samples.Judge(
        _SharedReward(function, group_size, function.digest) if function else None, last_step
    )


@dataclass
class _SharedReward:
    """Each process calls the function on whole groups."""

    function: Reward
    group_size: int
    digest: str

    def __call__(self, attempts: Sequence[Attempt], step: int, max_steps: int) -> Scores:
        team = current_team()
        ranks = [at // self.group_size % team.size for at in range(len(attempts))]
        share = team.share(attempts, ranks)
        parts = team.gather(self.function(share, step, max_steps) if share else Scores([]))
        values, reasons = [iter(part.values) for part in parts], [iter(part.failures) for part in parts]
        merged = [next(values[rank]) for rank in ranks]
        failures = [next(reasons[rank]) for rank, value in zip(ranks, merged, strict=True) if value is None]
        return Scores(merged, failures, _mean_metrics(parts))


def _mean_metrics(parts: Sequence[Scores]) -> dict[str, float]:
    logged = defaultdict(list)
    for part in parts:
        for name, value in part.metrics.items():
            logged[name].append((value, len(part.values)))
    return {name: fmean(*zip(*pairs, strict=True)) for name, pairs in logged.items()}
