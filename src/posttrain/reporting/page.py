"""Finds the runs, scores and fits in the given paths, and renders them as one self-contained HTML page."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Self

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.text import counted
from posttrain.reporting import sections
from posttrain.reporting.blocks import Finding, Remarks, Section, Stat
from posttrain.reporting.outcomes import Outcome, conclude
from posttrain.reporting.runs import Run, Samples, arms_of
from posttrain.reporting.sections import Overlay
from posttrain.runs.output import Manifest
from posttrain.scaling.result import Fit, read_fits
from posttrain.selection.store import SCORES, StoredScores

_ADVICE = "Name the --out of `rl`, `sft`, `score`, `sweep`, `trial` or `fit`."


@dataclass(frozen=True)
class Sources:
    runs: list[Run] = field(default_factory=list)
    scores: dict[str, StoredScores] = field(default_factory=dict)
    fits: dict[str, Fit] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, locations: Sequence[str]) -> Self:
        sources = cls()
        given = [expanded(each) for each in locations]
        paths = {found.resolve(): found for path in given for found in sources._within(path)}
        for name, path in zip(_short_names(list(paths)), paths.values(), strict=True):
            sources._add(name, path)
        return sources

    def _within(self, path: Path) -> Iterator[Path]:
        if not path.exists():
            raise UserError(f"{path} does not exist. {_ADVICE}")
        if not path.is_dir():
            yield path
        elif not (manifest := Manifest.read(path)):
            yield from self._within_plain_folder(path)
        elif manifest.command in ("sweep", "trial"):
            runs = [each for each in sorted(path.glob("runs/*")) if Manifest.read(each)]
            if absent := {job.stem for job in path.glob("jobs/*.toml")} - {run.name for run in runs}:
                self.notes.append(f"These jobs of {path} have recorded nothing: {', '.join(sorted(absent))}.")
            yield from runs + sorted(path.glob("fits/*.json"))
        else:
            yield path

    def _within_plain_folder(self, folder: Path) -> Iterator[Path]:
        entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        ours = [each for each in entries if Manifest.read(each)]
        if not ours:
            raise UserError(f"{folder} holds no run and no scores. {_ADVICE}")
        if others := [each.name for each in entries if each not in ours and each.suffix != ".html"]:
            self.notes.append(f"Left out of {folder}, being neither runs nor scores: {', '.join(others)}.")
        for each in ours:
            yield from self._within(each)

    def _add(self, name: str, path: Path) -> None:
        if not (manifest := Manifest.read(path)):
            self._add_fits(name, path)
        elif manifest.trains:
            self.runs.append(run := Run.read(name, path, manifest))
            if not run.finished:
                self.notes.append(f"{name} is unfinished: this shows it at {run.position}.")
        elif manifest.command != "score":
            raise UserError(f"{path} was made by `posttrain {manifest.command}`. {_ADVICE}")
        elif not (path / SCORES).is_file():
            self.notes.append(f"{name} is left out, because its scoring is unfinished.")
        elif (scores := StoredScores.read(path)).rows:
            self.scores[name] = scores
        else:
            self.notes.append(f"{name} is left out, because none of its rows was scored.")

    def _add_fits(self, name: str, path: Path) -> None:
        stored = read_fits(path)
        if isinstance(stored, Fit):
            self.fits[name] = stored
        else:
            self.fits.update({f"{name}, {group}": fit for group, fit in stored.groups.items()})
            self.notes.extend(f"{name} has no fit for {each}: {why}" for each, why in stored.unfitted.items())


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The end of each path, made longer until it is that of no other."""
    names: dict[Path, str] = {}
    for length in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        ends = {path: "/".join(path.parts[-length:]) for path in paths}
        uses = Counter(ends.values())
        names = {path: end for path, end in ends.items() if uses[end] == 1} | names
    return [names[path] for path in paths]


@dataclass(frozen=True)
class Page:
    subject: str
    conclusion: Finding
    tiles: list[Stat]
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
                    sections.learning(overlay, outcomes),
                    sections.stability(overlay),
                    sections.time_spent(runs),
                ]
            after = [sections.scores_section(sources.scores)] if sources.scores else []
            after += [sections.fit_section(name, fit) for name, fit in sources.fits.items()]
        if outcomes or (runs and not after):
            conclusion = conclude(overlay.arms, outcomes)
        elif after and after[0].finding:
            conclusion, after[0] = after[0].finding, replace(after[0], finding=None)
            if len(fits := list(sources.fits)) > 1 and not sources.scores:
                conclusion = conclusion.adding(f"This is {fits[0]}, the first of {len(fits)} fits.")
        else:
            conclusion = Finding("There is nothing to report yet.")
        closing = [sections.settings(runs), sections.outlook_section(runs)] if runs else []
        return cls(
            subject=_subject(sources),
            conclusion=conclusion,
            tiles=sections.tiles(runs[0], outcomes[runs[0].name]) if len(runs) == 1 and outcomes else [],
            notices=[Remarks(sources.notes, warning=True), sections.warnings(runs)],
            before_samples=[each for each in before if each],
            samples=samples,
            after_samples=after + [each for each in closing if each],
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
