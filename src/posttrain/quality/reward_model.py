"""A row's score from a sequence-classification model."""

import logging
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from posttrain import kernels
from posttrain.core.errors import UserError
from posttrain.data import Conversation, UnusableRow
from posttrain.data.messages import text_of
from posttrain.models.loading import explaining_load, require_model_folder

logger = logging.getLogger(__name__)

_FLAG = "--reward-model"


class RewardModel:
    def __init__(self, name: str, max_tokens: int, trusted: bool) -> None:
        with explaining_load(_FLAG, name):
            require_model_folder(name)
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                name,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=trusted,
                output_loading_info=True,
            )
            self._model, report = loaded[0].to(kernels.backend().device), loaded[1]
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
        if report["missing_keys"]:
            raise UserError(f"{_FLAG} {name} has no trained scoring head, so its scores would be random.")
        if (labels := self._model.config.num_labels) > 2:
            raise UserError(
                f"{_FLAG} {name} gives {labels} scores. A reward model gives one, or two classes."
            )
        context = getattr(self._model.config, "max_position_embeddings", None) or max_tokens
        self._limit = min(max_tokens, context, self._tokenizer.model_max_length)

    @torch.no_grad()
    def __call__(self, conversation: Conversation) -> dict[str, Any]:
        """One row at a time, so that padding cannot change a score."""
        tokenizer, texts = self._tokenizer, [conversation.instruction, conversation.response]
        if tokenizer.chat_template:
            turns = [each | {"content": text_of(each)} for each in conversation.messages]
            try:
                texts = [tokenizer.apply_chat_template(turns, tokenize=False)]
            except TemplateError as error:
                raise UnusableRow(f"the reward model's template refuses it: {error}") from None
        options = {"add_special_tokens": not tokenizer.chat_template, "verbose": False}
        whole = len(tokenizer(*texts, **options)["input_ids"])
        inputs = tokenizer(*texts, **options, truncation=True, max_length=self._limit, return_tensors="pt")
        logits = self._model(**inputs.to(self._model.device)).logits[0]
        reward = logits[0] if len(logits) == 1 else logits[1] - logits[0]
        return {"reward": float(reward), "reward_cut_tokens": max(0, whole - self._limit)}
