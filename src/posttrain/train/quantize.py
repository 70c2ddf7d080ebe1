"""`posttrain quantize`: calibrates a model at four bits, then distils it from its full-precision self."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from posttrain.config.base import command
from posttrain.config.common import Quant
from posttrain.core import limits
from posttrain.core.statistics import Interval, with_interval
from posttrain.core.text import text_table
from posttrain.data import Example, Problems, Reading, UnusableRow
from posttrain.distributed import in_process_group
from posttrain.train.distill import DistillTrainer, TeachingSettings
from posttrain.train.dry_run import SFTDryRunResult
from posttrain.train.summary import Ending
from posttrain.train.trainer import Metrics

if TYPE_CHECKING:
    from posttrain.train.logger import RunLogger

logger = logging.getLogger(__name__)

GENERAL_PROMPTS = "builtin:prompts"
_MOST_PROMPTS = 1200  # This is about twice as many as are built in.
STEPS, HELD_OUT_ROWS = 12, 48
RELATIVE_LR = 4e-5
"""The default learning rate over the size of a typical weight.

It is low as each level that changes upsets calibration's error feedback.
"""
VECTOR_LR_FACTOR = 50
"""Norms and biases are never rounded, so they can move further for their size."""


class QuantizeSettings(TeachingSettings):
    data: str = Field(default=GENERAL_PROMPTS, min_length=1)
    """Prompts like those that the model will be given. They need no answers."""
    quant: Literal["w4a8", "w4a16"] = "w4a8"
    """Bits of the weights and of the activations. llama.cpp runs Q4_0 as `w4a8`."""
    steps: int | None = Field(default=None, ge=0, le=limits.MAX_STEPS)
    """Steps of distillation. 0 only calibrates. Default: 12."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The matrices' peak learning rate. Default: 0.00004 times the size of a typical weight."""
    text: Literal["student", "teacher", "given"] = "teacher"
    """Whose responses are trained on: the 4-bit model's samples, the original's, or those in --data."""
    teacher_quant: Quant = "none"
    """The scheme at which the original is held."""
    max_new_tokens: int = Field(default=160, ge=1, le=1_000_000)
    """The most tokens in a sampled response."""

    @model_validator(mode="before")
    @classmethod
    def _own_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Holds rows out, as the table needs some that neither calibration nor training has seen."""
        if str(given.get("out")).endswith(".gguf"):
            raise ValueError(
                "--out names a run folder. `posttrain export` then writes the GGUF file from it."
            )
        if not (given.get("eval_data") or given.get("eval_split")):
            given = {**given, "eval_split": 0.34, "eval_limit": given.get("eval_limit") or HELD_OUT_ROWS}
        return given if given.get("epochs") or given.get("steps") is not None else given | {"steps": STEPS}


@dataclass(frozen=True)
class Stage:
    name: str
    kl: float
    """KL(original || this), in nats a token of the original's held-out responses."""
    accuracy: float | None
    interval: Interval | None
    bytes: int
    """The tensors of its GGUF file."""


@dataclass(frozen=True)
class QuantizeResult(Ending):
    out: str
    model: str
    steps: int
    rows: int
    """The held-out rows that the stages are measured on."""
    stages: list[Stage]
    undone: bool = False
    """Whether distillation did harm, and was left out of the saved model."""

    def __str__(self) -> str:
        rows = [["", "KL to the original", "Accuracy", "GGUF, MB"]]
        for each in self.stages:
            accuracy = (
                with_interval(each.accuracy, each.interval)
                if each.accuracy is not None and each.interval
                else ""
            )
            rows.append([each.name, f"{each.kl:.4f}", accuracy, f"{each.bytes / 1e6:,.0f}"])
        return "\n".join(
            [
                f"On {self.rows:,} held-out prompts:",
                text_table(rows),
                *self._ending_lines(self.steps),
                *([f"Distillation raised the KL, so {self.model} is only calibrated."] * self.undone),
                f"To write the file: posttrain export {self.out} --format gguf --out model.gguf",
                *self._forecast_lines,
            ]
        )


