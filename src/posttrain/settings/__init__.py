"""Each setting, declared once. Nothing here imports torch, so `--help` and typos are answered at once."""

from posttrain.settings.common import (
    CodeSettings,
    DataSettings,
    DeviceSettings,
    EncodingSettings,
    ModelSettings,
    ReadingSettings,
    TrainingSettings,
)
from posttrain.settings.rl import RLSettings
from posttrain.settings.score import ScoreSettings
from posttrain.settings.sft import SFTSettings
from posttrain.settings.task import EvalSettings, SamplingSettings, TaskSettings

__all__ = [
    "CodeSettings",
    "DataSettings",
    "DeviceSettings",
    "EncodingSettings",
    "EvalSettings",
    "ModelSettings",
    "RLSettings",
    "ReadingSettings",
    "SFTSettings",
    "SamplingSettings",
    "ScoreSettings",
    "TaskSettings",
    "TrainingSettings",
]
