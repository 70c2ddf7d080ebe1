"""Reads problems and the user's reward, and poses the problems to a model as token ids."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from posttrain import rewards
from posttrain.config import TaskSettings
from posttrain.data import Dataset, Problem, Problems, Reading, Tokenized, UnusableRow
from posttrain.data.messages import as_messages, images_in, text_of
from posttrain.rewards import Reward, load_reward
from posttrain.tables import Split

if TYPE_CHECKING:
    from posttrain.model import Prompt, Template, Tokenizer
    from posttrain.sampler import SamplingParams

logger = logging.getLogger(__name__)

_LEAVE_OUT = " --max-prompt-tokens leaves such rows out."


def read_problems(
    settings: TaskSettings, source: str, split: Split, limit: int | None, check_rows: int | None = None
) -> Dataset[Problem]:
    reader = Problems(source, split, Reading.of(vars(settings)), need_answers=not settings.reward)
    dataset = Dataset(reader, limit=limit, check_rows=check_rows, digest_columns=bool(settings.reward))
    reader.commas.warn()
    return dataset


def read_reward(settings: TaskSettings) -> Reward | None:
    if not settings.reward:
        return None
    return load_reward(settings.reward, settings.reward_weight, settings.reward_timeout)


@dataclass(frozen=True)
class PosedProblem:
    problem: Problem
    prompt: Prompt
    """As a reward function is given it: text, or chat messages."""
    prompt_ids: list[int]
    gold: str
    """The final answer; empty if the row has none, which only a user's reward allows."""
    match: str = "auto"
    opens_thought: bool = False

    def grade(self, response: str) -> rewards.Grade | None:
        if not self.gold:
            return None
        answer, choices = self.problem.answer or "", self.problem.choices
        return rewards.grade(response, answer, match=self.match, choices=choices, thinking=self.opens_thought)


@dataclass(frozen=True)
class Task:
    """A data set's problems, checked against the model before its weights load."""

    rows: Tokenized[PosedProblem]
    template: Template
    settings: TaskSettings

    @classmethod
    def of(cls, data: Dataset[Problem], tokenizer: Tokenizer, settings: TaskSettings) -> Self:
        from posttrain.model import Template

        template = Template.of(tokenizer, vars(settings))
        rows = Tokenized(data, partial(_pose, template, settings), columns_are_used=bool(settings.reward))
        wrapped = any(
            isinstance(each.problem.prompt, str) != isinstance(each.prompt, str) for each in rows.first
        )
        if settings.reward and wrapped and not template.is_plain:
            logger.info(
                "The text prompts of %s are put in the chat template, so rewards get lists of messages. "
                "--reward-input text gives them text.",
                data.source,
            )
        return cls(rows, template, settings)

    @property
    def problems(self) -> list[PosedProblem]:
        """Those that were checked at the start, which in held-out data is all of them."""
        return self.rows.first

    @property
    def prompt_ids(self) -> list[list[int]]:
        return [each.prompt_ids for each in self.problems]

    @property
    def longest_prompt(self) -> int:
        return max(len(posed.prompt_ids) for posed in self.rows.checked)

    def sampling(self, n: int, *seed: int, stop_ids: Collection[int] = ()) -> SamplingParams:
        """`seed` is added to the settings' own, and `stop_ids` to the model's end tokens."""
        from posttrain.sampler import SamplingParams

        settings = self.settings
        ends = frozenset() if settings.ignore_eos else self.template.tokenizer.stop_ids | {*stop_ids}
        shape = settings.temperature, settings.top_p, settings.top_k
        return SamplingParams(n, settings.max_new_tokens, *shape, settings.stop, ends, (settings.seed, *seed))


def _pose(template: Template, settings: TaskSettings, problem: Problem) -> tuple[PosedProblem, list[str]]:
    match = _match(settings.match, problem)
    gold = rewards.gold_answer(problem.answer or "", match)
    if not gold and not settings.reward:
        raise UnusableRow("an empty final answer")
    encoded = template.prompt(
        problem.prompt, problem.tools, problem.template_kwargs, settings.max_prompt_tokens
    )
    if settings.max_prompt_tokens and encoded.length > settings.max_prompt_tokens:
        raise UnusableRow("a prompt over --max-prompt-tokens")
    template.tokenizer.require_room(encoded.length, settings.max_new_tokens, _LEAVE_OUT)
    as_text = settings.reward_input == "text" and isinstance(problem.prompt, str)
    posed = PosedProblem(
        problem,
        problem.prompt if as_text else encoded.prompt,
        encoded.ids,
        gold,
        match,
        encoded.opens_thought,
    )
    if problem.has_later_turns:
        encoded.notes.append(
            "the turns after the last user message are left out, as they give the answer away"
        )
    return posed, encoded.notes


def _match(chosen: str, problem: Problem) -> str:
    if chosen != "auto":
        return chosen
    if problem.choices:
        return "choice"
    return "exact" if images_in(as_messages(problem.prompt)) else "math"


def as_plain_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(text_of, prompt))
