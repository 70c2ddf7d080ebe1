"""Between text and token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from posttrain.core.errors import UserError
from posttrain.data import UnusableRow
from posttrain.data.messages import parts_of, pictures_in
from posttrain.models.gallery import Gallery

Prompt = str | Sequence[Mapping[str, Any]]
"""Text that is used as it is, or chat messages."""


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    stop_ids: frozenset[int]
    vocabulary: int
    context: int | None
    gallery: Gallery | None = None
    """Of a vision-language model."""

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def start_ids(self) -> list[int]:
        """The start token, if the tokenizer puts one before plain text."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            start = self.tokenizer.bos_token
            text, add_special = prompt, not (start and prompt.startswith(start))
        else:
            text, add_special = self.render(prompt, add_generation_prompt=True), False
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
        if not ids:
            raise UserError("The prompt is empty, so there is nothing to continue.")
        try:
            return [
                each
                for run in self.with_images(ids, [] if isinstance(prompt, str) else prompt)
                for each in run
            ]
        except UnusableRow as reason:
            raise UserError(f"The prompt cannot be used: {reason}.") from None

    def with_images(self, ids: Sequence[int], messages: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """For each of the tokenizer's ids, those that the model reads: itself, or all of an image's."""
        if max(ids) >= self.vocabulary:
            raise UnusableRow(f"it holds {self.decode([max(ids)], True)!r}, a token that the model lacks")
        if self.gallery:
            return self.gallery.expand(ids, pictures_in(messages))
        return [[each] for each in ids]

    def knows(self, token: int) -> bool:
        return 0 <= token < self.vocabulary or bool(self.gallery and self.gallery.knows(token))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        )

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
        if self.gallery:
            self.gallery.processor.chat_template = self.tokenizer.chat_template
            self.gallery.processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise UserError(
                "A prompt is a string, or a list of messages that each have `role` and `content`."
            )
        if not self.gallery and pictures_in(messages):
            raise UserError("It holds an image, and --model is not a vision-language model.")
        if not (self.has_chat_template or options.get("chat_template")):
            raise UserError("The model's tokenizer has no chat template. Give the prompt as text.")
        # The templates of vision-language models mostly take lists of parts alone, and others only text.
        turns = [{**each, "content": parts_of(each)} if self.gallery else each for each in messages]
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error
