"""Runs one contender in a process of its own, for the repeats that it still lacks."""

import hashlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any

from pydantic import TypeAdapter

from benchmarks.speed import results
from benchmarks.speed.contenders import Contender
from benchmarks.speed.machine import FOR_PEERS, Machine, cpu_seconds_of_others, peak_memory_bytes, version_of
from benchmarks.speed.results import Result
from benchmarks.speed.workload import Batch, Timing, Workload

log = logging.getLogger("benchmarks.speed")


@dataclass(frozen=True)
class Job:
    contender: Contender
    workload: Workload
    batches: list[Batch]
    setup: dict[str, Any]
    results_file: Path


@dataclass(frozen=True)
class Outcome:
    contender: Contender
    results: list[Result] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None


def run(
    contender: Contender, workload: Workload, batches: list[Batch], machine: Machine, out: Path, fresh: bool
) -> Outcome:
    if reason := contender.reason_to_skip(machine):
        return Outcome(contender, skipped=reason)
    setup = {
        "contender": contender.name,
        "options": contender.options,
        "workload": asdict(workload),
        "machine": asdict(machine),
        "versions": {module: version_of(module) for module in contender.modules},
    }
    job = Job(contender, workload, batches, setup, out / "results.jsonl")
    ignored = len(results.read(job.results_file)) if fresh else 0
    done = _latest_results(job, ignored)
    missing = [batch for batch in batches if batch.repeat not in done]
    log.info("%s: %d of %d repeats to measure", contender.name, len(missing), len(batches))
    failure = _spawn(replace(job, batches=missing)) if missing else None
    return Outcome(contender, list(_latest_results(job, ignored).values()), failed=failure)


def _latest_results(job: Job, ignored: int) -> dict[int, Result]:
    digests = {batch.repeat: _digest(batch) for batch in job.batches}
    return {
        result.repeat: result
        for result in results.read(job.results_file)[ignored:]
        if result.setup == job.setup and result.prompts_digest == digests.get(result.repeat)
    }


def _digest(batch: Batch) -> str:
    return hashlib.sha256(json.dumps(asdict(batch)).encode()).hexdigest()[:12]


def _spawn(job: Job) -> str | None:
    """Returns what went wrong, if anything did; one contender's failure does not stop the others."""
    log_file = job.results_file.with_name(job.contender.name.replace("/", "-") + ".log")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(job.workload.threads))
    threads |= {} if "posttrain" in job.contender.modules else FOR_PEERS
    stages = ("prepare", "measure") if job.contender.prepare else ("measure",)
    with log_file.open("a") as output:
        for stage in stages:
            status = subprocess.run(
                [sys.executable, "-m", "benchmarks.speed.runner", stage],
                input=TypeAdapter(Job).dump_json(job),
                stdout=output,
                stderr=output,
                env=os.environ | threads | {"CUDA_VISIBLE_DEVICES": ""},
                check=False,
            ).returncode
            if status:
                failure = f"exit status {status}; see {log_file}"
                log.warning("%s failed with %s", job.contender.name, failure)
                return failure
    return None


def _prepare(job: Job) -> None:
    assert job.contender.prepare
    pkgutil.resolve_name(job.contender.prepare)(job.workload, **job.contender.options)


def _measure(job: Job) -> None:
    start, others_at_start = perf_counter(), cpu_seconds_of_others()

    def record(batch: Batch, timing: Timing) -> None:
        result = Result(
            setup=job.setup,
            repeat=batch.repeat,
            prompts_digest=_digest(batch),
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=timing.seconds,
            prompt_tokens=sum(len(prompt.token_ids) for prompt in batch.prompts),
            completion_tokens=timing.completion_tokens,
            peak_memory_bytes=peak_memory_bytes(),
            cores_used_by_others=(cpu_seconds_of_others() - others_at_start) / (perf_counter() - start),
            details=timing.details,
        )
        results.append(job.results_file, result)

    pkgutil.resolve_name(job.contender.function)(job.workload, job.batches, record, **job.contender.options)


if __name__ == "__main__":
    {"prepare": _prepare, "measure": _measure}[sys.argv[1]](TypeAdapter(Job).validate_json(sys.stdin.read()))
