"""Layers that carry a state. They follow native/kernels/recurrence.h, which explains the backward pass.

A program takes one run, for one head or one strip of channels. One compiled kernel serves runs of any length.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from posttrain.kernels.contract import Convolution, Recurrence
from posttrain.kernels.gpu.common import aligned, kernel, launch, power_of_two

_STRIP, _TIMES = 128, 8


def recur(call: Recurrence, out: Tensor) -> None:
    _launch(_convolve if isinstance(call.rule, Convolution) else _delta_rule, call, out)


def recur_backward(
    call: Recurrence, gradient: Tensor, for_states: Tensor, for_input: Tensor
) -> Tensor | None:
    gradients = aligned(gradient), for_states, for_input
    if call.weights is None:
        _launch(_delta_rule_backward, call, *gradients, gradient.new_empty(gradient.shape))
        return None
    _launch(
        _convolve_backward, call, *gradients, parts := gradient.new_zeros(len(call.runs), *call.weights.shape)
    )
    return parts.sum(0)


def _launch(function: Any, call: Recurrence, *arguments: Tensor) -> None:
    rule, shared = call.rule, (aligned(call.input), aligned(call.runs), call.states)
    if isinstance(rule, Convolution):
        assert call.weights is not None
        shape = {"TAPS": rule.taps, "WIDTH": rule.outputs, "TIMES": power_of_two(rule.taps, _TIMES)}
        grid = len(call.runs), -(-rule.outputs // _STRIP)
        launch(function, grid, *shared, aligned(call.weights), *arguments, **shape, STRIP=_STRIP)
    else:
        shape = {"HEADS": rule.heads, "KEY": rule.key_dim, "VALUE": rule.value_dim}
        shape |= {"KEYS": power_of_two(rule.key_dim), "VALUES": power_of_two(rule.value_dim)}
        launch(function, (len(call.runs), rule.heads), *shared, *arguments, **shape, num_warps=8)


@triton.jit
def _own_run(runs: tl.tensor) -> Any:
    run = runs + 4 * tl.program_id(0)
    return (
        tl.load(run).to(tl.int64),
        tl.load(run + 1),
        tl.load(run + 2).to(tl.int64),
        tl.load(run + 3).to(tl.int64),
    )


@triton.jit
def _at_times(
    rows: tl.tensor,
    states: tl.tensor,
    source: tl.tensor,
    time: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A run's inputs at these times. Those before its start are in its state."""
    own = tl.load(rows + time * WIDTH + column, (time >= 0) & (time < count) & (column < WIDTH), other=0.0)
    earlier = (source * (TAPS - 1) + time + (TAPS - 1)) * WIDTH + column
    return own + tl.load(states + earlier, (time < 0) & (earlier >= 0) & (column < WIDTH), other=0.0)


