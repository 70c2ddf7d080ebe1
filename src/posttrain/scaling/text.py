"""Plain-text tables and ranges."""

import math
from collections.abc import Sequence

from posttrain.scaling.quantities import shown


def aligned(heading: Sequence[str], *rows: Sequence[str]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [cells for cells in zip(heading, *rows, strict=True) if any(cells[1:])]
    padded = [[cell.ljust(max(map(len, cells))) for cell in cells] for cells in columns]
    return "\n".join("   ".join(line).rstrip() for line in zip(*padded, strict=True))


def some_of(names: Sequence[str], separator: str, most: int = 5) -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def span(low: float | None, high: float | None) -> str:
    if low is None or math.isinf(low):
        return "out of reach"
    return f"{shown(low)} or more" if high is None or math.isinf(high) else f"{shown(low)} to {shown(high)}"
