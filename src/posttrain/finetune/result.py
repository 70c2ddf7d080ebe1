"""The closing summary of `posttrain sft`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean, median
from typing import TYPE_CHECKING, Self

from pydantic import TypeAdapter

from posttrain.core.text import counted
from posttrain.reinforce.benchmarks import Benchmark

if TYPE_CHECKING:
    from posttrain.training.journal import Journal

_FEW = 5
_SPIKE = 1.5


@dataclass(frozen=True)
class SFTResult:
    out: str
    model: str
    steps: int
    rows: int
    rejected: int
    tokens_seen: int
    seconds: float
    """In steps; loading, evaluating and saving are not counted."""
    first_loss: float | None
    last_loss: float | None
    """Means over the first and the last few steps."""
    grad_norm_median: float | None
    grad_norm_max: float | None
    loss_spikes: int
    """Steps whose loss is over one and a half times the median of the five before."""
    skipped_updates: int
    eval_loss_before: float | None
    eval_loss: float | None
    benchmarks_before: list[Benchmark]
    benchmarks: list[Benchmark]

    @classmethod
    def of(cls, folder: "Journal", rows: int, rejected: int) -> Self:
        logged = folder.metrics()
        lines = [line for line in logged if line["step"]]
        losses, norms = (
            [line[name] for line in lines if line[name] is not None] for name in ("loss", "grad_norm")
        )
        few = min(_FEW, max(1, len(losses) // 2))
        start = {} if logged[0]["step"] else logged[0]
        before, after = (
            TypeAdapter(list[Benchmark]).validate_python(line.get("eval_benchmarks", []))
            for line in (start, logged[-1])
        )
        return cls(
            out=str(folder.path),
            model=str(folder.model_path),
            steps=lines[-1]["step"],
            rows=rows,
            rejected=rejected,
            tokens_seen=lines[-1]["tokens_seen"],
            seconds=sum(line["seconds"] for line in lines),
            first_loss=fmean(losses[:few]) if losses else None,
            last_loss=fmean(losses[-few:]) if losses else None,
            grad_norm_median=median(norms) if norms else None,
            grad_norm_max=max(norms, default=None),
            loss_spikes=loss_spikes(losses),
            skipped_updates=sum(line["skipped_updates"] for line in lines),
            eval_loss_before=start.get("eval_loss"),
            eval_loss=logged[-1].get("eval_loss"),
            benchmarks_before=before,
            benchmarks=after,
        )

    def __str__(self) -> str:
        lines = []
        if self.eval_loss is not None:
            before = "" if self.eval_loss_before is None else f"{self.eval_loss_before:.4f} before, "
            lines.append(f"Held-out loss: {before}{self.eval_loss:.4f} after.")
        lines += [f"Before, {each}" for each in self.benchmarks_before]
        lines += [f"After, {each}" for each in self.benchmarks]
        if self.first_loss is not None and self.last_loss is not None:
            lines.append(
                f"Training loss: {self.first_loss:.4f} at the start, {self.last_loss:.4f} at the end."
            )
        lines.append(
            f"Steps: {self.steps:,} in {timedelta(seconds=round(self.seconds))}, over "
            f"{self.tokens_seen:,} tokens from {counted(self.rows, 'row')}."
        )
        if self.rejected:
            lines.append(f"Rows left out: {self.rejected:,}. {self.out}/rejected.jsonl says why.")
        if self.skipped_updates:
            lines.append(f"Skipped {counted(self.skipped_updates, 'step')}, as the gradient was not finite.")
        return "\n".join([*lines, f"The model is in {self.model}"])


def loss_spikes(losses: Sequence[float]) -> int:
    return sum(losses[at] > _SPIKE * median(losses[at - _FEW : at]) for at in range(_FEW, len(losses)))
