"""`posttrain chat` talks with a model in the terminal, through the sampler and the tools that trained it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pydantic import Field

from posttrain.config import TaskSettings
from posttrain.config.base import command, with_defaults
from posttrain.config.common import ModelSettings, PromptingSettings
from posttrain.config.task import SamplingSettings, ToolSettings, UnjudgedSettings
from posttrain.core.display import printable
from posttrain.core.errors import UserError
from posttrain.data import Problem, UnusableRow
from posttrain.data.messages import Message
from posttrain.evaluation.agent import Agent, Episode
from posttrain.evaluation.problems import (
    open_user_code,
    pose,
    sampling_of,
    warn_of_missing_tools,
    with_run_defaults,
)
from posttrain.rewards.tools import Toolbox
from posttrain.rewards.worker import Worker
from posttrain.runs.prompting import prompting_of

if TYPE_CHECKING:
    from posttrain.policy import Policy
    from posttrain.sampler.sampling import Completion

logger = logging.getLogger(__name__)

_PLANNED_PROMPT_TOKENS = 1024


class ChatSettings(SamplingSettings, ToolSettings, PromptingSettings, ModelSettings):
    help_group = "Sampling"

    max_new_tokens: int = Field(default=1024, ge=1, le=1_000_000)
    """The most tokens in a reply, tool results included. Less is allowed if the context has less room."""


@dataclass(frozen=True)
class ChatResult:
    messages: list[Message]
    """The conversation since the last /clear."""

    def __str__(self) -> str:
        return ""  # It has been printed as it went.


@command(ChatSettings, positional="model")
def chat(settings: ChatSettings) -> ChatResult:
    """Talk with a model. Each line is a message, /clear starts again, and /exit or Ctrl-D ends."""
    posing = with_run_defaults(UnjudgedSettings(**settings.model_dump(exclude_unset=True)))
    posing = with_defaults(posing, prompting_of(settings.model) | {"max_new_tokens": settings.max_new_tokens})
    if posing.prompt_format:
        logger.info(f"{settings.model} was trained on prompts like {posing.prompt_format!r}. Type yours so.")
    warn_of_missing_tools(posing)
    with ExitStack() as cleanup:
        toolbox, _ = open_user_code(posing, cleanup)

        from posttrain import kernels  # This takes seconds, for torch.
        from posttrain.model import ModelSource, Template
        from posttrain.train.memory import load_for_sampling

        cleanup.enter_context(kernels.on(settings.device))
        source, no_tools = ModelSource.of(posing), Toolbox((), None, 0, Worker(0))
        # A reply gets whatever room the context has left, so a prompt is refused only if it leaves none.
        least = posing.model_copy(update={"max_new_tokens": 1})
        agent = Agent(toolbox or no_tools, Template.of(source.tokenizer, vars(posing)), least)
        session = _Session(load_for_sampling(source, posing, _PLANNED_PROMPT_TOKENS), agent, posing)
        for text in _typed():
            if text.strip() == "/clear":
                session.messages = []
            elif text.strip():
                session.answer(text)
        return ChatResult(session.messages)


def _typed() -> Iterator[str]:
    """Yields the user's messages. A line that ends in a backslash goes on in the next."""
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        logger.info("Type a message. /clear starts again, Ctrl-C stops a reply, and Ctrl-D ends.")
    with suppress(EOFError):
        while (text := input("\n> " if is_terminal else "")).strip() != "/exit":
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input()}"
            yield text


class _Session:
    def __init__(self, policy: Policy, agent: Agent, settings: TaskSettings) -> None:
        self.messages: list[Message] = []
        self._policy, self._agent, self._settings, self._replies = policy, agent, settings, 0

    def answer(self, text: str) -> None:
        """A message that cannot be answered, or whose reply is interrupted, leaves the history as it was."""
        try:
            episode = self._reply([*self.messages, {"role": "user", "content": text}])
            self.messages = [*episode.prompt, *episode.messages]
        except (UserError, UnusableRow) as error:
            if not sys.stdin.isatty():
                raise UserError(str(error)) from None
            logger.warning("%s /clear starts a new conversation.", error)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()

    def _reply(self, messages: list[Message]) -> Episode:
        agent, tokenizer, self._replies = self._agent, self._policy.tokenizer, self._replies + 1
        settings, problem = self._settings, Problem(messages, None, {}, "the message")
        posed, notes = pose(agent.template, agent.settings, agent.toolbox, problem)
        for note in notes:
            logger.warning("Note that %s.", note)
        episode, ids = Episode(messages), posed.prompt_ids
        if not self.messages:  # An environment is reset once, at the start of a conversation.
            [episode], [ids], _ = agent.start([posed], [settings.seed + self._replies])
        room = min(settings.max_new_tokens, (tokenizer.context or sys.maxsize) - len(ids))
        sampling = replace(sampling_of(settings, tokenizer, 1, self._replies), max_new_tokens=room)
        stream = _Stream(self._policy, episode)
        [rollout] = agent.converse(self._policy, [posed], [episode], [ids], sampling, on_step=stream.show)
        print(flush=True)
        if episode.fault:
            raise UserError(f"The reply failed, as {episode.fault}.")
        if rollout.finish_reason == "length":
            logger.warning(f"The reply was cut off at {room:,} tokens.")
        return episode


class _Stream:
    """Prints a reply as it is drawn, and each tool's result as it comes."""

    def __init__(self, policy: Policy, episode: Episode) -> None:
        self._tokenizer, self._episode = policy.tokenizer, episode
        self._turn_start = self._characters = self._messages = 0

    def show(self, completions: Sequence[Completion]) -> None:
        [completion] = completions
        if completion.turn_start != self._turn_start:
            for each in self._episode.messages[self._messages :]:
                if each["role"] == "tool":
                    print(printable(f"\n[{each['name']}] {each['content']}"), end="")
            print()
            self._turn_start, self._characters = completion.turn_start, 0
            self._messages = len(self._episode.messages)
        text, stops = self._tokenizer.decode(completion.last_turn), completion.sampling.stop
        for stop in stops:
            text = text.partition(stop)[0]
        if not completion.finish_reason:  # Its end may be the start of a character, or of a stop string.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            text = text[: max(0, len(text) - max(map(len, stops), default=0))]
        print(printable(text[self._characters :]), end="", flush=True)
        self._characters = max(self._characters, len(text))
