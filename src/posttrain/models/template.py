"""Conversations as token ids, with the assistant's turns found in any chat template."""

import itertools
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from posttrain.core.errors import UserError
from posttrain.data import Conversation, UnusableRow
from posttrain.data.messages import is_trained
from posttrain.models.batch import PackedBatch, split_by_budget
from posttrain.models.tokens import Tokens

_MARKER = "\ue000"  # of private use, so that no template has it

FLATTEN_PARTS = """\
{%- set flat = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set text -%}
    {%- if message.content is string -%}{{ message.content }}
    {%- else -%}
      {%- for part in message.content -%}{{ part.text if part.type == 'text' else '<image>' }}{%- endfor -%}
    {%- endif -%}
  {%- endset -%}
  {%- set flat.messages = flat.messages + [dict(message, content=text)] -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
"""
"""Lets a template for text take messages that are lists of parts."""

_PLAIN = """\
{{- START -}}
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}{{ BEFORE + message.content + END }}{{ '' if loop.last else '\\n' }}
  {%- else -%}{{ message.content }}{{ AFTER if message.role == 'user' else '\\n' }}
  {%- endif -%}
{%- endfor -%}"""


def plain_template(tokens: Tokens, *, spaced: bool = False, ends: bool = True, starts: bool = False) -> str:
    """Prompt, line break, response. One that is `spaced` has a space there, as after `Answer:`.

    One that `starts` opens with the start token even if the tokenizer puts none before plain text.
    """
    words = {
        "START": "bos_token" if tokens.start_ids or (starts and tokens.tokenizer.bos_token) else "''",
        "BEFORE": "' '" if spaced else "''",
        "AFTER": "''" if spaced else "'\\n'",
        "END": "eos_token" if ends and tokens.tokenizer.eos_token else "''",
    }
    return FLATTEN_PARTS + re.sub("|".join(words), lambda word: words[word[0]], _PLAIN)


@dataclass(frozen=True)
class Transcript:
    """An example for the learner."""

    prompt_ids: Sequence[int]
    token_ids: Sequence[int]
    """From the first trained token to the last."""
    trained: bytes
    """1 or 0 for each of `token_ids`."""
    cut: int = 0
    """The tokens that did not fit."""
    image_tokens: int = 0
    temperature = 1.0
    supports = None

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.token_ids)

    @property
    def trained_tokens(self) -> int:
        return self.trained.count(1)


def packed(transcripts: Sequence[Transcript], budget: int) -> Iterator[PackedBatch]:
    for span in split_by_budget(transcripts, budget):
        mask = b"".join(each.trained for each in transcripts[span])
        yield PackedBatch(transcripts[span]).only(torch.tensor(list(mask), dtype=torch.bool))


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


class Template:
    def __init__(self, tokens: Tokens, name: str, *, spaced: bool = False, ends: bool = True) -> None:
        """`name` is the choice of `--template`. Without `ends`, no end token is added to a response."""
        if name == "chat" and not tokens.has_chat_template:
            raise UserError("--template chat: the model has no chat template. Use --template plain.")
        self.tokens, self._ends = tokens, ends
        self.is_plain = name == "plain" or not tokens.has_chat_template
        self.jinja = plain_template(tokens, spaced=spaced, ends=ends) if self.is_plain else None
        added = tokens.tokenizer.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.special} | tokens.stop_ids
        names = sorted((tokens.decode([each], special=True) for each in self._special), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*({'|'.join(map(re.escape, filter(None, names))) or '(?!)'})")
        self.end_ids: set[int] = set()
        """The tokens that have ended the transcripts so far. A model trained on them must stop there."""

    def transcript(self, conversation: Conversation, max_tokens: int | None = None) -> Transcript:
        try:
            text, spans = self._text_and_spans(conversation)
        except UserError as error:
            raise UnusableRow(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None
        encoded = self.tokens.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        runs = self.tokens.with_images(encoded["input_ids"], conversation.messages)
        ids, trained = array("q"), bytearray()
        for run, (start, end) in zip(runs, encoded["offset_mapping"], strict=True):
            ids.extend(run)
            # Some tokenizers leave a token's spaces out of its offsets, so one of only spaces has no width.
            inside = any(first < end <= last or first <= start < last for first, last in spans)
            trained.extend([inside and len(run) == 1 and run[0] >= 0] * len(run))
        return self._cut(ids, bytes(trained), max_tokens)

    def _cut(self, ids: "array[int]", trained: bytes, max_tokens: int | None) -> Transcript:
        whole = trained.rfind(1) + 1
        limit = min(whole, max_tokens or whole, self.tokens.context or whole)
        first, end = trained.find(1, 1, limit), trained.rfind(1, 1, limit) + 1
        if first < 0:
            raise UnusableRow(
                f"the prompt alone fills the limit of {limit:,} tokens"
                if limit < whole
                else "nothing to train on"
            )
        if min(ids[limit:whole], default=0) < 0:
            raise UnusableRow(f"an image does not fit in the limit of {limit:,} tokens")
        if ids[whole - 1] in self._special:
            self.end_ids.add(ids[whole - 1])
        images = sum(each < 0 for each in ids[:end]) if self.tokens.gallery else 0
        return Transcript(ids[:first], ids[first:end], trained[first:end], whole - end, images)

    def _text_and_spans(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """A turn is what changes when a marker takes its place, and the token that ends it."""
        messages = conversation.messages

        def render(turns: Sequence[dict[str, Any]], **options: bool) -> str:
            return self.tokens.render(
                turns, tools=conversation.tools or None, chat_template=self.jinja, **options
            )

        text, spans, is_ended = render(messages), [], False
        for at in (at for at, message in enumerate(messages) if is_trained(message)):
            marked = [*messages[:at], {"role": "assistant", "content": _MARKER}, *messages[at + 1 :]]
            before, found, after = render(marked).rpartition(_MARKER)
            start, end = (
                _shared(text, before),
                len(text) - _shared(text[::-1], after[::-1]),
            )
            if not found or start >= end:
                raise UnusableRow("the template does not show an assistant turn, or its tool calls")
            if any(
                call["function"]["name"] not in text[start:end] for call in messages[at].get("tool_calls", ())
            ):
                raise UnusableRow("the template does not show tool calls")
            if at and text.startswith(prompt := render(messages[:at], add_generation_prompt=True)):
                start = min(start, len(prompt)) if len(prompt) >= end else len(prompt)
            ending = self._end_of_turn.match(text, end)
            is_ended = ending is not None
            spans.append((start, ending.end() if ending else end))
        if self._ends and spans and not is_ended and (eos := self.tokens.tokenizer.eos_token):
            start, end = spans.pop()
            text, spans = text[:end] + eos, [*spans, (start, end + len(eos))]
        return text, spans

    def show(self, transcript: Transcript) -> list[tuple[str, bool]]:
        """Its text in runs, each with whether it is trained. An image's tokens are counted, not shown."""
        flags = bytes(len(transcript.prompt_ids)) + transcript.trained
        pairs = zip([*transcript.prompt_ids, *transcript.token_ids], flags, strict=True)
        shown = []
        for (is_image, trained), run in itertools.groupby(pairs, lambda pair: (pair[0] < 0, bool(pair[1]))):
            ids = [token for token, _ in run]
            shown.append(
                (f"[{len(ids)} image tokens]" if is_image else self.tokens.decode(ids, True), trained)
            )
        return shown
