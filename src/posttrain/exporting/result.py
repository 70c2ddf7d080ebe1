"""What `posttrain export` reports."""

from dataclasses import dataclass

from posttrain.exporting.settings import Format


@dataclass(frozen=True)
class ExportResult:
    source: str
    out: str
    card: str
    format: Format
    quant: str
    weights: str
    """`master`, `merged` or `dequantized`; `Q8_0` or `Q4_0`; `W8A16` or `W4A16`."""
    notes: list[str]
    """Where the export may behave otherwise than the policy that was trained."""
    bytes: int = 0

    def contents(self) -> str:
        if self.quant == "none":
            return "unrounded fp32 weights" + (
                ", with the LoRA adapters merged in" * (self.weights == "merged")
            )
        form = "dequantized to fp32" if self.format == "hf" else f"as {self.format} {self.weights}"
        return f"the {self.quant} weights, {form}"

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Wrote {self.out} ({self.bytes / 1e6:,.1f} MB). It holds {self.contents()}.",
                f"Its model card is {self.card}",
                *(f"Note: {note}" for note in self.notes),
            ]
        )
