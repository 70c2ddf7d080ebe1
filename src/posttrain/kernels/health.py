"""What would make a back end wrong or slow on this machine."""

import shutil

import psutil
import torch

from posttrain.kernels.choice import SLOW
from posttrain.kernels.contract import Backend

_TOLERANCE = 0.02  # 8-bit weights are about 0.005 off


def problems(backend: Backend) -> list[str]:
    on_processor, threads = backend.device.type == "cpu", torch.get_num_threads()
    checks = {
        "The kernels gave a wrong product. Reinstall posttrain, and report it if that stays.": (
            not _product_error(backend) < _TOLERANCE
        ),
        f"The {backend.name} kernels are many times slower than the vector ones, which need AVX2 or Arm's "
        "dot products. If this processor has them, unset POSTTRAIN_KERNELS or reinstall posttrain.": (
            backend.name in SLOW
        ),
        "There are more threads than processors, so they will wait on each other. Lower OMP_NUM_THREADS.": (
            on_processor and threads > (psutil.cpu_count() or threads)
        ),
        "An NVIDIA driver is here, but this build of torch has no CUDA. Install one that has.": (
            shutil.which("nvidia-smi") and not torch.version.cuda
        ),
    }
    return [message for message, found in checks.items() if found]


def _product_error(backend: Backend) -> float:
    weights, input = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))
    backend.pack([weights.to(backend.device)], packed := backend.allocate(1, 64, 128, 8), 0)
    product, expected = backend.linear(input.to(backend.device), packed, 16).cpu(), input @ weights.T
    return float((product - expected).norm() / expected.norm())
