"""Compiles what real runs launch, for cards that are not here: `python -m tests.gpu.compile_ahead OUT.json`.

No kernel runs, and every result is zero, as what Triton compiles does not depend on a tensor's values. The
file gets the most shared memory that each kernel takes, for each compute capability.
"""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from posttrain.kernels import choice
from posttrain.kernels.gpu.backend import TritonBackend
from posttrain.quant import SCHEMES
from tests.gpu import workloads

AMPERE, ADA, HOPPER = (GPUTarget("cuda", capability, 32) for capability in (80, 89, 90))


@contextmanager
def recording():
    """Gives a dictionary that gains each distinct launch, as Triton specialises it."""
    launches, backend = {}, TritonBackend(torch.device("cpu"))

    def record(fn, compile, **_):
        source = ASTSource(fn.jit_function, compile["signature"], compile["constants"], *compile["configs"])
        options = {name: compile[name] for name in ("num_warps", "num_stages", "enable_fp_fusion")}
        launches[source.hash(), str(options)] = source, options  # the hash tells 0 from 0.0
        return True  # Triton then neither compiles nor launches

    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: HOPPER, get_current_device=int, get_current_stream=int)
    )
    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", record),
        mock.patch.object(choice, "_choose", lambda device, name: backend),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        mock.patch.object(torch, "empty", zeroed(torch.empty)),
    ):
        yield launches


def zeroed(allocate):
    return lambda *shape, **options: allocate(*shape, **options).zero_()


def launches_by_target(folder):
    """Unless EXHAUSTIVE is set, a launch that differs only in its widths or its card may be left out."""
    models, exhaustive = workloads.save_models(folder), bool(os.environ.get("EXHAUSTIVE"))
    cases = [
        (family, quant)
        for family in models
        for quant in SCHEMES
        if exhaustive or family in workloads.IN_EVERY_SCHEME or quant == "w8a16"
    ]
    # Gemma 4's widest heads fit no older card's shared memory in fp32.
    for_hopper = [("gemma4_text", "none")]
    for_ada = [each for each in cases if each[1] == "fp8"]

    def launches_of(chosen):
        with recording() as launches:
            for family, quant in chosen:
                workloads.sample_and_learn(models[family], quant)
        return launches

    with recording() as of_commands:
        workloads.run_commands(folder, models)
    everywhere = of_commands | launches_of(each for each in cases if each not in for_hopper + for_ada)
    in_fp8, only_on_hopper = (
        {key: each for key, each in launches_of(chosen).items() if key not in everywhere}
        for chosen in (for_ada, for_hopper)
    )
    one_of_each = {source.name: (source, options) for source, options in everywhere.values()}
    return {
        AMPERE: everywhere,
        ADA: everywhere | in_fp8 if exhaustive else in_fp8,
        HOPPER: (everywhere if exhaustive else one_of_each) | in_fp8 | only_on_hopper,
    }


def shared_memory(launches, target):
    most = {}
    for source, options in launches.values():
        try:
            compiled = triton.compile(source, target, options)
        except Exception as error:
            constants = {source.fn.arg_names[at]: value for (at,), value in source.constants.items()}
            error.add_note(f"In {source.name} for sm_{target.arch}, with {constants}.")
            raise
        assert compiled.asm["cubin"]
        most[source.name] = max(most.get(source.name, 0), compiled.metadata.shared)
    return most


def main(out):
    with tempfile.TemporaryDirectory() as folder:
        launches = launches_by_target(Path(folder))
    out.write_text(json.dumps({card.arch: shared_memory(each, card) for card, each in launches.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
