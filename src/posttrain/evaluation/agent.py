"""Plays the other side of a conversation with tools: it reads each turn, runs its calls, and answers.

A rollout pauses at the end of each turn, and the sampler goes on with the others while its tools run. What
it is then given depends only on what they return, so a slow tool changes no rollout.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from posttrain.core.errors import UserError
from posttrain.data import Rollout, UnusableRow
from posttrain.data.messages import Message, as_messages
from posttrain.rewards.tools import PendingCall, Toolbox, ToolResult, too_long

if TYPE_CHECKING:
    from collections.abc import Callable

    from posttrain.config import TaskSettings
    from posttrain.evaluation.problems import PosedProblem
    from posttrain.model import Template
    from posttrain.policy import Policy
    from posttrain.sampler import SamplingParams
    from posttrain.sampler.sampling import Completion


@dataclass(eq=False)
class Episode:
    """One rollout's conversation."""

    prompt: list[Message]
    """With what the environment observed at its start."""
    messages: list[Message] = field(default_factory=list)
    """The model's turns and the tools' results."""
    calls: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    """The calls that failed, by kind."""
    slot: int | None = None
    """The number of its environment in the worker."""
    fault: str | None = None
    """Why its environment cannot be trusted, which leaves it with no reward."""

    @property
    def turns(self) -> int:
        return sum(each["role"] == "assistant" for each in self.messages)

    @property
    def reply(self) -> str:
        """The model's last words, which are what is graded. A tool's result is never taken for an answer."""
        return str(self.messages[-1]["content"]) if self.messages else ""


class Agent:
    """A model's way to the user's tools and environment."""

    def __init__(self, toolbox: Toolbox, template: Template, settings: TaskSettings) -> None:
        from posttrain.model.tool_calls import ToolFormat

        self.toolbox, self.template, self.settings = toolbox, template, settings
        self.format = ToolFormat(template, toolbox.schemas) if toolbox.schemas else None

    def play(
        self,
        policy: Policy,
        problems: Sequence[PosedProblem],
        seeds: Sequence[int],
        sampling: SamplingParams,
        on_finished: Callable[[int], None] | None = None,
    ) -> list[tuple[Rollout, Episode]]:
        """Returns one rollout for each of `problems`. Each seed decides what its environment draws."""
        episodes, prompt_ids, lives = self.start(problems, seeds)
        rollouts = self.converse(policy, problems, episodes, prompt_ids, sampling, on_finished)
        for episode, life in zip(episodes, lives, strict=False):
            if life != self.toolbox.worker.life:
                episode.fault = episode.fault or "its environment was lost when a tool hung or crashed"
        return list(zip(rollouts, episodes, strict=True))

    def converse(
        self,
        policy: Policy,
        problems: Sequence[PosedProblem],
        episodes: Sequence[Episode],
        prompt_ids: list[list[int]],
        sampling: SamplingParams,
        on_finished: Callable[[int], None] | None = None,
        on_step: Callable[[Sequence[Completion]], None] | None = None,
    ) -> list[Rollout]:
        """Takes episodes that have been started to their ends."""
        turns = _Turns(self, problems, episodes, prompt_ids)
        rollouts = policy.generate(prompt_ids, replace(sampling, n=1), on_finished, turns, on_step)
        for at, (rollout, episode) in enumerate(zip(rollouts, episodes, strict=True)):
            if rollout.finish_reason == "length":
                # A call in a turn that was cut off is not made, so the turn is recorded as plain text.
                last_turn = rollout.token_ids[(rollout.mask or b"").rfind(0) + 1 :]
                episode.messages.append({"role": "assistant", "content": policy.tokenizer.decode(last_turn)})
            elif at in turns.out_of_room:
                rollouts[at] = replace(rollout, finish_reason="length")
        return rollouts

    def start(
        self, problems: Sequence[PosedProblem], seeds: Sequence[int]
    ) -> tuple[list[Episode], list[list[int]], list[int]]:
        """Resets each environment. Returns the episodes, their prompts, and the worker's life at each."""
        episodes = [Episode(list(as_messages(each.prompt))) for each in problems]
        prompt_ids = [each.prompt_ids for each in problems]
        if not self.toolbox.environment:
            return episodes, prompt_ids, []
        resets = [
            self.toolbox.reset(slot, {**posed.problem.columns, "prompt": episodes[slot].prompt}, seed)
            for slot, (posed, seed) in enumerate(zip(problems, seeds, strict=True))
        ]
        for slot, result in enumerate(self.toolbox.finish(resets)):
            episode, problem = episodes[slot], problems[slot].problem
            episode.slot = slot
            try:
                if result.failure:
                    raise UserError(result.text)
                if result.text:
                    episode.prompt[-1] = _extended(episode.prompt[-1], result.text)
                    encoded = self.template.prompt(
                        episode.prompt, self.toolbox.schemas, problem.template_kwargs
                    )
                    self.template.tokenizer.require_room(encoded.length, self.settings.max_new_tokens)
                    prompt_ids[slot] = encoded.ids
            except (UserError, UnusableRow) as reason:
                episode.fault = f"the environment's reset failed: {reason}"
        return episodes, prompt_ids, [each.life for each in resets]


