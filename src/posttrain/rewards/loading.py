"""From `--reward FILE.py:FUNCTION` to a Reward."""

import hashlib
import inspect
import sys
from pathlib import Path
from types import ModuleType

from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.core.streams import stdout_sent_to_stderr
from posttrain.rewards.reward import Reward
from posttrain.rewards.styles import TRL_ARGUMENTS, TrlReward, VerlReward
from posttrain.rewards.user_code import UserFunction, describe

_DEFAULT_NAME = "compute_score"
_SIGNATURES = (
    "Write it as f(completions, **kwargs), like TRL, or as "
    "f(data_source, solution_str, ground_truth, extra_info), like verl."
)


def load_reward(spec: str) -> Reward:
    """The function that "FILE.py:FUNCTION" names."""
    file, colon, name = spec.rpartition(":")
    if not colon or spec.endswith(".py"):
        file, name = spec, _DEFAULT_NAME
    return _adapt(_load_function(expanded(file).absolute(), name))


def _load_function(path: Path, name: str) -> UserFunction:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the reward file {path}: {error.strerror}. Give --reward FILE.py:FUNCTION."
        ) from error
    digest = hashlib.sha256(source).hexdigest()
    module = _run_module(source, path, f"posttrain_reward_{digest[:16]}")
    function = getattr(module, name, None)
    if function is None:
        defined = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise UserError(
            f"{path} has no function {name!r}. It defines: {', '.join(defined) or 'none'}. "
            "Give --reward FILE.py:FUNCTION."
        )
    if inspect.isclass(function) or not callable(function):
        raise UserError(f"{path}: {name} is not a function. {_SIGNATURES}")
    try:
        return UserFunction(function, name, path, digest, inspect.signature(function))
    except ValueError as error:
        raise UserError(f"{path}: the parameters of {name} cannot be read. {_SIGNATURES}") from error


def _run_module(source: bytes, path: Path, name: str) -> ModuleType:
    """Run the very bytes that were hashed; an import could pick up stale bytecode instead."""
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)  # for good: the function may import its siblings only when called
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        with stdout_sent_to_stderr():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(
            f"The reward file {path} failed to load. {describe(error, path)}. "
            "Fix the file, or install what it imports."
        ) from error
    return module


def _adapt(function: UserFunction) -> Reward:
    parameters = function.signature.parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.POSITIONAL_ONLY not in kinds:
        if "solution_str" in parameters or "solution_strs" in parameters:
            return VerlReward(function, batched="solution_strs" in parameters)
        if any(name in parameters for name in TRL_ARGUMENTS):
            return TrlReward(function)
        if inspect.Parameter.VAR_KEYWORD in kinds:  # only the name is left to go by
            if function.name == _DEFAULT_NAME:
                return VerlReward(function, batched=False)
            if not function.required:
                return TrlReward(function)
    raise UserError(
        f"{function.path}: cannot call {function.name}{function.signature} as a reward. {_SIGNATURES}"
    )
