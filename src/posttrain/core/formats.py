"""The version of each stored format. docs/compatibility.md says when one is raised."""

from pathlib import Path
from typing import Literal

from posttrain.core.errors import UserError

Kind = Literal["run", "fit", "job"]

FORMATS: dict[Kind, int] = {"run": 1, "fit": 1, "job": 1}

MANIFEST = "posttrain.json"
"""Holds the `run` format of a command's whole output folder."""

CONFIG = "config.toml"
"""Lies beside the manifest, and holds the same settings for --config."""


def refuse_newer(kind: Kind, found: int, path: Path, otherwise: str) -> None:
    """`otherwise` is what the user can do without upgrading."""
    if found > FORMATS[kind]:
        raise UserError(
            f"{path} was written by a newer posttrain ({kind} format {found}; this one reads "
            f"{FORMATS[kind]}). Upgrade posttrain, or {otherwise}."
        )
