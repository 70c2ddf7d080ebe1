"""The sampler, and what it returns."""

from posttrain.rollout.keeper import Keeper
from posttrain.rollout.records import Rollout, Sampling
from posttrain.rollout.sampler import Sampler

__all__ = ["Keeper", "Rollout", "Sampler", "Sampling"]
