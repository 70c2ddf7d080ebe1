"""Conversations as transcripts, checked against the model before its weights load."""

import logging
from dataclasses import dataclass
from typing import Self

from posttrain.core import progress
from posttrain.data import Rejected, UnusableRow
from posttrain.data.rejected import report
from posttrain.finetune.inputs import Rows
from posttrain.models import Template, Transcript

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    transcripts: list[Transcript]
    rejected: list[Rejected]
    digest: str

    @classmethod
    def of(cls, rows: Rows, template: Template, max_tokens: int) -> Self:
        transcripts, rejected, cut = [], list(rows.rejected), []
        with progress.task(f"Tokenizing {rows.source}", total=len(rows.conversations)) as task:
            for row in rows.conversations:
                try:
                    transcripts.append(template.transcript(row, max_tokens))
                    cut += [row.where] if transcripts[-1].cut else []
                except UnusableRow as reason:
                    rejected.append(Rejected(row.row, row.where, str(reason)))
                task.advance()
        report(rows.source, len(transcripts), rejected)
        if cut:
            logger.warning(
                "%d of %d rows are over --max-tokens or the model's context, and lose their ends "
                "(first: %s).",
                len(cut),
                len(transcripts),
                cut[0],
            )
        return cls(transcripts, sorted(rejected, key=lambda each: each.row), rows.digest)
