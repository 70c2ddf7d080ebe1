"""Lists and ranges, in words."""

import math
from collections.abc import Sequence

from posttrain.scaling.quantities import shown


def some_of(names: Sequence[str], separator: str, most: int = 5) -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def span(low: float | None, high: float | None) -> str:
    if low is None or math.isinf(low):
        return "out of reach"
    return f"{shown(low)} or more" if high is None or math.isinf(high) else f"{shown(low)} to {shown(high)}"
