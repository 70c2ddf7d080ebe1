"""Finds what the given paths hold, and gives each thing a short name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.quality.store import SCORES, Scores
from posttrain.reporting.runs import Run
from posttrain.runs.manifest import Manifest
from posttrain.scaling.result import Fit
from posttrain.scaling.stored import read_fits

_ADVICE = "Name the --out of `rl`, `sft`, `score`, `sweep`, `trial` or `fit`."


@dataclass(frozen=True)
class Sources:
    runs: list[Run] = field(default_factory=list)
    scores: dict[str, Scores] = field(default_factory=dict)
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
        elif manifest.command in ("rl", "sft"):
            self.runs.append(run := Run.read(name, path, manifest))
            if not run.finished:
                self.notes.append(f"{name} is unfinished: this shows it at {run.position}.")
        elif manifest.command != "score":
            raise UserError(f"{path} was made by `posttrain {manifest.command}`. {_ADVICE}")
        elif not (path / SCORES).is_file():
            self.notes.append(f"{name} is left out, because its scoring is unfinished.")
        elif (scores := Scores.read(path)).rows:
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
