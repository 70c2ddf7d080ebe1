"""Post-train Hugging Face models on your own machine. Every command is also a function here."""

import importlib
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from posttrain.core.errors import UserError

# By default a thread that waits for another spins for milliseconds. Beside a busy program, that can keep the
# other off its core. OpenMP reads this once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__version__ = "0.2.0"
__all__ = [
    "Policy",
    "Rollout",
    "UserError",
    "__version__",
    "chat",
    "check",
    "compare",
    "distill",
    "doctor",
    "dpo",
    "eval",
    "export",
    "fit",
    "forecast",
    "generate",
    "grade",
    "plan",
    "quantize",
    "report",
    "rl",
    "score",
    "select",
    "sft",
    "sweep",
    "trial",
]

if TYPE_CHECKING:
    from posttrain.commands.chat import chat
    from posttrain.commands.check import check
    from posttrain.commands.compare import compare
    from posttrain.commands.doctor import doctor
    from posttrain.commands.eval import eval
    from posttrain.commands.export import export
    from posttrain.commands.generate import generate
    from posttrain.commands.grade import grade
    from posttrain.commands.report import report
    from posttrain.commands.scaling import fit, forecast, plan
    from posttrain.commands.score import score
    from posttrain.commands.select import select
    from posttrain.commands.sweep import sweep
    from posttrain.commands.trial import trial
    from posttrain.data import Rollout
    from posttrain.policy import Policy
    from posttrain.train.distill import distill
    from posttrain.train.dpo import dpo
    from posttrain.train.quantize import quantize
    from posttrain.train.rl import rl
    from posttrain.train.sft import sft
else:
    # Imported on first use, so that `import posttrain` and `--help` do not wait for torch.
    _MODULES = {
        "Policy": "policy",
        "Rollout": "data",
        **dict.fromkeys(("fit", "forecast", "plan"), "commands.scaling"),
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        package = "commands" if find_spec(f"posttrain.commands.{name}") else "train"
        return getattr(importlib.import_module("posttrain." + _MODULES.get(name, f"{package}.{name}")), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
