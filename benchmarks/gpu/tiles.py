"""Times the Triton product's tiles beside cuBLAS in bf16, at Qwen3-1.7B's widths, and compares their bits."""

import itertools
import multiprocessing
from collections.abc import Callable
from functools import partial

import torch
from triton.testing import do_bench_cudagraph

from benchmarks import markdown
from posttrain import kernels
from posttrain.kernels.gpu import linear
from posttrain.kernels.gpu.linear import Tile

MATRICES = {"qkv": (4096, 2048), "o": (2048, 2048), "gate, up": (12288, 2048), "down": (2048, 6144)}
DECODING = [
    Tile(tokens, columns, step, warps, stages)
    for tokens, columns, warps in ((64, 64, 4), (128, 64, 4), (128, 128, 8), (64, 128, 4))
    for step, stages in ((64, 4), (128, 3))
]
BULK = [Tile(tokens, 128, step, 8, 3) for tokens in (128, 256) for step in (64, 128)] + [
    Tile(128, 64, 128, 4, 3)
]
CASES = [*itertools.product([128], [8, 4], DECODING), *itertools.product([8192], [8], BULK)]
_COPIES = 8  # of each matrix, so that they do not all stay in the L2 cache


def products(
    rows: int, bits: int, tile: Tile | None, copies: int
) -> dict[str, Callable[[], list[torch.Tensor]]]:
    """With no tile, cuBLAS's."""
    backend, made = kernels.backend(), {}
    linear.DECODING = linear.BULK = tile or linear.BULK
    torch.manual_seed(0)
    for name, (outputs, inputs) in MATRICES.items():
        weights, x = torch.randn(outputs, inputs, device="cuda"), torch.randn(rows, inputs, device="cuda")
        calls = []
        for _ in range(copies):
            backend.pack([weights], packed := backend.allocate(1, outputs, inputs, bits), 0)
            ours, theirs = (
                partial(backend.linear, x, packed, 16),
                partial(torch.mm, x.bfloat16(), weights.bfloat16().T),
            )
            calls.append(ours if tile else theirs)
        made[name] = lambda calls=calls: [call() for call in calls]
    return made


def _compile(rows: int, bits: int, tile: Tile) -> None:
    for run in products(rows, bits, tile, 1).values():
        run()


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(min(8, multiprocessing.cpu_count())) as pool:
        pool.starmap(_compile, CASES)
    lines, first_results = [], {}
    for rows, bits, tile in [(128, 8, None), (8192, 8, None), *CASES]:
        runs = products(rows, bits, tile, _COPIES)
        result = runs["down"]()[0]
        same = torch.equal(first_results.setdefault((rows, bits), result), result) if tile else ""
        times = {name: f"{do_bench_cudagraph(run, rep=3) * 1000 / _COPIES:.1f}" for name, run in runs.items()}
        label = {"Rows": str(rows), "Bits": str(bits) if tile else "bf16", "Tile": str(tuple(tile or ()))}
        lines.append(label | times | {"Same bits": str(same)})
    print("Microseconds, with the rounding of the input:\n", markdown.table(lines), sep="\n")


if __name__ == "__main__":
    main()
