"""The run folder: settings, logs, checkpoints and the trained model, safe against a kill at any point."""

from posttrain.runs.checkpoints import Checkpoint, checkpoint_file
from posttrain.runs.folder import RunFolder, Steps, resolve_model, run_of, trained_settings
from posttrain.runs.output import OutputFolder, Released

__all__ = [
    "Checkpoint",
    "OutputFolder",
    "Released",
    "RunFolder",
    "Steps",
    "checkpoint_file",
    "resolve_model",
    "run_of",
    "trained_settings",
]
