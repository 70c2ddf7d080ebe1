"""The rewards that are not the user's own code: reward models, and the scorers of reasoning-gym's tasks.

Each is a reward function in TRL's style, and runs in the worker beside the user's.
"""

import hashlib
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from posttrain.config.task import GYM_REWARD, RewardSettings
from posttrain.core import objects
from posttrain.core.files import expanded
from posttrain.data.gym import create_task
from posttrain.data.messages import Message
from posttrain.rewards import user_code
from posttrain.rewards.user_code import Address, Found, UserFunction

logger = logging.getLogger(__name__)

Loader = Callable[[Address], UserFunction]


def loaders(settings: RewardSettings, device: str, trusted: bool) -> dict[str, Loader]:
    """Returns what loads each --reward that names no function."""
    found: dict[str, Loader] = {}
    for spec in settings.reward or ():
        is_code = objects.is_object(spec) or spec.endswith(".py") or expanded(spec).is_file()
        if expanded(spec).is_dir() or not (is_code or ":" in spec):
            found[spec] = _load_gym if spec == GYM_REWARD else partial(_load_model, device, trusted)
    return found


def _load_model(device: str, trusted: bool, address: Address) -> UserFunction:
    from posttrain import kernels
    from posttrain.model.reward_model import RewardModel

    with kernels.on(device):
        model = RewardModel("--reward", str(address.module), trusted)
    warn = cache(logger.warning)

    def reward(prompts: list[Any], completions: list[Any], log_metric: Any) -> list[float]:
        scores, cut = zip(*map(model.of_completion, prompts, completions), strict=True)
        log_metric("too_long_for_reward_model", sum(map(bool, cut)) / len(cut))
        if any(cut):
            warn("%s reads only the last %d tokens of a conversation.", address.module, model.limit)
        return list(scores)

    digest = hashlib.sha256(json.dumps(model.fingerprints(), sort_keys=True).encode()).hexdigest()
    return user_code.register(address, Found(reward, Path(__file__), digest, {}))


def _load_gym(address: Address) -> UserFunction:
    sys.addaudithook(_refuse_code)
    return user_code.register(address, Found(_gym_reward, Path(__file__), "", {}))


def _gym_reward(
    completions: Sequence[str | list[Message]],
    data_source: list[str],
    question: list[str],
    answer: list[Any],
    metadata: list[Any],
) -> list[float]:
    """Scores what is in a response's last <answer> tags, or else all that follows its reasoning."""
    from reasoning_gym.utils import extract_answer

    scores = []
    for completion, source, *row in zip(completions, data_source, question, answer, metadata, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        text = text.rpartition("</think>")[2]
        task, entry = _task(source), dict(zip(("question", "answer", "metadata"), row, strict=True))
        with _only_arithmetic():
            scores.append(task.score_answer(extract_answer(text) or text.strip(), entry))
    return scores


_task = cache(create_task)

# Some scorers pass the model's answer to `eval`, some through SymPy's `eval_expr`. They catch its errors.

_is_scoring = ContextVar("is_scoring", default=False)
_MATHS = frozenset(
    "Integer Float Rational Symbol Function Abs factorial pi sqrt exp log ln "  # noqa: SIM905
    "sin cos tan sec csc cot asin acos atan sinh cosh tanh".split()
)


@contextmanager
def _only_arithmetic() -> Iterator[None]:
    token = _is_scoring.set(True)
    try:
        yield
    finally:
        _is_scoring.reset(token)


def _refuse_code(event: str, arguments: tuple[Any, ...]) -> None:
    """Lets a scorer evaluate only literals, operators, one-letter variables and the functions of maths."""
    if event != "exec" or not _is_scoring.get():
        return
    caller = sys._getframe(1)
    if (
        caller.f_globals.get("__name__", "").startswith("reasoning_gym")
        or caller.f_code.co_name == "eval_expr"
    ):
        [code] = arguments
        names = {name for name in code.co_names if not (len(name) == 1 and name.isalpha())}
        if names - _MATHS or any(isinstance(each, CodeType) for each in code.co_consts):
            raise ValueError("the answer is code, which is never run")
