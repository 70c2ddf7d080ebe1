"""The settings of `rl` and `eval`. Nothing here imports torch, so `--help` and typos are answered at once."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from posttrain.core.settings import Settings

Quant = Literal["w8a16", "w4a16", "w8a8", "w4a8", "none"]


class ModelSettings(Settings):
    model: str = Field(min_length=1)
    """A Hugging Face Hub id, a model's folder, or a run folder."""
    quant: Quant = "w8a16"
    """Bits of the weights and of the activations; `none` is fp32."""
    memory_gb: float | None = Field(default=None, gt=0)
    """The memory to stay within. Default: nine tenths of what is free."""


class DataSettings(Settings):
    data: str = Field(min_length=1)
    """A file, a folder, a Hub data set, or builtin:arithmetic."""
    column: tuple[str, ...] = ()
    """Where a role is under another name, as in `prompt=task` or `answer=gold`."""
    template: Literal["auto", "chat", "plain"] = "auto"
    """`auto` is the tokenizer's chat template if it has one, else plain text."""
    prompt_format: str | None = None
    """Builds each prompt from columns, as in 'Question: {question}\\nAnswer:'."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Leave out the rows whose prompts are longer, and say how many."""
    reward: str | None = Field(default=None, min_length=1)
    """FILE.py:FUNCTION, written for TRL or for verl. Default: 1 for a correct answer, else 0."""


class SamplingSettings(Settings):
    max_new_tokens: int = Field(default=256, ge=1)
    """The most tokens in a response."""
    temperature: float = Field(default=0.8, ge=0)
    """Divides the logits, in the sampler and the learner alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(default=None, ge=1)
    """Draw from this many of the likeliest tokens."""
    stop: tuple[str, ...] = ()
    """Text that ends a response. A typed \\n is a line break."""
    ignore_eos: bool = False
    """Carry on past the model's end tokens."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of the data and every sample."""

    @field_validator("stop")
    @classmethod
    def _typed_line_breaks(cls, stops: tuple[str, ...]) -> tuple[str, ...]:
        if not all(stops):
            raise ValueError("a stop string cannot be empty. For a line break, type '\\n'")
        return tuple(stop.replace("\\n", "\n") for stop in stops)

    @field_validator("temperature")
    @classmethod
    def _usable_temperature(cls, temperature: float) -> float:
        if 0 < temperature < 1e-3:
            raise ValueError("should be 0.001 or more, or 0 for the likeliest token")
        return temperature


class TaskSettings(SamplingSettings, DataSettings, ModelSettings):
    """What `rl` and `eval` share."""


class EvalSettings(TaskSettings):
    temperature: float = Field(default=0.0, ge=0)
    """0 takes the likeliest token. With several --samples, the default is 0.8."""
    samples: int = Field(default=1, ge=1)
    """Responses to each problem. More than one also gives pass@k."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first this many problems."""
    responses: str | None = Field(default=None, min_length=1)
    """A new JSONL file to write every response to, with its grade."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0 and "temperature" in self.model_fields_set:
            raise ValueError("At --temperature 0 all --samples would be the same. Raise it, or take one.")
        return self


class RunSettings(Settings):
    out: str | None = Field(default=None, min_length=1)
    """The run folder. The same command on the same folder resumes. Required, except with --dry-run."""
    steps: int = Field(default=100, ge=1)
    """Rounds of sampling and learning. A larger number continues a finished run."""
    prompts_per_step: int = Field(default=8, ge=1)
    """Problems drawn for each step."""
    group_size: int = 8
    """Responses to each problem, which are ranked against each other."""
    shuffle: bool = True
    """Draw the problems in a random order, new for each pass over the data."""
    eval_data: str | None = Field(default=None, min_length=1)
    """Held-out problems, answered greedily before and after training."""
    eval_every: int | None = Field(default=None, ge=1)
    """Also evaluate every this many steps."""
    eval_limit: int | None = Field(default=None, ge=1)
    """Use only the first this many held-out problems."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. Default: every ten minutes, and always at the end."""
    dry_run: bool = False
    """Try one short step, report on the task and on the run's time and memory, and write nothing."""


class ObjectiveSettings(Settings):
    objective: Literal["tbpo", "grpo", "dr-grpo", "dapo", "gspo", "cispo"] = "tbpo"
    """The loss."""
    align: Literal["exact", "off"] = "exact"
    """`exact`: the learner computes the sampler's bits. `off`: it runs in fp32 on quantized rollouts."""
    correction: Literal["auto", "none", "truncated", "masked", "sequence"] = "auto"
    """The importance weight when not aligned. `auto` is `sequence` for tbpo, else `truncated`."""
    updates_per_rollout: int = Field(default=1, ge=1)
    """Split a step's samples into this many minibatches, each with an optimiser step."""
    band: Literal["scaled", "published"] = "scaled"
    """TBPO's band: widened for short responses and for rounding noise, or as in the paper."""
    clip_low: float | None = Field(default=None, gt=0, lt=1)
    """Replaces the objective's own lower clip, for grpo, dr-grpo, dapo and gspo."""
    clip_high: float | None = Field(default=None, gt=0)
    """Replaces their upper clip."""
    dual_clip: float | None = Field(default=None, gt=1)
    """Also caps their ratio where the advantage is negative; 3 is usual."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of a KL penalty to the starting model."""
    mask_cut_off: bool = False
    """Do not train on responses that reached --max-new-tokens."""
    redraws: int | None = Field(default=None, ge=0)
    """Rounds of new problems to replace groups with equal rewards. Default: 3 for dapo, else 0."""
    length_penalty: float | None = Field(default=None, ge=0, le=1)
    """Reward falls by up to 1 over this last share of the length limit. Default: 0.2 for dapo, else 0."""


class OptimiserSettings(Settings):
    lr: float | None = Field(default=None, gt=0, le=1)
    """The learning rate. Default: 3e-6, or 1e-5 for builtin:arithmetic; ten times that with LoRA."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to its full value."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon takes the decoder's matrices, and leaves the rest to AdamW."""
    optimizer_state: Literal["bf16", "fp32"] = "bf16"
    """AdamW's moments. In bf16 they take half the memory, and are rounded stochastically."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled, on matrices only."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip the gradient to this norm; 0 never clips."""
    lora_rank: int | None = Field(default=None, ge=0)
    """Train adapters of this rank instead of every weight. 0 is off."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """Adapters are scaled by this over their rank. Default: twice the rank."""

    @field_validator("lora_rank")
    @classmethod
    def _zero_is_off(cls, rank: int | None) -> int | None:
        return rank or None


class SpeedSettings(Settings):
    keep_activations: bool | None = None
    """Keep the sampler's activations, to skip a forward pass. Default: on, except with LoRA."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one backward pass. Default: 1,024, or fewer if memory is short."""
    backward: Literal["integer", "fp32"] = "integer"
    """The arithmetic of the backward pass of a low-bit learner."""


class RLSettings(SpeedSettings, OptimiserSettings, ObjectiveSettings, RunSettings, TaskSettings):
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
