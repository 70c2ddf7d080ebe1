"""The one path from a row to tokens: prompts to continue, and conversations to train on."""

import json
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from posttrain.core.errors import UserError
from posttrain.data import Conversation, Example, UnusableRow
from posttrain.data.messages import Message, as_messages, images_in, text_of
from posttrain.model.tokenizer import Prompt, Tokenizer
from posttrain.model.turns import MARKER, RESERVED_KWARGS, Draft, Rendering, opens_thought

_CHARACTERS_PER_TOKEN = 8
ALREADY_TEMPLATED = "the prompt is already templated, so it is used as it is, special tokens included"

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


def plain_template(
    tokenizer: Tokenizer, *, spaced: bool = False, ends: bool = True, starts: bool = False
) -> str:
    """Prompt, line break, response. One that is `spaced` has a space there, as after `Answer:`.

    One that `starts` opens with the start token even if the tokenizer puts none before plain text.
    """
    words = {
        "START": "bos_token" if tokenizer.start_ids or (starts and tokenizer.hf.bos_token) else "''",
        "BEFORE": "' '" if spaced else "''",
        "AFTER": "''" if spaced else "'\\n'",
        "END": "eos_token" if ends and tokenizer.hf.eos_token else "''",
    }
    return FLATTEN_PARTS + re.sub("|".join(words), lambda word: words[word[0]], _PLAIN)


@dataclass(frozen=True)
class EncodedPrompt:
    prompt: Prompt
    """Text, or the messages that were put in the chat template."""
    ids: list[int]
    """If there are more than the limit that was asked for, only some of them."""
    length: int
    """Estimated, if it is far over that limit."""
    opens_thought: bool
    """Whether it ends inside `<think>`, so that a response begins with its reasoning."""
    notes: list[str]


