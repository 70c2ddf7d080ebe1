"""Real launches, with each one's estimate of its memory beside its measured peak.

python -m benchmarks.memory [--only WORD]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.markdown import table

MODELS = {
    "ibm-granite/granite-4.0-350m": "--lora-rank 16",
    "allenai/OLMo-2-0425-1B-Instruct": "--lora-rank 16",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "",
}
WORKLOADS = {
    "rl": "--reward reward.py:alternate --prompts-per-step 2 --group-size 4 --max-new-tokens 16 --ignore-eos",
    "sft": "--batch-size 4",
}
REWARD = "def alternate(completions, **_):\n    return [at % 2 for at in range(len(completions))]\n"
ROWS = [{"question": f"Tell a story about {n} sheep.", "answer": f"{n} sheep slept."} for n in range(10, 26)]


def launch(arguments, folder):
    """The estimate that a command prints, and its peak resident size as the system reports it, in GB."""
    with subprocess.Popen(
        [sys.executable, "-m", "posttrain", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"COLUMNS": "500"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(output)
    unit = 1 if sys.platform == "darwin" else 1024
    return float(re.search(r"at most about ([\d.]+) GB", output)[1]), usage.ru_maxrss * unit / 1e9


def measure(command, model, flags):
    """A run of two steps that saves, and then a launch that resumes it for a third."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reward.py").write_text(REWARD)
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        given = [command, "--model", model, "--data", "rows.jsonl", "--out", "run", "--device", "cpu"]
        given += [*WORKLOADS[command].split(), *flags.split()]
        (estimate, first), (_, resumed) = (launch([*given, "--steps", steps], folder) for steps in (2, 3))
        lines = [*map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())]
        if any(line.get("mismatch_max") for line in lines):
            sys.exit(f"The sampler and the learner of {model} differ.")
        if not all(line["grad_norm"] for line in lines):
            sys.exit(f"A step of {command} on {model} made no update, so its peak says little.")
    return {
        "Run": f"`{command}`, {Path(model).name}" + (f", `{flags}`" if flags else ""),
        "Estimate, GB": f"{estimate:.1f}",
        "Peak, GB": f"{first:.2f}",
        "Peak when resumed, GB": f"{resumed:.2f}",
        "Larger peak, of the estimate": f"{max(first, resumed) / estimate:.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="only runs whose 'command model' holds this text")
    parser.add_argument("--flags", default="", help="more flags for each launch, as in --flags='--kl 0.01'")
    parser.add_argument("--model", help="measure this model instead, with --flags")
    options, rows = parser.parse_args(), []
    for command in WORKLOADS:
        for model, flags in ({options.model: ""} if options.model else MODELS).items():
            if options.only in f"{command} {model}":
                rows.append(measure(command, model, f"{flags} {options.flags}".strip()))
                print(*rows[-1].values(), file=sys.stderr, flush=True)
    if not rows:
        parser.error(f"No run matches {options.only!r}.")
    print(table(rows))


if __name__ == "__main__":
    main()
