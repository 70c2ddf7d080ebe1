"""Post-train Hugging Face models on your own machine. Every command is also a function here."""

import importlib
from typing import TYPE_CHECKING

from posttrain.core.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "Policy",
    "Rollout",
    "UserError",
    "__version__",
    "check",
    "compare",
    "doctor",
    "eval",
    "export",
    "fit",
    "forecast",
    "grade",
    "plan",
    "report",
    "rl",
    "score",
    "select",
    "sft",
    "sweep",
    "trial",
]

if TYPE_CHECKING:
    from posttrain.policy import Policy
    from posttrain.rollout import Rollout
    from posttrain.workflows.check import check
    from posttrain.workflows.compare import compare
    from posttrain.workflows.doctor import doctor
    from posttrain.workflows.eval import eval
    from posttrain.workflows.export import export
    from posttrain.workflows.fit import fit
    from posttrain.workflows.forecast import forecast
    from posttrain.workflows.grade import grade
    from posttrain.workflows.plan import plan
    from posttrain.workflows.report import report
    from posttrain.workflows.rl import rl
    from posttrain.workflows.score import score
    from posttrain.workflows.select import select
    from posttrain.workflows.sft import sft
    from posttrain.workflows.sweep import sweep
    from posttrain.workflows.trial import trial
else:
    # Imported on first use, so that `import posttrain` and `--help` do not wait for torch.
    _MODULES = {"Policy": "posttrain.policy", "Rollout": "posttrain.rollout"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES.get(name, f"posttrain.workflows.{name}")), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
