"""The hardware and software that a figure was measured on."""

import hashlib
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

FOR_PEERS = {"GOMP_SPINCOUNT": "300000"}
"""This is OpenMP's own default, which importing posttrain lowers. It is the faster on an idle machine."""


@dataclass(frozen=True)
class Machine:
    processor: str
    flags: list[str]
    cores: int
    memory_gb: int

    @property
    def has_bf16(self) -> bool:
        return any("bf16" in flag.lower() for flag in self.flags)


def in_own_process(function: Callable[..., Any], *arguments: Any, is_peer: bool) -> Any:
    with (
        patch.dict(os.environ, FOR_PEERS if is_peer else {}),
        ProcessPoolExecutor(1, get_context("spawn")) as one,
    ):
        return one.submit(function, *arguments).result()


def this_machine() -> Machine:
    if sys.platform == "darwin":
        facts = _fields(subprocess.check_output(["sysctl", "machdep.cpu", "hw.optional"], text=True))
        processor = facts["machdep.cpu.brand_string"]
        flags = [key.rpartition(".")[2] for key, on in facts.items() if key.startswith("hw.") and on == "1"]
    else:
        facts = _fields(Path("/proc/cpuinfo").read_text())
        processor = facts.get("model name", platform.machine())
        flags = facts.get("flags", facts.get("Features", "")).split()
    cores = psutil.cpu_count(logical=False) or 1
    return Machine(processor, sorted(flags), cores, round(psutil.virtual_memory().total / 1e9))


def peak_memory_bytes() -> int:
    """The most memory that this process has had resident."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the parent's peak.
    return 1024 * int(_fields(Path("/proc/self/status").read_text())["VmHWM"].removesuffix(" kB"))


def cpu_seconds_of_others() -> float:
    """A running total of the processor time taken by other programs, and by the hypervisor."""
    system, own = psutil.cpu_times(), psutil.Process().cpu_times()
    busy = system.user + system.nice + system.system + getattr(system, "steal", 0.0)
    return float(busy - own.user - own.system)


@cache
def version_of(module: str) -> str:
    """A peer's release number, or a digest of our own files, which change between releases."""
    if module != "posttrain":
        return version({"llama_cpp": "llama-cpp-python"}.get(module, module))
    spec = find_spec(module)
    assert spec and spec.submodule_search_locations
    digest = hashlib.sha256()
    for folder in sorted(spec.submodule_search_locations):
        for path in sorted(Path(folder).rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
