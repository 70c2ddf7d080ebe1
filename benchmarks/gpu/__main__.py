import argparse
import gc
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks import gpu, markdown
from benchmarks.gpu import ours, peer
from benchmarks.gpu.workload import SHAPES, Step, Workload, save_model

PEERS = {"eager": False, "compiled": True}
WARM_UP_STEPS = 1


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=gpu.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="Qwen3-1.7B", help="0.6B fits a card of 24 GB")
    add("--prompts", type=int, default=16, help="in a step")
    add("--group-size", type=int, default=8, help="responses to each")
    add("--prompt-tokens", type=int, default=128, help="in each prompt")
    add("--new-tokens", type=int, default=256, help="in each response")
    add("--repeats", type=int, default=3, help="steps that are timed, after one that is not")
    add("--quant", nargs="*", default=["w8a16", "w4a16", "w8a8"], help="ours")
    add("--peers", nargs="*", choices=PEERS, default=[*PEERS], help="how `generate` runs")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    with TemporaryDirectory() as folder:
        save_model(args.shape, Path(folder))
        sizes = args.prompts, args.group_size, args.prompt_tokens, args.new_tokens
        workload = Workload(Path(folder), *sizes, WARM_UP_STEPS + args.repeats)
        contenders = {f"`{quant}`": ours.steps(workload, quant) for quant in args.quant}
        contenders |= {f"bf16, {name} `generate`": peer.steps(workload, PEERS[name]) for name in args.peers}
        results = {name: _measured(name, steps) for name, steps in contenders.items()}
    best = min((_seconds(steps) for name, (steps, _) in results.items() if "bf16" in name), default=math.nan)
    tokens = args.prompts * args.group_size * args.new_tokens
    print(f"{args.shape}'s shape on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(markdown.table([_line(name, steps, peak, tokens, best) for name, (steps, peak) in results.items()]))
    return 0


def _measured(name: str, steps: Iterator[Step]) -> tuple[list[Step], int]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    taken = list(steps)
    print(name, *taken, sep="\n  ", file=sys.stderr, flush=True)
    return taken[WARM_UP_STEPS:], torch.cuda.max_memory_allocated()


def _seconds(steps: list[Step]) -> float:
    return median(each.sampling_seconds + each.learning_seconds for each in steps)


def _line(name: str, steps: list[Step], peak: int, tokens: int, best_peer: float) -> dict[str, str]:
    sampling, learning, mismatches = zip(*steps, strict=True)
    return {
        "Contender": name,
        "Sampled tokens a second": f"{tokens / median(sampling):,.0f}",
        "Learning, s": f"{median(learning):.2f}",
        "Step, s": f"{_seconds(steps):.2f}",
        "Against the best peer": "" if math.isnan(best_peer) else f"{best_peer / _seconds(steps):.2f}×",
        "Peak GB": f"{peak / 1e9:.1f}",
        "Largest mismatch": "" if math.isnan(mismatches[0]) else f"{max(mismatches):g}",
    }


if __name__ == "__main__":
    sys.exit(main())
