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
    models = workloads.save_models(folder)
    with recording() as everywhere:
        for model in models.values():
            for quant in SCHEMES.keys() - {"fp8"}:
                workloads.sample_and_learn(model, quant)
        workloads.run_commands(folder, models)
    with recording() as in_fp8:
        for model in models.values():
            workloads.sample_and_learn(model, "fp8")
    # Ada runs Ampere's code, so only what Ampere lacks is compiled for it, unless EVERY_CARD is set.
    on_ada = (
        everywhere | in_fp8
        if os.environ.get("EVERY_CARD")
        else {k: v for k, v in in_fp8.items() if k not in everywhere}
    )
    return {AMPERE: everywhere, ADA: on_ada, HOPPER: everywhere | in_fp8}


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
