"""`posttrain eval`: pass@1 and pass@k, with intervals."""

from dataclasses import dataclass, replace
from pathlib import Path

from posttrain.core import progress, strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.settings import command
from posttrain.reinforce.evaluation import Evaluation
from posttrain.reinforce.inputs import Inputs
from posttrain.settings import EvalSettings, SamplingSettings


@dataclass(frozen=True)
class EvalResult(Evaluation):
    quant: str
    temperature: float

    def __str__(self) -> str:
        how = f"at temperature {self.temperature:g}" if self.temperature else "greedily"
        return f"{super().__str__()}\nSampled {how}, with --quant {self.quant}."


@command(EvalSettings)
def eval(settings: EvalSettings) -> EvalResult:
    """Measure a model's accuracy on problems with known answers."""
    responses = Path(settings.responses).expanduser() if settings.responses else None
    if responses and (responses.exists() or not responses.parent.is_dir()):
        raise UserError(f"--responses {responses} must be a new file in a folder that exists.")
    inputs = Inputs.read(settings, "test")

    from posttrain.models import ModelSize, ModelSource  # these take seconds, for torch
    from posttrain.policy import Policy
    from posttrain.reinforce import budget, samples, task
    from posttrain.runs import trained_settings

    source = ModelSource(settings.model)
    defaults = dict(inputs.data.defaults)
    if settings.samples > 1:
        defaults["temperature"] = SamplingSettings.model_fields["temperature"].default
    if quant := trained_settings(settings.model).get(
        "quant"
    ):  # a run is judged as the policy that it trained
        defaults["quant"] = quant
    settings = task.with_defaults(settings, defaults)
    problems = task.Task.of(inputs.data, source.tokens, settings, settings.limit)
    plan = budget.for_sampling(ModelSize.of(source.skeleton()), settings, problems.longest_prompt)

    with progress.task(f"Loading {settings.model}"):
        policy = Policy(source, settings.quant)
    sampler = replace(policy.sampler, cache_slots=plan.cache_slots)
    answers = samples.draw(sampler, problems.items, task.sampling(settings, policy.tokens, settings.samples))
    samples.Judge(inputs.reward).reward(answers, steps_done=0)
    if responses:
        with explaining_storage_errors(f"write {responses}"):
            responses.write_text(
                "".join(f"{strict_json.dumps(each.record())}\n" for each in answers), "utf-8"
            )
    evaluation = Evaluation.of(answers, settings.samples)
    return EvalResult(**vars(evaluation), quant=settings.quant, temperature=settings.temperature)
