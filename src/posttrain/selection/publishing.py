"""What is left of a score once length is accounted for.

Joins the metrics' logs into scores.jsonl, and sums them up.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from posttrain.core.text import counted
from posttrain.data import Conversation, Rejected
from posttrain.data.rejected import report
from posttrain.runs.output import StepLog
from posttrain.selection.rows import fingerprint
from posttrain.selection.store import FIELDS, GIVEN_BY, SCORES, SPECTRAL, ScoreFolder, part_of

logger = logging.getLogger(__name__)


_ROWS_PER_TERM = 4


def residuals(scores: ArrayLike, prompt_tokens: ArrayLike, response_tokens: ArrayLike) -> NDArray[np.float64]:
    """log(score), less its least-squares fit to the log of each length and the square of the response's.

    NaN where a score is missing, and everywhere if the rows are too few to fit.
    """
    values, prompt, response = (
        np.asarray(each, dtype=float) for each in (scores, prompt_tokens, response_tokens)
    )
    known, result = values > 0, np.full(len(values), np.nan)
    lengths = np.log(response[known])
    terms = np.column_stack([np.ones_like(lengths), lengths, lengths**2, np.log(prompt[known])])
    if len(terms) >= _ROWS_PER_TERM * terms.shape[1]:
        logs = np.log(values[known])
        result[known] = logs - terms @ np.linalg.lstsq(terms, logs)[0]
    return result


_ALWAYS = ("prompt_tokens", "response_tokens", "cut_tokens", "loss", *SPECTRAL)
_ONLY_IN_LOGS = ("layers", "reply", "failure")


@dataclass(frozen=True)
class ScoreResult:
    out: str
    rows: int
    scored: int
    rejected: int
    cut: int
    """Rows that were longer than --max-tokens."""
    means: dict[str, float]
    missing: dict[str, int]
    """For each metric, the scored rows that it gave no value."""

    def __str__(self) -> str:
        lines = [f"Scored {self.scored:,} of {counted(self.rows, 'row')}; --max-tokens cut {self.cut:,}."]
        lines += [f"  {name:<24}mean {mean:.4g}" for name, mean in self.means.items()]
        lines += [
            f"No {metric} value for {counted(count, 'row')}."
            for metric, count in self.missing.items()
            if count
        ]
        return "\n".join(
            [*lines, f"The scores are in {self.out}/{SCORES}. `posttrain select` chooses by them."]
        )


def publish(
    folder: ScoreFolder,
    source: str,
    metrics: Sequence[str],
    prepared: Iterable[tuple[Conversation | Rejected, Mapping[str, Any]]],
) -> ScoreResult:
    """Streams: only a few numbers for each row are held, to fit the residuals."""
    parts = {metric: iter(part_of(folder.path, metric)) for metric in metrics}
    blank = dict.fromkeys([*_ALWAYS, *(GIVEN_BY[metric] for metric in metrics)])
    rejected, failures = list[Rejected](), Counter[str]()

    def joined(row: Conversation | Rejected, facts: Mapping[str, Any]) -> dict[str, Any]:
        line = {"row": row.row} | blank | dict(facts)
        for metric, part in parts.items():
            values = next(part, {})
            failures.update([f"{metric}: {values['failure']}"] if "failure" in values else [])
            line |= {name: value for name, value in values.items() if name not in _ONLY_IN_LOGS}
        if "rejected" in facts:
            rejected.append(Rejected(row.row, row.where, facts["rejected"]))
        return line | {"digest": fingerprint(row)}

    draft = StepLog(folder.path / ".joined.jsonl", key="row")
    try:
        folder.write_rows(draft.path.name, (joined(*each) for each in prepared))
        names = [*_ALWAYS[:3], "reward_cut_tokens", *FIELDS]
        table = np.fromiter((tuple(map(line.get, names)) for line in draft), dtype=(float, len(names)))
        columns = dict(zip(names, table.T, strict=True))
        lengths = columns["prompt_tokens"], columns["response_tokens"]
        left = {
            f"{name}_residual": residuals(columns[name], *lengths)
            for name in SPECTRAL
            if "spectrum" in metrics
        }
        folder.write_rows(
            SCORES, (line | {name: each[at] for name, each in left.items()} for at, line in enumerate(draft))
        )
    finally:
        draft.path.unlink(missing_ok=True)
    if "spectrum" in metrics:
        folder.write_layers()
    folder.note_rejected(rejected)

    scored = len(table) - len(rejected)
    report(source, scored, rejected)
    for failure, count in failures.most_common(5):
        logger.warning("%s got no value for %s.", counted(count, "row"), failure)
    for name, reader in (
        ("cut_tokens", "--max-tokens or the model's context"),
        ("reward_cut_tokens", "the reward model's limit"),
    ):
        if count := int((columns[name] > 0).sum()):
            logger.warning(
                "Cut %s at %s. `%s` in %s says by how much.", counted(count, "row"), reader, name, SCORES
            )
    known = {name: columns[name][~np.isnan(columns[name])] for name in ("response_tokens", *FIELDS)}
    return ScoreResult(
        out=str(folder.path),
        rows=len(table),
        scored=scored,
        rejected=len(rejected),
        cut=int((columns["cut_tokens"] > 0).sum()),
        means={name: math.fsum(values) / len(values) for name, values in known.items() if len(values)},
        missing={metric: scored - len(known[GIVEN_BY[metric]]) for metric in metrics},
    )
