"""Ranges, in words."""

import math

from posttrain.scaling.quantities import shown


def span(low: float | None, high: float | None) -> str:
    if low is None or math.isinf(low):
        return "out of reach"
    return f"{shown(low)} or more" if high is None or math.isinf(high) else f"{shown(low)} to {shown(high)}"
