"""Takes master weights off the lattice of the 16-bit format that they were saved in.

On that lattice, some weights lie exactly on a rounding boundary, and the rest well away from one. The first
update, however small, then moves the quantized model as far as a learning rate of 8e-5 would (SmolLM2-135M, 4
bits), and later ones hardly at all. Once spread, weights cross boundaries in proportion to the step.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from posttrain.kernels import GROUP, Backend
from posttrain.quant.matrix import Matrix
from posttrain.quant.schemes import Scheme


def spread_masters(matrices: Sequence[Matrix], scheme: Scheme) -> None:
    """Move each trained weight within the precision it was saved at. Its quantized value stays the same."""
    generator = torch.Generator(matrices[0].backend.device).manual_seed(0)
    for matrix in matrices:
        if matrix.role != "body" or matrix.bits(scheme) == 32:
            continue
        quantized = functools.partial(_quantized, matrix.backend, matrix.bits(scheme))
        for weight in (each for each in matrix.weights if each.parameter.requires_grad):
            for expert in range(matrix.experts):
                # Drawn even for masters that another process holds, so that any team spreads them alike.
                shape = weight.shape[1], -(-matrix.inputs // GROUP), GROUP
                noise = torch.rand(shape, generator=generator, device=generator.device)
                if not matrix.has_masters:
                    continue
                if (moved := _moved_within_cells(values := weight.values(expert), noise)) is None:
                    continue
                levels = quantized(values)
                crossed_to = quantized(moved)
                moved = torch.where(crossed_to == levels, moved, levels + crossed_to - moved)  # mirrored back
                values.copy_(torch.where(quantized(moved) == levels, moved, values))


def _moved_within_cells(values: Tensor, noise: Tensor) -> Tensor | None:
    """None if the values are not on a lattice. Each group keeps its peak, which sets its scale."""
    saved_as = [
        kind for kind in (torch.bfloat16, torch.float16) if torch.equal(values.to(kind).float(), values)
    ]
    if not saved_as:
        return None
    groups = torch.nn.functional.pad(values, (0, -values.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    cells = groups.abs().log2().floor().exp2() * torch.finfo(saved_as[0]).eps
    steps = cells * (noise - 0.5)
    highest, lowest = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    peaks = torch.where(highest >= -lowest, highest, lowest)
    steps = torch.where(groups == -peaks, steps.abs() * peaks.sign(), steps)
    return torch.where(groups == peaks, groups, groups + steps).flatten(1)[:, : values.shape[1]]


def _quantized(backend: Backend, bits: int, values: Tensor) -> Tensor:
    packed = backend.allocate(1, len(values), values.shape[1], bits)
    backend.pack([values], packed, 0)
    return backend.unpack(packed, 0)
