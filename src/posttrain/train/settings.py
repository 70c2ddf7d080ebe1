"""The settings that trainers share, and those of `rl`. Each class's `help_group` is a heading in `--help`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from posttrain.config.base import Settings, flag, require
from posttrain.config.common import DataSettings, ModelSettings, Quant
from posttrain.config.task import RewardSettings, TaskSettings
from posttrain.core import limits
from posttrain.core.errors import UserError
from posttrain.train.objectives import OBJECTIVES

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVES)]

_FINAL_LR_SHARE = 0.1

OnStep = Callable[[dict[str, Any]], object]
"""Is given a copy of a step's line of metrics.jsonl, and returns True to stop the run."""


class RunSettings(Settings):
    help_group = "The run folder"

    out: str | None = Field(default=None, min_length=1)
    """The run folder. The same command on the same folder resumes. Required, except with --dry-run."""
    dry_run: bool = False
    """Try one short step, report on the data and on the run's time and memory, and write nothing."""
    checkpoint_every: int | None = Field(default=None, ge=1, le=10**12)
    """Steps between checkpoints. Default: every ten minutes, and always at the end."""
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to tensorboard (in the run folder) or wandb."""

    # `on_step` is a keyword in Python alone. As a field it would be a flag, and be stored with the run.
    _on_step: OnStep | None = PrivateAttr(default=None)

    def __init__(self, /, *, on_step: OnStep | None = None, **given: Any) -> None:
        if on_step is not None and not callable(on_step):
            raise UserError(f"on_step must be a function of a step's metrics, not {on_step!r:.60}.")
        super().__init__(**given)
        self._on_step = on_step

    if TYPE_CHECKING:
        on_step: OnStep | None = None
    else:
        on_step = property(lambda self: self._on_step)


class RowSettings(Settings):
    help_group = "Reading the data"

    shuffle: bool = True
    """Draw the rows in a random order, new for each pass over the data."""
    limit: int | None = Field(default=None, ge=1, le=10**12)
    """Train on only the first this many rows."""
    check_rows: int | None = Field(default=None, ge=1, le=10**12)
    """Rows to tokenize and check before the first step. The rest wait until drawn. Default: 10,000."""


class HeldOutSettings(Settings):
    help_group = "Measuring progress"

    eval_data: str | None = Field(default=None, min_length=1)
    """Held-out rows, evaluated before and after training."""
    eval_split: float | None = Field(default=None, gt=0, lt=1)
    """Hold out this share of --data, such as 0.05, in place of --eval-data."""
    eval_every: int | None = Field(default=None, ge=1, le=10**12)
    """Also evaluate every this many steps."""
    eval_limit: int | None = Field(default=None, ge=1, le=10**12)
    """Use only the first this many held-out rows. With --eval-split, hold out only this many."""
    keep_best: bool = False
    """Keep the model with the best held-out reward, else accuracy, else loss, in the run's best/."""
    patience: int | None = Field(default=None, ge=1, le=10**12)
    """Stop after this many evaluations in a row with no improvement. Needs --eval-every."""

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.eval_data or self.eval_split)


class OptimiserSettings(Settings):
    help_group = "The optimiser"

    lr: float | None = Field(default=None, gt=0, le=1)
    """The learning rate. Default: 0.0001 times the size of a typical weight, or 3e-5 with LoRA. For
    builtin:arithmetic it is 1e-5, or 1e-4 with LoRA."""
    warmup_steps: int = Field(default=0, ge=0, le=10**9)
    """Steps over which the learning rate rises to its full value."""
    schedule: Literal["cosine", "linear", "constant"] = "constant"
    """How the learning rate falls, to a tenth, after the warm-up."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon takes the decoder's matrices, and leaves the rest to AdamW."""
    optimizer_state: Literal["bf16", "fp32"] = "bf16"
    """AdamW's moments. In bf16 they take half the memory, and are rounded stochastically."""
    weight_decay: float = Field(default=0.0, ge=0, le=1000)
    """Decoupled, on matrices only."""
    max_grad_norm: float = Field(default=1.0, ge=0, le=1e30)
    """Clip the gradient to this norm; 0 never clips."""
    lora_rank: int | None = Field(default=None, ge=0, le=65536)
    """Train adapters of this rank instead of every weight. 0 is off."""
    lora_alpha: float | None = Field(default=None, gt=0, le=1e6)
    """Adapters are scaled by this over their rank. Default: twice the rank."""
    lora_base: Literal["merged", "packed"] = "merged"
    """`merged` quantizes each matrix with its adapter added. `packed` holds only the low-bit base, in far
    less memory, and adds the adapter to its output."""

    @field_validator("lora_rank")
    @classmethod
    def _zero_is_off(cls, rank: int | None) -> int | None:
        return rank or None

    @property
    def moment_bytes(self) -> int:
        return 4 if self.optimizer_state == "bf16" else 8

    def learning_rate(self, step: int, steps: int) -> float:
        peak, warmup = self.lr or 0, max(1, self.warmup_steps or 0)
        if step <= warmup or self.schedule == "constant":
            return peak * min(1, step / warmup)
        done = (step - warmup) / (steps - warmup)
        left = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        return peak * (_FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * left)


