"""Problems as token ids, checked against the model before its weights load."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Self

from posttrain import rewards
from posttrain.config import TaskSettings
from posttrain.data import Dataset, Problem, Rejected, Tokenized, UnusableRow
from posttrain.data.messages import as_messages, images_in, text_of
from posttrain.model import Prompt, Template, Tokenizer
from posttrain.sampler import SamplingParams

logger = logging.getLogger(__name__)

_LEAVE_OUT = " --max-prompt-tokens leaves such rows out."


@dataclass(frozen=True)
class Item:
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
        options = {"match": self.match, "choices": self.problem.choices, "thinking": self.opens_thought}
        return rewards.grade(response, self.problem.answer or "", **options)


@dataclass(frozen=True)
class Task:
    rows: Tokenized[Item]
    template: Template

    @classmethod
    def of(cls, data: Dataset[Problem], tokenizer: Tokenizer, settings: TaskSettings) -> Self:
        template = Template.of(tokenizer, vars(settings))
        rows = Tokenized(data, partial(_item, template, settings), columns_are_used=bool(settings.reward))
        wrapped = any(
            isinstance(each.problem.prompt, str) != isinstance(each.prompt, str) for each in rows.first
        )
        if settings.reward and wrapped and not template.is_plain:
            logger.info(
                "The text prompts of %s are put in the chat template, so rewards get lists of messages. "
                "--reward-input text gives them text.",
                data.source,
            )
        return cls(rows, template)

    @property
    def items(self) -> list[Item]:
        """Those that were checked at the start, which in held-out data is all of them."""
        return self.rows.first

    @property
    def digest(self) -> str:
        return self.rows.dataset.digest

    @property
    def rejected(self) -> list[Rejected]:
        return self.rows.rejected

    @property
    def longest_prompt(self) -> int:
        return max(len(item.prompt_ids) for item in self.rows.checked)


def _item(template: Template, settings: TaskSettings, problem: Problem) -> tuple[Item, list[str]]:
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
    item = Item(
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
    return item, encoded.notes


def _match(chosen: str, problem: Problem) -> str:
    if chosen != "auto":
        return chosen
    if problem.choices:
        return "choice"
    return "exact" if images_in(as_messages(problem.prompt)) else "math"


def sampling(settings: TaskSettings, tokenizer: Tokenizer, n: int, *seed: int) -> SamplingParams:
    ends = frozenset() if settings.ignore_eos else tokenizer.stop_ids
    shape = settings.temperature, settings.top_p, settings.top_k
    return SamplingParams(n, settings.max_new_tokens, *shape, settings.stop, ends, (settings.seed, *seed))


def as_plain_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(text_of, prompt))
