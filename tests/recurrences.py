"""A case for each rule of recurrence, which the tests of every back end share."""

import torch

from posttrain.kernels import Convolution, DeltaRule, Recurrence
from tests.tiny import random

RULES = [Convolution(4, 150), Convolution(3, 20), DeltaRule(2, 10, 18)]
# From zeros, forked from another state, skipped, and in place. Two are shorter than a convolution's state.
RUNS = [(0, 19, -1, 0), (19, 2, 1, 2), (21, 0, 1, 3), (21, 1, 4, 4)]
ROWS = 22


def case(rule):
    """Returns the input, runs and states, the gradients of the output and the states, and any weights."""
    if isinstance(rule, Convolution):
        input, weights = random(ROWS, rule.outputs), [random(rule.taps, rule.outputs)]
    else:
        heads = random(ROWS, rule.heads * (2 * rule.key_dim + rule.value_dim)) / rule.key_dim**0.5
        gates = random(ROWS, rule.heads).sigmoid()
        input, weights = torch.cat([heads, gates.log(), gates.flip(0)], 1), []
    states = [random(5, rule.state_size, seed=seed) for seed in (1, 2)]
    runs = torch.tensor(RUNS, dtype=torch.int32)
    return input, runs, states[0], random(ROWS, rule.outputs, seed=3), states[1], *weights


def forward_and_backward(rule, backend, input, runs, states, gradient, for_states, weights=None):
    for_input, out = torch.zeros_like(input), torch.zeros_like(gradient)
    call = Recurrence(rule, input, weights, runs, states)
    for_weights = backend.recur_backward(call, gradient, for_states, for_input)
    backend.recur(call, out)
    return out, states, for_input, for_states, *([] if weights is None else [for_weights])
