"""Gradients and optimiser steps."""

from posttrain.learner.learner import Learner
from posttrain.learner.optimizer import Optimizer

__all__ = ["Learner", "Optimizer"]
