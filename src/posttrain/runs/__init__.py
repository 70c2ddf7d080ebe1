"""The run folder: settings, logs, checkpoints and the trained model, safe against a kill at any point."""

from posttrain.runs.checkpoints import Checkpoint
from posttrain.runs.folder import RunFolder, resolve_model, trained_settings

__all__ = ["Checkpoint", "RunFolder", "resolve_model", "trained_settings"]
