"""The sampler, and what it returns."""

from posttrain.rollout.engine import Request, Sampler
from posttrain.rollout.sampling import Rollout, SamplingParams
from posttrain.rollout.scheduler import ActivationAllocator, Sequence

__all__ = ["ActivationAllocator", "Request", "Rollout", "Sampler", "SamplingParams", "Sequence"]
