"""Each setting, declared once. Nothing here imports torch, so `--help` and typos are answered at once."""

from posttrain.config.common import (
    CodeSettings,
    DataSettings,
    DeviceSettings,
    EncodingSettings,
    ModelSettings,
    ReadingSettings,
)
from posttrain.config.task import EvalSettings, SamplingSettings, TaskSettings

__all__ = [
    "CodeSettings",
    "DataSettings",
    "DeviceSettings",
    "EncodingSettings",
    "EvalSettings",
    "ModelSettings",
    "ReadingSettings",
    "SamplingSettings",
    "TaskSettings",
]
