"""Reads problems and the user's reward, and poses the problems to a model as token ids."""

from __future__ import annotations

import logging
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, TypeVar

from posttrain import rewards
from posttrain.config import SamplingSettings, TaskSettings
from posttrain.config.base import with_defaults
from posttrain.config.task import EPISODES, GYM_REWARD
from posttrain.core import objects
from posttrain.core.errors import UserError
from posttrain.data import Dataset, Problem, Problems, Reading, Tokenized, UnusableRow
from posttrain.data.builtin import NO_PROMPT
from posttrain.data.messages import as_messages, images_in, text_of
from posttrain.evaluation import judges
from posttrain.evaluation.agent import Agent
from posttrain.rewards import Reward, load_reward
from posttrain.rewards.tools import Toolbox
from posttrain.rewards.worker import Worker
from posttrain.runs import trained_settings
from posttrain.tables import Split

if TYPE_CHECKING:
    from posttrain.model import Prompt, Template, Tokenizer
    from posttrain.sampler import SamplingParams

logger = logging.getLogger(__name__)

A = TypeVar("A", bound=TaskSettings)

_TRIED_RESETS = 8
_LEAVE_OUT = " --max-prompt-tokens leaves such rows out."


def read_problems(
    settings: TaskSettings, source: str, split: Split, limit: int | None, check_rows: int | None = None
) -> Dataset[Problem]:
    if source == EPISODES and not settings.environment:
        raise UserError(f"{EPISODES} has no prompts of its own, so it needs --environment.")
    if source.startswith("gym:") and GYM_REWARD not in (settings.reward or ()):
        logger.info(f"--reward replaces the scorer of {source}. To keep both, add --reward {GYM_REWARD}.")
    need_answers = settings.judges_responses and not settings.has_own_reward
    reader = Problems(source, split, Reading.of(vars(settings)), need_answers=need_answers)
    dataset = Dataset(reader, limit=limit, check_rows=check_rows, digest_columns=settings.has_own_reward)
    reader.commas.warn()
    return dataset


def open_user_code(settings: TaskSettings, cleanup: ExitStack) -> tuple[Toolbox | None, Reward | None]:
    """Loads the tools, the environment and the rewards. They share a worker, which `cleanup` closes."""
    toolbox = reward = None
    if settings.tools or settings.environment:
        code = (*settings.tools, settings.environment, *(settings.reward or ()))
        worker = Worker(settings.reward_timeout, in_process=any(map(objects.is_object, code)))
        cleanup.callback(worker.close)
        toolbox = Toolbox(settings.tools, settings.environment, settings.tool_timeout, worker)
    if settings.reward or (toolbox and toolbox.reward_name):
        loaders = judges.loaders(settings, settings.device, settings.trust_remote_code)
        specs, weights = settings.reward or (), settings.reward_weight
        reward = load_reward(specs, weights, settings.reward_timeout, toolbox, loaders)
        cleanup.callback(reward.close)
    return toolbox, reward


def with_run_defaults(settings: A) -> A:
    """A run folder is run as the policy that it trained."""
    trained = trained_settings(settings.model)
    defaults: dict[str, object] = {
        name: trained[name] for name in ("quant", "split_images") if name in trained
    }
    if "stop" in trained:
        defaults["stop"] = tuple(trained["stop"] or ())
    if settings.tools or settings.environment:
        defaults["max_turns"] = trained.get("max_turns")
    if getattr(settings, "samples", 1) > 1:
        defaults["temperature"] = SamplingSettings.model_fields["temperature"].default
    return with_defaults(settings, defaults)


