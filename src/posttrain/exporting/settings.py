"""The settings of `export`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from posttrain.settings.common import CodeSettings, Quant

Format = Literal["hf", "gguf", "compressed-tensors"]


class ExportSettings(CodeSettings):
    folder: str = Field(min_length=1)
    """A run folder. A model's folder or a Hub id also works."""
    format: Format
    """`hf` is for transformers, `gguf` for llama.cpp, and `compressed-tensors` for vLLM."""
    out: str = Field(min_length=1)
    """A new file for `gguf`; otherwise a new or empty folder."""
    quant: Quant | None = None
    """The scheme to round the weights by. Default: the one that the run was trained through."""
    weights: Literal["dequantized", "master", "merged"] | None = None
    """For `hf`. `dequantized` is the low-bit policy in fp32, and the default if there is one. `master` and
    `merged` both give the unrounded weights, with LoRA adapters merged in."""
    round_embedding: bool = False
    """For `gguf`: store the embedding as Q8_0. The file is smaller, but training did not round it."""

    @model_validator(mode="after")
    def _fits_the_format(self) -> Self:
        if self.weights and self.format != "hf":
            raise ValueError(f"--weights is for --format hf; {self.format} always holds the low-bit weights.")
        if self.round_embedding and self.format != "gguf":
            raise ValueError("--round-embedding is for --format gguf.")
        if self.weights in ("master", "merged") and self.quant not in (None, "none"):
            raise ValueError(f"--weights {self.weights} are unrounded. Leave out --quant, or --weights.")
        return self