def episode_seeds(seed: Sequence[int], problems: int, per_problem: int) -> list[int]:
    """Returns a seed for each rollout. Those of one problem are equal, so that they can be compared."""
    return [zlib.crc32(repr((*seed, at)).encode()) for at in range(problems) for _ in range(per_problem)]


def _extended(message: Message, text: str) -> Message:
    content = message["content"]
    return message | {
        "content": content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    }


class _Turns:
    """The sampler's `Interlocutor` for one batch of episodes."""

    def __init__(
        self,
        agent: Agent,
        problems: Sequence[PosedProblem],
        episodes: Sequence[Episode],
        prompt_ids: list[list[int]],
    ) -> None:
        self._agent, self._problems, self._episodes, self._prompt_ids = agent, problems, episodes, prompt_ids
        self._waiting: dict[int, tuple[Completion, list[tuple[str, PendingCall]]]] = {}
        self.out_of_room: set[int] = set()

    def hear(self, index: int, completion: Completion) -> None:
        agent, episode, turn = self._agent, self._episodes[index], completion.last_turn
        if agent.format:
            before = self._prompt_ids[index] + completion.token_ids[: completion.turn_start]
            message, calls = agent.format.parse(turn, before)
        else:
            message, calls = {"role": "assistant", "content": agent.template.tokenizer.decode(turn)}, []
        for stop in completion.sampling.stop:
            message["content"] = message["content"].partition(stop)[0]
        episode.messages.append(message)
        if calls and completion.room <= 0:
            self.out_of_room.add(index)
        # No call is made whose result the model could not read.
        if episode.fault or episode.turns == agent.settings.max_turns or index in self.out_of_room:
            calls = []
        self._waiting[index] = (
            completion,
            [(c.name, agent.toolbox.call(index, c.name, c.arguments)) for c in calls],
        )

    def replies(self, wait: bool) -> Iterator[tuple[int, list[int] | None]]:
        self._agent.toolbox.poll(wait and not self._answered())
        for index in self._answered():
            completion, calls = self._waiting.pop(index)
            results = [(name, call.result) for name, call in calls if call.result]
            yield index, self._reply(index, completion, results) if results else None

    def _answered(self) -> list[int]:
        return [index for index, (_, calls) in self._waiting.items() if all(call.result for _, call in calls)]

    def _reply(
        self, index: int, completion: Completion, results: list[tuple[str, ToolResult]]
    ) -> list[int] | None:
        """Returns the tokens of the results, or None if the length limit leaves no room for them."""
        agent, episode = self._agent, self._episodes[index]
        assert agent.format
        # A result that could never fit is the tool's failure, and the model may try something else.
        tokenizer, limit = agent.template.tokenizer, completion.sampling.max_new_tokens
        for at, (name, result) in enumerate(results):
            text = result.text.encode(errors="replace").decode()
            if not result.failure and len(text.encode()) > limit and len(tokenizer.ids_of(text)) > limit:
                results[at] = name, too_long(text)
        episode.calls += len(results)
        episode.failures.update(result.failure for _, result in results if result.failure)
        messages = [{"role": "tool", "name": name, "content": result.text} for name, result in results]
        try:
            kwargs = self._problems[index].problem.template_kwargs
            ids = agent.format.results_ids(messages, completion.token_ids[-1], kwargs)
        except UnusableRow as reason:
            episode.fault = f"its tools' results cannot be shown: {reason}"
            return None
        if len(ids) > completion.room:
            self.out_of_room.add(index)
            return None
        episode.messages += messages
        return ids
