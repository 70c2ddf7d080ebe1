"""Converts between text and token ids, so that users' text can never pass for a control token."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from posttrain.core.errors import UserError
from posttrain.data import UnusableRow
from posttrain.data.messages import images_in, parts_of
from posttrain.model.vision import ImageStore

Prompt = str | Sequence[Mapping[str, Any]]
"""Text that is used as it is, or chat messages."""

THINK_TAGS = ("<think>", "</think>")
_ESCAPE = "\ufdd0"  # Unicode reserves it for programs' own use, so no text or template holds it.


@dataclass(frozen=True)
class Tokenizer:
    hf: Any
    """The `transformers` tokenizer."""
    stop_ids: frozenset[int]
    vocabulary: int
    context: int | None
    image_store: ImageStore | None = None
    """Only a vision-language model has one."""
    why_text_only: str | None = None
    """Why a vision-language model has none."""
    processor_files: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """The settings of a processor that is not in use. They are saved unread, for other programs."""

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    @cached_property
    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before plain text."""
        first = self.hf.encode("a")[:1]
        return first if first == [self.hf.bos_token_id] else []

    @cached_property
    def prefix_ids(self) -> list[int]:
        """All that the tokenizer puts before plain text. Some have a prefix that is not their start token."""
        whole, bare = (self.hf.encode("a", add_special_tokens=each) for each in (True, False))
        return whole[: whole.index(bare[0])]

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches the special tokens, which mark out turns. Users write the tags of a thought themselves."""
        return _any_of(self._control_names)

    def escaped(self, value: Any) -> Any:
        """Marks the control tokens in users' text, however nested, so that `ids_of` encodes them as text."""
        if isinstance(value, str):
            return self.control_tokens.sub(lambda match: _escaped(match[0]), value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return [self.escaped(each) for each in value] if isinstance(value, list) else value

    def unescaped(self, text: str) -> str:
        if _ESCAPE not in text:
            return text
        return self._escaped_tokens.sub(lambda match: match[0].replace(_ESCAPE, ""), text)

    def ids_of(self, text: str, *, continuing: bool = False) -> list[int]:
        """Encodes with no start token. Text that is `continuing` other text gets no space put before it."""
        if _ESCAPE not in text:
            return self._encode(text, continuing, literal=False)
        # Only the stretches that hold an escaped token are encoded with special tokens switched off.
        ids: list[int] = []
        usual = ""
        for part in self.control_tokens.split(text):
            if (restored := self.unescaped(part)) == part:
                usual += part
                continue
            ids += self._encode(usual, continuing or bool(ids), literal=False)
            ids += self._encode(restored, continuing or bool(ids), literal=True)
            usual = ""
        return ids + self._encode(usual, continuing or bool(ids), literal=False)

    def _encode(self, text: str, continuing: bool, literal: bool) -> list[int]:
        def encode(text: str) -> list[int]:
            options = {"add_special_tokens": False, "split_special_tokens": literal, "verbose": False}
            return self.hf.encode(text, **options) if text else []

        if continuing and self._puts_space_first:
            anchor, anchored = encode("\n"), encode("\n" + text)
            if anchored[: len(anchor)] == anchor:
                return anchored[len(anchor) :]
        return encode(text)

    @cached_property
    def _puts_space_first(self) -> bool:
        """SentencePiece's tokenizers begin every text with a space."""
        return self.decode(2 * self.hf.encode("a", add_special_tokens=False)) != "aa"

    @cached_property
    def _control_names(self) -> list[str]:
        added = self.hf.added_tokens_decoder
        names = [entry.content for token, entry in added.items() if entry.special or token in self.stop_ids]
        # An image's placeholder with no image is a fault in the row, which `with_images` reports.
        written = (*THINK_TAGS, self.image_store and str(self.image_store.processor.image_token))
        return [name for name in names if len(name.strip()) > 1 and name not in written]

    @cached_property
    def _escaped_tokens(self) -> re.Pattern[str]:
        return _any_of([_escaped(name) for name in self._control_names])

    def with_images(self, ids: Sequence[int], messages: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """Returns a list for each id: the id itself, or for a placeholder, all the tokens of its image."""
        if max(ids, default=0) >= self.vocabulary:
            raise UnusableRow(f"it holds {self.decode([max(ids)], True)!r}, a token that the model lacks")
        if self.image_store:
            return self.image_store.expand(ids, images_in(messages))
        return [[each] for each in ids]

    def knows(self, token: int) -> bool:
        return 0 <= token < self.vocabulary or bool(self.image_store and self.image_store.knows(token))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self.hf.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def require_room(self, prompt_length: int, new_tokens: int, more_advice: str = "") -> None:
        if self.context is None or prompt_length + new_tokens <= self.context:
            return
        room = self.context - prompt_length
        advice = f"Lower --max-new-tokens to {room:,}, or shorten it." if room > 0 else "Shorten it."
        raise UserError(
            f"The prompt is too long: its {prompt_length:,} tokens and {new_tokens:,} new ones exceed the "
            f"model's context of {self.context:,}. {advice}{more_advice}"
        )

    def save(self, folder: Path) -> None:
        """The tokenizer, in its processor if it has one."""
        if self.image_store:
            self.image_store.processor.chat_template = self.hf.chat_template
            self.image_store.processor.save_pretrained(folder)
        self.hf.save_pretrained(folder)
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise UserError(
                "A prompt is a string, or a list of messages that each have `role` and `content`."
            )
        if not self.image_store and images_in(messages):
            why = self.why_text_only or "--model is not a vision-language model"
            raise UserError(f"It holds an image, and {why}.")
        if not (self.has_chat_template or options.get("chat_template")):
            raise UserError("The model's tokenizer has no chat template. Give the prompt as text.")
        # The templates of vision-language models mostly take lists of parts alone, and others only text.
        turns = [{**each, "content": parts_of(each)} if self.image_store else each for each in messages]
        try:
            text = str(self.hf.apply_chat_template(turns, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error
        return text.replace(json.dumps(_ESCAPE)[1:-1], _ESCAPE)  # a template may write ASCII JSON


def _escaped(name: str) -> str:
    return name[0] + _ESCAPE + name[1:]


def _any_of(names: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
