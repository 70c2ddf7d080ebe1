"""A judge that runs on our sampler."""

import logging
from collections.abc import Sequence

from posttrain.core.errors import UserError
from posttrain.models import ModelSource
from posttrain.policy import Policy
from posttrain.quality.questions import Question
from posttrain.rollout import SamplingParams

logger = logging.getLogger(__name__)

_SMALL = 3e9
_WORDING_TOKENS = 256


class LocalJudge:
    def __init__(self, source: ModelSource, max_tokens: int) -> None:
        if not source.tokens.has_chat_template:
            raise UserError(
                f"A judge must be a chat model, and {source.name} has no chat template. Name one with "
                "--judge."
            )
        self._policy = Policy(source, exact=False)
        context = source.tokens.context or max_tokens + _WORDING_TOKENS
        self._limit = min(max_tokens, max(context - _WORDING_TOKENS, context // 8))
        if self._policy.network.size < _SMALL:
            logger.warning(
                "%s is a small judge. One of 360M parameters agreed only loosely with a large one "
                "(docs/studies.md). Check a sample of its ratings, or use --judge-url.",
                source.name,
            )

    def __call__(self, question: Question, instructions: Sequence[str]) -> list[str]:
        tokens = self._policy.tokens
        prompts = [
            tokens.tokenizer.encode(
                tokens.render(question.about(self._shortened(each)), add_generation_prompt=True)
                + question.opening,
                add_special_tokens=False,
            )
            for each in instructions
        ]
        tokens.require_room(max(map(len, prompts)), question.max_new_tokens)
        sampling = SamplingParams(
            1, question.max_new_tokens, 0.0, stop=question.stop, stop_ids=tokens.stop_ids
        )
        return [question.opening + each.text for each in self._policy.sampler.sample(prompts, sampling)]

    def _shortened(self, instruction: str) -> str:
        tokens = self._policy.tokens
        ids = tokens.tokenizer.encode(instruction, add_special_tokens=False, verbose=False)
        return instruction if len(ids) <= self._limit else tokens.decode(ids[: self._limit])
