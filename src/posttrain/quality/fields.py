"""The scores that rows can be ranked by, and which end of each is the better."""

from typing import Literal

Better = Literal["high", "low"]

ATTENTION = ("q", "k", "v", "o")
SPECTRAL: dict[str, Better] = {"nuclear_norm": "low", "effective_rank": "high"}
FIELDS: dict[str, Better] = {
    **{name + kind: better for kind in ("", "_residual", "_window") for name, better in SPECTRAL.items()},
    **dict.fromkeys(("ifd", "instag", "difficulty", "reward", "loss"), "high"),
}
GIVEN_BY = {
    "spectrum": "nuclear_norm",
    "ifd": "ifd",
    "instag": "instag",
    "difficulty": "difficulty",
    "reward": "reward",
}
"""The field that shows whether a metric gave a row a value."""