class MemorySettings(Settings):
    help_group = "Speed and memory"

    micro_batch_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_PASS_TOKENS)
    """Tokens in one backward pass. Default: 1,024 (16,384 on a GPU), or fewer if memory is short."""
    shard: bool = False
    """With several processes, each holds only its share of the master weights and gradients."""


class CalibrationSettings(Settings):
    help_group = "The model"

    calibration_tokens: int | None = Field(default=None, ge=0, le=10**7)
    """At 4 bits, the tokens of text on which the rounding is calibrated. 0 keeps plain rounding, or the
    model's own calibration. Default: 16,384, or 0 for a model that has one."""


class TrainerSettings(
    CalibrationSettings,
    MemorySettings,
    OptimiserSettings,
    HeldOutSettings,
    RowSettings,
    RunSettings,
    DataSettings,
    ModelSettings,
):
    help_group = "How long to train"

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of the data, every sample, and any new weights."""

    @property
    def may_pack_its_base(self) -> bool:
        wants_masters = self.shard or getattr(self, "align", "exact") != "exact"
        is_unquantized = self.quant == "none" and "quant" in self.model_fields_set
        return bool(self.lora_rank) and not (wants_masters or is_unquantized)

    @model_validator(mode="after")
    def _shared_rules(self) -> Self:
        require(
            {
                "--out is required. It names the run folder.": self.out or self.dry_run,
                "--lora-alpha needs --lora-rank.": self.lora_rank or not self.lora_alpha,
                "--lora-base packed needs --lora-rank.": self.lora_base == "merged" or self.lora_rank,
                "--lora-base packed has no masters for --shard to divide.": (
                    self.lora_base == "merged" or not self.shard
                ),
                "--lora-base packed saves memory only at a low-bit --quant, such as w4a8.": (
                    self.lora_base == "merged" or self.quant != "none"
                ),
                "--calibration-tokens is for --quant w4a8 or w4a16.": (
                    self.quant.startswith("w4") or not self.calibration_tokens
                ),
                "Give --eval-data or --eval-split, not both.": not (self.eval_data and self.eval_split),
                "--patience counts evaluations, so it needs --eval-every.": (
                    self.eval_every or not self.patience
                ),
            }
        )
        return self


class RLSizeSettings(Settings):
    help_group = "How long to train"

    steps: int = Field(default=100, ge=1, le=limits.MAX_STEPS)
    """Rounds of sampling and learning. A larger number continues a finished run."""
    prompts_per_step: int = Field(default=8, ge=1, le=limits.MAX_BATCH)
    """Problems drawn for each step. A step has at most 1,000,000 responses in all."""
    group_size: int = Field(default=8, le=limits.MAX_GROUP_SIZE)
    """Responses to each problem, which are ranked against each other. At least 2."""
    rest_epochs: int = Field(default=0, ge=0, le=limits.MAX_REST_EPOCHS)
    """A problem whose rewards were all equal sits out an epoch, and twice as many each time that recurs, up
    to this many."""


class ObjectiveSettings(Settings):
    help_group = "The objective"

    objective: ObjectiveName = "grpo"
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
    teacher: str | None = Field(default=None, min_length=1)
    """A model with the same tokenizer. A token's advantage gains its log-probability less the policy's."""
    teacher_weight: float = Field(default=0.1, gt=0, le=limits.MAX_KL_WEIGHT)
    """Multiplies the teacher's part of the advantage."""
    teacher_quant: Quant = "w8a16"
    """The scheme at which the teacher is held."""
    mask_cut_off: bool = False
    """Do not train on responses that reached --max-new-tokens."""
    redraws: int | None = Field(default=None, ge=0, le=limits.MAX_REDRAWS)
    """Rounds of new problems to replace groups with equal rewards. Default: 3 for dapo, else 0."""
    length_penalty: float | None = Field(default=None, ge=0, le=1)
    """Reward falls by up to 1 over this last share of the length limit. Default: 0.2 for dapo, else 0."""

    @model_validator(mode="after")
    def _flags_suit_the_objective(self) -> Self:
        for name in (name for each in OBJECTIVES.values() for name in each.clip.flags):
            is_changed = getattr(self, name) != type(self).model_fields[name].default
            if is_changed and name not in OBJECTIVES[self.objective].clip.flags:
                takers = ", ".join(key for key, each in OBJECTIVES.items() if name in each.clip.flags)
                raise ValueError(f"{flag(name)} is for --objective {takers}.")
        return self


