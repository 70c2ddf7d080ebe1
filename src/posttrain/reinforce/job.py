"""Everything about a run that can be checked without the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from posttrain.config.base import with_defaults
from posttrain.model import ModelSize, ModelSource
from posttrain.reinforce import budget
from posttrain.reinforce.inputs import Inputs
from posttrain.reinforce.task import Task
from posttrain.rewards import Reward
from posttrain.runs.prompting import stored_settings
from posttrain.train.settings import RLSettings
from posttrain.training.learning import shared_defaults
from posttrain.training.overlap import warn_of_overlap

LEARNING_RATE = 3e-6
LORA_LEARNING_RATE_FACTOR = 10


@dataclass(frozen=True)
class Job:
    settings: RLSettings
    """With every default resolved."""
    source: ModelSource
    size: ModelSize
    train: Task
    held_out: Task | None
    reward: Reward | None
    plan: budget.Plan

    @classmethod
    def of(cls, settings: RLSettings, inputs: Inputs) -> Self:
        data, eval_data = inputs.data, inputs.eval_data
        settings = with_defaults(settings, _defaults(settings, data.reader.layout.defaults))
        source = ModelSource.of(settings)
        train = Task.of(data, source.tokenizer, settings)
        held_out = Task.of(eval_data, source.tokenizer, settings) if eval_data else None
        if held_out:
            warn_of_overlap(_prompts(train), _prompts(held_out), "problems")
        longest = max(each.longest_prompt for each in (train, held_out) if each)
        size = ModelSize.of(source.skeleton())
        plan = budget.for_training(size, settings, longest)
        day = train.template.today.isoformat() if train.template.shows_date else None
        settings = with_defaults(
            settings, {"micro_batch_tokens": plan.micro_batch_tokens, "template_date": day}
        )
        return cls(settings, source, size, train, held_out, inputs.reward, plan)

    @property
    def fingerprints(self) -> dict[str, str]:
        parts = {"--data": self.train, "--eval-data": self.held_out, "--reward": self.reward}
        return {flag: part.digest for flag, part in parts.items() if part} | self.source.fingerprints()


def _defaults(settings: RLSettings, for_data: Mapping[str, Any]) -> dict[str, object]:
    stored = stored_settings(None if settings.dry_run else settings.out)
    dapo = settings.objective == "dapo"
    return {
        **for_data,
        "lr": for_data.get("lr", LEARNING_RATE) * (LORA_LEARNING_RATE_FACTOR if settings.lora_rank else 1),
        **shared_defaults(settings, settings.model, stored),
        "keep_activations": not settings.lora_rank,  # LoRA is chosen to save memory
        "redraws": 3 if dapo else 0,
        "length_penalty": 0.2 if dapo else 0.0,
    }


def _prompts(task: Task) -> list[list[int]]:
    return [item.prompt_ids for item in task.items]
