"""The settings of `fit`, `forecast` and `plan`."""

from pathlib import PurePath
from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from posttrain.config import EncodingSettings
from posttrain.config.base import Settings
from posttrain.scaling.laws import LAWS

if TYPE_CHECKING:
    LawName = str
else:
    LawName = Literal[*LAWS]
_USES = ", ".join(f"{law.name} ({law.use})" for law in LAWS.values())


class SourceSettings(EncodingSettings):
    column: tuple[str, ...] = ()
    """Where a role is under another name, as in `loss=test_loss`."""
    set: tuple[str, ...] = ()
    """A value for every row, as in `params=7B` or `samples_per_step=512`. `small.log:params=1B`
    applies to the runs with `small.log` in their name."""


class FitSettings(SourceSettings):
    source: tuple[str, ...] = Field(min_length=1)
    """A table, a run folder, a folder of runs, or a log of TRL, verl, Weights & Biases or TensorBoard."""
    law: LawName = Field(description=f"The law to fit: {_USES}.")
    where: tuple[str, ...] = ()
    """Use only the rows that meet a condition, as in 'params<=32B' or family=OPT."""
    group: str | None = Field(default=None, min_length=1)
    """Fit each value of this column apart, and show the fits side by side."""
    out: str | None = Field(default=None, min_length=1)
    """Save the fit here, for `forecast` and `plan`. Only an earlier fit is replaced."""
    plot: str | None = None
    """Draw the fit to this PNG, SVG or PDF file."""

    @model_validator(mode="after")
    def _plot_has_a_format(self) -> Self:
        if self.plot is not None and PurePath(self.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError("--plot must end in .png, .svg or .pdf.")
        return self


class SavedFitSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    fit: str = Field(min_length=1)
    """The file that `posttrain fit --out` wrote."""
    group: str | None = None
    """Which fit or run to use, if there are several."""
    pilot: tuple[str, ...] = ()
    """A short run of a new size, which pins that size's intercept in an RL law."""


class ForecastSettings(SourceSettings, SavedFitSettings):
    fit: str = Field(min_length=1)
    """A run folder, another trainer's log, a table of steps, or the file that `posttrain fit` wrote."""
    at: tuple[str, ...] = ()
    """For a run, `step=500`, or `hours=2` more; by default, twice its steps. For a fit, each input of the
    law, as in `params=72B` or `samples=1e5`, where a step may stand for the last."""


class PlanSettings(SourceSettings, SavedFitSettings):
    budget: str | None = None
    """The FLOPs to spend, as in 1e21."""
    target: str | None = None
    """The loss or score to reach, as in 0.4 or 60%."""
    at: tuple[str, ...] = ()
    """Plan for one model, as in `params=7B`. `unique_tokens=1B` discounts the tokens that repeat."""
    models: str | None = None
    """A table of the base models to choose among. Default: those that were fitted."""
    pretrained: bool = False
    """Pre-training is paid for: choose among base models, and spend everything on fine-tuning."""
    tokens_per_sample: float | None = Field(default=None, ge=1, le=10**9)
    """Prompt and response together. Default: as in the fitted runs."""
    problems: int | None = Field(default=None, ge=1, le=10**15)
    """How many distinct problems there are to train on. Default: as in the fitted runs."""

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if (self.budget is None) == (self.target is None):
            raise ValueError("Give either --budget FLOPS or --target VALUE.")
        return self
