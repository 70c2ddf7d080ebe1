"""`posttrain compare`: data sets or models side by side."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.paths import expanded
from posttrain.core.settings import Settings, command
from posttrain.quality.store import Scores

if TYPE_CHECKING:
    from posttrain.quality.comparison import Comparison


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
    folders = [Scores.read(folder) for folder in settings.folders]

    from posttrain.quality import comparison, curves  # take a second, for scipy and matplotlib

    result = comparison.Comparison.of(folders)
    if settings.plot:
        if not (layers := {each.name: each.layers for each in result.sets if each.layers}):
            raise UserError("--plot draws the spectrum metric, which none of these folders has.")
        with explaining_storage_errors(f"write {settings.plot}"):
            (path := expanded(settings.plot)).parent.mkdir(parents=True, exist_ok=True)
            curves.draw(layers).savefig(path, dpi=110)
    return replace(result, plot=settings.plot)
