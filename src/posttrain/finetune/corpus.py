"""Conversations as transcripts, checked against the model before its weights load."""

from dataclasses import dataclass
from typing import Self

from posttrain.data import Conversation, Dataset, Rejected, Tokenized
from posttrain.model import Template, Transcript


@dataclass(frozen=True)
class Corpus:
    rows: Tokenized[list[Transcript]]
    """A row is several transcripts if the template rewrites earlier turns."""

    @classmethod
    def of(cls, data: Dataset[Conversation], template: Template, max_tokens: int) -> Self:
        def encode(row: Conversation) -> tuple[list[Transcript], list[str]]:
            transcripts, notes = template.transcripts(row, max_tokens)
            if any(each.cut for each in transcripts):
                notes.append("the text is over --max-tokens or the model's context, and loses its end")
            return transcripts, notes

        return cls(Tokenized(data, encode))

    @property
    def transcripts(self) -> list[Transcript]:
        """Of the rows that were checked at the start, which in held-out data is all of them."""
        return [each for row in self.rows.checked for each in row]

    @property
    def rejected(self) -> list[Rejected]:
        return self.rows.rejected
