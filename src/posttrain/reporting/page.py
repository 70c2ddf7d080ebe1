"""Puts the sections in order, and renders them as one file that asks for nothing else."""

import base64
import hashlib
from dataclasses import dataclass, replace
from datetime import datetime
from importlib import resources
from typing import Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from posttrain.core import progress
from posttrain.core.words import counted
from posttrain.reporting import forecasts, spectra, training
from posttrain.reporting.blocks import Finding, Remarks, Section, Tile
from posttrain.reporting.conclusion import conclude
from posttrain.reporting.curves import Overlay
from posttrain.reporting.outcomes import Outcome
from posttrain.reporting.runs import arms_of
from posttrain.reporting.samples import Samples
from posttrain.reporting.sources import Sources


@dataclass(frozen=True)
class Page:
    subject: str
    conclusion: Finding
    tiles: list[Tile]
    notices: list[Remarks]
    before_samples: list[Section]
    samples: Samples
    after_samples: list[Section]

    @classmethod
    def of(cls, sources: Sources, samples: Samples) -> Self:
        runs = sources.runs
        outcomes = {run.name: outcome for run in runs if (outcome := Outcome.of(run))}
        overlay = Overlay(arms_of(runs))
        before: list[Section | None] = []
        with progress.task("Drawing the charts"):
            if outcomes:
                before += [
                    training.learning(overlay, outcomes),
                    training.stability(overlay),
                    training.time_spent(runs),
                ]
            after = [spectra.section(sources.scores)] if sources.scores else []
            after += [forecasts.section(name, fit) for name, fit in sources.fits.items()]
        if outcomes or (runs and not after):
            conclusion = conclude(overlay.arms, outcomes)
        elif after and after[0].finding:
            conclusion, after[0] = after[0].finding, replace(after[0], finding=None)
            if len(fits := list(sources.fits)) > 1 and not sources.scores:
                conclusion = conclusion.adding(f"This is {fits[0]}, the first of {len(fits)} fits.")
        else:
            conclusion = Finding("There is nothing to report yet.")
        return cls(
            subject=_subject(sources),
            conclusion=conclusion,
            tiles=training.tiles(runs[0], outcomes[runs[0].name]) if len(runs) == 1 and outcomes else [],
            notices=[Remarks(sources.notes, warning=True), training.warnings(runs)],
            before_samples=[each for each in before if each],
            samples=samples,
            after_samples=after + ([training.settings(runs)] if runs else []),
        )

    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader(__package__),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        script = (resources.files(__package__) / "templates" / "samples.js").read_text("utf-8")
        return templates.get_template("page.html").render(
            page=self,
            script=Markup(script),
            script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            written=datetime.now().astimezone(),
        )


def _subject(sources: Sources) -> str:
    if len(sources.runs) == 1 and not sources.scores and not sources.fits:
        run = sources.runs[0]
        facts = map(run.manifest.settings.get, ("model", "data", "quant", "objective"))
        return " · ".join([run.name, *(str(fact) for fact in facts if fact and fact != "none")])
    kinds = {"run": sources.runs, "scored set": sources.scores, "fit": sources.fits}
    return " · ".join(counted(len(found), noun) for noun, found in kinds.items() if found)
