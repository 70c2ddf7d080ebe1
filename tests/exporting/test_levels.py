import pytest
import torch

from posttrain import kernels
from posttrain.kernels import Rounding
from posttrain.kernels.reference import weight_levels


def test_known_groups():
    matrix = torch.zeros(2, 32)
    matrix[:, :4] = torch.tensor([[4.0, -4.0, 1.0, 0.2], [-2.0, 1.0, 1.9, 0.0]])
    levels, scales = weight_levels(matrix, 4)
    assert scales.flatten().tolist() == [-0.5, 0.25]
    assert levels[:, 0, :4].tolist() == [[-8, 7, -2, 0], [-8, 4, 7, 0]]
    levels, scales = weight_levels(torch.tensor([[127.0, -63.6, 0.4]]), 8)
    assert (levels[0, 0, :4].tolist(), scales.item()) == ([127, -64, 0, 0], 1)


@pytest.mark.parametrize("backend", [name for name in kernels.backends() if name != "reference"])
@pytest.mark.parametrize("bits", [8, 4])
def test_they_are_what_each_back_end_packs(backend, bits):
    backend = kernels.backends()[backend]
    matrix = torch.randn(60, 96, generator=torch.Generator().manual_seed(0))
    matrix[:20] = matrix[:20].bfloat16()  # many lie on a rounding boundary
    matrix[20:30] *= torch.logspace(-9, 4, 10)[:, None]  # scales that fp16 holds barely, or not at all
    matrix[30] = 0
    packed = backend.allocate(1, *matrix.shape, bits)
    backend.pack([matrix.to(backend.device)], packed, 0)
    levels, scales = weight_levels(matrix, bits)
    assert (levels.dtype, scales.dtype) == (torch.int8, torch.float16)
    assert torch.equal(
        (levels.double() * scales.double()).flatten(1), backend.unpack(packed, 0).cpu().double()
    )


@pytest.mark.parametrize("backend", kernels.backends())
def test_stored_scales_and_offsets_decide_the_levels(backend):
    backend, generator = kernels.backends()[backend], torch.Generator().manual_seed(0)
    matrix = torch.randn(21, 70, generator=generator)
    scales = (0.3 * torch.randn(21, 3, 1, generator=generator)).half()
    scales[0] = 0
    offsets = torch.randint(-40, 40, (21, 3, 32), generator=generator, dtype=torch.int8)
    packed = backend.allocate(1, *matrix.shape, 4)
    backend.pack(matrix.split(8), packed, 0, [*map(Rounding, scales.split(8), offsets.split(8))])
    steps = scales.double().expand(-1, -1, 32).flatten(1)[:, :70]
    levels = (matrix / steps + offsets.flatten(1)[:, :70] / 16).round().clamp(-8, 7)
    assert torch.equal(backend.unpack(packed, 0).double(), levels * steps)
