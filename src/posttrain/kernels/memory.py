"""Allocates large buffers, measures the memory that is in use and free, and explains running out of it."""

import ctypes
import errno
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from posttrain.core.errors import UserError
from posttrain.distributed import current_group

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_MADV_PAGEOUT = 21
_WORTH_PAGING_OUT = 6 << 20  # A small model is left in the page cache, for its next load.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Torch's CPU allocator, safetensors and threads raise general errors, with the cause only in the message.
_SIGNS_OF_SHORTAGE = (os.strerror(errno.ENOMEM), "DefaultCPUAllocator", "bad_alloc", "can't start new thread")


def zeros(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> torch.Tensor:
    """Like `torch.zeros`, but a large CPU tensor costs nothing until touched, and may get huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or device != CPU:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@contextmanager
def without_holes() -> Iterator[None]:
    """Have glibc map each large tensor apart from its heap. That is slower, so it is only for loading.

    In the heap, a temporary copy of a matrix leaves a hole as soon as something lasting is placed after it.
    On some launches of a 1B model, those holes came to 1.8 GB.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    set_option(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:  # glibc no longer adapts these, so they get the values that it reaches with large tensors
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 64 << 20)


def page_out(tensor: torch.Tensor) -> None:
    """Asks Linux to take back the pages of a large tensor that maps a file. Its values stay as they are."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = tensor.data_ptr() + tensor.nbytes - start
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous() and size > _WORTH_PAGING_OUT:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def free_bytes(device: torch.device) -> int:
    """What the card, the machine or a container's limit leaves for this process, with what it holds now."""
    if device != CPU:
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    neighbours = current_group().on_this_machine
    free = psutil.virtual_memory().available // neighbours + resident_bytes()
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(limit).is_file() and (text := Path(limit).read_text().strip()).isdigit():
            free = min(free, int(text) // neighbours)
    return int(free)


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held since it started: on the card, or resident in the machine."""
    if device != CPU:
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def shortage(error: BaseException | None) -> BaseException | None:
    """The failure to get memory that `error` is or was caused by, if there is one."""
    if error is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return error
    says_so = not isinstance(error, UserError) and any(sign in str(error) for sign in _SIGNS_OF_SHORTAGE)
    return error if says_so else shortage(error.__cause__)


@contextmanager
def explaining_shortage() -> Iterator[None]:
    """Raise a lack of memory as a UserError, even one that was taken for another fault on its way here."""
    try:
        yield
    except Exception as error:
        if (cause := shortage(error)) is None:
            raise
        raise UserError(
            f"The {'GPU' if isinstance(cause, torch.OutOfMemoryError) else 'machine'} ran out of memory. "
            "Lower --memory-gb or --micro-batch-tokens, close other programs, or use a smaller model."
        ) from None
