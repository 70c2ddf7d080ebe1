"""`posttrain eval`: reward, pass@1 and pass@k, with intervals."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from posttrain.config import EvalSettings
from posttrain.config.base import command, with_defaults
from posttrain.core import durable, progress, strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.data import Dataset, Problem
from posttrain.distributed import current_group, in_process_group
from posttrain.evaluation.problems import (
    Task,
    open_user_code,
    read_problems,
    warn_of_missing_tools,
    with_run_defaults,
)
from posttrain.evaluation.samples import Rewarder, draw_samples
from posttrain.evaluation.scores import Benchmark, Evaluation
from posttrain.rewards import Reward
from posttrain.rewards.tools import Toolbox
from posttrain.runs.prompting import as_trained

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalResult(Evaluation):
    """With several benchmarks, the scores are means in which each benchmark counts the same."""

    quant: str
    temperature: float
    benchmarks: tuple[Benchmark, ...] = ()
    responses_error: str | None = None
    """Why `--responses` could not be written, if it could not."""

    def __str__(self) -> str:
        how = f"at temperature {self.temperature:g}" if self.temperature else "greedily"
        if len(self.benchmarks) == 1:
            lines = [*self.reward_lines, *self.accuracy_lines(self.benchmarks[0])]
        else:
            lines = [*self.reward_lines, *self.accuracy_lines()]
            lines += ["Each benchmark counts the same:", *map(str, self.benchmarks)]
        return "\n".join([*lines, self.counts, f"Sampled {how}, with --quant {self.quant}."])


@command(EvalSettings)
@in_process_group()
def eval(settings: EvalSettings) -> EvalResult:
    """Measure a model's accuracy on problems with known answers, or its reward."""
    group = current_group()
    responses = expanded(settings.responses) if settings.responses else None
    if responses and group.is_rank_zero and (responses.exists() or not responses.parent.is_dir()):
        raise UserError(f"--responses {responses} must be a new file in a folder that exists.")
    settings = as_trained(settings, settings.model, settings.data[0], "test")
    sets = {data: read_problems(settings, data, "test", settings.limit) for data in settings.data}
    group.require_same({f"--data {data}": read.digest for data, read in sets.items()})
    warn_of_missing_tools(settings)
    with ExitStack() as cleanup:
        toolbox, reward = open_user_code(settings, cleanup)

        from posttrain import kernels  # This takes seconds, for torch.

        with kernels.on(settings.device):
            return _evaluate(settings, sets, reward, toolbox, responses)


def _evaluate(
    settings: EvalSettings,
    sets: dict[str, Dataset[Problem]],
    reward: Reward | None,
    toolbox: Toolbox | None,
    responses: Path | None,
) -> EvalResult:
    from posttrain.model import ModelSize, ModelSource
    from posttrain.policy import Policy
    from posttrain.train.memory import plan_sampling

    settings = with_run_defaults(settings)
    source = ModelSource.of(settings)
    size = ModelSize.of(source.skeleton())
    planned = []
    for data, read in sets.items():
        own = with_defaults(settings, read.reader.layout.defaults)
        task = Task.of(read, source.tokenizer, own, toolbox)
        planned.append((data, task, plan_sampling(size, own, task.longest_prompt)))

    with progress.task(f"Loading {settings.model}"):
        policy = Policy(source, settings.quant, frozen=True)
    evaluations, benchmarks, records = [], [], list[object]()
    for data, task, plan in planned:
        plan.apply_to(policy)
        answers = draw_samples(policy, task.problems, task.sampling(settings.samples), task.agent)
        Rewarder(reward, settings.samples, task.problems).reward_held_out(answers, settings.samples, {})
        evaluations.append(evaluation := Evaluation.of(answers, settings.samples))
        benchmark = Benchmark.measured(data, task.problems, evaluation.rates)
        if reward:
            benchmark = replace(
                benchmark, reward=evaluation.reward, reward_interval=evaluation.reward_interval
            )
        benchmarks.append(benchmark)
        records += [each.record() | {"data": data} for each in answers] if responses else []
    return EvalResult(
        **vars(Evaluation.mean_of(evaluations)),
        quant=settings.quant,
        temperature=settings.temperature,
        benchmarks=tuple(benchmarks),
        responses_error=current_group().on_rank_zero(lambda: _write(responses, records))
        if responses
        else None,
    )


def _write(path: Path, records: Sequence[object]) -> str | None:
    """Write the whole file or none. A fault is returned, as raising it would lose the result too."""
    try:
        with explaining_storage_errors(f"write --responses {path}"):
            durable.write_text(path, "".join(f"{strict_json.dumps(each)}\n" for each in records))
    except UserError as error:
        logger.warning("%s", error)
        return str(error)
    return None
