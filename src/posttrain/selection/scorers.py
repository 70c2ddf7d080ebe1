"""Makes each metric a function from rows to their scores. A model is loaded only when it is needed."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.data import Conversation, Example, UnusableRow
from posttrain.model import ModelSize, ModelSource, Network, PackedBatch, Template, verify
from posttrain.model.reward_model import RewardModel
from posttrain.policy import Policy
from posttrain.quant import UNPACKED, Scheme, fastest_scheme
from posttrain.sampler import SamplingParams
from posttrain.selection.gradients import GradientFactors
from posttrain.selection.judge import QUESTIONS, Endpoint, Question
from posttrain.selection.pass_rates import PassRates
from posttrain.selection.settings import ScoreSettings
from posttrain.selection.spectra import Spectra
from posttrain.selection.store import Vectors, decoded, encoded
from posttrain.selection.vectors import gradient_vector, hidden_vectors
from posttrain.train import memory

logger = logging.getLogger(__name__)

_SMALL_JUDGE = 3e9
_WORDING_TOKENS = 256
_JUDGED_AT_ONCE = 32
_EMBEDDED_AT_ONCE = 128
_SAMPLED_AT_ONCE = 256

RowScores = dict[str, Any]
Judge = Callable[[Question, Sequence[str]], list[str]]


@dataclass(frozen=True)
class Scorer:
    score: Callable[[Sequence[Conversation]], list[RowScores]]
    rows_at_once: int = 1
    done_by: Literal["each", "rank 0", "all"] = "each"
    """Of several processes, each takes a share of the rows, or one takes them all, or all work on them."""


class Scorers:
    def __init__(self, settings: ScoreSettings, spaced: bool, cleanup: ExitStack) -> None:
        self.settings, self._spaced = settings, spaced
        self._pass_rates = PassRates(settings, cleanup) if "pass_rate" in settings.metrics else None
        self.source = self._source(settings.model, "--model")
        self.template = self._template(self.source)
        self._loaded: dict[Scheme, Network] = {}

    def fingerprints(self) -> dict[str, str]:
        reward = self._pass_rates and self._pass_rates.reward
        digests = {"--model": self.source.fingerprint(), "--reward": reward.digest if reward else None}
        return {name: digest for name, digest in digests.items() if digest}

    def lengths(self, row: Conversation) -> tuple[dict[str, int], list[str]]:
        """Returns a row's token counts, and notes on what it loses. Raises UnusableRow."""
        if self._pass_rates:
            posed, notes = self._pass_rates.posed(self.template, row)
            return {"prompt_tokens": len(posed.prompt_ids), "response_tokens": 0, "cut_tokens": 0}, notes
        transcripts, notes = self.template.transcripts(row, self.settings.max_tokens)
        trained = sum(each.trained_tokens for each in transcripts)
        counts = {"prompt_tokens": sum(map(len, transcripts)) - trained, "response_tokens": trained}
        return counts | {"cut_tokens": sum(each.cut_tokens for each in transcripts)}, notes

    def target_vectors(self, metric: str, target: Sequence[Conversation]) -> Vectors:
        with progress.task("Reading the target"):
            for row in target:
                try:
                    self.lengths(row)
                except UnusableRow as reason:
                    raise UserError(f"--target {row.where} cannot be scored: {reason}.") from None
            lines = self.load(metric).score(target)
        for row, line in zip(target, lines, strict=True):
            if "failure" in line:
                raise UserError(f"--target {row.where} cannot be scored: {line['failure']}.")
        return np.array([decoded(line["vector"]) for line in lines], np.float32)

    def load(self, metric: str) -> Scorer:
        settings, scheme = self.settings, fastest_scheme(self.settings.quant_of(metric))
        if metric == "spectrum":
            options = {"mlp": settings.mlp, "similarities": settings.similarities}
            spectra = Spectra(self._network(scheme), settings.window, scheme, **options)
            return _row_by_row(lambda row: spectra(self._transcripts(row)))
        if metric == "ifd":
            return self._ifd(scheme)
        if metric == "hidden":
            return Scorer(partial(self._hidden, self._network(scheme), scheme), _EMBEDDED_AT_ONCE)
        if metric == "gradient":
            return _row_by_row(partial(self._gradient, GradientFactors(self._network(scheme), scheme)))
        if self._pass_rates:
            policy = memory.load_for_sampling(self.source, self._pass_rates.posing, settings.max_tokens)
            at_once = -(-_SAMPLED_AT_ONCE // settings.samples)
            return Scorer(partial(self._pass_rates.score, policy, self.template), at_once, "all")
        if metric == "reward":
            return _row_by_row(
                RewardModel(
                    "--reward-model",
                    settings.reward_model or "",
                    settings.trust_remote_code,
                    settings.max_tokens,
                )
            )
        # An endpoint does the work itself, and its replies are cached in rank 0's folder.
        judge = partial(_judged, self._judge, QUESTIONS[metric])
        return Scorer(judge, _JUDGED_AT_ONCE, "rank 0" if settings.judge_url else "each")

    def _transcripts(self, row: Conversation) -> list[Example]:
        return self.template.transcripts(row, self.settings.max_tokens)[0]

    def _hidden(self, network: Network, scheme: Scheme, rows: Sequence[Conversation]) -> list[RowScores]:
        vectors = hidden_vectors(network, scheme, [*map(self._transcripts, rows)]).numpy()
        failure = {"failure": "its hidden states are not finite"}
        return [{"vector": encoded(each)} if np.isfinite(each).all() else failure for each in vectors]

    def _gradient(self, gradients: GradientFactors, row: Conversation) -> RowScores:
        return {"vector": encoded(gradient_vector(gradients, self._transcripts(row)).numpy())}

    def _ifd(self, scheme: Scheme) -> Scorer:
        other = self.settings.ifd_model not in (None, self.settings.model)
        source = self._source(self.settings.ifd_model or "", "--ifd-model") if other else self.source
        network = self._frozen(source, scheme) if other else self._network(scheme)
        template = self._template(source)

        def score(row: Conversation) -> RowScores:
            transcripts = template.transcripts(row, self.settings.max_tokens)[0]
            loss, ratio = ifd(network, transcripts, source.tokenizer.start_ids, scheme)
            return {"ifd": ratio} if other else {"ifd": ratio, "loss": loss}

        return _row_by_row(score)

    def _network(self, scheme: Scheme) -> Network:
        if scheme not in self._loaded:
            self._loaded[scheme] = self._frozen(self.source, scheme)
        return self._loaded[scheme]

    @cached_property
    def _judge(self) -> Judge:
        settings, name = self.settings, self.settings.judge or self.settings.model
        if settings.judge_url:
            cache = expanded(settings.out) / "replies"
            return Endpoint(settings.judge_url, name, settings.judge_timeout, cache)
        return LocalJudge(self._source(name, "--judge"), settings.max_tokens)

    def _source(self, model: str, flag: str) -> ModelSource:
        return ModelSource(model, trust_remote_code=self.settings.trust_remote_code, flag=flag)

    def _template(self, source: ModelSource) -> Template:
        if self._pass_rates:
            return Template.of(source.tokenizer, vars(self.settings))
        return Template.of(source.tokenizer, vars(self.settings), spaced=self._spaced, ends=False)

    def _frozen(self, source: ModelSource, scheme: Scheme) -> Network:
        size = ModelSize.of(source.skeleton())
        tokens = min(self.settings.max_tokens, source.tokenizer.context or math.inf)
        weights = 4 * size.parameters if scheme.on_masters else memory.loading_packed(size, scheme)
        needed = memory.PROGRAM + weights + 2 * tokens * memory.kept_row(size, UNPACKED)
        memory.require(needed, None, "Use a lower --max-tokens, a lower-bit --quant, or a smaller model.")
        return verify.load_network(source, scheme, frozen=True)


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


def ifd(
    network: Network, transcripts: Sequence[Example], start_ids: list[int], scheme: Scheme
) -> tuple[float, float | None]:
    """Returns the loss and the instruction-following difficulty (Li et al., 2024), which is the response's
    perplexity after its instruction over its perplexity alone.

    Alone, a response's first token is scored only after a start token. With none scored, the ratio is None.
    """
    response = [token for each in transcripts for token in each.trained(each.token_ids)]
    first, *rest = [*start_ids, *response]
    loss = _loss(network, transcripts, scheme)
    alone = Example([first], rest)
    return loss, math.exp(loss - _loss(network, [alone], scheme)) if rest else None


@torch.no_grad()
def _loss(network: Network, transcripts: Sequence[Example], scheme: Scheme) -> float:
    batch = PackedBatch(transcripts)
    return -float(network.logprobs(batch, scheme).double().mean())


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
