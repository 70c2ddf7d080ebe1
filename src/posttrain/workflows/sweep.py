"""`posttrain sweep`: a grid of runs, and the scaling laws fitted to them."""

import logging
from dataclasses import dataclass

from pydantic import Field

from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.core.settings import Settings, command
from posttrain.runs import OutputFolder
from posttrain.scaling.reading.run_folders import LABELS
from posttrain.scaling.result import Fit, GroupedFit
from posttrain.trials.grid import Sweep
from posttrain.trials.runner import MAX_WORKERS, Outcome, Runner
from posttrain.workflows.fit import fit

logger = logging.getLogger(__name__)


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
    jobs: list[Outcome]
    fits: dict[str, Fit | GroupedFit]
    """By the file that each is saved in."""
    unfitted: dict[str, str]
    """Why each of the others could not be made."""

    def __str__(self) -> str:
        failed = [f"  {job.name} failed: {job.error}" for job in self.jobs if job.error]
        parts = [
            "\n".join(
                [
                    f"{len(self.jobs) - len(failed)} of {len(self.jobs)} jobs finished, in {self.out}/runs.",
                    *failed,
                ]
            )
        ]
        parts += [f"{path}\n{each}" for path, each in self.fits.items()]
        return "\n\n".join(parts + [f"No fit for {path}: {why}" for path, why in self.unfitted.items()])


@command(SweepSettings, positional="file")
def sweep(settings: SweepSettings) -> SweepResult:
    """Run a grid of `rl` or `sft` jobs, and fit scaling laws to those that finish."""
    plan = Sweep.read(expanded(settings.file))
    stored = settings.model_dump()
    with OutputFolder.open(settings.out, stored, {}, list(stored), "sweep") as folder:
        outcomes = Runner(folder.path, settings.workers, settings.keep_models).run(plan.jobs)
        finished = [each for each in outcomes if each.result]
        if not finished:
            raise UserError(f"Every job failed. {outcomes[0].name}: {outcomes[0].error}")
        for each in finished:
            durable.write_text(each.folder / LABELS, strict_json.dumps(plan.labels[each.name]))
        fits, unfitted = {}, {}
        for number, options in enumerate(plan.fits or [_default_fit(plan)], 1):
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


def _default_fit(plan: Sweep) -> dict[str, str]:
    return {"law": "rl-data" if plan.jobs[0].command == "rl" else "fine-tuning"}
