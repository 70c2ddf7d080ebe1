"""`export --check` runs a GGUF file in llama.cpp, and compares it with the policy on the same problems."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from posttrain.config import TaskSettings
from posttrain.config.base import with_defaults
from posttrain.core import progress
from posttrain.core.errors import located
from posttrain.core.statistics import CONFIDENCE, Interval
from posttrain.core.text import counted
from posttrain.data import Dataset, Problem, Rollout, UnusableRow
from posttrain.data.messages import as_message
from posttrain.evaluation.agent import Episode, episode_seeds
from posttrain.evaluation.problems import PosedProblem, Task, open_user_code, read_problems
from posttrain.evaluation.samples import Rewarder, Sample, draw_samples
from posttrain.evaluation.scores import Evaluation, RewardChange
from posttrain.exporting.llama_server import LlamaServer, ServerResponse, UnreadableResponse, find_program
from posttrain.runs import trained_settings
from posttrain.runs.prompting import as_trained

if TYPE_CHECKING:
    from posttrain.model import ModelSource
    from posttrain.policy import Policy

logger = logging.getLogger(__name__)

Verdict = Literal["agrees", "prompts differ", "unreadable", "worse", "probabilities differ"]

USUAL_GAP = 0.15
"""Sound exports stay below this mean gap in log-probability. docs/export.md gives the measurements."""
_MOST_UNREADABLE = 0.1
_WITHHELD = ServerResponse("", [], [], cut_off=False)
_TOKENS_SHOWN = 8
_AS_TRAINED = (
    *("column", "encoding", "match", "max_prompt_tokens", "max_new_tokens", "stop"),
    *("reward", "reward_weight", "reward_timeout", "reward_input"),
    *("tools", "environment", "max_turns", "tool_timeout"),
)


@dataclass(frozen=True)
class ExportCheck:
    data: str
    rows: int
    quant: str
    """The policy that llama.cpp is compared with ran at this scheme."""
    same_prompts: int
    """On this many rows, llama.cpp's own template and tokenizer gave the policy's prompt tokens."""
    first_difference: str | None
    same_responses: int
    unreadable: int
    """llama.cpp withheld this many responses, as they were not valid text. Each counts as an empty one."""
    mean_gap: float | None
    largest_gap: float | None
    """These are between the two sides' log-probabilities of `gap_tokens` tokens, which llama.cpp chose."""
    gap_tokens: int
    measure: Literal["accuracy", "reward"]
    policy: float | None
    export: float | None
    interval: Interval | None
    """It is of `export - policy`, paired by problem. A reward that is known on under two rows has none."""
    verdict: Verdict

    def __str__(self) -> str:
        lines = [
            f"Same prompt tokens: {self.same_prompts:,} of {self.rows:,}",
            *([f"The first difference: {self.first_difference}"] if self.first_difference else []),
            f"Same greedy response: {self.same_responses:,} of {self.rows:,}",
        ]
        if self.unreadable:
            lines.append(
                f"Withheld by llama.cpp as not valid text, and counted as empty: {self.unreadable:,}"
            )
        if self.gap_tokens:
            lines.append(
                f"Gap in log-probability: {self.mean_gap:.3f} on average and {self.largest_gap:.3f} at most, "
                f"over {counted(self.gap_tokens, 'token')}"
            )
        if self.policy is not None and self.export is not None:
            style = ".1%" if self.measure == "accuracy" else ".3f"
            change = f"Change: {self._change(self.export - self.policy)}{self._unit}"
            if self.interval:
                low, high = map(self._change, self.interval)
                change += f" ({CONFIDENCE:.0%} paired interval {low} to {high})"
            scores = f"{self.policy:{style}} for the policy, {self.export:{style}} in llama.cpp"
            lines += [f"{self.measure.capitalize()}: {scores}", change]
        title = f"llama.cpp against the policy at --quant {self.quant}, on {counted(self.rows, 'problem')}"
        return "\n".join([f"{title} of {self.data}:", *(f"  {each}" for each in lines), self._conclusion()])

    @property
    def _unit(self) -> str:
        return " points" if self.measure == "accuracy" else ""

    def _change(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.measure == "accuracy" else f"{value:+.3f}"

    def _conclusion(self) -> str:
        match self.verdict:
            case "prompts differ":
                return (
                    "Verdict: llama.cpp does not prompt the model as the policy was prompted. Send it token "
                    "ids, or mend the template where they first differ."
                )
            case "unreadable":
                return "Verdict: too many of llama.cpp's responses are not valid text to compare the two."
            case "worse":
                return f"Verdict: the export is worse. Its {self.measure} is lower by more than chance."
            case "probabilities differ":
                return (
                    "Verdict: llama.cpp's probabilities are further from the policy's than its arithmetic "
                    "explains. If --quant is not the run's own, the rounding may be why."
                )
        verdict = "Verdict: the export behaves as the policy does."
        if self.same_responses < self.rows and self.interval and self.interval[0] < 0:
            loss = self._change(-self.interval[0]).lstrip("+") + self._unit
            verdict += f" A loss of up to {loss} could hide in so few rows; raise --check-limit to narrow it."
        return verdict


def read_as_trained(model: str, data: str, limit: int) -> tuple[TaskSettings, Dataset[Problem]]:
    """Reads `data` as the run in `model` read its held-out problems. The settings sample greedily."""
    trained = trained_settings(model)
    given = {name: trained[name] for name in _AS_TRAINED if trained.get(name) is not None}
    settings = as_trained(TaskSettings(model=model, temperature=0, **given), model, data, "test")
    rows = read_problems(settings, data, "test", limit)
    return with_defaults(settings, rows.reader.layout.defaults), rows


class Checker:
    """It works in three steps, so that whatever can be found wrong is found before the export is written."""

    def __init__(self, model: str, data: str, limit: int, program: str | None) -> None:
        """Finds the server, and reads the data and the run's reward. None of it waits for torch."""
        self._data, self._program = data, find_program(program)
        with located("--check"), ExitStack() as cleanup:
            self._settings, self._rows = settings, _ = read_as_trained(model, data, limit)
            if code := [*(settings.reward or ()), *settings.tools, *filter(None, [settings.environment])]:
                logger.info("The check runs the run's own code: %s.", ", ".join(code))
            self._toolbox, self._reward = open_user_code(settings, cleanup)
            self.close = cleanup.pop_all().close

    def pose(self, source: "ModelSource", quant: str) -> None:
        """Tokenizes the problems, and makes sure that the policy will fit in memory at `quant`."""
        from posttrain.model import ModelSize
        from posttrain.train.memory import plan_sampling

        self._source, self._settings = source, self._settings.model_copy(update={"quant": quant})
        with located("--check, which takes its limits from the run's settings"):
            self.task = Task.of(self._rows, source.tokenizer, self._settings, self._toolbox)
            size = ModelSize.of(source.skeleton())
            self._plan = plan_sampling(size, self._settings, self.task.longest_prompt)

    def compare(self, file: str, adapter: str | None) -> ExportCheck:
        from posttrain.policy import Policy

        problems, (served, theirs) = self.task.problems, self._ask_llama_cpp(file, adapter)
        rewarder = Rewarder(self._reward, 1, problems)
        rewarder.reward_held_out(theirs, 1, {})  # This comes first, while their environments still stand.
        with progress.task(f"Loading {self._source.name}"):
            policy = Policy(self._source, self._settings.quant, frozen=True)
        self._plan.apply_to(policy)
        ours = draw_samples(policy, problems, self.task.sampling(1), self.task.agent)
        rewarder.reward_held_out(ours, 1, {})
        change = RewardChange.of(Evaluation.of(ours, 1), Evaluation.of(theirs, 1))
        gaps = _gaps(policy, served)
        unreadable = sum(response is _WITHHELD for _, response in served)
        prompts = [(list(our.rollout.prompt_ids), ids) for our, (ids, _) in zip(ours, served, strict=True)]
        differing = [pair for pair in prompts if pair[0] != pair[1]]
        return ExportCheck(
            data=self._data,
            rows=len(problems),
            quant=policy.quant,
            same_prompts=len(problems) - len(differing),
            first_difference=_difference(policy, differing[0]) if differing else None,
            same_responses=sum(
                our.reply.strip() == their.reply.strip() for our, their in zip(ours, theirs, strict=True)
            ),
            unreadable=unreadable,
            mean_gap=fmean(gaps) if gaps else None,
            largest_gap=max(gaps, default=None),
            gap_tokens=len(gaps),
            measure="reward" if self._reward else "accuracy",
            policy=change.before if change else None,
            export=change.after if change else None,
            interval=change.interval if change else None,
            verdict=_verdict(bool(differing), unreadable / len(problems), change, gaps),
        )

    def _ask_llama_cpp(
        self, file: str, adapter: str | None
    ) -> tuple[list[tuple[list[int], ServerResponse]], list[Sample]]:
        """Returns llama.cpp's prompt and first turn for each problem, and its whole response as a sample.

        llama.cpp is given text and messages, so its template and tokenizer are tested with its weights.
        """
        import torch

        settings, problems, agent, served, samples = (
            self._settings,
            self.task.problems,
            self.task.agent,
            [],
            [],
        )
        seeds = episode_seeds(self.task.sampling(1).seed, len(problems), 1)
        episodes = agent.start(problems, seeds)[0] if agent else [None] * len(problems)
        # A prompt that llama.cpp tokenizes otherwise may be longer than ours.
        context = 2 * self.task.longest_prompt + settings.max_new_tokens + 256
        with (
            progress.task("Running llama.cpp", total=len(problems)) as task,
            LlamaServer(
                file, self._program, context=context, threads=torch.get_num_threads(), adapter=adapter
            ) as server,
        ):
            for at, (posed, episode) in enumerate(zip(problems, episodes, strict=True)):
                ids = server.tokenize(self._prompt_text(server, posed, episode))
                try:
                    response = server.complete(ids, settings.max_new_tokens, settings.stop)
                except UnreadableResponse:
                    response = _WITHHELD
                if episode:
                    self._converse(server, at, episode, len(ids))
                grade = posed.grade(episode.reply if episode else response.text)
                samples.append(
                    Sample(posed, _rollout(ids, response), grade, self._source.tokenizer.decode, episode)
                )
                served.append((ids, response))
                task.advance()
        return served, samples

    def _prompt_text(self, server: LlamaServer, posed: PosedProblem, episode: Episode | None) -> str:
        # `posed.prompt` is what a reward is given, which may be text though the chat template was applied.
        tools, kwargs = self._options(posed)
        prompt = self.task.template.prompt(
            episode.prompt if episode else posed.problem.prompt, tools, kwargs
        ).prompt
        return prompt if isinstance(prompt, str) else server.apply_template(prompt, tools, kwargs)

    def _options(self, posed: PosedProblem) -> tuple[list[Any], dict[str, Any]]:
        tools = self._toolbox.schemas if self._toolbox else posed.problem.tools
        return tools, self.task.template.kwargs | posed.problem.template_kwargs

    def _converse(self, server: LlamaServer, at: int, episode: Episode, prompt_tokens: int) -> None:
        """Plays an episode as an application would, with llama.cpp rendering each turn and parsing it."""
        assert self._toolbox
        settings, toolbox, (tools, kwargs) = (
            self._settings,
            self._toolbox,
            self._options(self.task.problems[at]),
        )
        history, room = [*episode.prompt], settings.max_new_tokens
        while room > 0:
            try:
                message = server.chat(history, room, tools, kwargs, stop=list(settings.stop))
                episode.messages.append(as_message(message))
            except (UnreadableResponse, UnusableRow):
                episode.messages.append({"role": "assistant", "content": ""})
            calls = [each["function"] for each in episode.messages[-1].get("tool_calls", ())]
            if not calls or episode.turns == settings.max_turns:
                return
            pending = [toolbox.call(at, each["name"], each["arguments"]) for each in calls]
            results = [
                {"role": "tool", "name": call["name"], "content": result.text}
                for call, result in zip(calls, toolbox.finish(pending), strict=True)
            ]
            history += [message, *results]
            used = len(server.tokenize(server.apply_template(history, tools, kwargs))) - prompt_tokens
            if (room := settings.max_new_tokens - used) > 0:
                episode.messages += results


def _verdict(
    prompts_differ: bool, unreadable_share: float, change: RewardChange | None, gaps: Sequence[float]
) -> Verdict:
    if prompts_differ:
        return "prompts differ"
    if unreadable_share > _MOST_UNREADABLE:
        return "unreadable"
    if change and change.interval and change.interval[1] < 0:
        return "worse"
    return "probabilities differ" if gaps and fmean(gaps) > USUAL_GAP else "agrees"


def _rollout(prompt_ids: list[int], response: ServerResponse) -> Rollout:
    logprobs = [0.0 if each is None else each for each in response.logprobs]
    reason: Literal["length", "stop"] = "length" if response.cut_off else "stop"
    return Rollout(
        prompt_ids, response.token_ids, logprobs, response.text, reason, temperature=1.0, entropy=math.nan
    )


def _gaps(policy: "Policy", served: Sequence[tuple[list[int], ServerResponse]]) -> list[float]:
    """The policy scores llama.cpp's own prompts and responses, so every token counts even where they part."""
    answered = [(ids, response) for ids, response in served if response.token_ids]
    with progress.task("Scoring llama.cpp's responses"):
        scored = policy.logprobs([_rollout(*each) for each in answered]) if answered else []
    return [
        abs(ours - theirs)
        for logprobs, (_, response) in zip(scored, answered, strict=True)
        for ours, theirs in zip(logprobs.tolist(), response.logprobs, strict=True)
        if theirs is not None
    ]


def _difference(policy: "Policy", sides: tuple[list[int], list[int]]) -> str:
    at = next(at for at, (our, their) in enumerate(zip_longest(*sides)) if our != their)
    ours, theirs = (
        [policy.tokenizer.decode([token], special=True) for token in ids[at : at + _TOKENS_SHOWN]]
        for ids in sides
    )
    return f"after {counted(at, 'token')}, the policy reads {ours} and llama.cpp reads {theirs}"
