"""The settings of `export`, and the scheme that they choose."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from posttrain.config.common import CodeSettings, Quant
from posttrain.core.errors import UserError
from posttrain.exporting.card import History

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


_WEIGHTS_ALONE = {"w8a8": "w8a16", "w4a8": "w4a16"}


@dataclass(frozen=True)
class ExportPlan:
    quant: str
    notes: list[str]
    """How the export differs from the policy that was trained."""

    @classmethod
    def of(cls, settings: ExportSettings, history: History | None) -> Self:
        trained = history.quant if history else None
        unrounded = settings.weights in ("master", "merged")
        quant = "none" if unrounded else settings.quant or trained or "none"
        _require_fit(settings, quant, trained)
        return cls(quant, [*_weight_notes(quant, trained), *_activation_notes(settings, quant, trained)])


def _require_fit(settings: ExportSettings, quant: str, trained: str | None) -> None:
    if quant == "none" and (settings.format != "hf" or settings.weights == "dequantized"):
        asked = "--weights dequantized" if settings.weights else f"--format {settings.format}"
        if settings.quant:
            cause = "--quant none has none"
        else:
            cause = f"{settings.folder} {'was trained with --quant none' if trained else 'is not a run'}"
        raise UserError(
            f"{asked} holds 8-bit or 4-bit weights, and {cause}. Use --quant w8a16 or --quant w4a16 to round "
            "them now, or --format hf --weights master to keep them in fp32."
        )
    if quant == "fp8" and settings.format != "hf":
        raise UserError(
            f"--format {settings.format} cannot hold fp8 with a scale to every 32 weights. Use --format "
            "hf, or --quant w8a16 to round the master weights to integers."
        )
    if settings.format == "compressed-tensors" and quant in _WEIGHTS_ALONE:
        raise UserError(
            f"--format compressed-tensors cannot hold {quant}: vLLM does not round activations to integers "
            f"in groups of 32. Use --format gguf, which does, or --quant {_WEIGHTS_ALONE[quant]} for the "
            "same weights with 16-bit activations."
        )


def _weight_notes(quant: str, trained: str | None) -> list[str]:
    if trained is None or _WEIGHTS_ALONE.get(quant, quant) == _WEIGHTS_ALONE.get(trained, trained):
        return []
    where = ", on a GPU" * (quant == "fp8")
    return [
        f"The run was trained and evaluated with --quant {trained}, so these are not the weights that its "
        f"results describe. Measure them with `posttrain eval --quant {quant}`{where}."
    ]


def _activation_notes(settings: ExportSettings, quant: str, trained: str | None) -> list[str]:
    rounded_in_training = (trained or quant) in (*_WEIGHTS_ALONE, "fp8")
    if settings.format == "gguf" and not rounded_in_training:
        return [
            f"On a CPU, llama.cpp rounds activations to 8 bits, which --quant {trained or quant} does not."
        ]
    if settings.format != "gguf" and rounded_in_training and quant != "none":
        return [f"--quant {trained or quant} also rounds activations to 8 bits, which this format does not."]
    return []
