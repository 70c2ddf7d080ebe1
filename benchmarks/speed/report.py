"""Results as Markdown: a table for each task of each variant."""

from collections.abc import Callable
from statistics import median

from benchmarks import markdown
from benchmarks.speed.machine import Machine
from benchmarks.speed.results import Result
from benchmarks.speed.runner import Outcome
from benchmarks.speed.workload import Workload

TITLES = {
    "sample": "Sampling: useful tokens, prefill included",
    "decode": "Decoding: every sequence to full length, prefill included",
    "step": "A whole RL step",
}
VECTOR_FLAGS = (
    "avx2",
    "avx512f",
    "avx512_vnni",
    "avx_vnni",
    "avx512_bf16",
    "amx_bf16",
    "asimddp",
    "i8mm",
    "bf16",
)
BUSY_CORES = 0.15  # threads that wait for each other slow down by far more than the share that they lose

Measure = Callable[[Result], float]


def render(machine: Machine, variants: dict[str, tuple[Workload, list[Outcome]]]) -> str:
    results = [result for _, outcomes in variants.values() for each in outcomes for result in each.results]
    versions = {module: number for result in results for module, number in result.setup["versions"].items()}
    flags = ", ".join(flag for flag in VECTOR_FLAGS if flag in machine.flags)
    processor = f"{machine.processor} ({flags})" if flags else machine.processor
    blocks = [
        "# Speed",
        f"{processor}, {machine.cores} cores, {machine.memory_gb} GB. "
        + ", ".join(f"{module} {number}" for module, number in sorted(versions.items())),
        "Figures are medians (least–most). Ratios are of medians, over the repeats that both sides have.",
    ]
    standard = _by_name(variants["standard"][1]) if "standard" in variants else {}
    for variant, (workload, outcomes) in variants.items():
        blocks += [f"## {variant}", _describe(workload)]
        for task, title in TITLES.items():
            entrants = [outcome for outcome in outcomes if outcome.contender.task == task]
            if entrants:
                blocks += [f"### {title}", *_task(entrants, None if variant == "standard" else standard)]
    return "\n\n".join(blocks) + "\n"


def _describe(workload: Workload) -> str:
    padded = f" of about {workload.prompt_tokens} tokens" if workload.prompt_tokens else ""
    return (
        f"`{workload.model}`, {workload.prompts} prompts{padded} × {workload.samples} samples, "
        f"{'exactly' if workload.forced_length else 'up to'} {workload.new_tokens} new tokens, "
        f"temperature {workload.temperature}, {workload.threads} threads. "
        "The tokens processed are the responses, and each prompt once."
    )


def _task(outcomes: list[Outcome], standard: dict[str, list[Result]] | None) -> list[str]:
    measured = _by_name(outcomes)
    rows = [_row(outcome, measured, standard) for outcome in outcomes if outcome.results]
    notes = [f"- {each.contender.name} was skipped: {each.skipped}." for each in outcomes if each.skipped]
    notes += [f"- {each.contender.name} failed: {each.failed}" for each in outcomes if each.failed]
    for name, results in measured.items():
        others = max(result.cores_used_by_others for result in results)
        if others > BUSY_CORES:
            notes.append(f"- {name} ran while other programs kept {others:.1f} cores busy. Use --fresh.")
    return ([markdown.table(rows)] if rows else []) + (["\n".join(notes)] if notes else [])


def _row(
    outcome: Outcome, measured: dict[str, list[Result]], standard: dict[str, list[Result]] | None
) -> dict[str, str]:
    contender, results = outcome.contender, outcome.results
    rivals = {name.partition("/")[2]: measured[name] for name in contender.against if name in measured}
    row = {"Contender": contender.name.partition("/")[2], "Repeats": str(len(results))}
    if contender.task == "step":
        row |= _step_cells(results)
        speedups = {name: _ratio(theirs, results, _seconds) for name, theirs in rivals.items()}
    else:
        row["Tokens/s"] = _spread(results, _rate)
        speedups = {name: _ratio(results, theirs, _rate) for name, theirs in rivals.items()}
    row["Speed against"] = ", ".join(f"{name} {ratio}" for name, ratio in speedups.items())
    row["Peak GB"] = f"{_peak(results) / 1e9:.2f}"
    row["Memory against"] = ", ".join(
        f"{n} {_peak(results) / _peak(theirs):.2f}×" for n, theirs in rivals.items()
    )
    row["ms a token processed"] = _spread(results, _ms_per_token, digits=2)
    if standard is not None:
        row["Against standard"] = _ratio(results, standard.get(contender.name, []), _ms_per_token)
    return row


def _step_cells(results: list[Result]) -> dict[str, str]:
    trained = sum(result.details["trained_tokens"] for result in results)
    mismatches = [m for result in results if (m := result.details.get("mismatch_max")) is not None]
    return {
        "Seconds": _spread(results, _seconds),
        "Sampling": _spread(results, lambda result: result.details["rollout_seconds"]),
        "Update": _spread(results, lambda result: result.details["update_seconds"]),
        "Tokens trained": f"{trained / sum(result.completion_tokens for result in results):.0%}",
        "Mismatch": f"{max(mismatches):.2g}" if mismatches else "",
    }


def _by_name(outcomes: list[Outcome]) -> dict[str, list[Result]]:
    return {outcome.contender.name: outcome.results for outcome in outcomes if outcome.results}


def _seconds(result: Result) -> float:
    return result.seconds


def _rate(result: Result) -> float:
    return result.completion_tokens / result.seconds


def _ms_per_token(result: Result) -> float:
    return 1000 * result.seconds / (result.prompt_tokens + result.completion_tokens)


def _peak(results: list[Result]) -> int:
    return max(result.peak_memory_bytes for result in results)


def _spread(results: list[Result], measure: Measure, digits: int = 1) -> str:
    values = [measure(result) for result in results]
    spread = f" ({min(values):.{digits}f}–{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{spread}"


def _ratio(above: list[Result], below: list[Result], measure: Measure) -> str:
    shared = {result.repeat for result in above} & {result.repeat for result in below}
    if not shared:
        return "n/a"
    top, bottom = (median(measure(r) for r in side if r.repeat in shared) for side in (above, below))
    return f"{top / bottom:.2f}×"
