"""The paper's data sets, and their scores. Scoring resumes, so every study here does."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import posttrain

METRICS = {"IFD": "ifd_gpt2", "InsTag": "instag", "Difficulty": "diff", "Reward": "reward"}
"""By the authors' column names."""
INSTRUCTIONS = {
    f"{metric} {end}": f"wizardlm_{column}_{end}est"
    for metric, column in METRICS.items()
    for end in ("high", "low")
}
REASONING = {"GSM8K traces": "reasoning_gsm8k_r1", "s1 traces": "reasoning_s1_r1"}
FILES = INSTRUCTIONS | REASONING


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = made.add_argument
    add("--data", type=Path, required=True, default=argparse.SUPPRESS, help="the folder of the paper's sets")
    add("--out", type=Path, default=Path("runs/spectra"), help="holds the scores, tables and plots")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub id or a folder")
    add("--rows", type=int, default=50, help="from the top of each set")
    add("--workers", type=int, default=2, help="processes, each on one thread")
    return made


def score(args: argparse.Namespace, jobs: Sequence[tuple[str, str, int]]) -> list[str]:
    """A folder for each (model, set, rows)."""
    with ProcessPoolExecutor(args.workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [each.result() for each in [pool.submit(_score, args.data, args.out, *job) for job in jobs]]


def _score(data: Path, out: Path, model: str, name: str, rows: int) -> str:
    folder = out / f"{Path(model).name}-{rows}" / FILES[name]
    return posttrain.score(
        model=model, data=data / f"{FILES[name]}.jsonl", out=folder, limit=rows, template="plain"
    ).out
