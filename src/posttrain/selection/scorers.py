"""Makes each metric a function from rows to their scores. A model is loaded only when it is needed."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.data import Conversation, Example, UnusableRow
from posttrain.model import ModelSize, ModelSource, Network, PackedBatch, Template, verify
from posttrain.model.reward_model import RewardModel
from posttrain.policy import Policy
from posttrain.quant import UNPACKED
from posttrain.sampler import SamplingParams
from posttrain.selection.judge import QUESTIONS, Endpoint, Question
from posttrain.selection.scoring import ScoreSettings
from posttrain.selection.spectra import Spectra
from posttrain.train import memory

logger = logging.getLogger(__name__)

_SMALL_JUDGE = 3e9
_WORDING_TOKENS = 256
_JUDGED_AT_ONCE = 32

RowScores = dict[str, Any]
Judge = Callable[[Question, Sequence[str]], list[str]]


@dataclass(frozen=True)
class Scorer:
    score: Callable[[Sequence[Conversation]], list[RowScores]]
    rows_at_once: int = 1


class Scorers:
    def __init__(self, settings: ScoreSettings, spaced: bool) -> None:
        self._settings, self._spaced = settings, spaced
        self.source = self._source(settings.model, "--model")
        self.template = self._template(self.source)

    def load(self, metric: str) -> Scorer:
        settings = self._settings
        if metric == "spectrum":
            spectra = Spectra(
                self._network, settings.window, mlp=settings.mlp, similarities=settings.similarities
            )
            return _row_by_row(lambda row: spectra(self.template.transcripts(row, settings.max_tokens)[0]))
        if metric == "ifd":
            return self._ifd()
        if metric == "reward":
            return _row_by_row(
                RewardModel(
                    "--reward-model",
                    settings.reward_model or "",
                    settings.trust_remote_code,
                    settings.max_tokens,
                )
            )
        return Scorer(partial(_judged, self._judge, QUESTIONS[metric]), _JUDGED_AT_ONCE)

    def _ifd(self) -> Scorer:
        other = self._settings.ifd_model not in (None, self._settings.model)
        source = self._source(self._settings.ifd_model or "", "--ifd-model") if other else self.source
        network, template = self._frozen(source) if other else self._network, self._template(source)

        def score(row: Conversation) -> RowScores:
            loss, ratio = ifd(
                network, template.transcripts(row, self._settings.max_tokens)[0], source.tokenizer.start_ids
            )
            return {"ifd": ratio} if other else {"ifd": ratio, "loss": loss}

        return _row_by_row(score)

    @cached_property
    def _network(self) -> Network:
        return self._frozen(self.source)

    @cached_property
    def _judge(self) -> Judge:
        settings, name = self._settings, self._settings.judge or self._settings.model
        if settings.judge_url:
            cache = expanded(settings.out) / "replies"
            return Endpoint(settings.judge_url, name, settings.judge_timeout, cache)
        return LocalJudge(self._source(name, "--judge"), settings.max_tokens)

    def _source(self, model: str, flag: str) -> ModelSource:
        return ModelSource(model, trust_remote_code=self._settings.trust_remote_code, flag=flag)

    def _template(self, source: ModelSource) -> Template:
        return Template.of(source.tokenizer, vars(self._settings), spaced=self._spaced, ends=False)

    def _frozen(self, source: ModelSource) -> Network:
        size = ModelSize.of(source.skeleton())
        tokens = min(self._settings.max_tokens, source.tokenizer.context or math.inf)
        needed = memory.PROGRAM + 4 * size.parameters + 2 * tokens * memory.kept_row(size, UNPACKED)
        memory.require(needed, None, "Use a lower --max-tokens, or a smaller model.")
        return verify.load_network(source, UNPACKED, frozen=True)


def _row_by_row(score: Callable[[Conversation], RowScores]) -> Scorer:
    def guarded(row: Conversation) -> RowScores:
        try:
            return score(row)
        except UnusableRow as reason:
            return {"failure": str(reason)}

    return Scorer(lambda rows: [guarded(row) for row in rows])


def _judged(judge: Judge, question: Question, rows: Sequence[Conversation]) -> list[RowScores]:
    results = []
    for reply in judge(question, [row.instruction for row in rows]):
        values = question.read(reply)
        if None in values.values():
            values["failure"] = (
                "the judge's reply could not be read (it is in parts/)"
                if reply.strip()
                else "the judge's reply was empty, or it refused the row as too long"
            )
        results.append(values | {"reply": reply[:500]})
    return results


def ifd(network: Network, transcripts: Sequence[Example], start_ids: list[int]) -> tuple[float, float | None]:
    """Returns the loss and the instruction-following difficulty (Li et al., 2024), which is the response's
    perplexity after its instruction over its perplexity alone.

    Alone, a response's first token is scored only after a start token. With none scored, the ratio is None.
    """
    response = [token for each in transcripts for token in each.trained(each.token_ids)]
    first, *rest = [*start_ids, *response]
    loss = _loss(network, transcripts)
    alone = Example([first], rest)
    return loss, math.exp(loss - _loss(network, [alone])) if rest else None


@torch.no_grad()
def _loss(network: Network, transcripts: Sequence[Example]) -> float:
    batch = PackedBatch(transcripts)
    return -float(network.logprobs(batch, UNPACKED).double().mean())


class LocalJudge:
    def __init__(self, source: ModelSource, max_tokens: int) -> None:
        if not source.tokenizer.has_chat_template:
            raise UserError(
                f"A judge must be a chat model, and {source.name} has no chat template. Name one with "
                "--judge."
            )
        self._policy = Policy(source, exact=False, frozen=True)
        context = source.tokenizer.context or max_tokens + _WORDING_TOKENS
        self._limit = min(max_tokens, max(context - _WORDING_TOKENS, context // 8))
        if self._policy.network.size < _SMALL_JUDGE:
            logger.warning(
                "%s is a small judge. One of 360M parameters agreed only loosely with a large one "
                "(docs/studies.md). Check a sample of its ratings, or use --judge-url.",
                source.name,
            )

    def __call__(self, question: Question, instructions: Sequence[str]) -> list[str]:
        tokenizer = self._policy.tokenizer
        prompts = [
            tokenizer.hf.encode(
                tokenizer.render(question.about(self._shortened(each)), add_generation_prompt=True)
                + question.opening,
                add_special_tokens=False,
            )
            for each in instructions
        ]
        tokenizer.require_room(max(map(len, prompts)), question.max_new_tokens)
        sampling = SamplingParams(
            1, question.max_new_tokens, 0.0, stop=question.stop, stop_ids=tokenizer.stop_ids
        )
        return [question.opening + each.text for each in self._policy.sampler.sample(prompts, sampling)]

    def _shortened(self, instruction: str) -> str:
        tokenizer = self._policy.tokenizer
        ids = tokenizer.hf.encode(instruction, add_special_tokens=False, verbose=False)
        return instruction if len(ids) <= self._limit else tokenizer.decode(ids[: self._limit])
