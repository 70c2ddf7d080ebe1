"""Which scheme an export holds, and whether its format can."""

from dataclasses import dataclass
from typing import Self

from posttrain.core.errors import UserError
from posttrain.exporting.history import History
from posttrain.exporting.settings import ExportSettings

_WEIGHTS_ALONE = {"w8a8": "w8a16", "w4a8": "w4a16"}


@dataclass(frozen=True)
class Plan:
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
