"""Each metric as a function from rows to their values. A model loads only when it is needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from posttrain import self_check
from posttrain.core.paths import expanded
from posttrain.data import Conversation, UnusableRow
from posttrain.models import ModelSize, ModelSource, Network, Template
from posttrain.quality.ifd import ifd
from posttrain.quality.local_judge import LocalJudge
from posttrain.quality.questions import QUESTIONS, Question
from posttrain.quality.reward_model import RewardModel
from posttrain.quality.spectra import Spectra
from posttrain.quant import UNPACKED
from posttrain.settings import ScoreSettings
from posttrain.training import memory

Values = dict[str, Any]
Judge = Callable[[Question, Sequence[str]], list[str]]
_JUDGED_AT_ONCE = 32


@dataclass(frozen=True)
class Scorer:
    score: Callable[[Sequence[Conversation]], list[Values]]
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
                RewardModel(settings.reward_model or "", settings.max_tokens, settings.trust_remote_code)
            )
        return Scorer(partial(_judged, self._judge, QUESTIONS[metric]), _JUDGED_AT_ONCE)

    def _ifd(self) -> Scorer:
        other = self._settings.ifd_model not in (None, self._settings.model)
        source = self._source(self._settings.ifd_model or "", "--ifd-model") if other else self.source
        network, template = self._frozen(source) if other else self._network, self._template(source)

        def score(row: Conversation) -> Values:
            loss, ratio = ifd(
                network, template.transcripts(row, self._settings.max_tokens)[0], source.tokens.start_ids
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
            from posttrain.quality.endpoint import Endpoint  # `openai` is slow to import.

            return Endpoint(
                settings.judge_url, name, settings.judge_timeout, expanded(settings.out) / "replies"
            )
        return LocalJudge(self._source(name, "--judge"), settings.max_tokens)

    def _source(self, model: str, flag: str) -> ModelSource:
        return ModelSource(model, trust_remote_code=self._settings.trust_remote_code, flag=flag)

    def _template(self, source: ModelSource) -> Template:
        return Template.of(source.tokens, vars(self._settings), spaced=self._spaced, ends=False)

    def _frozen(self, source: ModelSource) -> Network:
        size = ModelSize.of(source.skeleton())
        tokens = min(self._settings.max_tokens, source.tokens.context or math.inf)
        needed = memory.PROGRAM + 4 * size.parameters + 2 * tokens * memory.kept_row(size, UNPACKED)
        memory.require(needed, None, "Use a lower --max-tokens, or a smaller model.")
        return self_check.faithful_network(source, UNPACKED, frozen=True)


def _judged(judge: Judge, question: Question, rows: Sequence[Conversation]) -> list[Values]:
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


def _row_by_row(score: Callable[[Conversation], Values]) -> Scorer:
    def guarded(row: Conversation) -> Values:
        try:
            return score(row)
        except UnusableRow as reason:
            return {"failure": str(reason)}

    return Scorer(lambda rows: [guarded(row) for row in rows])
