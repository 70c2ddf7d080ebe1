"""The sampler, and what it returns."""

from posttrain.data import Rollout
from posttrain.sampler.engine import Interlocutor, Request, Sampler
from posttrain.sampler.sampling import SamplingParams
from posttrain.sampler.scheduler import ActivationAllocator, Sequence

__all__ = [
    "ActivationAllocator",
    "Interlocutor",
    "Request",
    "Rollout",
    "Sampler",
    "SamplingParams",
    "Sequence",
]
