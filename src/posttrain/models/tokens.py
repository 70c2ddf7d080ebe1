"""Between text and token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from posttrain.core.errors import UserError

Prompt = str | Sequence[Mapping[str, Any]]
"""Text that is used as it is, or chat messages."""


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    stop_ids: frozenset[int]
    vocabulary: int
    context: int | None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            start = self.tokenizer.bos_token
            text, add_special = prompt, not (start and prompt.startswith(start))
        else:
            text, add_special = self._render(prompt), False
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
        if not ids:
            raise UserError("The prompt is empty, so there is nothing to continue.")
        if max(ids) >= self.vocabulary:
            raise UserError(
                f"The prompt holds {self.decode([max(ids)], True)!r}, a token that the model lacks."
            )
        return ids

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

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise UserError(
                "A prompt is a string, or a list of messages that each have `role` and `content`."
            )
        if not self.has_chat_template:
            raise UserError("The model's tokenizer has no chat template. Give the prompt as text.")
        try:
            return str(
                self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error
