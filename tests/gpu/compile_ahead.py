"""Compiles every kernel for a card that is not here: `python -m tests.gpu.compile_ahead 90`.

It makes the back end's own calls, at a real model's widths, and prints each kernel's shared memory as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from posttrain.kernels import FP8, AdamWStep, Attention, Norm
from posttrain.kernels.gpu.backend import TritonBackend

WIDTH, HEAD = 1024, 128


def call_everything(backend, has_fp8):
    x, weight, rows = torch.zeros(8, WIDTH), torch.zeros(WIDTH), torch.zeros(8, dtype=torch.int64)
    for weight_bits, activation_bits in [(8, 16), (4, 16), (8, 8), (4, 8), (32, 32)] + has_fp8 * [(FP8, 8)]:
        packed = backend.allocate(1, 8, WIDTH, weight_bits)
        backend.pack([x], packed, 0)
        backend.linear(x, packed, activation_bits)
    experts = backend.allocate(2, 8, WIDTH, 8)
    backend.linear(torch.zeros(600, WIDTH), experts, 16, rows[:2], weight[:8], torch.zeros(600, 8))
    backend.unpack(experts, 0)
    attention = x, x[:, :256], x[:, :256], torch.zeros(8, 4, dtype=torch.int32), Attention(HEAD, 0, 0.1, 0)
    backend.attend(*attention, torch.zeros(2, 2, 16, HEAD, dtype=torch.float16))
    backend.attend_backward(*attention, x, rough=True)
    backend.rotate(x, x[:, :HEAD], x[:, :HEAD])
    backend.normalize(x, weight, None, Norm(1e-6, False))
    backend.normalize_backward(x, weight, Norm(1e-6, True), x)
    backend.activate_backward("silu", x, True, x[:, :512])
    backend.score(x, weight[:8], rows)
    backend.score_backward(x, weight[:8], rows, weight[:8])
    backend.keep(x, rows, torch.zeros(8, WIDTH, dtype=torch.int32))
    backend.adamw(weight, weight, weight, AdamWStep(1, 0.1, 0.9, 0.999, 1e-8, 0, 1, 1))


def main(capability):
    target, shared, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        compiled = run(function, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)

    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = compile_only
    call_everything(TritonBackend(torch.device("cpu")), has_fp8=capability >= 89)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