@command(QuantizeSettings)
@in_process_group()
def quantize(settings: QuantizeSettings) -> QuantizeResult | SFTDryRunResult:
    """Make a 4-bit model that stays close to the original."""
    return QuantizeTrainer(settings).run()


class QuantizeTrainer(DistillTrainer):
    command = "quantize"
    _undone = False

    def default_learning_rate(self) -> float:
        if self.settings.lora_rank:
            return super().default_learning_rate()
        return float(f"{RELATIVE_LR * self.source.typical_weight:.1e}")

    def learning_rate_factors(self) -> dict[str, float]:
        """The embedding and the head are not 4-bit. Left alone, the embedding stays 16-bit in the file."""
        from posttrain.model.source import size_of

        model, typical = self.policy.network.model, self.source.typical_weight
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            module.requires_grad_(False)
        return {
            name: VECTOR_LR_FACTOR * (size_of(each) / typical or 1)  # A bias may start at zero.
            for name, each in self.policy.network.parameters().items()
            if each.dim() == 1
        }

    def calibration_prompts(self) -> list[Example]:
        """A third are general, as a model that is calibrated on one kind of text is worse at the rest."""
        own, general = super().calibration_prompts(), list[Example]()
        if self.settings.data == GENERAL_PROMPTS:
            return own
        reader = Problems(GENERAL_PROMPTS, "train", Reading(), need_answers=False)
        for number, row in enumerate(islice(reader.layout.table.rows, min(len(own), _MOST_PROMPTS) // 2)):
            with suppress(UnusableRow):  # It may be too long for the model's context.
                general += self.encode(reader.read(row, number))[0]
        return own[:_MOST_PROMPTS] + general

    def held_out_metrics(self, examples: Sequence[Example]) -> Metrics:
        """The evaluation at step 0 also measures what the user would have had without this command."""
        from posttrain.policy import Policy

        metrics = super().held_out_metrics(examples)
        if not self.steps_done:
            original = self._teacher.source
            original.calibration = None
            for name, quant in {"8_bit": "w8a16", "plain": self.settings.quant}.items():
                metrics[f"eval_{name}"] = self.measure(Policy(original, quant, exact=False, frozen=True))
        return metrics

    def after_training(self, run: RunLogger) -> None:
        """Goes back to the original weights if they were better. The checkpoint keeps the distilled ones."""
        lines, settings = run.metrics(), self.settings
        first, last = lines[0], lines[-1]
        if first["step"] or last.get("eval_loss", 0) <= first["eval_loss"]:
            return
        if settings.lora_rank or settings.shard:
            logger.warning("Distillation raised the KL. Use --steps 0 or a lower --lr, in another --out.")
            return
        original, self._undone = dict(self.source.load(as_saved=True).named_parameters()), True
        for name, parameter in self.policy.network.parameters().items():
            parameter.detach().copy_(original[name].detach())

    def summary(self, run: RunLogger) -> Any:
        assert self.held_out
        lines = run.metrics()
        first, last = lines[0], lines[-1]
        measured = {
            "8 bits": (first.get("eval_8_bit"), 8),
            "4 bits, plain rounding": (first.get("eval_plain"), 4),
            "4 bits, calibrated": (None if first["step"] else first, 4),
            "4 bits, distilled": (
                (last if "eval_loss" in last else self.evaluate()) if last["step"] else None,
                4,
            ),
        }
        size = self.size
        rest = size.head * (8.5 / 8 + size.saved_bytes) + 4 * size.unpacked
        stages = [
            Stage(
                name,
                line["eval_loss"],
                line.get("eval_accuracy"),
                line.get("eval_interval"),
                round(size.body * (bits + 0.5) / 8 + rest),
            )
            for name, (line, bits) in measured.items()
            if line
        ]
        paths = str(run.path), str(run.model_path)
        return QuantizeResult(*paths, last["step"], len(self.held_out), stages, self._undone)
