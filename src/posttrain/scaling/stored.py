"""Writing and reading FIT.json."""

import json
import re
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.formats import refuse_newer
from posttrain.core.outputs import start_of
from posttrain.core.paths import expanded
from posttrain.scaling.result import Fit, GroupedFit
from posttrain.tables.text import read_pieces

_OPENING = re.compile(rb'\{\s*"format": ?\d+,\s*"law": ?"')


def write_fit(fit: Fit | GroupedFit, path: Path) -> None:
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(path, strict_json.dumps(fit) + "\n")


def is_fit(path: Path) -> bool:
    """By how it starts, which holds for a fit that was cut short, too."""
    return bool(_OPENING.match(start_of(path, 256)))


def read_fit(name: str, group: str | None = None) -> Fit:
    stored = read_fits(expanded(name))
    if isinstance(stored, Fit):
        if group is not None:
            raise UserError(f"{name} holds one fit and no groups. Leave out --group.")
        return stored
    if group is None and len(stored.groups) == 1:
        return next(iter(stored.groups.values()))
    if group not in stored.groups:
        raise UserError(
            f"{name} has a fit for each {stored.group}. Give --group: {', '.join(stored.groups)}."
        )
    return stored.groups[group]


def read_fits(path: Path) -> Fit | GroupedFit:
    try:
        document = json.loads("".join(read_pieces(path, 1 << 20)))
        refuse_newer("fit", document["format"], path, "fit again")
        stored: Fit | GroupedFit = TypeAdapter(GroupedFit if "groups" in document else Fit).validate_python(
            document
        )
        for fit in stored.groups.values() if isinstance(stored, GroupedFit) else [stored]:
            _check(fit)
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Fit it first, with `posttrain fit --out FIT.json`.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (ValueError, LookupError, TypeError, RecursionError, EOFError):
        raise UserError(
            f"{path} is not a fit, or is damaged. Write one with `posttrain fit --out`."
        ) from None
    return stored


def _check(fit: Fit) -> None:
    """A whole fit can work out its own points."""
    curves = fit.state.curves(fit.law)
    with np.errstate(all="ignore"):
        values = curves(curves.points.where(np.ones(len(curves.points), bool)).columns)
    if (
        len(curves) < 3
        or not values.size
        or not np.isfinite(values[0] - curves.points[curves.law.outcome]).all()
    ):
        raise ValueError
