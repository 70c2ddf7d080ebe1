"""Each kernel's speed at SmolLM2-360M's shapes, as a share of this machine's measured peak.

A kernel is held to whichever ceiling would make it slower: its arithmetic, or the bytes that it must read.
Products cycle through more weights than any cache holds, as they do in a model.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import torch

from benchmarks import markdown
from posttrain import kernels
from posttrain.kernels import AdamWStep, Attention, Backend, Norm, Packed, memory
from posttrain.model import PackedBatch
from posttrain.quant import CPU_SCHEMES
from posttrain.sampler import Rollout

WIDTH, INNER, KEYS, HEAD, VOCABULARY = 960, 2560, 320, 64, 49152
COLD_BYTES = 300_000_000
PROMPT, RESPONSE = 70, 128
CEILINGS = {
    "floats": "fp32 operations",
    "pairs": "16-bit operations",
    "quads": "8-bit operations",
    "bytes": "bytes read",
}


@dataclass(frozen=True)
class Case:
    name: str
    calls: list[Callable[[], object]]
    bytes_read: float
    operations: float = 0
    arithmetic: str = "floats"


class Peaks:
    """Measured afresh beside each timing, since a shared machine's speed drifts."""

    def __init__(self, isa: str) -> None:
        # These are the vector units' peaks, which AMX's and i8mm's matrix products may pass.
        header = {"amx": "avx512", "avxvnni": "avx2"}.get(isa, isa)
        with TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("peak.cpp"), Path(folder, "peak.so")
            flags = [
                "-std=c++20",
                "-O3",
                "-march=native",
                "-shared",
                "-fPIC",
                f"-DPOSTTRAIN_HEADER={header}.h",
            ]
            flags += ["-mno-avxvnni"] * (isa == "avx2")
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
            self._library = ctypes.CDLL(str(built))
        self._parts = memory.zeros(torch.get_num_threads(), COLD_BYTES // 64 * 16).fill_(1)

    def rate(self, name: str) -> float:
        function = getattr(self._library, name)
        function.restype = ctypes.c_double
        reads = [(ctypes.c_void_p(part.data_ptr()), ctypes.c_long(len(part))) for part in self._parts]
        arguments = reads if name == "bytes" else [(ctypes.c_long(10_000_000),)] * len(reads)

        def on_one_thread(given: tuple[object, ...]) -> float:
            start = perf_counter()
            return function(*given) / (perf_counter() - start)

        sleep(0.02)  # torch's threads spin for a while after their work
        with ThreadPoolExecutor(len(arguments)) as pool:
            return sum(pool.map(on_one_thread, arguments))


def main() -> None:
    backend = kernels.backend()
    peaks = Peaks(backend.name.removeprefix("cpu-"))
    rows = [_row(case, peaks) for cases in (_products, _attention, _rowwise) for case in cases(backend)]
    print(f"{backend.name} on {torch.get_num_threads()} threads. Rates are in billions a second.\n")
    print(markdown.table(rows))


def _row(case: Case, peaks: Peaks) -> dict[str, str]:
    work = {case.arithmetic: case.operations, "bytes": case.bytes_read}
    trials: dict[str, list[tuple[float, float]]] = {name: [] for name in work}
    for _ in range(6):
        start = perf_counter()
        for call in case.calls:
            call()
        seconds = (perf_counter() - start) / len(case.calls)
        for name, amount in work.items():
            trials[name].append((amount / seconds, peaks.rate(name)))
    medians = {
        name: [median(column) / 1e9 for column in zip(*each[1:], strict=True)]
        for name, each in trials.items()
    }
    ceiling, (rate, peak) = max(medians.items(), key=lambda item: item[1][0] / item[1][1])
    return {
        "Kernel": case.name,
        "Bound by": CEILINGS[ceiling],
        "Rate": f"{rate:.0f}",
        "Peak": f"{peak:.0f}",
        "Share": f"{rate / peak:.0%}",
    }


def _cold_weights(backend: Backend, bits: int) -> list[Packed]:
    values = torch.randn(2 * INNER, WIDTH)
    copies = [
        backend.allocate(1, *values.shape, bits) for _ in range(COLD_BYTES * 8 // bits // values.numel())
    ]
    for packed in copies:
        backend.pack([values], packed, 0)
    return copies


def _products(backend: Backend) -> Iterator[Case]:
    size = 2 * INNER * WIDTH
    for name, scheme in CPU_SCHEMES.items():
        bits, copies = scheme.weight_bits, _cold_weights(backend, scheme.weight_bits)
        on_bytes = scheme.activation_bits == 8 and (bits == 4 or backend.name != "cpu-avx2")
        arithmetic = "floats" if bits == 32 else "quads" if on_bytes else "pairs"
        for rows in (1, 32, 512):
            x = torch.randn(rows, WIDTH)
            calls = [
                partial(backend.linear, x, each, scheme.activation_bits) for each in copies[: 4096 // rows]
            ]
            stored = size * (4 if bits == 32 else (bits + 0.5) / 8)
            yield Case(f"linear {name}, batch {rows}", calls, stored, 2 * rows * size, arithmetic)

    x, gradient, copies = (
        torch.randn(1024, WIDTH),
        torch.randn(1024, 2 * INNER),
        _cold_weights(backend, 8)[:4],
    )
    totals = memory.zeros(4, 2 * INNER, WIDTH)
    calls = [partial(backend.input_gradient, gradient, each, 0) for each in copies]
    yield Case("input gradient, 1,024 rows", calls, size, 2048 * size, "pairs")
    calls = [partial(backend.add_weight_gradient, gradient, x, total) for total in totals]
    yield Case("weight gradient, 1,024 rows", calls, 4 * size, 2048 * size, "pairs")


def _attention(backend: Backend) -> Iterator[Case]:
    shape, caches = Attention(HEAD, 0, HEAD**-0.5, 0), 32
    batch = PackedBatch(
        [Rollout([i // 8] * PROMPT, [0] * (RESPONSE + 1), [], "", "length", 1, 0) for i in range(32)]
    )
    layers = memory.zeros(caches, 2, KEYS // HEAD, batch.slots, HEAD, dtype=torch.float16).fill_(0.1)

    def case(name: str, slot_mapping: torch.Tensor, cached: int, products: int) -> Case:
        inputs = [
            *(torch.randn(len(slot_mapping), width) for width in (WIDTH, KEYS, KEYS)),
            slot_mapping,
            shape,
        ]
        if products == 2:
            calls = [partial(backend.attend, *inputs, layer) for layer in layers]
        else:
            calls = [partial(backend.attend_backward, *inputs, inputs[0])] * 4
        seen = int((slot_mapping[:, 1] + slot_mapping[:, 3] + 1).sum())
        return Case(name, calls, cached * KEYS * 4, 2 * products * seen * WIDTH)

    last, group = batch.slot_mapping[:, 3] == RESPONSE - 1, batch.slot_mapping[: PROMPT + 8 * RESPONSE]
    yield case("attention, decoding 32 sequences", batch.slot_mapping[last], len(batch.tokens), 2)
    yield case("attention, scoring a group", group, len(group), 2)
    yield case("attention backward, a group", group, len(group), 5)


def _rowwise(backend: Backend) -> Iterator[Case]:
    values, gradient, moments = memory.zeros(3, VOCABULARY, WIDTH).normal_().abs_()
    logits, ones = values.view(-1, VOCABULARY), torch.ones(WIDTH)
    size, packed = 4 * values.numel(), backend.allocate(1, VOCABULARY, WIDTH, 8)
    blocks, gated = values.split(1024), values.view(-1, 2 * INNER).split(256)
    yield Case(
        "norm",
        [partial(backend.normalize, x, ones, None, Norm(1e-5, False)) for x in blocks],
        size / len(blocks),
    )
    yield Case("gated SiLU", [partial(backend.activate, "silu", x, True) for x in gated], size / len(gated))
    yield Case("log-softmax", [partial(backend.score, logits, ones, ones.long())], size)
    yield Case("requantize", [partial(backend.pack, [values], packed, 0)], size)
    step = AdamWStep(1, 1e-6, 0.9, 0.999, 1e-8, 0, 1, 0)
    yield Case("clip, AdamW and clear", [partial(backend.adamw, values, gradient, moments, step)], 3 * size)


if __name__ == "__main__":
    main()
