"""`posttrain eval`: pass@1 and pass@k, with intervals."""

from dataclasses import dataclass, replace
from pathlib import Path

from posttrain.core import progress, strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.paths import expanded
from posttrain.core.settings import command, with_defaults
from posttrain.data import ProblemSet
from posttrain.parallel import current_team, in_team
from posttrain.reinforce.benchmarks import Benchmark
from posttrain.reinforce.evaluation import Evaluation
from posttrain.reinforce.inputs import read_problems, read_reward
from posttrain.rewards import Reward
from posttrain.runs import trained_settings
from posttrain.settings import EvalSettings, SamplingSettings


@dataclass(frozen=True)
class EvalResult(Evaluation):
    """With several benchmarks, the accuracies are means in which each benchmark counts the same."""

    quant: str
    temperature: float
    benchmarks: tuple[Benchmark, ...] = ()

    def __str__(self) -> str:
        how = f"at temperature {self.temperature:g}" if self.temperature else "greedily"
        headline, *rest = super().__str__().splitlines()
        if len(self.benchmarks) == 1:
            opening = [headline + self.benchmarks[0].baseline, *self.benchmarks[0].kinds]
        else:
            opening = [headline, "That is the mean of these:", *map(str, self.benchmarks)]
        return "\n".join([*opening, *rest, f"Sampled {how}, with --quant {self.quant}."])


@command(EvalSettings)
@in_team()
def eval(settings: EvalSettings) -> EvalResult:
    """Measure a model's accuracy on problems with known answers."""
    team = current_team()
    responses = expanded(settings.responses) if settings.responses else None
    if responses and team.leads and (responses.exists() or not responses.parent.is_dir()):
        raise UserError(f"--responses {responses} must be a new file in a folder that exists.")
    sets = {data: read_problems(settings, data, "test") for data in settings.data}
    reward = read_reward(settings)
    team.require_same({f"--data {data}": read.digest for data, read in sets.items()})

    from posttrain import kernels  # takes seconds, for torch

    with kernels.on(settings.device):
        return _evaluate(settings, sets, reward, responses)


def _evaluate(
    settings: EvalSettings, sets: dict[str, ProblemSet], reward: Reward | None, responses: Path | None
) -> EvalResult:
    from posttrain.models import ModelSize, ModelSource
    from posttrain.policy import Policy
    from posttrain.reinforce import budget, shared, task

    settings = with_defaults(settings, _defaults(settings))
    source = ModelSource.of(settings)
    size = ModelSize.of(source.skeleton())
    planned = []
    for data, read in sets.items():
        own = with_defaults(settings, read.defaults)
        problems = task.Task.of(read, source.tokens, own, settings.limit)
        planned.append((data, own, problems.items, budget.for_sampling(size, own, problems.longest_prompt)))

    with progress.task(f"Loading {settings.model}"):
        policy = Policy(source, settings.quant)
    evaluations, benchmarks, records = [], [], list[object]()
    for data, own, items, plan in planned:
        sampler = replace(policy.sampler, cache_slots=plan.cache_slots)
        answers = shared.draw(sampler, items, task.sampling(own, policy.tokens, settings.samples))
        shared.judge(reward, settings.samples).reward(answers, steps_done=0)
        evaluations.append(Evaluation.of(answers, settings.samples))
        benchmarks.append(Benchmark.measured(data, items, evaluations[-1].rates))
        records += [each.record() | {"data": data} for each in answers] if responses else []
    if responses and current_team().leads:
        with explaining_storage_errors(f"write {responses}"):
            responses.write_text("".join(f"{strict_json.dumps(each)}\n" for each in records), "utf-8")
    overall = vars(Evaluation.mean_of(evaluations))
    return EvalResult(
        **overall, quant=settings.quant, temperature=settings.temperature, benchmarks=tuple(benchmarks)
    )


def _defaults(settings: EvalSettings) -> dict[str, object]:
    trained = trained_settings(settings.model)  # a run is judged as the policy that it trained
    defaults: dict[str, object] = {
        name: trained[name] for name in ("quant", "split_images") if name in trained
    }
    if settings.samples > 1:
        defaults["temperature"] = SamplingSettings.model_fields["temperature"].default
    return defaults
