"""`posttrain distill`: a student learns a teacher's probabilities for every token of the vocabulary.

By default the text is the student's own samples, so that it is corrected where it really goes wrong
(Agarwal et al., 2024). That gives a signal even when every sample is wrong, which RL does not.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, takewhile
from statistics import median
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from posttrain.config.base import Settings, command, with_defaults
from posttrain.config.common import Quant
from posttrain.config.task import UnjudgedSettings
from posttrain.data import Example, Problems, Reading
from posttrain.data.columns import GOLD
from posttrain.data.dataset import Reader
from posttrain.distributed import current_group, in_process_group
from posttrain.evaluation.problems import PosedProblem, pose, sampling_of
from posttrain.evaluation.samples import Sample, draw_samples
from posttrain.evaluation.scores import Evaluation
from posttrain.tables import Split
from posttrain.train.dry_run import SFTDryRunResult
from posttrain.train.offline import OfflineTrainer, checked_examples
from posttrain.train.settings import OfflineSettings
from posttrain.train.summary import SFTResult
from posttrain.train.trainer import Metrics

if TYPE_CHECKING:
    from posttrain.model import ModelSource
    from posttrain.policy import Policy
    from posttrain.train.logger import RunLogger

logger = logging.getLogger(__name__)

_TEACHERS_BATCH = 64
_MOST_WORDS_OF_GOLD = 5
"""Longer answers are taken for written replies, which no response would match."""


class TeachingSettings(OfflineSettings):
    """What `distill` and `quantize` share."""

    help_group = "The teacher"

    text: Literal["student", "teacher", "given"] = "student"
    """Whose responses are trained on: the student's samples, the teacher's, or those in --data."""
    divergence: Literal["forward", "reverse"] | None = None
    """`forward` is KL(teacher || student). Default: `reverse` on the student's samples, else `forward`."""
    teacher_quant: Quant = "w8a16"
    """The scheme at which the teacher is held."""
    max_new_tokens: int = Field(default=256, ge=1, le=1_000_000)
    """The most tokens in a sampled response."""
    stop: tuple[str, ...] = ()
    """Text that ends a sampled response. A typed \\n is a line break."""


class NamedTeacherSettings(Settings):
    help_group = "The teacher"

    teacher: str = Field(min_length=1)
    """A model with the same tokenizer as --model: a Hub id, a model's folder, or a run folder."""
    temperature: float = Field(default=1.0, ge=0.001, le=100)
    """Of the sampling. The divergence is always taken at 1."""


