"""Large buffers, and the room that there is for them."""

import math
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from posttrain.parallel import current_team

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


def zeros(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> torch.Tensor:
    """On the CPU, mapped so that pages cost nothing until touched, and are huge where the system allows."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def free_bytes(device: torch.device) -> int:
    """What the card, the machine or a container's limit leaves for this process, with what it holds now."""
    if device != CPU:
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    neighbours = current_team().on_this_machine
    free = psutil.virtual_memory().available // neighbours + psutil.Process().memory_info().rss
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(limit).is_file() and (text := Path(limit).read_text().strip()).isdigit():
            free = min(free, int(text) // neighbours)
    return int(free)
