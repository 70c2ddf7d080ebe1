"""Settings that several commands share."""

import json
from datetime import date
from typing import Any, Literal

from pydantic import Field, field_validator

from posttrain.config.base import Settings

Quant = Literal["w8a16", "w4a16", "w8a8", "w4a8", "fp8", "none"]


class DeviceSettings(Settings):
    help_group = "Speed and memory"

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is an NVIDIA GPU if there is one, else the CPU."""


class CodeSettings(Settings):
    help_group = "The model"

    trust_remote_code: bool = False
    """Run the Python that a model ships with. It can do all that you can, so read it first."""


class ModelSettings(CodeSettings, DeviceSettings):
    help_group = "The model"

    model: str = Field(min_length=1)
    """A Hugging Face Hub id, a model's folder, or a run folder."""
    quant: Quant = "w8a16"
    """Bits of the weights and of the activations; `none` is fp32, and `fp8` needs a recent GPU."""
    split_images: bool | None = None
    """Cut each image into tiles, at many times the tokens. Default: off, or as the run was trained."""
    memory_gb: float | None = Field(default=None, gt=0, le=1e6)
    """The memory to stay within, which on a GPU is the card's. Default: nine tenths of what is free."""


class EncodingSettings(Settings):
    help_group = "Reading the data"

    encoding: str | None = Field(default=None, min_length=1)
    """The encoding of text files, such as cp1250 or shift_jis, where it cannot be told from their bytes."""


class PromptingSettings(Settings):
    help_group = "The prompt"

    template: Literal["auto", "chat", "plain"] = "auto"
    """`auto` is the tokenizer's chat template if it has one, else plain text."""
    system: str | None = None
    """A system turn for the rows that have none."""
    template_kwargs: str | None = None
    """A JSON object for the chat template, such as '{"enable_thinking": false}'. A row's own keys win."""
    template_date: str | None = None
    """The day that a chat template is told it is, as YYYY-MM-DD. Default: the day that the run began."""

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


class ReadingSettings(PromptingSettings, EncodingSettings):
    help_group = "Reading the data"

    column: tuple[str, ...] = ()
    """Where a role is under another name, as in `prompt=task` or `answer=gold`."""
    prompt_format: str | None = None
    """Builds each prompt from columns, as in 'Question: {question}\\nAnswer:'."""
    image_folder: str | None = Field(default=None, min_length=1)
    """Where to look for images first, before the folder of the file that names them."""


class DataSettings(ReadingSettings):
    data: str = Field(min_length=1)
    """A file, a folder, a Hub data set, builtin:arithmetic, or gym:TASK."""
