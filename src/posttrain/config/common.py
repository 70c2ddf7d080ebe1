"""Settings that several commands share."""

import json
from datetime import date
from typing import Any, Literal

from pydantic import Field, field_validator

from posttrain.config.base import Settings

Quant = Literal["w8a16", "w4a16", "w8a8", "w4a8", "fp8", "none"]


class DeviceSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is an NVIDIA GPU if there is one, else the CPU."""


class CodeSettings(Settings):
    trust_remote_code: bool = False
    """Run the Python that a model ships with. It can do all that you can, so read it first."""


class ModelSettings(CodeSettings, DeviceSettings):
    model: str = Field(min_length=1)
    """A Hugging Face Hub id, a model's folder, or a run folder."""
    quant: Quant = "w8a16"
    """Bits of the weights and of the activations; `none` is fp32, and `fp8` needs a recent GPU."""
    split_images: bool | None = None
    """Cut each image into tiles, at many times the tokens. Default: off, or as the run was trained."""
    memory_gb: float | None = Field(default=None, gt=0, le=1e6)
    """The memory to stay within, which on a GPU is the card's. Default: nine tenths of what is free."""


class EncodingSettings(Settings):
    encoding: str | None = Field(default=None, min_length=1)
    """The encoding of text files, such as cp1250 or shift_jis, where it cannot be told from their bytes."""


class ReadingSettings(EncodingSettings):
    column: tuple[str, ...] = ()
    """Where a role is under another name, as in `prompt=task` or `answer=gold`."""
    template: Literal["auto", "chat", "plain"] = "auto"
    """`auto` is the tokenizer's chat template if it has one, else plain text."""
    prompt_format: str | None = None
    """Builds each prompt from columns, as in 'Question: {question}\\nAnswer:'."""
    system: str | None = None
    """A system turn for the rows that have none."""
    template_kwargs: str | None = None
    """A JSON object for the chat template, such as '{"enable_thinking": false}'. A row's own keys win."""
    template_date: str | None = None
    """The day that a chat template is told it is, as YYYY-MM-DD. Default: the day that the run began."""
    image_folder: str | None = Field(default=None, min_length=1)
    """Where to look for images first, before the folder of the file that names them."""

    @field_validator("template_kwargs", mode="before")
    @classmethod
    def _json_object(cls, given: Any) -> str | None:
        """It is kept as text because TOML, in which a run's settings are stored, has no null."""
        try:
            value = json.loads(given) if isinstance(given, str) else given
            if value is None or isinstance(value, dict):
                return None if value is None else json.dumps(value, sort_keys=True, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError):
            pass
        raise ValueError("""should be a JSON object, such as '{"enable_thinking": false}'""")

    @field_validator("template_date", mode="before")
    @classmethod
    def _iso_date(cls, given: Any) -> str | None:
        return None if given is None else date.fromisoformat(str(given)).isoformat()


class DataSettings(ReadingSettings):
    data: str = Field(min_length=1)
    """A file, a folder, a Hub data set, or builtin:arithmetic."""


class OptimiserSettings(Settings):
    lr: float | None = Field(default=None, gt=0, le=1)
    """The learning rate. Default: 3e-6, or 1e-5 for builtin:arithmetic; ten times that with LoRA."""
    warmup_steps: int = Field(default=0, ge=0, le=10**9)
    """Steps over which the learning rate rises to its full value."""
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

    @field_validator("lora_rank")
    @classmethod
    def _zero_is_off(cls, rank: int | None) -> int | None:
        return rank or None


class RunSettings(Settings):
    eval_data: str | None = Field(default=None, min_length=1)
    """Held-out rows, evaluated before and after training."""
    eval_every: int | None = Field(default=None, ge=1, le=10**12)
    """Also evaluate every this many steps."""
    eval_limit: int | None = Field(default=None, ge=1, le=10**12)
    """Use only the first this many held-out rows."""
    checkpoint_every: int | None = Field(default=None, ge=1, le=10**12)
    """Steps between checkpoints. Default: every ten minutes, and always at the end."""
    shuffle: bool = True
    """Draw the rows in a random order, new for each pass over the data."""
    limit: int | None = Field(default=None, ge=1, le=10**12)
    """Train on only the first this many rows."""
    check_rows: int | None = Field(default=None, ge=1, le=10**12)
    """Rows to tokenize and check before the first step. The rest wait until drawn. Default: 10,000."""
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to tensorboard (in the run folder) or wandb."""
    shard: bool = False
    """With several processes, each holds only its share of the master weights and gradients."""


class TrainingSettings(OptimiserSettings, RunSettings):
    """What `rl` and `sft` share."""
