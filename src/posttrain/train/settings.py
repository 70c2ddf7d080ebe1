"""The settings of `rl`.

The settings of `sft`.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from posttrain.config.base import Settings
from posttrain.config.common import DataSettings, ModelSettings, Quant, TrainingSettings
from posttrain.config.task import Match, TaskSettings
from posttrain.core import limits


class RLStepSettings(Settings):
    out: str | None = Field(default=None, min_length=1)
    """The run folder. The same command on the same folder resumes. Required, except with --dry-run."""
    steps: int = Field(default=100, ge=1, le=limits.MAX_STEPS)
    """Rounds of sampling and learning. A larger number continues a finished run."""
    prompts_per_step: int = Field(default=8, ge=1, le=limits.MAX_BATCH)
    """Problems drawn for each step. A step has at most 1,000,000 responses in all."""
    group_size: int = Field(default=8, le=limits.MAX_GROUP_SIZE)
    """Responses to each problem, which are ranked against each other. From 2 to 4,096."""
    dry_run: bool = False
    """Try one short step, report on the task and on the run's time and memory, and write nothing."""


class ObjectiveSettings(Settings):
    objective: Literal["tbpo", "grpo", "dr-grpo", "dapo", "gspo", "cispo"] = "grpo"
    """The loss."""
    align: Literal["exact", "off"] = "exact"
    """`exact`: the learner computes the sampler's bits. `off`: it runs in fp32 on quantized rollouts."""
    correction: Literal["auto", "none", "truncated", "masked", "sequence"] = "auto"
    """The importance weight when not aligned. `auto` is `sequence` for tbpo, else `truncated`."""
    updates_per_rollout: int = Field(default=1, ge=1, le=limits.MAX_BATCH)
    """Split a step's samples into this many minibatches, each with an optimiser step."""
    band: Literal["scaled", "published"] = "scaled"
    """TBPO's band: widened for short responses and for rounding noise, or as in the paper."""
    clip_low: float | None = Field(default=None, gt=0, lt=1)
    """Replaces the objective's own lower clip, for grpo, dr-grpo, dapo and gspo."""
    clip_high: float | None = Field(default=None, gt=0, le=limits.MAX_CLIP)
    """Replaces their upper clip."""
    dual_clip: float | None = Field(default=None, gt=1, le=limits.MAX_CLIP)
    """Also caps their ratio where the advantage is negative; 3 is usual."""
    kl: float = Field(default=0.0, ge=0, le=limits.MAX_KL_WEIGHT)
    """The weight of a KL penalty to the starting model."""
    mask_cut_off: bool = False
    """Do not train on responses that reached --max-new-tokens."""
    redraws: int | None = Field(default=None, ge=0, le=limits.MAX_REDRAWS)
    """Rounds of new problems to replace groups with equal rewards. Default: 3 for dapo, else 0."""
    length_penalty: float | None = Field(default=None, ge=0, le=1)
    """Reward falls by up to 1 over this last share of the length limit. Default: 0.2 for dapo, else 0."""


class SpeedSettings(Settings):
    keep_activations: bool | None = None
    """Keep the sampler's activations, to skip a forward pass. Default: on, except with LoRA."""
    micro_batch_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_PASS_TOKENS)
    """Tokens in one backward pass. Default: 1,024 (16,384 on a GPU), or fewer if memory is short."""
    backward: Literal["integer", "fp32"] = "integer"
    """The arithmetic of the backward pass of a low-bit learner."""


class RLSettings(
    SpeedSettings, TrainingSettings, ObjectiveSettings, RLStepSettings, TaskSettings, DataSettings
):
    @model_validator(mode="after")
    def _consistent(self) -> Self:
        samples = self.prompts_per_step * self.group_size
        own_clip = (self.clip_low, self.clip_high, self.dual_clip) != (None, None, None)
        faults = []
        if self.out is None and not self.dry_run:
            faults.append("--out is required. It names the run folder.")
        if self.group_size < 2:
            faults.append(
                "--group-size must be 2 or more: a response is judged against the rest of its group."
            )
        elif self.updates_per_rollout > samples:
            faults.append(f"--updates-per-rollout cannot exceed a step's {samples} samples.")
        if samples > limits.MAX_BATCH:
            faults.append(
                f"--prompts-per-step times --group-size is {samples:,} responses a step, and the limit is "
                f"{limits.MAX_BATCH:,}."
            )
        if self.eval_every and self.steps // self.eval_every > limits.MAX_EVALUATIONS:
            faults.append(
                f"A run has at most {limits.MAX_EVALUATIONS:,} evaluations. "
                "Raise --eval-every, or lower --steps."
            )
        if self.temperature == 0 or self.top_k == 1:
            faults.append(
                "Raise --temperature above 0 and --top-k above 1, or a group's responses are all one."
            )
        if (self.eval_every or self.eval_limit) and not self.eval_data:
            faults.append("--eval-every and --eval-limit need --eval-data.")
        if self.lora_alpha and not self.lora_rank:
            faults.append("--lora-alpha needs --lora-rank.")
        if own_clip and self.objective in ("tbpo", "cispo"):
            faults.append("--clip-low, --clip-high and --dual-clip are for grpo, dr-grpo, dapo and gspo.")
        if self.band != "scaled" and self.objective != "tbpo":
            faults.append("--band is for --objective tbpo.")
        if faults:
            raise ValueError("\n".join(faults))
        return self


class SFTStepSettings(Settings):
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
    BenchmarkSettings, VisionSettings, TrainingSettings, SFTStepSettings, DataSettings, ModelSettings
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
