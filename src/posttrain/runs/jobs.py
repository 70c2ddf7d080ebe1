"""Runs jobs as processes of their own, so that one's failure or memory is not another's."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from posttrain.core import durable, progress, strict_json
from posttrain.core.errors import FORMATS, explaining_storage_errors, refuse_newer
from posttrain.core.interrupts import PARENT_VARIABLE

logger = logging.getLogger(__name__)

FORMAT = FORMATS["job"]
MAX_WORKERS = 1024
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    settings: Mapping[str, Any]
    """The command's settings, apart from `out`, which the runner chooses."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """These fill in the settings that are not given. A finished job is not run again if they change."""


@dataclass(frozen=True)
class JobOutcome:
    name: str
    folder: Path
    result: dict[str, Any] | None
    """What the command printed with `--json`; None if it failed."""
    error: str | None = None


@dataclass(frozen=True)
class Runner:
    folder: Path
    workers: int = 1
    keep_models: bool = False

    def run(self, jobs: Sequence[Job]) -> list[JobOutcome]:
        """Runs the jobs, `workers` at a time. A finished job is not run again, and a stopped one resumes."""
        outcomes = {job.name: outcome for job in jobs if (outcome := self._finished(job))}
        waiting = [job for job in jobs if job.name not in outcomes]
        running: dict[subprocess.Popen[bytes], Job] = {}
        with (
            progress.task("Jobs", total=len(jobs), done=len(outcomes)) as task,
            explaining_storage_errors(f"write to {self.folder}"),
        ):
            try:
                while waiting or running:
                    while waiting and len(running) < self.workers:
                        job = waiting.pop(0)
                        running[self._start(job)] = job
                    time.sleep(_POLL_SECONDS)
                    for process in [each for each in running if each.poll() is not None]:
                        job = running.pop(process)
                        outcomes[job.name] = self._collect(job, process.returncode)
                        verdict = "failed" if outcomes[job.name].error else "finished"
                        task.advance(status=f"{job.name} {verdict}")
            finally:
                for process in running:
                    process.terminate()  # it saves first
                for process in running:
                    process.wait()
        return [outcomes[job.name] for job in jobs]

    def _file(self, job: Job, ending: str) -> Path:
        return self.folder / "jobs" / f"{job.name}.{ending}"

    def _out(self, job: Job) -> Path:
        return self.folder / "runs" / job.name

    def _finished(self, job: Job) -> JobOutcome | None:
        try:
            saved = json.loads(self._file(job, "json").read_bytes())
            refuse_newer("job", saved["format"], self._file(job, "json"), "use another --out")
        except (OSError, ValueError, LookupError, TypeError):
            return None
        same = saved.get("settings") == json.loads(strict_json.dumps(job.settings))
        return JobOutcome(job.name, self._out(job), saved["result"]) if same else None

    def _start(self, job: Job) -> "subprocess.Popen[bytes]":
        config = self._file(job, "toml")
        config.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(
            config, tomli_w.dumps({**job.defaults, **job.settings, "out": str(self._out(job))})
        )
        cores = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)
        share = {"OMP_NUM_THREADS": str(max(1, cores // self.workers))} if self.workers > 1 else {}
        with self._file(job, "out").open("wb") as output, self._file(job, "log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "posttrain", job.command, "--config", str(config), "--json"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=os.environ | share | {PARENT_VARIABLE: str(os.getpid())},
                start_new_session=True,  # or Ctrl-C would reach it twice, and it would not save
            )

    def _collect(self, job: Job, status: int) -> JobOutcome:
        printed = self._file(job, "out").read_bytes()
        self._file(job, "out").unlink()
        if status:
            log = self._file(job, "log").read_text(errors="replace").strip()
            last = log.rpartition("error: ")[2] if status == 2 else log.rpartition("\n")[2]
            error = f"it was ended by signal {-status}" if status < 0 else last
            logger.warning("%s failed: %s (its log is %s)", job.name, error, self._file(job, "log"))
            return JobOutcome(job.name, self._out(job), None, error)
        result = json.loads(printed)
        record = {"format": FORMAT, "settings": job.settings, "result": result}
        durable.write_text(self._file(job, "json"), strict_json.dumps(record))
        if not self.keep_models:
            for name in ("checkpoints", "model", "best"):
                shutil.rmtree(self._out(job) / name, ignore_errors=True)
        return JobOutcome(job.name, self._out(job), result)
