"""`posttrain report`: runs, scores and fits on one page."""

import mmap
import sys
from dataclasses import dataclass
from pathlib import Path, PurePath

from pydantic import Field

from posttrain.config.base import Settings, command
from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import destination

_FOOTER = b"<footer>Written by <code>posttrain report</code>"


class ReportSettings(Settings):
    sources: tuple[str, ...] = Field(min_length=1)
    """The --out of `rl`, `sft`, `score`, `sweep`, `trial` or `fit`, or a folder that holds some."""
    out: str = Field(min_length=1)
    """The .html file to write. Only an earlier report is replaced."""
    samples: int = Field(default=2000, ge=0, le=sys.maxsize)
    """The most samples to put in the page, shared among the runs."""


@dataclass(frozen=True)
class ReportResult:
    out: str
    conclusion: str
    evidence: str
    runs: list[str]
    scores: list[str]
    fits: list[str]
    """The runs, scores and fits are listed by the names that the page gives them."""
    samples: int
    samples_shown: int
    notes: list[str]
    """What is unfinished or left out."""

    def __str__(self) -> str:
        lines = [self.conclusion, self.evidence, *self.notes, f"The report is {self.out}"]
        return "\n".join(filter(None, lines))


@command(ReportSettings, positional="sources")
def report(settings: ReportSettings) -> ReportResult:
    """Write one self-contained HTML page about any mix of runs, scores and fits."""
    if PurePath(settings.out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {settings.out} must name a file that ends in .html.")
    out = destination("--out", settings.out, "a report", _is_report, settings.sources)

    from posttrain.reporting.page import Page, Sources  # scipy and matplotlib take a second to load.
    from posttrain.reporting.runs import Samples

    with explaining_storage_errors("read the sources"):
        sources = Sources.read(settings.sources)
        samples = Samples.of(sources.runs, settings.samples)

    page = Page.of(sources, samples)
    with explaining_storage_errors(f"write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(out, page.html().encode(errors="backslashreplace"))
    return ReportResult(
        out=str(out),
        conclusion=page.conclusion.sentence,
        evidence=page.conclusion.evidence,
        runs=[run.name for run in sources.runs],
        scores=list(sources.scores),
        fits=list(sources.fits),
        samples=samples.total,
        samples_shown=len(samples.shown),
        notes=sources.notes + ([samples.coverage] if len(samples.shown) < samples.total else []),
    )


def _is_report(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as page:
        return page.find(_FOOTER) >= 0
