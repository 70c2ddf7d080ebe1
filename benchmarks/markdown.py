"""Tables for the docs."""

from collections.abc import Sequence


def table(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    body = [line([row[column] for column in columns]) for row in rows]
    return "\n".join([line(columns), line(["---"] * len(columns)), *body])
