"""`posttrain check` reports what a data set holds, in one streaming pass and with no weights."""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field

from posttrain.config import CodeSettings, ReadingSettings
from posttrain.config.base import command
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.data import Conversation, Conversations, Notes, Reading, Rejected, UnusableRow
from posttrain.data.messages import images_in, is_trained, text_of
from posttrain.data.problems import DecimalCommas
from posttrain.data.rejected import summarise
from posttrain.runs.prompting import as_trained
from posttrain.train.sft import SFTSettings

if TYPE_CHECKING:
    from posttrain.model import Template


_SHOWN_CHARACTERS = 1200
_NEXT_SEQUENCE = "\n\n[The template rewrites earlier turns, so the next one is a sequence of its own.]\n"


class CheckSettings(CodeSettings, ReadingSettings):
    file: str = Field(min_length=1)
    """A file, a folder, a Hub data set, builtin:arithmetic, or gym:TASK."""
    model: str | None = Field(default=None, min_length=1)
    """Count tokens and mark the trained ones as `sft` would for this model. Only its tokenizer is read."""
    max_tokens: int = Field(default=SFTSettings.model_fields["max_tokens"].default, ge=2)
    """With --model, list the rows that would be cut here."""
    eval_data: str | None = Field(default=None, min_length=1)
    """List the rows whose prompts are also in this."""
    show: int = Field(default=0, ge=0)
    """The row to view, from 0; if that is unusable, the next that is not."""


@dataclass(frozen=True)
class Lengths:
    median: float
    p95: float
    longest: int
    total: int

    @classmethod
    def of(cls, values: Sequence[int]) -> Self | None:
        if not values:
            return None
        median, p95 = np.percentile(values, [50, 95]).tolist()
        return cls(median, p95, max(values), sum(values))

    def __str__(self) -> str:
        return (
            f"median {self.median:,.0f}, 95% up to {self.p95:,.0f}, longest {self.longest:,}, in all "
            f"{self.total:,}"
        )


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class CheckResult:
    layout: str
    rows: int
    usable: int
    rejected: list[Rejected]
    digest: str
    unit: str
    """The unit of the lengths: tokens with --model, else characters."""
    prompt_lengths: Lengths | None
    response_lengths: Lengths | None
    multi_turn: int
    with_images: int
    duplicates: int
    """Rows that repeat an earlier one."""
    repeated_prompts: int
    """Rows whose prompt, but not whose response, repeats an earlier one's."""
    overlap: list[int] | None
    """The rows whose prompts are also in --eval-data."""
    cut: list[int] | None
    """With --model, the rows that are longer than --max-tokens."""
    shown_row: int | None
    view: list[Span]

    def __str__(self) -> str:
        facts = {
            "Layout": self.layout,
            "Rows": (
                f"{self.usable:,} usable of {self.rows:,}; {self.multi_turn:,} multi-turn, "
                f"{self.with_images:,} with images"
            ),
            "Left out": summarise(self.rejected),
            f"Prompt {self.unit}": self.prompt_lengths,
            f"Response {self.unit}": self.response_lengths,
            "Duplicates": (
                f"{self.duplicates:,}, and {self.repeated_prompts:,} more with only the prompt repeated"
            ),
            "Also in --eval-data": _some(self.overlap),
            "Over --max-tokens": _some(self.cut),
        }
        lines = [f"{name + ':':<21}{value}" for name, value in facts.items() if value]
        if self.view:
            text = "".join(
                f"⟦{_abridged(span.text)}⟧" if span.trained else _abridged(span.text) for span in self.view
            )
            lines += ["", f"Row {self.shown_row}, with what `sft` would train in ⟦brackets⟧:", text]
        return "\n".join(lines)


@command(CheckSettings, positional="file")
def check(settings: CheckSettings) -> CheckResult:
    """Report a data set's layout, lengths, duplicates and unusable rows."""
    settings = as_trained(settings, settings.model, settings.file, "train")
    reading = Reading.of(vars(settings))
    data = Conversations(settings.file, "train", reading, need_replies=False, or_graded=True)
    held_out, template = None, None
    if settings.eval_data:
        others = Conversations(settings.eval_data, "test", reading, need_replies=False)
        held_out = {_prompt_key(row) for row in others if isinstance(row, Conversation)}
    if settings.model:
        from posttrain.model import ModelSource, Template  # This takes seconds, for transformers.

        tokens = ModelSource(settings.model, trust_remote_code=settings.trust_remote_code).tokenizer
        template = Template.of(tokens, vars(settings), spaced=data.layout.formatted)
    result = _scan(data, template, settings.max_tokens, held_out, settings.show)
    if settings.show >= result.rows:
        raise UserError(f"--show {settings.show}: the rows of {settings.file} are 0 to {result.rows - 1}.")
    return result


