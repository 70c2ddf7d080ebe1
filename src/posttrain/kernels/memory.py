"""Large buffers, mapped so that pages cost nothing until touched, and are huge where the system allows."""

import math
import mmap
from contextlib import suppress

import torch

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


def zeros(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
