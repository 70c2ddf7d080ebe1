"""`posttrain doctor`: what this installation would run on."""

import platform
from dataclasses import dataclass, field
from importlib import metadata

from posttrain.config import DeviceSettings
from posttrain.config.base import command

_PACKAGES = ("posttrain", "torch", "transformers", "triton", "accelerate", "peft")
_GB = 1e9


class DoctorSettings(DeviceSettings):
    full: bool = False
    """Also have a tiny model sample, learn and resume. This takes a minute or two, and downloads nothing."""


@dataclass(frozen=True)
class DoctorResult:
    backend: str
    device: str
    instruction_set: str | None
    """The one that the CPU kernels use, or None if they did not load."""
    threads: int
    cores: int | None
    free_gb: float
    """The device's free memory, within any container's limit."""
    versions: dict[str, str]
    problems: list[str]
    checks: list[str] = field(default_factory=list)
    """What --full tried and found right. The rest is among the problems."""

    def __str__(self) -> str:
        facts = {
            "Back end": self.backend,
            "Device": self.device,
            "Instruction set": self.instruction_set or "none",
            "Threads": f"{self.threads}, on {self.cores or 'an unknown number of'} cores",
            "Free memory": f"{self.free_gb:.1f} GB",
            "Versions": ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        }
        lines = [f"{name + ':':<17}{value}" for name, value in facts.items()]
        return "\n".join(
            [*lines, "", *self.checks, *(self.problems or ["The kernels work, and nothing slows them."])]
        )


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> DoctorResult:
    """Show the back end, instruction set, threads and memory, and try the kernels."""
    import psutil
    import torch

    from posttrain import kernels
    from posttrain.kernels import choice, memory

    findings = []
    if settings.full:
        from posttrain.commands.rehearsal import rehearse

        findings = rehearse(settings.device)

    with kernels.on(settings.device):
        backend = kernels.backend()
    on_card, for_processor = backend.device.type == "cuda", next(iter(kernels.backends()))
    machine = f"{platform.system()} {platform.machine()}"
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    return DoctorResult(
        backend.name,
        torch.cuda.get_device_name(backend.device) if on_card else machine,
        for_processor.removeprefix("cpu-") if for_processor.startswith("cpu-") else None,
        torch.get_num_threads(),
        psutil.cpu_count(logical=False),
        round(memory.free_bytes(backend.device) / _GB, 1),
        {"Python": platform.python_version()}
        | {name: installed[name] for name in _PACKAGES if name in installed},
        choice.problems(backend) + [f"Failed: {each.text}" for each in findings if not each.passed],
        [f"Passed: {each.text}" for each in findings if each.passed],
    )
