"""Post-train Hugging Face models on your own machine. Every command is also a function here."""

import importlib
from typing import TYPE_CHECKING

from posttrain.core.errors import UserError

__version__ = "0.1.0"
__all__ = ["Policy", "Rollout", "UserError", "__version__", "eval", "fit", "forecast", "grade", "plan", "rl"]

if TYPE_CHECKING:
    from posttrain.policy import Policy
    from posttrain.rollout import Rollout
    from posttrain.workflows.eval import eval
    from posttrain.workflows.fit import fit
    from posttrain.workflows.forecast import forecast
    from posttrain.workflows.grade import grade
    from posttrain.workflows.plan import plan
    from posttrain.workflows.rl import rl
else:
    # Imported on first use, so that `import posttrain` and `--help` do not wait for torch.
    _MODULES = {
        "Policy": "posttrain.policy",
        "Rollout": "posttrain.rollout",
        "eval": "posttrain.workflows.eval",
        "fit": "posttrain.workflows.fit",
        "forecast": "posttrain.workflows.forecast",
        "grade": "posttrain.workflows.grade",
        "plan": "posttrain.workflows.plan",
        "rl": "posttrain.workflows.rl",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