class Template:
    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str = "auto",
        *,
        spaced: bool = False,
        ends: bool = True,
        system: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        today: date | None = None,
    ) -> None:
        """`name` is the choice of `--template`. Without `ends`, no end token is added to a response."""
        if name == "chat" and not tokenizer.has_chat_template:
            raise UserError("--template chat: the model has no chat template. Use --template plain.")
        self.tokenizer, self._ends, self._system, self.kwargs = tokenizer, ends, system, dict(kwargs or {})
        self.is_plain = name == "plain" or not tokenizer.has_chat_template
        self.jinja = plain_template(tokenizer, spaced=spaced, ends=ends) if self.is_plain else None
        self.today = today or date.today()
        self.shows_date = not self.is_plain and "strftime_now" in str(tokenizer.hf.chat_template)
        if reserved := RESERVED_KWARGS & self.kwargs.keys():
            raise UserError(f"--template-kwargs cannot set {min(reserved)!r}, which is no template's option.")
        self.end_ids: set[int] = set()
        """The tokens that have ended the transcripts so far. A model trained on them must stop there."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: Mapping[str, Any], **options: bool) -> Self:
        """From a command's settings, or from those that a run stored."""
        day = settings.get("template_date")
        return cls(
            tokenizer,
            settings.get("template", "auto"),
            system=settings.get("system"),
            kwargs=json.loads(settings.get("template_kwargs") or "{}"),
            today=date.fromisoformat(day) if day else None,
            **options,
        )

    def prompt(
        self,
        prompt: Prompt,
        tools: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> EncodedPrompt:
        """What the model is given to continue. Raises UnusableRow."""
        messages = self.with_system(as_messages(prompt))
        row = self._rendering(messages, tools, kwargs or {})
        shown: Prompt
        if isinstance(prompt, str) and self._is_templated(prompt):
            shown = text = prompt
            notes = [ALREADY_TEMPLATED, *row.losses(row.escape(prompt))]
        elif self.is_plain and not images_in(messages):
            shown = "\n".join(map(text_of, messages))
            text = row.escape(shown)
            notes = row.losses(text)
        else:
            shown, text = messages, row.render(row.messages, add_generation_prompt=True)
            notes = row.losses(text)
        start = self._start_ids(text) if isinstance(shown, str) else []
        ids, _, length = self._tokenize(
            Draft([(text, False)], messages, start), limit or self.tokenizer.context
        )
        return EncodedPrompt(shown, ids.tolist(), length, opens_thought(text), notes)

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        """Returns the messages as the template writes them, for `Tokenizer.ids_of`. Raises UnusableRow."""
        row = self._rendering(messages, tools, kwargs or {})
        return row.render(row.messages, add_generation_prompt=add_generation_prompt)

    def ids_of_text(self, text: str) -> list[int]:
        """Text that is used as it is, special tokens included."""
        return self._tokenize(Draft([(text, False)], [], self._start_ids(text)), None)[0].tolist()

    def transcripts(
        self, conversation: Conversation, max_tokens: int | None = None
    ) -> tuple[list[Example], list[str]]:
        """The sequences that train every assistant turn, and notes on what was lost. Raises UnusableRow.

        Turns share a sequence for as long as each one's prompt continues the text before it. A template that
        rewrites history, by dropping earlier reasoning for example, starts a new one.
        """
        messages = self.with_system(conversation.messages)
        row = self._rendering(messages, conversation.tools, conversation.template_kwargs)
        asked = conversation.messages[0]["content"]
        if conversation.from_text and len(conversation.messages) == 2 and self._is_templated(asked):
            drafts = [self._after_templated(asked, row)]
        else:
            drafts = row.drafts()
        notes = row.losses("".join(draft.text for draft in drafts))

        transcripts, failure = list[Example](), UnusableRow("nothing to train on")
        for draft in drafts:
            if self._ends and not draft.is_ended and (eos := self.tokenizer.hf.eos_token):
                draft.parts[-1] = (draft.parts[-1][0] + eos, True)
            try:
                transcripts.append(self._transcript(draft, max_tokens))
            except UnusableRow as reason:
                failure = reason
                notes.append("a later turn does not fit in --max-tokens, and is not trained on")
        if not transcripts:
            raise failure
        return transcripts, notes

    def show(self, token_ids: Sequence[int], mask: bytes | None = None) -> list[tuple[str, bool]]:
        """The text in runs, each with whether it is trained. An image's tokens are counted, not shown."""
        pairs = zip(token_ids, mask or bytes(len(token_ids)), strict=True)
        shown = []
        for (is_image, trained), run in groupby(pairs, lambda pair: (pair[0] < 0, bool(pair[1]))):
            ids = [token for token, _ in run]
            text = f"[{len(ids)} image tokens]" if is_image else self.tokenizer.decode(ids, special=True)
            shown.append((text, trained))
        return shown

    def _rendering(
        self, messages: list[Message], tools: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Rendering:
        if reserved := RESERVED_KWARGS & kwargs.keys():
            raise UnusableRow(f"chat_template_kwargs cannot set {min(reserved)!r}")
        return Rendering(self.tokenizer, self.jinja, self.today, messages, tools, {**self.kwargs, **kwargs})

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self._system or any(each["role"] in ("system", "developer") for each in messages[:1]):
            return messages
        return [{"role": "system", "content": self._system}, *messages]

    def _start_ids(self, text: str) -> list[int]:
        """What the tokenizer puts before plain text, unless the text brings its own start token."""
        start = self.tokenizer.hf.bos_token
        return [] if start and text.startswith(start) else self.tokenizer.prefix_ids

    def _is_templated(self, prompt: str) -> bool:
        """Whether it opens and closes as the chat template does, or else opens with a control token."""
        if (self.is_plain or not self._frame) and self.tokenizer.control_tokens.match(prompt.lstrip()):
            return True
        if not self._frame:
            return False
        openings, closing = self._frame
        opened = prompt.removeprefix(self.tokenizer.hf.bos_token or "").lstrip().startswith(openings)
        return opened and closing in prompt

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], str] | None:
        """How the chat template's prompts may begin, and what it puts after the user's last words."""
        user, system = {"role": "user", "content": MARKER}, {"role": "system", "content": MARKER}
        openings, closing = [], ""
        for messages in ([system, user], [user]):
            try:
                text = self.tokenizer.render(messages, add_generation_prompt=True)
            except UserError:
                continue
            before = text.partition(MARKER)[0].removeprefix(self.tokenizer.hf.bos_token or "").lstrip()
            openings.append(before[:5])
            closing = re.split("</?think>", text.rpartition(MARKER)[2])[0].strip()
        return (tuple(openings), closing) if closing else None

    def _after_templated(self, prompt: str, row: Rendering) -> Draft:
        """A reply to a templated prompt is text, but may bring its own end token."""
        reply = text_of(row.messages[-1])
        written = self.tokenizer.unescaped(reply).rstrip()
        *_, own_end, rest = ["", *self.tokenizer.control_tokens.split(written)]
        if own_end and not rest:
            reply, ending = row.escape(written.removesuffix(own_end)), own_end
        else:
            ending = row.turn_ending([{"role": "user", "content": "?"}])[0]
        row.notes.append(ALREADY_TEMPLATED)
        row.also_shown = row.escape(prompt) + text_of(row.messages[-1])
        return Draft([(prompt, False), (reply + ending, True)], [], self._start_ids(prompt), bool(ending))

    def _transcript(self, draft: Draft, max_tokens: int | None) -> Example:
        limit = min(filter(None, (max_tokens, self.tokenizer.context)), default=None)
        ids, trained, length = self._tokenize(draft, limit)
        kept = min(len(ids), limit or len(ids))
        first, end = trained.find(1, 1, kept), trained.rfind(1, 1, kept) + 1
        if first < 0 and kept < length:
            raise UnusableRow(f"the prompt alone fills the limit of {kept:,} tokens")
        if first < 0:
            raise UnusableRow("nothing to train on")
        if min(ids[kept:], default=0) < 0:
            raise UnusableRow(f"an image does not fit in the limit of {kept:,} tokens")
        if length == len(ids) and self.tokenizer.control_tokens.fullmatch(
            self.tokenizer.decode(ids[-1:], True)
        ):
            self.end_ids.add(ids[-1])
        return Example(ids[:first], ids[first:end], mask=trained[first:end], cut_tokens=length - end)

    def _tokenize(self, draft: Draft, limit: int | None) -> tuple["array[int]", bytes, int]:
        """The ids, whether each is trained, and the whole length. Text far past `limit` is not tokenized."""
        parts, messages = draft.parts, draft.messages
        total = max(1, sum(len(text) for text, _ in parts))
        characters = total if limit is None or images_in(messages) else _CHARACTERS_PER_TOKEN * (limit + 512)
        ids, trained = self._tokenize_start(parts, characters)
        while characters < total and len(ids) < (limit or 0) + 64:
            characters *= 2
            ids, trained = self._tokenize_start(parts, characters)
        ids, trained = [*draft.start_ids, *ids], bytes(len(draft.start_ids)) + trained
        if not ids:
            raise UnusableRow("the prompt is empty, so there is nothing to continue")
        runs = self.tokenizer.with_images(ids, messages)
        if self.tokenizer.image_store:
            flags = zip(runs, trained, strict=True)
            trained = b"".join(bytes(len(run)) if min(run) < 0 else bytes([flag]) for run, flag in flags)
        expanded = array("q", [each for run in runs for each in run])
        return expanded, trained, len(expanded) * max(total, characters) // characters

    def _tokenize_start(self, parts: Sequence[tuple[str, bool]], characters: int) -> tuple[list[int], bytes]:
        """No token spans two parts: a model continues its prompt's tokens, and cannot merge with them."""
        ids, trained, text = list[int](), b"", ""
        for part, is_trained_part in parts:
            part = part[: characters - len(text)]
            text += part
            whole = self.tokenizer.ids_of(text)
            new = (
                whole[len(ids) :]
                if whole[: len(ids)] == ids
                else self.tokenizer.ids_of(part, continuing=True)
            )
            ids += new
            trained += bytes([is_trained_part]) * len(new)
        return ids, trained