def _scan(
    data: Conversations,
    template: "Template | None",
    max_tokens: int,
    held_out: Collection[bytes] | None,
    show: int,
) -> CheckResult:
    """`show` is the row to view, or else the first usable one after it."""
    prompts, responses, counts = array("q"), array("q"), Counter[str]()
    rejected, overlap, cut = list[Rejected](), list[int](), list[int]()
    seen_rows, seen_prompts = set[bytes](), set[bytes]()
    shown_row, view, commas = None, [], DecimalCommas()
    notes = Notes()
    with progress.task("Reading") as task:
        for row in data:
            task.advance()
            if isinstance(row, Rejected):
                rejected.append(row)
                continue
            try:
                measured = _measured(row, template, max_tokens, data.has_replies)
            except UnusableRow as reason:
                rejected.append(Rejected(row.row, row.where, str(reason)))
                continue
            notes.add(row.where, measured.notes, row.unused_columns)
            prompts.append(measured.prompt)
            responses.append(measured.response)
            whole, prompt = row.digest[:12], _prompt_key(row)
            if prompt in seen_prompts:
                counts["duplicates" if whole in seen_rows else "repeated_prompts"] += 1
            if sum(each["role"] == "user" for each in row.messages) > 1:
                counts["multi_turn"] += 1
            if images_in(row.messages):
                counts["with_images"] += 1
            commas.note(row.response, row.where)
            seen_rows.add(whole)
            seen_prompts.add(prompt)
            if held_out and prompt in held_out:
                overlap.append(row.row)
            if measured.is_cut:
                cut.append(row.row)
            if shown_row is None and row.row >= show:
                shown_row, view = row.row, measured.view()
    notes.warn(data.layout.table.source)
    commas.warn()
    return CheckResult(
        layout=data.layout.name,
        rows=task.done,
        usable=len(prompts),
        rejected=rejected,
        digest=data.digest,
        unit="tokens" if template else "characters",
        prompt_lengths=Lengths.of(prompts),
        response_lengths=Lengths.of(responses) if data.has_replies else None,
        overlap=None if held_out is None else overlap,
        cut=cut if template else None,
        shown_row=shown_row,
        view=[Span(*span) for span in view],
        **{name: counts[name] for name in ("multi_turn", "with_images", "duplicates", "repeated_prompts")},
    )


def _prompt_key(row: Conversation) -> bytes:
    """Prompts that differ only in case and spacing get the same key."""
    words = " ".join(row.instruction.casefold().split())
    return sha256(repr([words, *(each.digest for each in images_in(row.messages))]).encode()).digest()[:12]


@dataclass(frozen=True)
class _Measured:
    prompt: int
    response: int
    view: Callable[[], list[tuple[str, bool]]]
    notes: Sequence[str] = ()
    is_cut: bool = False


def _measured(
    row: Conversation, template: "Template | None", max_tokens: int, has_replies: bool
) -> _Measured:
    """Measures a row in characters or, with a `template`, in tokens as `sft` or `rl` would make them."""
    if template is None:
        return _Measured(len(row.instruction), len(row.response), lambda: _turns(row))
    if not has_replies:
        given = row.instruction if row.from_text else row.messages
        prompt = template.prompt(given, row.tools, row.template_kwargs, max_tokens)
        is_cut = prompt.length > max_tokens
        return _Measured(prompt.length, 0, lambda: template.show(prompt.ids), prompt.notes, is_cut)
    transcripts, notes = template.transcripts(row, max_tokens)
    trained, cut = (
        sum(each.trained_tokens for each in transcripts),
        sum(each.cut_tokens for each in transcripts),
    )

    def view() -> list[tuple[str, bool]]:
        spans = []
        for each in transcripts:
            mask = bytes(len(each.prompt_ids)) + (each.mask or b"")
            spans += [(_NEXT_SEQUENCE, False), *template.show([*each.prompt_ids, *each.token_ids], mask)]
        return spans[1:]

    return _Measured(sum(map(len, transcripts)) - trained, trained + cut, view, notes, cut > 0)


def _turns(row: Conversation) -> list[tuple[str, bool]]:
    spans = []
    for at, message in enumerate(row.messages):
        calls = "".join(f"{call['function']}" for call in message.get("tool_calls", ()))
        label = f"{message['role']}: " if at == 0 else f"\n{message['role']}: "
        spans += [(label, False), (text_of(message) + calls, is_trained(message))]
    return spans


def _some(rows: list[int] | None) -> str | None:
    if rows is None:
        return None
    shown = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
    return f"{len(rows):,} (rows {shown})" if rows else "none"


def _abridged(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return f"{text[:half]}[... {extra:,} characters ...]{text[-half:]}" if extra > 0 else text
