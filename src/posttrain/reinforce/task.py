"""Problems as token ids, checked against the model before its weights load."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from posttrain import rewards
from posttrain.core.errors import UserError, located
from posttrain.data import Problem, ProblemSet
from posttrain.models import Prompt, Tokens
from posttrain.rollout import Sampling
from posttrain.settings import TaskSettings

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TaskSettings)


@dataclass(frozen=True)
class Item:
    problem: Problem
    prompt: Prompt
    """As the model is given it: text, or chat messages."""
    prompt_ids: list[int]
    gold: str
    """The final answer; empty if the row has none, which only a user's reward allows."""


@dataclass(frozen=True)
class Task:
    items: list[Item]
    digest: str

    @classmethod
    def of(cls, data: ProblemSet, tokens: Tokens, settings: TaskSettings, limit: int | None = None) -> Self:
        if settings.template == "chat" and not tokens.has_chat_template:
            raise UserError(f"--template chat: {settings.model} has no chat template. Use --template plain.")
        chat = tokens.has_chat_template and settings.template != "plain"
        items, left_out = [], dict[str, list[str]]()
        for problem in data.problems[:limit]:
            with located(problem.where):
                prompt = _as_chat(problem) if chat else as_plain_text(problem.prompt)
                item = Item(problem, prompt, tokens.encode(prompt), rewards.final_answer(problem.answer))
                if reason := _reason_to_leave_out(item, settings):
                    left_out.setdefault(reason, []).append(problem.where)
                    continue
                tokens.require_room(len(item.prompt_ids), settings.max_new_tokens, _LEAVE_OUT)
            items.append(item)
        reasons = "; ".join(f"{len(rows):,} {why} (first: {rows[0]})" for why, rows in left_out.items())
        if not items:
            raise UserError(f"No usable problem is left: {reasons}.")
        if left_out:
            logger.warning("Left out %s.", reasons)
        return cls(items, data.digest)

    @property
    def longest_prompt(self) -> int:
        return max(len(item.prompt_ids) for item in self.items)


_LEAVE_OUT = " --max-prompt-tokens leaves such rows out."


def with_defaults(settings: S, defaults: Mapping[str, object]) -> S:
    """Fill in the settings that the user left alone."""
    unset = {
        name: value
        for name, value in defaults.items()
        if name in type(settings).model_fields
        and (name not in settings.model_fields_set or getattr(settings, name) is None)
    }
    return settings.model_copy(update=unset)


def sampling(settings: TaskSettings, tokens: Tokens, n: int, *seed: int) -> Sampling:
    ends = frozenset() if settings.ignore_eos else tokens.stop_ids
    shape = settings.temperature, settings.top_p, settings.top_k
    return Sampling(n, settings.max_new_tokens, *shape, settings.stop, ends, (settings.seed, *seed))


def _reason_to_leave_out(item: Item, settings: TaskSettings) -> str | None:
    if not item.gold and settings.reward is None:
        return "with an empty final answer"
    if len(item.prompt_ids) > (settings.max_prompt_tokens or len(item.prompt_ids)):
        return "with a prompt over --max-prompt-tokens"
    return None


def _as_chat(problem: Problem) -> Prompt:
    return (
        [{"role": "user", "content": problem.prompt}] if isinstance(problem.prompt, str) else problem.prompt
    )


def as_plain_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(str(message["content"]) for message in prompt)
