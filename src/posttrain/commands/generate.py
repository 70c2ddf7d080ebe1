"""`posttrain generate` answers a file of prompts, and writes conversations that `sft` can train on."""

from __future__ import annotations

import base64
import hashlib
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from posttrain.config.base import command, with_defaults
from posttrain.config.task import AnsweringSettings
from posttrain.core import durable, progress, strict_json
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.statistics import known_mean, shown_reward
from posttrain.core.text import counted
from posttrain.data.messages import ImageRef, as_messages
from posttrain.distributed import current_group, in_process_group
from posttrain.evaluation.problems import (
    Task,
    open_user_code,
    read_problems,
    warn_of_missing_tools,
    with_run_defaults,
)
from posttrain.evaluation.samples import Rewarder, Sample, draw_samples
from posttrain.runs.output import StepLog
from posttrain.runs.prompting import as_trained

if TYPE_CHECKING:
    from posttrain.rewards import Reward

logger = logging.getLogger(__name__)

BATCH = 256
"""Responses are drawn and written about this many at a time."""
_MAY_CHANGE = {"out", "data", "memory_gb", "device", "reward_timeout", "tool_timeout"}


class GenerateSettings(AnsweringSettings):
    judges_responses: ClassVar[bool] = False

    data: str = Field(min_length=1)
    """The prompts, in any layout that `rl` or `sft` reads. They need no answers."""
    out: str = Field(min_length=1)
    """A new JSONL file, with a line for each response. The same command resumes a stopped one."""


@dataclass(frozen=True)
class GenerateResult:
    out: str
    rows: int
    responses: int
    cut_off: int
    reward: float | None
    accuracy: float | None
    """These two are None unless --reward or --match asks for them."""

    def __str__(self) -> str:
        lines = [
            f"Wrote {counted(self.responses, 'response')} to {counted(self.rows, 'prompt')} in {self.out}."
        ]
        if self.reward is not None:
            lines.append(f"Mean reward: {shown_reward(self.reward)}")
        if self.accuracy is not None:
            lines.append(f"Correct: {self.accuracy:.1%}")
        if self.cut_off:
            lines.append(
                f'{self.cut_off:,} were cut off by --max-new-tokens, and have the finish_reason "length". '
                "Leave them out before you train on the file."
            )
        return "\n".join(lines)


@command(GenerateSettings)
@in_process_group()
def generate(settings: GenerateSettings) -> GenerateResult:
    """Answer a file of prompts, and write each conversation as a line of JSON."""
    out = expanded(settings.out)
    current_group().on_rank_zero(lambda: _require_new(out))
    settings = with_run_defaults(as_trained(settings, settings.model, settings.data, "train"))
    data = read_problems(settings, settings.data, "train", settings.limit)
    settings = with_defaults(settings, data.reader.layout.defaults)
    warn_of_missing_tools(settings)
    with ExitStack() as cleanup:
        toolbox, reward = open_user_code(settings, cleanup)

        from posttrain import kernels  # This takes seconds, for torch.
        from posttrain.model import ModelSource
        from posttrain.train.memory import load_for_sampling

        cleanup.enter_context(kernels.on(settings.device))
        source = ModelSource.of(settings)
        task = Task.of(data, source.tokenizer, settings, toolbox)
        code = [each.digest for each in (toolbox, reward) if each]
        log = _unfinished(
            out, [settings.model_dump(exclude=_MAY_CHANGE), data.digest, source.fingerprints(), code]
        )
        problems, size = task.problems, max(1, BATCH // settings.samples)
        done = current_group().on_rank_zero(lambda: _resume(log, size * settings.samples))
        policy = load_for_sampling(source, settings, task.longest_prompt)
        rewarder = Rewarder(reward, settings.samples, problems)

        with progress.task("Generating", total=len(problems) - done * size) as shown:
            for start in range(done * size, len(problems), size):
                # The seed differs by batch, so that a prompt which comes again gets new samples.
                sampling = task.sampling(settings.samples, *([start] if start else []))
                samples = draw_samples(policy, problems[start : start + size], sampling, task.agent)
                if reward:
                    rewarder.reward(samples, {"global_step": start // size})
                if current_group().is_rank_zero:
                    log.append(_line(each, task, reward) for each in samples)
                shown.advance(len(samples) // settings.samples)
        return current_group().on_rank_zero(lambda: _publish(log, out, len(problems)))


def _require_new(out: Path) -> None:
    if out.exists() or not out.parent.is_dir():
        raise UserError(f"--out {out} must be a new file in a folder that exists.")
    if out.suffix.lower() != ".jsonl":
        raise UserError(f"--out {out} is written as JSON Lines, so its name must end in .jsonl.")


def _unfinished(out: Path, identity: object) -> StepLog:
    """The file's name holds a digest of all that decides its lines, so only the same job adds to it."""
    digest = hashlib.sha256(strict_json.dumps(identity).encode()).hexdigest()[:12]
    return StepLog(durable.partial(out.with_suffix(f".{digest}")), key="row")


def _resume(log: StepLog, batch: int) -> int:
    """Keeps the whole batches that an earlier attempt wrote, and returns how many they are."""
    log.append([])  # A folder that cannot be written is found before the model loads.
    rows = [line["row"] for line in log]
    kept = len(rows) // batch * batch
    log.cut_after(rows[kept - 1] if kept else -1)
    if kept:
        logger.info(f"Resuming after {counted(kept, 'response')}.")
    return kept // batch


def _line(sample: Sample, task: Task, reward: Reward | None) -> dict[str, Any]:
    problem, episode = sample.posed.problem, sample.episode
    prompt = task.template.with_system(episode.prompt if episode else as_messages(problem.prompt))
    replies = episode.messages if episode else [{"role": "assistant", "content": sample.rollout.text}]
    optional = {
        "tools": task.agent.toolbox.schemas if task.agent else problem.tools,
        "chat_template_kwargs": task.template.kwargs | problem.template_kwargs,
    }
    line = {"row": problem.row, "messages": [*prompt, *replies]}
    line |= {name: value for name, value in optional.items() if value}
    line |= {"finish_reason": sample.rollout.finish_reason}
    line |= {"correct": sample.correct} if sample.grade else {}
    line |= {"reward": sample.reward} if reward else {}
    return _storable(line | {"columns": problem.columns})


def _storable(value: Any) -> Any:
    """Images become paths or data URLs, which our readers take, and dates and decimals become text."""
    if isinstance(value, ImageRef):
        return _storable(value.source.absolute() if isinstance(value.source, Path) else value.source)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, Mapping):
        return {str(key): _storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(each) for each in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _publish(log: StepLog, out: Path, rows: int) -> GenerateResult:
    lines = [(each["finish_reason"] == "length", each.get("reward"), each.get("correct")) for each in log]
    cut_off, rewards, correct = zip(*lines, strict=True)
    _require_new(out)
    durable.publish(log.path, out)
    return GenerateResult(str(out), rows, len(lines), sum(cut_off), known_mean(rewards), known_mean(correct))
