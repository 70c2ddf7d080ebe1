"""Several one-thread processes beside one, on the same RL steps: their memory, or their speed.

python -m benchmarks.scale_out memory
python -m benchmarks.scale_out speed    # on an idle machine
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.markdown import table

REWARD = Path(__file__).with_name("speed") / "rewards.py"
JOBS = {
    "memory": "--model HuggingFaceTB/SmolLM2-360M --steps 2 "
    "--prompts-per-step 4 --group-size 2 --max-new-tokens 8",
    "speed": "--model HuggingFaceTB/SmolLM2-135M --steps 3 "
    "--prompts-per-step 8 --group-size 4 --max-new-tokens 24",
}
TEAMS = {
    "memory": [(1, False), (2, False), (2, True), (4, True)],
    "speed": [(1, False), (2, False), (2, True)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=JOBS)
    given, flags = parser.parse_known_args()  # any others go to `rl`
    rows, alone = [], None
    for processes, shard in TEAMS[given.measure]:
        steps, peaks = run(processes, [*JOBS[given.measure].split(), *flags, *["--shard"] * shard])
        seconds = fmean(line["seconds"] for line in steps[1:])  # the first also touches new memory
        alone = alone or seconds
        timed = given.measure == "speed"
        rows.append(
            {
                "Processes": str(processes),
                "`--shard`": "yes" if shard else "no",
                "Peak of each, GB": "" if timed else ", ".join(f"{peak / 1e9:.2f}" for peak in peaks),
                "Seconds a step": f"{seconds:.1f}" if timed else "",
                "Speed": f"{alone / seconds:.2f}×" if timed else "",
                "`mismatch_max`": str(max(line["mismatch_max"] for line in steps)),
            }
        )
    print(table(rows))


def run(processes: int, flags: list[str]) -> tuple[list[dict], list[int]]:
    """The lines of metrics.jsonl, and each process's peak memory, from loading to saving."""
    launcher = f"-m torch.distributed.run --nproc-per-node {processes} --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    with tempfile.TemporaryDirectory() as out:
        job = [
            "rl",
            "--data",
            "builtin:arithmetic",
            "--reward",
            f"{REWARD}:never_equal",
            "--ignore-eos",
            "--out",
            out,
        ]
        command = [sys.executable, *launcher.split() * (processes > 1), "-m", "posttrain", *job, *flags]
        started = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        peaks = watch(started, under_launcher=processes > 1)
        if started.returncode:
            sys.exit(started.returncode)
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()], peaks


def watch(started: psutil.Popen, under_launcher: bool) -> list[int]:
    """Pages of mapped files are not counted: processes share them, and the system drops them at need."""
    peaks: dict[int, int] = {}
    while started.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for worker in started.children() if under_launcher else [started]:
                memory = worker.memory_info()
                peaks[worker.pid] = max(peaks.get(worker.pid, 0), memory.rss - memory.shared)
        time.sleep(0.1)
    return [peaks[pid] for pid in sorted(peaks)]


if __name__ == "__main__":
    main()
