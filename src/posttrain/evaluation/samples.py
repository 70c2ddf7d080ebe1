"""Samples responses to problems, and gives them grades and rewards.

Several processes divide the work between them, and each ends with all of the results, in the same order.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.data import Rollout
from posttrain.data.messages import Message, text_of
from posttrain.distributed import RANK_ZERO, current_group
from posttrain.evaluation import error_tokens
from posttrain.evaluation.agent import Agent, Episode, episode_seeds
from posttrain.evaluation.problems import PosedProblem, as_plain_text
from posttrain.rewards import Attempt, Grade, Reward, Scores
from posttrain.rewards.worker import GaveUp

if TYPE_CHECKING:
    from posttrain.policy import Policy
    from posttrain.sampler import SamplingParams

logger = logging.getLogger(__name__)

HELD_OUT_BATCH = 256
"""The most held-out responses in one call of a reward, so that a time limit can suit every call."""
_ROWS_SEARCHED_FOR_COLUMNS = 500


@dataclass(eq=False)
class Sample:
    """A rollout, with the problem that it answers and how it was judged."""

    posed: PosedProblem
    rollout: Rollout
    grade: Grade | None
    """None if the row has no gold answer."""
    decode: Callable[[Sequence[int]], str]
    episode: Episode | None = None
    """With tools or an environment, its conversation."""
    rank: int = RANK_ZERO
    """The process that drew it, which holds its activations and its environment."""
    reward: float | None = None
    advantage: float = 0.0
    rewards: dict[str, float | None] = field(default_factory=dict)
    """What each of the user's functions gave, before its weight."""

    def set_advantage(self, advantage: float) -> None:
        self.advantage = advantage
        self.rollout = replace(self.rollout, advantages=[advantage] * len(self.rollout.token_ids))

    @property
    def reply(self) -> str:
        """The response, or with tools the model's last words."""
        return self.episode.reply if self.episode else self.rollout.text

    @property
    def is_own(self) -> bool:
        return self.rank == current_group().rank

    @property
    def correct(self) -> bool | None:
        """None if the row has no gold answer. A reward says nothing of correctness."""
        return self.grade.correct if self.grade else None

    @property
    def cut_off(self) -> bool:
        return self.rollout.finish_reason == "length"

    @property
    def unanswered(self) -> bool:
        return self.grade is not None and self.grade.extracted is None

    @cached_property
    def error_spans(self) -> list[error_tokens.ErrorSpan]:
        """Positions count the tokens that the model drew, as a tool's result is not its error."""
        rollout = self.rollout
        ids, logprobs = rollout.trained(rollout.token_ids), rollout.trained(rollout.logprobs)
        return error_tokens.find(ids, logprobs, self.cut_off)

    @cached_property
    def error_flags(self) -> error_tokens.Flags:
        return error_tokens.flags(self.error_spans, self.rollout.trained_tokens)

    def record(self) -> dict[str, Any]:
        episode, drawn = self.episode, self.rollout.trained(range(len(self.rollout.token_ids)))
        return {
            "prompt": as_plain_text(episode.prompt if episode else self.posed.prompt),
            "response": self.rollout.text,
            **({"messages": without_images([*episode.prompt, *episode.messages])} if episode else {}),
            **({"tool_failures": dict(episode.failures)} if episode else {}),
            "reward": self.reward,
            **({"rewards": self.rewards} if self.rewards else {}),
            "finish_reason": self.rollout.finish_reason,
            "answer": self.posed.gold or None,
            "extracted": self.grade and self.grade.extracted,
            "correct": self.correct,
            "tokens": len(self.rollout.token_ids),
            "error_spans": [vars(span) for span in self.error_spans],
            "error_characters": [
                [self._offset(drawn[span.start]), self._offset(drawn[span.end - 1] + 1)]
                for span in self.error_spans
            ],
        }

    def logged(self) -> dict[str, Any]:
        return self.record() | {"advantage": self.advantage}

    def _offset(self, token: int) -> int:
        """Where a token starts in the text. A stop string may have cut it off, or a character may span it."""
        before = self.decode(self.rollout.token_ids[:token])
        whole = before if self.rollout.text.startswith(before) else before.rstrip("\N{REPLACEMENT CHARACTER}")
        return min(len(whole), len(self.rollout.text))