@kernel
def _convolve(
    input: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TIMES: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    first, count, source, target = _own_run(runs)
    if count == 0:
        return
    rows, offset = input + first * WIDTH, tl.arange(0, TIMES)[:, None]
    column = (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[None, :]
    for start in range(0, count, TIMES):
        time, total = start + offset, tl.zeros((TIMES, STRIP), tl.float32)
        for tap in tl.static_range(TAPS):
            x = _at_times(rows, states, source, time + (tap + 1 - TAPS), count, column, TAPS, WIDTH)
            total += x * tl.load(weights + tap * WIDTH + column, column < WIDTH)
        tl.store(out + (first + time) * WIDTH + column, total, (time < count) & (column < WIDTH))
    latest = _at_times(rows, states, source, count + offset - (TAPS - 1), count, column, TAPS, WIDTH)
    tl.debug_barrier()  # The state may be overwritten only once every thread has read it.
    tl.store(
        states + (target * (TAPS - 1) + offset) * WIDTH + column,
        latest,
        (offset < TAPS - 1) & (column < WIDTH),
    )


@kernel
def _convolve_backward(
    input: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    gradients: tl.tensor,
    for_states: tl.tensor,
    for_input: tl.tensor,
    parts: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TIMES: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """Goes from the last time to the first, so that the state's gradient is read before it is replaced."""
    first, count, source, target = _own_run(runs)
    if count == 0:
        return
    offset, column = tl.arange(0, TIMES)[:, None], (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[None, :]
    for_state = for_states + target * (TAPS - 1) * WIDTH + column
    for_weights = tl.zeros((TIMES, STRIP), tl.float32)
    for block in range(tl.cdiv(count + (TAPS - 1), TIMES) - 1, -1, -1):
        row = offset + block * TIMES  # This counts the state's rows, and then the run's.
        time, exists = row - (TAPS - 1), (row < count + (TAPS - 1)) & (column < WIDTH)
        total = tl.load(for_state + (row - count) * WIDTH, exists & (row >= count), other=0.0)
        x = _at_times(input + first * WIDTH, states, source, time, count, column, TAPS, WIDTH)
        for tap in tl.static_range(TAPS):
            reached = (row >= tap) & (row - tap < count) & (column < WIDTH)
            incoming = tl.load(gradients + (first + row - tap) * WIDTH + column, reached, other=0.0)
            total += incoming * tl.load(weights + tap * WIDTH + column, column < WIDTH, other=0.0)
            for_weights += tl.where(offset == tap, tl.sum(x * incoming, 0, keep_dims=True), 0.0)
        tl.debug_barrier()
        tl.store(for_input + (first + time) * WIDTH + column, total, exists & (time >= 0))
        tl.store(for_state + row * WIDTH, total, exists & (time < 0))
    cell = (tl.program_id(0).to(tl.int64) * TAPS + offset) * WIDTH + column
    tl.store(parts + cell, for_weights, (offset < TAPS) & (column < WIDTH))


@triton.jit
def _places(
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> Any:
    """Where this head's query, key, value, log-decay and strength are in a row, and which cells exist."""
    head, down, across = tl.program_id(1), tl.arange(0, KEYS)[:, None], tl.arange(0, VALUES)[None, :]
    query, value = head * KEY + down, 2 * HEADS * KEY + head * VALUE + across
    log_decay = HEADS * (2 * KEY + VALUE) + head
    return query, query + HEADS * KEY, value, log_decay, log_decay + HEADS, down < KEY, across < VALUE


@triton.jit
def _token(row: tl.tensor, places: tl.tuple) -> Any:
    query, key, value, log_decay, strength, is_key, is_value = places
    return (
        tl.load(row + query, is_key, other=0.0),
        tl.load(row + key, is_key, other=0.0),
        tl.load(row + value, is_value, other=0.0),
        tl.exp(tl.load(row + log_decay)),
        tl.load(row + strength),
    )


@kernel
def _delta_rule(
    input: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    first, count, source, target = _own_run(runs)
    if count == 0:
        return
    places, across = _places(HEADS, KEY, VALUE, KEYS, VALUES), tl.arange(0, VALUES)[None, :]
    cell, exists = places[0] * VALUE + across, places[5] & places[6]
    start = source * (HEADS * KEY * VALUE) + cell
    memory = tl.load(states + start, exists & (start >= 0), other=0.0)
    for row in range(first, first + count):
        query, key, value, decay, strength = _token(input + row * (HEADS * (2 * KEY + VALUE + 2)), places)
        memory *= decay
        memory += key * (strength * (value - tl.sum(memory * key, 0, keep_dims=True)))
        result = tl.sum(memory * query, 0, keep_dims=True)
        tl.store(out + (tl.program_id(1) + row * HEADS) * VALUE + across, result, places[6])
    tl.store(states + target * (HEADS * KEY * VALUE) + cell, memory, exists)


@kernel
def _delta_rule_backward(
    input: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    gradients: tl.tensor,
    for_states: tl.tensor,
    for_input: tl.tensor,
    errors: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    first, count, source, target = _own_run(runs)
    if count == 0:
        return
    ROW: tl.constexpr = HEADS * (2 * KEY + VALUE + 2)
    places, across = _places(HEADS, KEY, VALUE, KEYS, VALUES), tl.arange(0, VALUES)[None, :]
    at_query, at_key, at_value, at_decay, at_strength, is_key, is_value = places
    cell, exists, own = at_query * VALUE + across, is_key & is_value, tl.program_id(1) * VALUE + across
    start, final = (
        source * (HEADS * KEY * VALUE) + cell,
        for_states + target * (HEADS * KEY * VALUE) + cell,
    )

    memory = tl.load(states + start, exists & (start >= 0), other=0.0)
    for row in range(first, first + count):
        query, key, value, decay, strength = _token(input + row * ROW, places)
        memory *= decay
        error = value - tl.sum(memory * key, 0, keep_dims=True)
        memory += key * (strength * error)
        incoming = tl.load(gradients + row * (HEADS * VALUE) + own, is_value, other=0.0)
        tl.store(errors + row * (HEADS * VALUE) + own, error, is_value)
        tl.store(for_input + row * ROW + at_query, tl.sum(memory * incoming, 1, keep_dims=True), is_key)
    tl.debug_barrier()  # Each sweep reads what other threads wrote in the one before.

    for_memory = tl.load(final, exists, other=0.0)
    inner = tl.sum(memory * for_memory).to(tl.float64)
    for row in range(first + count - 1, first - 1, -1):
        query, key, value, decay, strength = _token(input + row * ROW, places)
        result, error = (
            for_input + row * ROW,
            tl.load(errors + row * (HEADS * VALUE) + own, is_value, other=0.0),
        )
        for_memory += query * tl.load(gradients + row * (HEADS * VALUE) + own, is_value, other=0.0)
        found = tl.sum(for_memory * key, 0, keep_dims=True)
        inner += tl.sum(query * tl.load(result + at_query, is_key, other=0.0)) - strength * tl.sum(
            found * value
        )
        tl.store(result + at_key, strength * tl.sum(for_memory * error, 1, keep_dims=True), is_key)
        tl.store(result + at_value, strength * found, is_value)
        tl.store(result + at_decay, inner.to(tl.float32))
        tl.store(result + at_strength, tl.sum(found * error))
        for_memory = decay * (for_memory - key * (strength * found))
    tl.store(final, for_memory, exists)
    tl.debug_barrier()

    memory = tl.load(states + start, exists & (start >= 0), other=0.0)
    for row in range(first, first + count):
        query, key, value, decay, strength = _token(input + row * ROW, places)
        memory *= decay
        result = for_input + row * ROW
        rest = tl.sum(memory * tl.load(result + at_value, is_value, other=0.0), 1, keep_dims=True)
        for_key = tl.load(result + at_key, is_key, other=0.0) - rest
        tl.debug_barrier()
        tl.store(result + at_key, for_key, is_key)
        memory += key * (strength * tl.load(errors + row * (HEADS * VALUE) + own, is_value, other=0.0))
