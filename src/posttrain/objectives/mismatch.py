"""How far the learner is from the sampler, at the same weights."""

from torch import Tensor


def divergence(log_ratios: Tensor) -> Tensor:
    """ρ - 1 - log ρ, whose mean estimates a KL divergence and is never negative."""
    return log_ratios.expm1() - log_ratios


def measure(learner: Tensor, sampler: Tensor) -> dict[str, float]:
    """Over the tokens of both, where ρ is the learner's probability over the sampler's."""
    log_ratios = learner.double() - sampler.double()
    ratios = log_ratios.exp()
    return {
        "mismatch_max": float(log_ratios.abs().max()),
        "mismatch_tokens": len(log_ratios),
        "mismatch_kl": float(divergence(log_ratios).mean()),
        "mismatch_chi2": float(log_ratios.expm1().square().mean()),
        "mismatch_ess": float(ratios.mean().square() / ratios.square().mean()),
    }
