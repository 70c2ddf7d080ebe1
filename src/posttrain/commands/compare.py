"""`posttrain compare`: data sets or models side by side."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from posttrain.config.base import Settings, command
from posttrain.core.errors import UserError
from posttrain.core.files import destination, is_our_figure, save_figure
from posttrain.selection.store import StoredScores

if TYPE_CHECKING:
    from posttrain.selection.comparison import Comparison


class CompareSettings(Settings):
    folders: tuple[str, ...] = Field(min_length=1)
    """The --out folders of `posttrain score`. The others are set against the first."""
    plot: str | None = Field(default=None, min_length=1)
    """Draw the layer curves in this .png, .svg or .pdf file."""


@command(CompareSettings, positional="folders")
def compare(settings: CompareSettings) -> "Comparison":
    """Set scores side by side: means, effect sizes, rank correlations and layer curves."""
    if settings.plot and Path(settings.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {settings.plot} must end in .png, .svg or .pdf.")
    folders = [StoredScores.read(folder) for folder in settings.folders]

    from posttrain.selection import comparison

    if not settings.plot:
        return comparison.Comparison.of(folders)
    is_ours = partial(is_our_figure, sizes=[comparison.INCHES], dpi=comparison.DPI)
    path = destination("--plot", settings.plot, "a plot of layer curves", is_ours)
    result = comparison.Comparison.of(folders)
    if not (layers := {each.name: each.layers for each in result.sets if each.layers}):
        raise UserError("--plot draws the spectrum metric, which none of these folders has.")
    save_figure(comparison.draw(layers), path, comparison.DPI)
    return replace(result, plot=settings.plot)
