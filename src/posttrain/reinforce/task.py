"""Problems as token ids, checked against the model before its weights load."""

import logging
from dataclasses import dataclass
from typing import Self

from posttrain import rewards
from posttrain.core.errors import UserError, located
from posttrain.data import Problem, ProblemSet, Rejected
from posttrain.data.messages import as_messages, pictures_in, text_of
from posttrain.models import Prompt, Tokens
from posttrain.rollout import Sampling
from posttrain.settings import TaskSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    problem: Problem
    prompt: Prompt
    """As the model is given it: text, or chat messages."""
    prompt_ids: list[int]
    gold: str
    """The final answer; empty if the row has none, which only a user's reward allows."""
    match: str = "math"

    def grade(self, response: str) -> rewards.Grade | None:
        if not self.gold:
            return None
        if self.match == "choice":
            return rewards.grade_choice(response, self.gold, self.problem.choices)
        return (rewards.grade_exact if self.match == "exact" else rewards.grade)(response, self.gold)


@dataclass(frozen=True)
class Task:
    items: list[Item]
    digest: str
    rejected: list[Rejected]

    @classmethod
    def of(cls, data: ProblemSet, tokens: Tokens, settings: TaskSettings, limit: int | None = None) -> Self:
        if settings.template == "chat" and not tokens.has_chat_template:
            raise UserError(f"--template chat: {settings.model} has no chat template. Use --template plain.")
        chat = tokens.has_chat_template and settings.template != "plain"
        items, left_out, rejected = [], dict[str, list[str]](), list(data.rejected)
        for problem in data.problems[:limit]:
            with located(problem.where):
                turns = as_messages(problem.prompt)
                has_images = bool(pictures_in(turns))
                prompt = turns if chat or has_images else as_plain_text(problem.prompt)
                match = _match(settings.match, problem, has_images)
                gold = rewards.final_answer(problem.answer) if match == "math" else problem.answer or ""
                item = Item(problem, prompt, tokens.encode(prompt), gold, match)
                if reason := _reason_to_leave_out(item, settings):
                    left_out.setdefault(reason, []).append(problem.where)
                    rejected.append(Rejected(problem.row, problem.where, f"a problem {reason}"))
                    continue
                tokens.require_room(len(item.prompt_ids), settings.max_new_tokens, _LEAVE_OUT)
            items.append(item)
        reasons = "; ".join(f"{len(rows):,} {why} (first: {rows[0]})" for why, rows in left_out.items())
        if not items:
            raise UserError(f"No usable problem is left: {reasons}.")
        if left_out:
            logger.warning("Left out %s.", reasons)
        return cls(items, data.digest, rejected)

    @property
    def longest_prompt(self) -> int:
        return max(len(item.prompt_ids) for item in self.items)


_LEAVE_OUT = " --max-prompt-tokens leaves such rows out."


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


def _match(chosen: str, problem: Problem, has_images: bool) -> str:
    if chosen != "auto":
        return chosen
    return "choice" if problem.choices else "exact" if has_images else "math"


def as_plain_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(text_of, prompt))