class DistillSettings(NamedTeacherSettings, TeachingSettings):
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: 2e-5, or 2e-4 with LoRA."""


@dataclass(frozen=True)
class DistillResult(SFTResult):
    """Its losses are the KL to the teacher, in nats a token."""

    eval_accuracy_before: float | None = None
    eval_accuracy: float | None = None

    def __str__(self) -> str:
        text = super().__str__().replace("Held-out loss:", "Held-out KL to the teacher:", 1)
        if self.eval_accuracy is None or self.benchmarks:
            return text
        before = "" if self.eval_accuracy_before is None else f"{self.eval_accuracy_before:.1%} before, "
        return f"Held-out accuracy: {before}{self.eval_accuracy:.1%} after.\n{text}"


@command(DistillSettings)
@in_process_group()
def distill(settings: DistillSettings) -> DistillResult | SFTDryRunResult:
    """Train a model to give the probabilities of a teacher that shares its tokenizer."""
    return DistillTrainer(settings).run()


@dataclass(frozen=True)
class Unanswered(Example):
    """A prompt, whose response is still to be sampled."""

    posed: PosedProblem = field(kw_only=True)


class DistillTrainer(OfflineTrainer[Any]):
    command = "distill"
    default_lr, default_lora_lr = 2e-5, 2e-4
    may_change = (*OfflineTrainer.may_change, "teacher")
    _written_ahead: dict[int, list[Example]]
    """The teacher's responses, by step."""

    def responses(self, batch: list[Example], step: int) -> list[Example]:
        if self.settings.text == "given":
            return batch
        if self.settings.text == "student":
            return self._legible(self.sample(self.policy, batch, 1, step))
        if step not in self._written_ahead:
            self._written_ahead = self._teachers_text(step)
        return self._written_ahead[step]

    def _teachers_text(self, step: int) -> dict[int, list[Example]]:
        """The teacher never changes, so it writes for several steps at once, which is faster.

        The steps are in fixed runs, so that a resumed run is given the same text.
        """
        count = max(1, _TEACHERS_BATCH // self.settings.batch_size)
        first = step - (step - 1) % count
        batches = {each: self.batch(each) for each in range(first, min(first + count, self.steps + 1))}
        text = iter(self._legible(self.sample(self.teacher, [*chain(*batches.values())], 1, first)))
        return {each: [*islice(text, len(batch))] for each, batch in batches.items()}

    def backward(self, examples: Sequence[Example], tokens: int) -> float:
        reverse = self.settings.divergence == "reverse"
        return self.policy.divergence(self.teacher, examples, reverse=reverse, divisor=tokens, grad=True)

    def sample(
        self, policy: Policy, prompts: Sequence[Example], *seed: int, greedy: bool = False
    ) -> list[Sample]:
        sampling = sampling_of(self._asking, self.source.tokenizer, 1, *seed)
        posed = [each.posed for each in prompts if isinstance(each, Unanswered)]
        return draw_samples(policy, posed, replace(sampling, temperature=0) if greedy else sampling)

    def _legible(self, samples: Sequence[Sample]) -> list[Example]:
        """Ends a response at any id that only the teacher has. The divergence never reads the last token."""
        known, examples = self.source.tokenizer.vocabulary, list[Example]()
        for each in (sample.rollout for sample in samples):
            ids = [*takewhile(known.__gt__, each.token_ids)]
            examples.append(each if ids == each.token_ids else Example(each.prompt_ids, [*ids, 0]))
        return examples

    # Evaluating.

    def held_out_metrics(self, examples: Sequence[Example]) -> Metrics:
        return self.measure(self.policy)

    def measure(self, policy: Policy) -> Metrics:
        """Returns KL(teacher || policy) on text that is the same at every step, and any greedy accuracy."""
        text = self._held_out_text
        total = sum(current_group().gather(policy.divergence(self.teacher, self.own_share(text))))
        metrics: Metrics = {"eval_loss": total / sum(each.trained_tokens for each in text)}
        if self._graded:
            result = Evaluation.of(self.sample(policy, self._graded, greedy=True), per_row=1)
            metrics |= {
                "eval_accuracy": result.accuracy,
                "eval_interval": result.interval,
                "eval_grader": result.grader,
            }
        return metrics

    @cached_property
    def _graded(self) -> list[Unanswered]:
        """The held-out rows that have a gold answer. There are none if those answers are prose."""
        assert self.held_out
        rows = [e for e in checked_examples(self.held_out) if isinstance(e, Unanswered) and e.posed.gold]
        words = [len(each.posed.gold.split()) for each in rows]
        is_prose = rows and self.settings.match == "auto" and median(words) > _MOST_WORDS_OF_GOLD
        return [] if is_prose else rows

    @cached_property
    def _held_out_text(self) -> list[Example]:
        assert self.held_out
        rows = checked_examples(self.held_out)
        return rows if self.settings.text == "given" else self._legible(self.sample(self.teacher, rows))

    # Setting up.

    def reader(self, source: str, split: Split) -> Reader[Any]:
        if self.settings.text == "given":
            return super().reader(source, split)
        return Problems(source, split, Reading.of(vars(self.settings)), need_answers=False)

    def read(self) -> None:
        super().read()
        settings, self.samples = self.settings, self.settings.text != "given"
        for_data = {name: each for name, each in self._data.reader.layout.defaults.items() if name != "lr"}
        self.use_defaults(for_data | {"divergence": "reverse" if settings.text == "student" else "forward"})
        given = self.settings.model_dump(include={"model", "max_new_tokens", "stop", "seed", "temperature"})
        self._asking = with_defaults(UnjudgedSettings(**given), {"temperature": 1.0})
        # Only a column of gold answers is graded against, and never a written reply.
        if "match" in settings.model_fields_set or self._data.reader.layout.reply_column in GOLD.usual:
            self._asking = with_defaults(self._asking, {"match": self.settings.match})

    def encode(self, row: Any) -> tuple[list[Example], list[str]]:
        if self.settings.text == "given":
            return super().encode(row)
        posed, notes = pose(self.template, self._asking, None, row)
        return [Unanswered(posed.prompt_ids, [], posed=posed)], notes

    def open_model(self) -> ModelSource:
        from posttrain.train.teacher import Teacher

        settings, source = self.settings, super().open_model()
        self._teacher = Teacher(
            getattr(settings, "teacher", settings.model), settings.teacher_quant, source, settings
        )
        is_itself = self._teacher.source.name == source.name
        if is_itself and not settings.quant.startswith("w4"):
            logger.warning("--teacher is --model, so the student has next to nothing to learn from it.")
        return source

    def other_bytes(self, longest: int) -> float:
        return self._teacher.bytes_for(longest)

    def load(self) -> None:
        self.teacher = self._teacher.load()
        self.teacher.sampler.cache_slots = self.plan.cache_slots
        self._written_ahead = {}
        super().load()

    def calibration_text(self) -> Iterator[Example]:
        if self.settings.text == "given":
            return super().calibration_text()
        posed = [each.posed for each in self.calibration_prompts() if isinstance(each, Unanswered)]
        return self.own_replies(posed, sampling_of(self._asking, self.source.tokenizer, 1))

    def calibration_prompts(self) -> list[Example]:
        return checked_examples(self.train)

    def model_fingerprints(self) -> dict[str, str]:
        return super().model_fingerprints() | self._teacher.source.fingerprints()

    def status(self, metrics: Metrics) -> str:
        return super().status(metrics).replace("loss", "KL")

    def summary(self, run: RunLogger) -> Any:
        first, last = run.metrics()[0], run.metrics()[-1]
        before = None if first["step"] else first.get("eval_accuracy")
        return DistillResult(
            **vars(super().summary(run)), eval_accuracy_before=before, eval_accuracy=last.get("eval_accuracy")
        )
