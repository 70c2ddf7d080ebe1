"""Everything about a run that is settled before the first step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from posttrain.config import TaskSettings
from posttrain.config.base import flag, with_defaults
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.data import Dataset
from posttrain.finetune import budget
from posttrain.finetune.corpus import Corpus
from posttrain.finetune.inputs import Inputs
from posttrain.finetune.schedule import Schedule
from posttrain.model import ModelSize, ModelSource, Template
from posttrain.reinforce.task import Task
from posttrain.runs.prompting import stored_settings
from posttrain.train.settings import SFTSettings
from posttrain.training.learning import shared_defaults
from posttrain.training.overlap import warn_of_overlap
from posttrain.training.upgrade import first_release_digests

LEARNING_RATE, LORA_LEARNING_RATE, NEW_PROJECTOR_LEARNING_RATE = 5e-5, 5e-4, 1e-3
_WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Job:
    settings: SFTSettings
    """With every default resolved."""
    source: ModelSource
    size: ModelSize
    template: Template
    train: Corpus
    held_out: Corpus | None
    benchmarks: dict[str, tuple[Task, TaskSettings]]
    plan: budget.Plan

    @classmethod
    def of(cls, settings: SFTSettings, inputs: Inputs, scratch: Path) -> Self:
        """`scratch` holds a newly joined model, for as long as the job runs."""
        settings = with_defaults(settings, _defaults(settings))
        source = _source(settings, scratch)
        template = Template.of(source.tokenizer, vars(settings), spaced=inputs.train.reader.layout.formatted)
        if template.jinja:  # saved with the model, so that it is prompted as it was trained
            source.tokenizer.hf.chat_template = template.jinja
        train = Corpus.of(inputs.train, template, settings.max_tokens)
        held_out = Corpus.of(inputs.held_out, template, settings.max_tokens) if inputs.held_out else None
        if held_out:
            warn_of_overlap(_token_ids(train), _token_ids(held_out), "rows")
        benchmarks = {}
        for name, problems in inputs.benchmarks.items():
            given = settings.model_dump(
                include={"model", "match", "max_new_tokens", "system", "template_kwargs", "template_date"}
                & settings.model_fields_set
            )
            posed = with_defaults(TaskSettings(**given, temperature=0), problems.reader.layout.defaults)
            benchmarks[name] = Task.of(problems, source.tokenizer, posed), posed

        size = ModelSize.of(source.skeleton())
        plan = budget.plan(size, settings, max(map(len, train.transcripts)))
        derived = {
            "warmup_steps": round(_WARMUP_SHARE * Schedule(train.rows, settings).steps),
            "template_date": template.today.isoformat() if template.shows_date else None,
            "micro_batch_tokens": plan.micro_batch_tokens,
            "gradient_checkpointing": plan.gradient_checkpointing,
        }
        return cls(
            with_defaults(settings, derived), source, size, template, train, held_out, benchmarks, plan
        )

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.train.rows, self.settings)

    @property
    def fingerprints(self) -> dict[str, str]:
        model = ModelSource.of(self.settings).fingerprints(self.settings.vision_tower)
        return {name: dataset.digest for name, dataset in self._datasets.items()} | model

    def first_release_fingerprints(self, stored: Mapping[str, str]) -> dict[str, str]:
        return first_release_digests(stored, self._datasets, self.template, self.settings.model_dump())

    @property
    def _datasets(self) -> dict[str, Dataset[Any]]:
        tasks = {f"--benchmark {at}": task for at, (task, _) in enumerate(self.benchmarks.values(), 1)}
        parts: dict[str, Corpus | Task | None] = {"--data": self.train, "--eval-data": self.held_out, **tasks}
        return {name: part.rows.dataset for name, part in parts.items() if part}


def _defaults(settings: SFTSettings) -> dict[str, Any]:
    stored = stored_settings(settings.out)
    return {
        "lr": LORA_LEARNING_RATE if settings.lora_rank else LEARNING_RATE,
        **shared_defaults(settings, settings.model, stored),
        "projector_lr": NEW_PROJECTOR_LEARNING_RATE if settings.vision_tower else None,
        "epochs": None if settings.steps else 1.0,
        "warmup_steps": stored.get("warmup_steps"),
    }


def _source(settings: SFTSettings, scratch: Path) -> ModelSource:
    source = ModelSource.of(settings)
    if settings.vision_tower:
        from posttrain.model.join import join  # slow to import

        with progress.task(f"Joining {settings.vision_tower} to {settings.model}"):
            join(source, settings.vision_tower, settings.image_tokens, settings.seed, scratch)
        source = ModelSource(scratch, trust_remote_code=source.trusted)
    for name in ("vision_lr", "projector_lr"):
        if getattr(settings, name) and not source.is_multimodal:
            raise UserError(f"{flag(name)} needs a vision-language --model, or --vision-tower.")
    trains_vision = (
        source.is_multimodal and not settings.lora_rank and (settings.vision_lr or settings.projector_lr != 0)
    )
    if settings.language_lr == 0 and not trains_vision:
        raise UserError("With --language-lr 0, nothing is left to train.")
    return source


def _token_ids(corpus: Corpus) -> Iterator[list[int]]:
    return ([*each.prompt_ids, *each.token_ids] for each in corpus.transcripts)
