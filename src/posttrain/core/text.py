"""Formats counts, lists and tables for people to read."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], separator: str, most: int = 5) -> str:
    """Joins the first `most` names, and says how many more there are."""
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading, and a column with nothing under it is left out.

    The first column is flush left, and the others flush right.
    """
    names, *others = zip(*rows, strict=True)
    columns = [_padded(names, "<"), *(_padded(cells, ">") for cells in others if any(cells[1:]))]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _padded(cells: Sequence[str], side: str) -> list[str]:
    width = max(map(len, cells))
    return [f"{cell:{side}{width}}" for cell in cells]
