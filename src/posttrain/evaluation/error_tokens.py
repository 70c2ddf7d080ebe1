"""Finds the spans where a response has fallen into a loop or into noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

LONGEST_PERIOD = 64
FEWEST_REPEATED = 16  # so that "1,000,000,000" and a table's rule are no loop
CIRCLING_WINDOW, CIRCLING_SHARE, CIRCLING_MEMORY = 64, 0.7, 256
GARBLED_WINDOW = 8
GARBLED_LOGPROB = -5.0  # fluent text averages about -1 a token, even at temperature 1

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class ErrorSpan:
    kind: Literal["repeated", "garbled"]
    start: int
    end: int
    """In tokens of the response, exclusive."""


def find(token_ids: Sequence[int], logprobs: Sequence[float], cut_off: bool = False) -> list[ErrorSpan]:
    repeated = _repeated(np.asarray(token_ids))
    if cut_off:  # Tables and code reuse their words as much as a loose loop does, but they come to an end.
        repeated |= _circling(token_ids)
    garbled = _garbled(np.asarray(logprobs)) & ~repeated
    spans = [ErrorSpan("repeated", *run) for run in _runs(repeated)]
    return sorted(spans + [ErrorSpan("garbled", *run) for run in _runs(garbled)], key=lambda span: span.start)


def flags(spans: Sequence[ErrorSpan], length: int) -> Flags:
    flagged = np.zeros(length, dtype=bool)
    for span in spans:
        flagged[span.start : span.end] = True
    return flagged


def rate_by_position(responses: Sequence[Flags]) -> dict[str, float]:
    """The share of tokens flagged at positions 0-31, 32-63, 64-127 and so on."""
    rates, start, end = {}, 0, 32
    while any(len(each) > start for each in responses):
        rates[f"{start}-{end - 1}"] = float(np.concatenate([each[start:end] for each in responses]).mean())
        start, end = end, 2 * end
    return rates


def _repeated(tokens: NDArray[np.int64]) -> Flags:
    """The second and later copies of a block that occurs three or more times in a row."""
    flagged = np.zeros(len(tokens), dtype=bool)
    for period in range(1, min(LONGEST_PERIOD, len(tokens) // 3) + 1):
        echoes, needed = tokens[period:] == tokens[:-period], max(2 * period, FEWEST_REPEATED)
        if echoes.sum() >= needed:
            for start, end in _runs(echoes):
                flagged[start + period : end + period] |= end - start >= needed
    return flagged


def _circling(tokens: Sequence[int]) -> Flags:
    """Loops whose numbers or words vary: windows where most pairs of tokens were lately used twice before."""
    places, worn = defaultdict[tuple[int, int], list[int]](list), np.zeros(len(tokens), dtype=bool)
    for at, pair in enumerate(pairwise(tokens), 1):
        worn[at] = len(places[pair]) > 1 and at - places[pair][-2] <= CIRCLING_MEMORY
        places[pair].append(at)
    return _in_windows_over(worn, CIRCLING_WINDOW, CIRCLING_SHARE)


def _garbled(logprobs: NDArray[np.float64]) -> Flags:
    """Windows that the model itself finds far less likely than language."""
    return _in_windows_over(-logprobs, GARBLED_WINDOW, -GARBLED_LOGPROB)


def _in_windows_over(values: NDArray[Any], width: int, mean: float) -> Flags:
    if len(values) < width:
        return np.zeros(len(values), dtype=bool)
    window = np.ones(width)
    return np.convolve(np.convolve(values, window, mode="valid") > mean * width, window) > 0


def _runs(flagged: Flags) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flagged, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