class RLSpeedSettings(Settings):
    help_group = "Speed and memory"

    keep_activations: bool | None = None
    """Keep the sampler's activations, to skip a forward pass. Default: on, except with LoRA."""
    backward: Literal["integer", "fp32", "sampled"] | None = None
    """The arithmetic of a low-bit learner's backward pass. `sampled` is `integer` on a random share of the
    tokens and the vocabulary, which is faster and has no bias. Default: `sampled`, or `integer` on a GPU."""


class RLSettings(RLSpeedSettings, ObjectiveSettings, RLSizeSettings, TrainerSettings, TaskSettings):
    @property
    def has_low_bit_learner(self) -> bool:
        return self.quant != "none" and self.align == "exact"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        samples, most = self.prompts_per_step * self.group_size, limits.MAX_EVALUATIONS
        require(
            {
                "--align off needs the fp32 masters, which --lora-base packed does not hold.": (
                    self.align == "exact" or self.lora_base == "merged"
                ),
                "--backward sampled is for a low-bit learner, so not for --quant none or --align off.": (
                    self.backward != "sampled" or self.has_low_bit_learner
                ),
                "--teacher-weight and --teacher-quant need --teacher.": (
                    self.teacher or (self.teacher_weight, self.teacher_quant) == (0.1, "w8a16")
                ),
                "--group-size must be 2 or more: a response is judged against the rest of its group.": (
                    self.group_size >= 2
                ),
                f"--updates-per-rollout cannot exceed a step's {samples} samples.": (
                    self.group_size < 2 or self.updates_per_rollout <= samples
                ),
                f"--prompts-per-step times --group-size is {samples:,} responses a step, and the limit is "
                f"{limits.MAX_BATCH:,}.": samples <= limits.MAX_BATCH,
                f"A run has at most {most:,} evaluations. Raise --eval-every, or lower --steps.": (
                    not self.eval_every or self.steps // self.eval_every <= most
                ),
                "Raise --temperature above 0 and --top-k above 1, or a group's responses are all one.": (
                    self.temperature > 0 and self.top_k != 1
                ),
                "--eval-every, --eval-limit, --keep-best and --patience need --eval-data or --eval-split.": (
                    self.has_held_out_rows or not (self.eval_every or self.eval_limit or self.keep_best)
                ),
            }
        )
        return self


class BatchSettings(Settings):
    help_group = "How long to train"

    steps: int | None = Field(default=None, ge=1, le=limits.MAX_STEPS)
    """Optimiser steps. A larger number continues a finished run."""
    epochs: float | None = Field(default=None, gt=0, le=limits.MAX_EPOCHS)
    """Passes over the data, in place of --steps. Default: 1."""
    batch_size: int = Field(default=8, ge=1, le=limits.MAX_BATCH)
    """Examples in each step."""
    max_tokens: int = Field(default=2048, ge=2, le=limits.MAX_EXAMPLE_TOKENS)
    """Longer examples are cut here, or at the model's context, and counted in a warning."""


class BenchmarkSettings(RewardSettings):
    help_group = "Measuring progress"

    benchmark: tuple[str, ...] = ()
    """Problems, answered greedily at each evaluation. They need gold answers, unless there is a --reward."""
    reward: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    """FILE.py:FUNCTION or a reward model's id, to score the responses to each --benchmark."""
    max_new_tokens: int = Field(default=256, ge=1, le=limits.MAX_PASS_TOKENS)
    """The most tokens in a response to a --benchmark."""
    eval_before: bool = True
    """Evaluate before the first step."""
    eval_points: int | None = Field(default=None, ge=2, le=limits.MAX_EVAL_POINTS)
    """Also evaluate at this many token counts, evenly spaced in their logarithm."""


class OfflineSettings(BenchmarkSettings, BatchSettings, TrainerSettings):
    """The settings of every trainer that learns from given rows."""

    help_group = "The optimiser"
    rivals = frozenset({"steps", "epochs"})

    quant: Quant = "none"
    """Train through this quantization, for a model that will be run with it. `none` is fp32."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: 5e-5, or 5e-4 with LoRA."""
    warmup_steps: int | None = Field(default=None, ge=0, le=limits.MAX_STEPS)  # type: ignore[assignment]
    """Steps over which the learning rate rises to its peak. Default: a twentieth of the run."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls, to a tenth, after the warm-up."""
    gradient_checkpointing: bool | None = None
    """Compute each layer again in place of keeping its activations. Default: only if memory is short."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        evaluates = self.eval_every or self.eval_points or self.eval_limit or self.keep_best
        require(
            {
                "Give --steps or --epochs, not both.": not (self.steps and self.epochs),
                "--eval-every, --eval-points, --eval-limit, --keep-best and --patience need --eval-data, "
                "--eval-split or --benchmark.": self.has_held_out_rows or self.benchmark or not evaluates,
                "--reward scores the responses to a --benchmark, so it needs one. To train on a reward, use "
                "`posttrain rl`.": self.benchmark or not self.reward,
            }
        )
        return self