def without_images(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with text alone for their content, which JSON can hold."""
    return [each | {"content": text_of(each)} for each in messages]


def tool_metrics(samples: Sequence[Sample]) -> dict[str, Any]:
    """Returns the mean turns of a rollout, and counts of calls and failures. It is empty without tools."""
    if not (episodes := [each.episode for each in samples if each.episode]):
        return {}
    failures = sum((each.failures for each in episodes), Counter[str]())
    return {
        "turns": fmean(each.turns for each in episodes),
        "tool_calls": sum(each.calls for each in episodes),
        "tool_failures": failures.total(),
        "tool_failures_by_kind": dict(sorted(failures.items())),
    }


def in_groups(samples: Sequence[Sample], size: int) -> list[list[Sample]]:
    return [list(samples[at : at + size]) for at in range(0, len(samples), size)]


def draw_samples(
    policy: Policy, problems: Sequence[PosedProblem], sampling: SamplingParams, agent: Agent | None = None
) -> list[Sample]:
    """Returns `sampling.n` graded samples of each problem, the same whatever the number of processes."""
    group = current_group()
    # A prompt's copies go to one process, as their random streams are told apart by counting them.
    copies = Counter(tuple(each.prompt_ids) for each in problems)
    rank_of = dict(zip(copies, group.partition(list(copies.values())), strict=True))
    asked = [each for each in problems for _ in range(sampling.n)]
    ranks = [rank_of[tuple(each.prompt_ids)] for each in asked]

    own = group.share(asked, ranks)
    drawn: Sequence[tuple[Rollout, Episode | None]]
    with progress.task("Sampling", total=len(own)) as task:
        if agent:
            seeds = group.share(episode_seeds(sampling.seed, len(problems), sampling.n), ranks)
            drawn = agent.play(policy, own, seeds, sampling, task.advance)
        else:
            prompt_ids = [each.prompt_ids for each in own[:: sampling.n]]
            drawn = [(each, None) for each in policy.generate(prompt_ids, sampling, task.advance)]
    graded = [
        (rollout, posed.grade(episode.reply if episode else rollout.text), episode)
        for posed, (rollout, episode) in zip(own, drawn, strict=True)
    ]
    # This process keeps its own records and not their copies, as the policy knows their activations by them.
    mine, samples = iter(graded), []
    for posed, rank, copy in zip(asked, ranks, group.merge(graded, ranks), strict=True):
        rollout, grade, episode = next(mine) if rank == group.rank else copy
        samples.append(Sample(posed, rollout, grade, policy.tokenizer.decode, episode, rank))
    return samples


class Rewarder:
    """Gives samples their rewards: from the user's functions, or else 1 for a correct answer."""

    def __init__(self, function: Reward | None, group_size: int, problems: Sequence[PosedProblem]) -> None:
        self._function, self._group_size = function, group_size
        # A row that lacks one of the data's columns holds None there, as it would in a `datasets.Dataset`.
        searched = problems[:: 1 + len(problems) // _ROWS_SEARCHED_FOR_COLUMNS]
        self._columns = dict.fromkeys(name for each in searched for name in each.problem.columns)
        self.last_failure, self._reported = "", set[str]()

    def reward(self, samples: Sequence[Sample], state: Mapping[str, Any]) -> dict[str, float]:
        """Returns the figures that the functions logged. `state` holds fields of TRL's `trainer_state`."""
        scores = self._score(samples, state)
        self._report(scores.failures, len(samples), state)
        return scores.metrics

    def reward_held_out(self, samples: Sequence[Sample], per_row: int, state: Mapping[str, Any]) -> None:
        batches = in_groups(samples, max(1, HELD_OUT_BATCH // per_row) * per_row)
        failures = [reason for batch in batches for reason in self._score(batch, state).failures]
        self._report(failures, len(samples), state)

    def _score(self, samples: Sequence[Sample], state: Mapping[str, Any]) -> Scores:
        if self._function is None:
            faults = [each.episode and each.episode.fault for each in samples]
            values = [
                None if fault else float(bool(each.correct))
                for each, fault in zip(samples, faults, strict=True)
            ]
            scores = Scores(values, [fault for fault in faults if fault])
        else:
            scores = self._call(self._function, samples, state)
        for at, sample in enumerate(samples):
            sample.reward = scores.values[at]
            sample.rewards = {name: values[at] for name, values in scores.parts.items()}
        return scores

    def _call(self, function: Reward, samples: Sequence[Sample], state: Mapping[str, Any]) -> Scores:
        """Each process calls the function on whole groups. With tools, they are those that it drew."""
        group, others = current_group(), dict(state)
        ranks = [s.rank if s.episode else at // self._group_size % group.size for at, s in enumerate(samples)]
        attempts = [self._attempt(each) for each in group.share(samples, ranks)]
        step, last_step = others.pop("global_step", 0), others.pop("max_steps", 0)
        try:
            mine = function(attempts, step, last_step, **others, is_world_process_zero=group.is_rank_zero)
        except GaveUp:
            mine = None
        shares = [share for share in group.gather(mine) if share]
        if len(shares) < group.size:
            raise GaveUp
        return _merged(shares, ranks)

    def _attempt(self, sample: Sample) -> Attempt:
        posed, rollout = sample.posed, sample.rollout
        columns = {**self._columns, **posed.problem.columns}
        attempt = Attempt(posed.prompt, rollout.text, rollout.token_ids, posed.problem.answer, columns)
        if not (episode := sample.episode):
            return attempt
        return replace(
            attempt,
            prompt=episode.prompt,
            messages=episode.messages,
            environment=episode.slot,
            fault=episode.fault,
        )

    def _report(self, failures: Sequence[str], responses: int, state: Mapping[str, Any]) -> None:
        if not failures:
            return
        [(reason, _)] = Counter(failures).most_common(1)
        self.last_failure = reason
        if not state.get("global_step") and len(failures) == responses:
            raise UserError(f"--reward gave no number for any of {responses} responses: {reason}")
        if reason not in self._reported:
            self._reported.add(reason)
            logger.warning(
                f"{len(failures)} of {responses} responses got no reward, and are left out: {reason}"
            )


def _merged(shares: Sequence[Scores], ranks: Sequence[int]) -> Scores:
    """Puts each process's scores back in the order of the samples."""

    def in_order(by_rank: Sequence[Sequence[float | None]]) -> list[float | None]:
        values = [iter(each) for each in by_rank]
        return [next(values[rank]) for rank in ranks]

    totals, reasons = in_order([each.values for each in shares]), [iter(each.failures) for each in shares]
    failures = [next(reasons[rank]) for rank, total in zip(ranks, totals, strict=True) if total is None]
    parts = {name: in_order([each.parts[name] for each in shares]) for name in shares[0].parts}
    logged = defaultdict(list)
    for share in shares:
        for name, value in share.metrics.items():
            logged[name].append((value, len(share.values)))
    return Scores(
        totals, failures, {name: fmean(*zip(*pairs, strict=True)) for name, pairs in logged.items()}, parts
    )
