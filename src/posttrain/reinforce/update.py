"""From samples with advantages to optimiser steps, measuring the mismatch on the way."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain.distributed import current_group
from posttrain.learner import Learner
from posttrain.model import ActivationCache, Network
from posttrain.objectives import OBJECTIVES, Objective, Responses, Totals, mismatch
from posttrain.objectives.clips import Band, Ppo
from posttrain.objectives.ratios import CORRECTIONS
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.shared import own
from posttrain.sampler import Rollout
from posttrain.train.settings import RLSettings

logger = logging.getLogger(__name__)

_NOISE_SAMPLES = 16


def objective_for(settings: RLSettings) -> Objective:
    objective = OBJECTIVES[settings.objective]
    clip = objective.clip
    if isinstance(clip, Ppo):
        clip = Ppo(
            settings.clip_low or clip.low, settings.clip_high or clip.high, settings.dual_clip or clip.dual
        )
    elif isinstance(clip, Band):
        clip = replace(clip, scaled=settings.band == "scaled")
    correction = CORRECTIONS.get(settings.correction, objective.correction)
    return replace(objective, clip=clip, correction=correction, kl=settings.kl)


def _rollouts(samples: Sequence[Sample]) -> list[Rollout]:
    return [sample.rollout for sample in samples]


def _sampled(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor(
        [logprob for sample in samples for logprob in sample.rollout.logprobs], dtype=torch.float32
    )


def _everyones(values: list[float]) -> list[float]:
    return [value for part in current_group().gather(values) for value in part]


@dataclass
class Updater:
    learner: Learner
    settings: RLSettings
    reference: Network | None
    aligned: bool
    """Whether the learner's log-probabilities are the sampler's. Every step puts this to the test."""
    noise: float | None = None
    _old: dict[Sample, Tensor] = field(default_factory=dict)
    """What the learner itself computed at the sampling weights."""
    _figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def update(
        self, samples: Sequence[Sample], activation_cache: ActivationCache | None, step: int, lr: float
    ) -> dict[str, Any]:
        """Every process is given all the samples, for the totals, and learns from its own."""
        self._old, self._figures = {}, defaultdict(list)
        minibatches = self._minibatches(samples)
        trained = [sample for useful, _ in minibatches for sample in useful]
        objective = self._objective(samples, lr)
        first, mine = own(minibatches[0][0] if minibatches else []), own(samples)
        if not self.aligned:
            self._recompute(own(trained)[len(first) :])
        if mine and all(sample.activation_rows for sample in first):  # the mismatch must stay a measurement
            self._recompute([mine[step % len(mine)]])

        norms = []
        for number, (useful, totals) in enumerate(minibatches):
            kept = [sample for sample in useful if sample.activation_rows and number == 0]
            self._backward(kept, objective, totals, activation_cache, at_sampling_weights=True)
            computed = [sample for sample in own(useful) if sample not in kept]
            self._backward(computed, objective, totals, None, at_sampling_weights=number == 0)
            norms.append(self.learner.step(lr))
        return self._mismatch() | self._summary(trained, norms)

    def _minibatches(self, samples: Sequence[Sample]) -> list[tuple[list[Sample], Totals]]:
        """Of each minibatch, the samples that have a gradient. The rest count only in its totals."""
        settings, minibatches = self.settings, []
        for indices in np.array_split(range(len(samples)), settings.updates_per_rollout):
            part = [samples[index] for index in indices]
            unmasked = [s for s in part if s.reward is not None and not (settings.mask_cut_off and s.cut_off)]
            if useful := [sample for sample in unmasked if sample.advantage or settings.kl]:
                tokens = sum(len(sample.rollout.token_ids) for sample in unmasked)
                minibatches.append((useful, Totals(len(part), tokens, settings.max_new_tokens)))
        return minibatches

    def _objective(self, samples: Sequence[Sample], lr: float) -> Objective:
        objective = objective_for(self.settings)
        if not (
            isinstance(objective.clip, Band)
            and objective.clip.scaled
            and self.settings.updates_per_rollout > 1
        ):
            return objective
        if self.noise is None:
            self.noise = self._measure_noise(samples[:: -(-len(samples) // _NOISE_SAMPLES)], lr)
        return replace(objective, clip=replace(objective.clip, noise=self.noise))

    def _measure_noise(self, samples: Sequence[Sample], lr: float) -> float:
        """A random step teaches nothing, so what it does to the log-ratios is their noise floor."""
        group, rollouts = current_group(), _rollouts(own(samples))
        before = self.learner.score(rollouts)
        group.barrier()
        with self.learner.network.perturbed(self.learner.scheme, lr):
            after = self.learner.score(rollouts)
        squares = [float((new - old).sum()) ** 2 / len(old) for old, new in zip(before, after, strict=True)]
        return math.sqrt(fmean(_everyones(squares)))

    def _recompute(self, samples: Sequence[Sample]) -> None:
        self._old.update(zip(samples, self.learner.score(_rollouts(samples)), strict=True))

    def _backward(
        self,
        samples: list[Sample],
        objective: Objective,
        totals: Totals,
        activation_cache: ActivationCache | None,
        at_sampling_weights: bool,
    ) -> None:
        def loss(span: slice, logprobs: Tensor) -> Tensor:
            part = samples[span]
            lengths, sampled = [len(sample.rollout.token_ids) for sample in part], _sampled(part)
            if activation_cache:
                logprobs = sampled + logprobs
            elif at_sampling_weights:
                self._old.update(zip(part, logprobs.detach().split(lengths), strict=True))
            old = sampled if self.aligned else torch.cat([self._old[sample] for sample in part])
            advantages = torch.tensor([sample.advantage for sample in part], dtype=torch.float32)
            responses = Responses(
                logprobs, old, sampled, torch.tensor(lengths), advantages, self._reference(part)
            )
            result = objective.loss(responses, totals)
            logprobs.register_hook(lambda gradient: self._note_gradient(part, gradient, sampled))
            self._figures["loss"].append(float(result.value.detach()))
            self._figures["correction"] += objective.correction(responses).tolist()
            for side, outside in (("low", result.below), ("high", result.above)):
                self._figures[side] += [float(each.mean()) for each in outside.float().split(lengths)]
            if responses.reference is not None:
                self._figures["kl"] += mismatch.divergence(responses.reference - logprobs.detach()).tolist()
            return result.value

        self.learner.backward(
            _rollouts(samples),
            loss,
            (activation_cache, [s.activation_rows or [] for s in samples]) if activation_cache else None,
        )

    @torch.no_grad()
    def _reference(self, samples: Sequence[Sample]) -> Tensor | None:
        if self.reference is None:
            return None
        return torch.cat(
            self.reference.score(_rollouts(samples), self.learner.scheme, self.learner.micro_batch_tokens)
        )

    def _note_gradient(self, samples: Sequence[Sample], gradient: Tensor, logprobs: Tensor) -> None:
        at_logits = (gradient * logprobs.expm1()).abs()  # half the L1 norm of each token's gradient there
        flagged = torch.from_numpy(np.concatenate([sample.error_flags for sample in samples]))
        self._figures["gradient"].append(float(at_logits.sum()))
        self._figures["error_gradient"].append(float(at_logits[flagged].sum()))

    def _mismatch(self) -> dict[str, float]:
        learned = [logprob for each in self._old.values() for logprob in each.tolist()]
        sampled = _sampled(list(self._old)).tolist()
        figures = mismatch.measure(torch.tensor(_everyones(learned)), torch.tensor(_everyones(sampled)))
        if self.aligned and figures["mismatch_max"]:
            self.aligned = False
            logger.warning(
                "Sampler and learner differ by %.1e, though the model passed the self-check. "
                "From here on it trains with an importance correction.",
                figures["mismatch_max"],
            )
        return figures

    def _summary(self, trained: Sequence[Sample], norms: Sequence[float]) -> dict[str, Any]:
        figures = defaultdict(list, grad_norm=[norm for norm in norms if math.isfinite(norm)])
        for part in current_group().gather(self._figures):
            for name, values in part.items():
                figures[name] += values

        def mean(name: str) -> float | None:
            return fmean(figures[name]) if figures[name] else None

        updates, gradient = len(figures["grad_norm"]), sum(figures["gradient"])
        if updates < len(norms):
            logger.warning(
                "A gradient was not finite, so its update was skipped. If this recurs, lower --lr."
            )
        return {
            "updates": updates,
            "skipped_updates": len(norms) - updates,
            "trained_tokens": sum(len(sample.rollout.token_ids) for sample in trained),
            "loss": sum(figures["loss"]) / updates if updates else None,
            "grad_norm": mean("grad_norm"),
            "kl": mean("kl"),
            "masked_low": mean("low"),
            "masked_high": mean("high"),
            "band_noise": self.noise,
            "correction_min": min(figures["correction"], default=None),
            "correction_max": max(figures["correction"], default=None),
            "error_gradient_share": sum(figures["error_gradient"]) / gradient if gradient else None,
        }
