"""`posttrain sweep`: runs a grid of training jobs, and fits scaling laws to them."""

import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from posttrain.commands.scaling import fit
from posttrain.config.base import Settings, command, read_toml
from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError, located
from posttrain.core.files import expanded
from posttrain.runs import OutputFolder, RunFolder
from posttrain.runs.jobs import MAX_WORKERS, Job, JobOutcome, Runner
from posttrain.scaling.result import Fit, GroupedFit
from posttrain.scaling.settings import FitSettings
from posttrain.scaling.sources import LABELS
from posttrain.train.settings import RLSettings
from posttrain.train.sft import SFTSettings

logger = logging.getLogger(__name__)

MAX_JOBS = 10_000
_SETTINGS = {"rl": RLSettings, "sft": SFTSettings}
_DEFAULT_LAW = {"rl": "rl-data", "sft": "fine-tuning"}
_NAME_LENGTH = 120

TomlTable = dict[str, Any]


class SweepSettings(Settings):
    file: str = Field(min_length=1)
    """A TOML file with `command`, [settings], [grid], [[case]] and [[fit]]."""
    out: str = Field(min_length=1)
    """Holds the runs and the fits. The same command resumes, and tries failed jobs again."""
    workers: int = Field(default=1, ge=1, le=MAX_WORKERS)
    """Jobs at once. They share the cores, and each needs its own memory."""
    keep_models: bool = True
    """Keep each finished run's model and checkpoints. Without them it cannot be continued."""


@dataclass(frozen=True)
class SweepResult:
    out: str
    jobs: list[JobOutcome]
    fits: dict[str, Fit | GroupedFit]
    """The fits, keyed by the file that each is saved in."""
    unfitted: dict[str, str]
    """Why each of the others could not be made."""

    def __str__(self) -> str:
        failed = [f"  {job.name} failed: {job.error}" for job in self.jobs if job.error]
        count = f"{len(self.jobs) - len(failed)} of {len(self.jobs)} jobs finished, in {self.out}/runs."
        parts = ["\n".join([count, *failed])]
        parts += [f"{path}\n{each}" for path, each in self.fits.items()]
        return "\n\n".join(parts + [f"No fit for {path}: {why}" for path, why in self.unfitted.items()])


@command(SweepSettings, positional="file")
def sweep(settings: SweepSettings) -> SweepResult:
    """Run a grid of `rl` or `sft` jobs, and fit scaling laws to those that finish."""
    plan = Sweep.read(expanded(settings.file))
    stored = settings.model_dump()
    with OutputFolder.open(settings.out, stored, {}, list(stored), "sweep") as folder:
        begun = (RunFolder.stored_manifest(folder.path / "runs" / job.name) for job in plan.jobs)
        is_old = any(each and each.fingerprint_version == 1 for each in begun)
        jobs = [*map(_as_first_release, plan.jobs)] if is_old else plan.jobs
        outcomes = Runner(folder.path, settings.workers, settings.keep_models).run(jobs)
        finished = [each for each in outcomes if each.result]
        if not finished:
            raise UserError(f"Every job failed. {outcomes[0].name}: {outcomes[0].error}")
        for each in finished:
            durable.write_text(each.folder / LABELS, strict_json.dumps(plan.labels[each.name]))
        fits, unfitted = {}, {}
        for number, options in enumerate(plan.fits, 1):
            path = folder.path / "fits" / f"{number}-{options['law']}.json"
            try:
                fits[str(path)] = fit(
                    **options,
                    source=tuple(str(each.folder) for each in finished),
                    out=str(path),
                    plot=str(path.with_suffix(".png")),
                )
            except UserError as error:
                unfitted[str(path)] = str(error)
    return SweepResult(str(folder.path), outcomes, fits, unfitted)


