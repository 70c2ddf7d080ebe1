"""The settings of `sft`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from posttrain.core import limits
from posttrain.core.settings import Settings
from posttrain.settings.common import DataSettings, ModelSettings, Quant, TrainingSettings
from posttrain.settings.task import Match


class StepSettings(Settings):
    out: str | None = Field(default=None, min_length=1)
    """The run folder. The same command on the same folder resumes. Required, except with --dry-run."""
    steps: int | None = Field(default=None, ge=1, le=limits.MAX_STEPS)
    """Optimiser steps. A larger number continues a finished run."""
    epochs: float | None = Field(default=None, gt=0, le=limits.MAX_EPOCHS)
    """Passes over the data, in place of --steps. Default: 1."""
    batch_size: int = Field(default=8, ge=1, le=limits.MAX_BATCH)
    """Examples in each step, up to 1,000,000."""
    max_tokens: int = Field(default=2048, ge=2, le=limits.MAX_EXAMPLE_TOKENS)
    """Longer examples are cut here, or at the model's context, and counted in a warning."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls, to a tenth, after the warm-up."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of the data, and any new weights."""
    micro_batch_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_PASS_TOKENS)
    """Tokens packed into one pass. Default: 1,024 (16,384 on a GPU), or fewer if memory is short."""
    gradient_checkpointing: bool | None = None
    """Compute each layer again in place of keeping its activations. Default: only if memory is short."""
    dry_run: bool = False
    """Try one short step, report on the rows and on the run's time and memory, and write nothing."""


class VisionSettings(Settings):
    vision_tower: str | None = Field(default=None, min_length=1)
    """An image encoder, such as facebook/dinov2-small, to join to a text --model through a new projector."""
    image_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_IMAGE_TOKENS)
    """With --vision-tower, pool each image to this many tokens, such as 16 or 64. Default: one a patch."""
    vision_lr: float = Field(default=0.0, ge=0, le=1)
    """The tower's learning rate. At 0 it is frozen, and each image's features are computed once."""
    projector_lr: float | None = Field(default=None, ge=0, le=1)
    """0 freezes it. Default: --lr; 1e-3 for a new one; 0 with LoRA."""
    language_lr: float | None = Field(default=None, ge=0, le=1)
    """The language model's learning rate. 0 freezes it. Default: --lr."""


class BenchmarkSettings(Settings):
    benchmark: tuple[str, ...] = ()
    """Problems with known answers, answered greedily at each evaluation."""
    match: Match = "auto"
    """How their answers are graded, as in `eval`."""
    max_new_tokens: int = Field(default=256, ge=1, le=limits.MAX_PASS_TOKENS)
    """The most tokens in a response to one."""
    eval_before: bool = True
    """Evaluate before the first step."""
    eval_points: int | None = Field(default=None, ge=2, le=limits.MAX_EVAL_POINTS)
    """Also evaluate at this many token counts, up to 10,000, evenly spaced in their logarithm."""


class SFTSettings(
    BenchmarkSettings, VisionSettings, TrainingSettings, StepSettings, DataSettings, ModelSettings
):
    rivals = frozenset({"steps", "epochs"})

    quant: Quant = "none"
    """Train through this quantization, for a model that will be run with it. `none` is fp32."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: 5e-5, or 5e-4 with LoRA."""
    warmup_steps: int | None = Field(default=None, ge=0, le=limits.MAX_STEPS)  # type: ignore[assignment]
    """Steps over which the learning rate rises to its peak. Default: a twentieth of the run."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rules = {
            "--out is required. It names the run folder.": self.out is None and not self.dry_run,
            "Give --steps or --epochs, not both.": self.steps and self.epochs,
            "--eval-every, --eval-points and --eval-limit need --eval-data or --benchmark.": (
                (self.eval_every or self.eval_points or self.eval_limit)
                and not (self.eval_data or self.benchmark)
            ),
            "--lora-alpha needs --lora-rank.": self.lora_alpha and not self.lora_rank,
            "--shard divides what trains the language model, so it cannot take --language-lr 0.": (
                self.shard and self.language_lr == 0
            ),
            "--image-tokens needs --vision-tower.": self.image_tokens and not self.vision_tower,
            "LoRA trains only the language model, so it cannot take --vision-tower, --vision-lr or "
            "--projector-lr. To train a projector alone, use --language-lr 0.": (
                self.lora_rank and (self.vision_tower or self.vision_lr or self.projector_lr)
            ),
        }
        if faults := [rule for rule, broken in rules.items() if broken]:
            raise ValueError("\n".join(faults))
        return self
