"""Gradients and optimiser steps."""

from posttrain.learner.learner import Learner
from posttrain.learner.optimizer import Optimizer
from posttrain.learner.shards import Shards

__all__ = ["Learner", "Optimizer", "Shards"]
