"""The `posttrain` command: flags, progress and exit statuses. It holds no logic."""

from posttrain.cli.app import main

__all__ = ["main"]
