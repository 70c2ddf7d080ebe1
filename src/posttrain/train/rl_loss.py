"""Turns a step's samples into minibatches, each with a loss for `Policy.backward`.

When sampler and learner are aligned, the sampler's log-probabilities are the learner's "old" ones, and
`RLLoss._loss` is all there is to it. The rest of this file checks that they are, at every step, and serves
the learner that is not aligned.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from posttrain.data import Example, Rollout
from posttrain.distributed import current_group
from posttrain.evaluation.samples import Sample
from posttrain.model import ModelSource
from posttrain.model.verify import load_network
from posttrain.policy import Loss, Policy, per_token
from posttrain.train.objectives import OBJECTIVES, Band, ClippedLoss, Responses, Totals, divergence
from posttrain.train.settings import RLSettings
from posttrain.train.trainer import Metrics

logger = logging.getLogger(__name__)

_NOISE_SAMPLES = 16


class RLLoss:
    def __init__(
        self, policy: Policy, source: ModelSource, settings: RLSettings, teacher: Policy | None = None
    ) -> None:
        self._policy, self._settings, self._teacher = policy, settings, teacher
        self.objective = OBJECTIVES[settings.objective].configured(settings)
        same_weights = policy.learner_scheme.weight_bits == policy.scheme.weight_bits
        self.aligned = all(current_group().gather(policy.exact)) and same_weights
        """Whether the learner's log-probabilities are the sampler's, bit for bit."""
        self.noise: float | None = None
        """The rounding noise that TBPO's band allows for, once it has been measured."""
        self._reference = load_network(source, policy.learner_scheme, frozen=True) if settings.kl else None

    def minibatches(
        self, samples: Sequence[Sample], step: int, lr: float
    ) -> Iterator[tuple[list[Rollout], Loss]]:
        """Yields this process's rollouts of each minibatch. Every process is given all the samples."""
        minibatches = self._split(samples)
        self._samples = {id(sample.rollout): sample for sample in samples}
        self._trained = [sample for useful, _ in minibatches for sample in useful]
        self._old: dict[Sample, Tensor] = {}  # What the learner itself computed at the sampling weights.
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._widen_band(samples, lr)
        self._score_before_updates(_own(samples), _own(minibatches[0][0]) if minibatches else [], step)
        for number, (useful, totals) in enumerate(minibatches):
            yield _rollouts(_own(useful)), partial(self._loss, totals, number == 0)

    def _split(self, samples: Sequence[Sample]) -> list[tuple[list[Sample], Totals]]:
        """Returns the samples of each minibatch that have a gradient. The rest count only in its totals."""
        settings, minibatches = self._settings, []
        for indices in np.array_split(range(len(samples)), settings.updates_per_rollout):
            part = [samples[index] for index in indices]
            unmasked = [s for s in part if s.reward is not None and not (settings.mask_cut_off and s.cut_off)]
            if useful := [sample for sample in unmasked if sample.advantage or settings.kl or self._teacher]:
                tokens = sum(sample.rollout.trained_tokens for sample in unmasked)
                minibatches.append((useful, Totals(len(part), tokens, settings.max_new_tokens)))
        return minibatches

    def _loss(self, totals: Totals, is_first: bool, rollouts: Sequence[Example], logprobs: Tensor) -> Tensor:
        samples = [self._samples[id(each)] for each in rollouts]
        lengths, sampled = [each.trained_tokens for each in rollouts], _sampled(samples)
        if is_first and not self._policy.has_activations(rollouts[0]):
            self._old.update(zip(samples, logprobs.detach().split(lengths), strict=True))
        old = sampled if self.aligned else torch.cat([self._old[sample] for sample in samples])
        advantages = per_token(rollouts, "advantages").float()
        if self._teacher:  # This is on-policy distillation's estimate of the reverse KL's gradient.
            gaps = torch.cat(self._teacher.score(rollouts)) - sampled
            advantages += self._settings.teacher_weight * gaps
            self._figures["teacher_kl"] += (-gaps).tolist()
        reference = self._reference_logprobs(rollouts)
        responses = Responses(logprobs, old, sampled, torch.tensor(lengths), advantages, reference)
        loss = self.objective.loss(responses, totals)
        self._note(samples, responses, loss)
        return loss.value

    @torch.no_grad()
    def _reference_logprobs(self, rollouts: Sequence[Example]) -> Tensor | None:
        if self._reference is None:
            return None
        policy = self._policy
        return torch.cat(self._reference.score(rollouts, policy.learner_scheme, policy.micro_batch_tokens))

    # Alignment.

    def _score_before_updates(self, own: list[Sample], first: list[Sample], step: int) -> None:
        """The first minibatch is scored by its own forward pass. This scores whatever else is needed."""
        needed = [] if self.aligned else _own(self._trained)[len(first) :]
        # A replayed minibatch has no forward pass, and the mismatch must stay a measurement.
        is_replayed = all(self._policy.has_activations(sample.rollout) for sample in first)
        for samples in (needed, [own[step % len(own)]] if own and is_replayed else []):
            self._old.update(zip(samples, self._policy.logprobs(_rollouts(samples)), strict=True))

    def _check_alignment(self) -> dict[str, float]:
        learned = [logprob for each in self._old.values() for logprob in each.tolist()]
        sampled = _sampled(list(self._old)).tolist()
        figures = mismatch(torch.tensor(_everyones(learned)), torch.tensor(_everyones(sampled)))
        if self.aligned and figures["mismatch_max"]:
            self.aligned = False
            logger.warning(
                "Sampler and learner differ by %.1e, though the model passed the self-check. "
                "From here on it trains with an importance correction.",
                figures["mismatch_max"],
            )
        return figures

    def _widen_band(self, samples: Sequence[Sample], lr: float) -> None:
        """A random step teaches nothing, so what it does to the log-ratios is their noise floor."""
        clip, policy = self.objective.clip, self._policy
        if not (isinstance(clip, Band) and clip.scaled and self._settings.updates_per_rollout > 1):
            return
        if self.noise is None:
            rollouts = _rollouts(_own(samples[:: math.ceil(len(samples) / _NOISE_SAMPLES)]))
            before = policy.logprobs(rollouts)
            current_group().barrier()
            with policy.network.perturbed(policy.learner_scheme, lr):
                pairs = zip(before, policy.logprobs(rollouts), strict=True)
            squares = [float((new - old).sum()) ** 2 / len(old) for old, new in pairs]
            self.noise = math.sqrt(fmean(_everyones(squares)))
        self.objective = replace(self.objective, clip=replace(clip, noise=self.noise))

    # Metrics.

    def _note(self, samples: Sequence[Sample], responses: Responses, loss: ClippedLoss) -> None:
        figures, lengths = self._figures, responses.lengths.tolist()
        figures["loss"].append(float(loss.value.detach()))
        figures["correction"] += self.objective.correction(responses).tolist()
        for side, outside in (("low", loss.below), ("high", loss.above)):
            figures[side] += [float(each.mean()) for each in outside.float().split(lengths)]
        if responses.reference is not None:
            figures["kl"] += divergence(responses.reference - responses.current.detach()).tolist()
        flagged = torch.from_numpy(np.concatenate([sample.error_flags for sample in samples]))
        sampled = responses.sampled

        def note_gradient(gradient: Tensor) -> None:
            # This is half the L1 norm of each token's gradient at the logits.
            at_logits = (gradient * sampled.expm1()).abs()
            figures["gradient"].append(float(at_logits.sum()))
            figures["error_gradient"].append(float(at_logits[flagged].sum()))

        responses.current.register_hook(note_gradient)

    def metrics(self, norms: Sequence[float]) -> Metrics:
        """Ends the step. `norms` holds the gradient's norm in each minibatch."""
        alignment = self._check_alignment()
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
        taught = {"teacher_kl": mean("teacher_kl")} if self._teacher else {}
        return (
            alignment
            | taught
            | {
                "updates": updates,
                "skipped_updates": len(norms) - updates,
                "trained_tokens": sum(sample.rollout.trained_tokens for sample in self._trained),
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
        )


def mismatch(learner: Tensor, sampler: Tensor) -> dict[str, float]:
    """Measures how far the learner's log-probabilities are from the sampler's, at the same weights."""
    log_ratios = learner.double() - sampler.double()
    ratios = log_ratios.exp()
    return {
        "mismatch_max": float(log_ratios.abs().max()),
        "mismatch_tokens": len(log_ratios),
        "mismatch_kl": float(divergence(log_ratios).mean()),
        "mismatch_chi2": float(log_ratios.expm1().square().mean()),
        "mismatch_ess": float(ratios.mean().square() / ratios.square().mean()),
    }


def _own(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.is_own]


def _rollouts(samples: Sequence[Sample]) -> list[Rollout]:
    return [sample.rollout for sample in samples]


def _sampled(samples: Sequence[Sample]) -> Tensor:
    return per_token(_rollouts(samples), "logprobs").float()


def _everyones(values: list[float]) -> list[float]:
    return [value for part in current_group().gather(values) for value in part]