def warn_of_missing_tools(settings: TaskSettings) -> None:
    """A run folder names its tools, but code runs only when the user names it."""
    trained = trained_settings(settings.model)
    names = [*(trained.get("tools") or ()), *filter(None, [trained.get("environment")])]
    if names and not (settings.tools or settings.environment):
        logger.warning(
            f"{settings.model} was trained with the tools of {', '.join(names)}, and has none now. "
            "Give --tools or --environment again."
        )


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
    agent: Agent | None = None

    @classmethod
    def of(
        cls,
        data: Dataset[Problem],
        tokenizer: Tokenizer,
        settings: TaskSettings,
        toolbox: Toolbox | None = None,
    ) -> Self:
        from posttrain.model import Template

        template = Template.of(tokenizer, vars(settings))
        agent = Agent(toolbox, template, settings) if toolbox else None
        columns_are_used = settings.has_own_reward or not settings.judges_responses
        rows = Tokenized(data, partial(pose, template, settings, toolbox), columns_are_used=columns_are_used)
        wrapped = any(
            isinstance(each.problem.prompt, str) != isinstance(each.prompt, str) for each in rows.first
        )
        has_own_function = {*(settings.reward or ())} - {GYM_REWARD}
        if has_own_function and wrapped and not (template.is_plain or toolbox):
            logger.info(
                "The text prompts of %s are put in the chat template, so rewards get lists of messages. "
                "--reward-input text gives them text.",
                data.source,
            )
        return cls(rows, template, settings, agent)

    @property
    def problems(self) -> list[PosedProblem]:
        """Those that were checked at the start, which in held-out data is all of them."""
        return self.rows.first

    @property
    def prompt_ids(self) -> list[list[int]]:
        return [each.prompt_ids for each in self.problems]

    @cached_property
    def longest_prompt(self) -> int:
        """With an environment, a few problems are started to see how much it adds, and that it works."""
        longest = max(len(posed.prompt_ids) for posed in self.rows.checked)
        if not (self.agent and self.agent.toolbox.environment):
            return longest
        tried = self.problems[:_TRIED_RESETS]
        episodes, prompt_ids, _ = self.agent.start(tried, range(len(tried)))
        if all(each.fault for each in episodes):
            raise UserError(f"{tried[0].problem.where}: {episodes[0].fault}")
        return longest + max(
            len(ids) - len(posed.prompt_ids) for ids, posed in zip(prompt_ids, tried, strict=True)
        )

    def sampling(self, n: int, *seed: int, stop_ids: Collection[int] = ()) -> SamplingParams:
        return sampling_of(self.settings, self.template.tokenizer, n, *seed, stop_ids=stop_ids)


def sampling_of(
    settings: SamplingSettings, tokenizer: Tokenizer, n: int, *seed: int, stop_ids: Collection[int] = ()
) -> SamplingParams:
    """`seed` is added to the settings' own, and `stop_ids` to the model's end tokens."""
    from posttrain.sampler import SamplingParams

    ends = frozenset() if settings.ignore_eos else tokenizer.stop_ids | {*stop_ids}
    shape = settings.temperature, settings.top_p, settings.top_k
    return SamplingParams(n, settings.max_new_tokens, *shape, settings.stop, ends, (settings.seed, *seed))


def pose(
    template: Template, settings: TaskSettings, toolbox: Toolbox | None, problem: Problem
) -> tuple[PosedProblem, list[str]]:
    match = _match(settings.match, problem)
    is_graded = settings.judges_responses or "match" in settings.model_fields_set
    gold = rewards.gold_answer(problem.answer or "", match) if is_graded else ""
    if settings.judges_responses and not (gold or settings.reward or (toolbox and toolbox.reward_name)):
        raise UnusableRow(
            "no answer, and the environment has no `get_reward`"
            if settings.environment
            else "an empty final answer"
        )
    prompt, tools = problem.prompt, toolbox.schemas if toolbox else problem.tools
    if problem.columns.get("question") == NO_PROMPT:
        problem = replace(problem, columns={})
        prompt = ""
    # With tools, even text that looks templated is a user's turn, as the template must show the tools.
    encoded = template.prompt(
        as_messages(prompt) if toolbox else prompt, tools, problem.template_kwargs, settings.max_prompt_tokens
    )
    if toolbox and problem.tools and problem.tools != tools:
        encoded.notes.append(
            "the row's own tools are not shown, as those of --tools and --environment replace them"
        )
    if settings.max_prompt_tokens and encoded.length > settings.max_prompt_tokens:
        raise UnusableRow("a prompt over --max-prompt-tokens")
    template.tokenizer.require_room(
        encoded.length, settings.max_new_tokens, _LEAVE_OUT if problem.columns else ""
    )
    as_text = settings.reward_input == "text" and not toolbox and isinstance(problem.prompt, str)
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