def _as_first_release(job: Job) -> Job:
    """A sweep that version 0.1.0 began keeps that version's defaults, so that its jobs can be compared."""
    given, defaults = job.settings, dict[str, Any]()
    if given.get("quant", "").startswith("w4"):
        defaults["calibration_tokens"] = 0
    if job.command == "rl":
        defaults["backward"] = "integer"
        if not (given.get("lora_rank") or given["data"].startswith("builtin:arithmetic")):
            defaults["lr"] = 3e-6
    return replace(job, defaults=defaults)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: Literal["rl", "sft"]
    settings: TomlTable = {}
    grid: dict[str, list[Any]] = {}
    case: list[TomlTable] = []
    fit: list[TomlTable] = []


@dataclass(frozen=True)
class Sweep:
    """The jobs and fits of a sweep file. `read` checks every setting, so that no job starts in vain."""

    jobs: list[Job]
    labels: dict[str, TomlTable]
    """For each job, the constant columns that a fit can read."""
    fits: list[TomlTable]

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_toml(path)
        if isinstance(stored.get("fit"), dict):  # A single [fit] may stand for [[fit]].
            stored["fit"] = [stored["fit"]]
        with located(str(path)):
            file = _validated(stored)
            count = math.prod(map(len, file.grid.values())) * max(1, len(file.case))
            if not 0 < count <= MAX_JOBS:
                raise UserError(f"it makes {count:,} jobs. A sweep has from 1 to {MAX_JOBS:,}.")
            jobs, labels = [], {}
            for case, values in itertools.product(file.case or [{}], itertools.product(*file.grid.values())):
                point = dict(zip(file.grid, values, strict=True))
                jobs.append(_job(file, case, point))
                labels[jobs[-1].name] = _labels(case)
            name, times = Counter(job.name for job in jobs).most_common(1)[0]
            if times > 1:
                raise UserError(
                    f"{times} jobs would be called {name}. Remove the repeat, or give each [[case]] a name."
                )
            for given in file.fit:
                with located("[[fit]]"):
                    _refuse(given, "source", "out", "plot")
                    FitSettings(**given, source=(str(path),))
        return cls(jobs, labels, file.fit or [{"law": _DEFAULT_LAW[file.command]}])


def _validated(stored: TomlTable) -> _File:
    try:
        return _File(**stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}. A sweep file has `command`, "
            "[settings], [grid] with a list for each setting, [[case]] and [[fit]]."
        ) from None


def _job(file: _File, case: TomlTable, point: TomlTable) -> Job:
    own = {key: value for key, value in case.items() if key not in ("name", "labels")}
    layers = [
        {key.replace("-", "_"): value for key, value in each.items()} for each in (file.settings, own, point)
    ]
    if both := layers[1].keys() & layers[2].keys():
        raise UserError(f"{min(both)} is in both [grid] and a [[case]]. Keep one.")
    words = [str(case["name"])] if "name" in case else [_word(*pair) for pair in layers[1].items()]
    name = re.sub(
        r"[^\w.=,+-]+", "_", ",".join([*words, *(_word(*pair) for pair in layers[2].items())]), flags=re.ASCII
    )
    name, settings = name[-_NAME_LENGTH:].lstrip(".") or "run", layers[0] | layers[1] | layers[2]
    with located(f"job {name}"):
        _refuse(settings, "out", "config", "dry_run")
        _SETTINGS[file.command](**settings, out=name)
    return Job(name, file.command, settings)


def _labels(case: TomlTable) -> TomlTable:
    labels = case.get("labels", {})
    if not isinstance(labels, dict) or not all(
        isinstance(each, str | int | float) for each in labels.values()
    ):
        raise UserError("`labels` is a table of numbers and text, as in labels = { pretrain_tokens = 2e12 }.")
    return labels


def _word(key: str, value: Any) -> str:
    return Path(str(value)).name if key == "model" else f"{key}={value}"


def _refuse(values: Mapping[str, Any], *names: str) -> None:
    if taken := [name for name in names if name in values]:
        raise UserError(f"the sweep sets {taken[0]} itself. Remove it.")
