"""Scores a response with a sequence-classification model, for `score` and for `--reward`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from posttrain import kernels
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.data import Conversation, UnusableRow
from posttrain.data.messages import Message, text_of
from posttrain.model import fingerprints
from posttrain.model.source import explaining_load, quiet_transformers, require_model_folder
from posttrain.model.verify import in_fp32_by_turns


class RewardModel:
    """It takes one text at a time, so that padding cannot change a score. It holds no fp32 copy."""

    def __init__(self, flag: str, name: str, trusted: bool, max_tokens: float = math.inf) -> None:
        self._location = str(expanded(name)) if expanded(name).is_dir() else name
        with explaining_load(flag, name), quiet_transformers():
            require_model_folder(self._location)
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                self._location,
                dtype="auto",
                use_safetensors=True,
                trust_remote_code=trusted,
                output_loading_info=True,
            )
            self._model, report = loaded[0].to(kernels.backend().device), loaded[1]
            self._tokenizer: Any = AutoTokenizer.from_pretrained(self._location, trust_remote_code=trusted)
        if report["missing_keys"]:
            raise UserError(f"{flag} {name} has no trained scoring head, so its scores would be random.")
        if (labels := self._model.config.num_labels) > 2:
            raise UserError(f"{flag} {name} gives {labels} scores. A reward model gives one, or two classes.")
        context = getattr(self._model.config, "max_position_embeddings", None) or math.inf
        self.limit = int(min(max_tokens, context, self._tokenizer.model_max_length, 2**31))

    def fingerprints(self) -> dict[str, str]:
        return fingerprints.of_network(self._location) | fingerprints.of_tokens(self._location, ())

    def __call__(self, conversation: Conversation) -> dict[str, Any]:
        """Returns a row's fields in scores.jsonl."""
        if self._tokenizer.chat_template:
            reward, cut = self._score([self._rendered(conversation.messages)], False, "right")
        else:
            reward, cut = self._score([conversation.instruction, conversation.response], True, "right")
        return {"reward": reward, "reward_cut_tokens": cut}

    def of_completion(self, prompt: Any, completion: Any) -> tuple[float, int]:
        """Takes a reward function's arguments. Returns the score, and the tokens cut from the start."""
        if not isinstance(prompt, str):
            if self._tokenizer.chat_template:
                return self._score([self._rendered([*prompt, *completion])], False, "left")
            prompt, completion = "\n".join(map(text_of, prompt)), text_of(completion[-1])
        elif self._tokenizer.chat_template or not self._tokenizer.sep_token:  # TRL joins them so.
            return self._score([prompt + completion], False, "left")
        return self._score([prompt, completion], True, "left")

    def _rendered(self, messages: Sequence[Message]) -> str:
        turns = [each | {"content": text_of(each)} for each in messages]
        try:
            return self._tokenizer.apply_chat_template(turns, tokenize=False)
        except TemplateError as error:
            raise UnusableRow(f"the reward model's template refuses it: {error}") from None

    @torch.no_grad()
    def _score(self, texts: list[str], add_special_tokens: bool, cut_side: str) -> tuple[float, int]:
        tokenizer, options = self._tokenizer, {"add_special_tokens": add_special_tokens, "verbose": False}
        whole, tokenizer.truncation_side = len(tokenizer(*texts, **options)["input_ids"]), cut_side
        inputs = tokenizer(*texts, **options, truncation=True, max_length=self.limit, return_tensors="pt")
        with in_fp32_by_turns(self._model):
            logits = self._model(**inputs.to(self._model.device)).logits[0]
        return float(logits[0] if len(logits) == 1 else logits[1] - logits[0]), max(0, whole - self.limit)
