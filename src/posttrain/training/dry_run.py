"""What every `--dry-run` says of time and memory."""

from datetime import timedelta

from posttrain import kernels
from posttrain.distributed import current_group
from posttrain.kernels import memory
from posttrain.training.memory import GB

TRIAL_ROWS = 8
"""The most rows in a trial's step."""

_YEAR = 365.25 * 24 * 3600


def measured_gb() -> float:
    """The peak so far of the process that has taken most. Every process must call it."""
    return max(current_group().gather(memory.peak_bytes(kernels.backend().device))) / GB


def duration(seconds: float) -> str:
    return f"{seconds / _YEAR:,.0f} years" if seconds > 2 * _YEAR else str(timedelta(seconds=round(seconds)))


def time_line(expected_seconds: float, seconds_per_step: float) -> str:
    return f"Expected time: {duration(expected_seconds)}, at {seconds_per_step:.1f} s a step"


def memory_line(expected: float, measured: float, step_share: float) -> str:
    """In GB. `step_share` is the size of the trial's step, as a share of the run's."""
    line = f"Expected memory: at most about {expected:.1f} GB; measured peak: {measured:.1f} GB"
    if step_share < 1:
        line += f", in a smaller step than the run's ({TRIAL_ROWS} rows of {TRIAL_ROWS / step_share:,.0f})"
    return line
