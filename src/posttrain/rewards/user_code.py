"""What happens in the worker: loading a user's function, and calling it with its errors contained."""

import asyncio
import hashlib
import inspect
import os
import reprlib
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING
from posttrain.rewards import user_files

_MAX_REASON_CHARACTERS = 200


@dataclass(frozen=True)
class Address:
    """Where a user's function is."""

    module: Path | str
    """A file, or a dotted name."""
    name: str
    folder: Path
    """The one that the command was given in."""


@dataclass(frozen=True)
class UserFunction:
    """What is known of a function outside the worker."""

    address: Address
    signature: str
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool
    has_positional_only: bool
    is_async: bool
    digest: str
    """Of its own file."""
    imported: dict[str, str]
    """The digest of each other module of the user's that it imports."""


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that is not plain data, and stays in the worker."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass
class Recorder:
    """An argument that the function may call. Its calls come back in the `Reply`."""

    parameters: tuple[str, ...]
    calls: list[dict[str, Any]] = field(default_factory=list)

    def __call__(self, *values: Any, **named: Any) -> None:
        signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.parameters]
        )
        self.calls.append(_plain(signature.bind(*values, **named).arguments))


@dataclass(frozen=True)
class Reply:
    value: Any
    """Plain data, or a Failure."""
    recorded: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


_loaded: dict[Address, tuple[Callable[..., Any], UserFunction, Path]] = {}


def load(address: Address) -> UserFunction:
    # Cached bytecode is matched to its source by size and second, so it could outlive a quick edit.
    sys.dont_write_bytecode = True
    where, name = address.module, address.name
    try:
        if isinstance(where, Path):
            user = user_files.from_file(where)
        else:
            user = user_files.from_name(where, address.folder)
        function = getattr(user.module, name, None)
    except BaseException as error:
        raise UserError(
            f"{where} failed to load. {describe(error, Path(where))}. Fix it, or install what it imports."
        ) from None
    if function is None:
        defined = [
            key
            for key, value in vars(user.module).items()
            if inspect.isfunction(value) and value.__module__ == user.module.__name__
        ]
        raise UserError(f"{where} has no function {name!r}. It defines: {', '.join(defined) or 'none'}.")
    if inspect.isclass(function) or not callable(function):
        raise UserError(f"{where}: {name} is not a function.")
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UserError(f"{where}: the parameters of {name} cannot be read.") from None
    every = signature.parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    described = UserFunction(
        address,
        signature=f"({', '.join(each.name for each in every)})",
        parameters=tuple(each.name for each in named),
        required=tuple(each.name for each in named if each.default is each.empty),
        takes_any_keyword=any(each.kind is each.VAR_KEYWORD for each in every),
        has_positional_only=any(each.kind is each.POSITIONAL_ONLY for each in every),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        digest=_digest(user.path),
        imported={module: _digest(file) for module, file in sorted(user.sources(function).items())},
    )
    _loaded[address] = function, described, user.path
    return described


def call(address: Address, arguments: dict[str, Any]) -> Reply | Future[Reply]:
    """Call a loaded function with those of the arguments that it takes. Async calls run together."""
    function, described, path = _loaded[address]
    if not described.takes_any_keyword:
        arguments = {name: value for name, value in arguments.items() if name in described.parameters}
    recorded = {name: value.calls for name, value in arguments.items() if isinstance(value, Recorder)}

    async def finish(result: Awaitable[Any]) -> Reply:
        try:
            return Reply(_plain(await result), recorded)
        except BaseException as error:
            return Reply(Failure(describe(error, path)))

    try:
        if inspect.isawaitable(result := function(**arguments)):
            return asyncio.run_coroutine_threadsafe(finish(result), _loop(os.getpid()))
        return Reply(_plain(result), recorded)
    except BaseException as error:
        return Reply(Failure(describe(error, path)))


def describe(error: BaseException, path: Path) -> str:
    """One line on an error, with the last line of the user's file that it passed through."""
    file = str(path.resolve())
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    message = str(error)
    if isinstance(error, SyntaxError) and str(error.filename) == file:
        lines, message = [error.lineno], error.msg
    place = f"{path.name}, line {lines[-1]}" if lines else path.name
    message = " ".join(message.split())
    if len(message) > _MAX_REASON_CHARACTERS:
        message = message[:_MAX_REASON_CHARACTERS] + "..."
    return f"{place}: {type(error).__name__}: {message}".removesuffix(": ")


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy in built-in types, which can be read without importing the user's code or libraries."""
    if hasattr(value, "tolist"):  # an array, a tensor, or one of their numbers
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    inner = partial(_plain, depth=depth + 1)
    if isinstance(value, Mapping) and depth < MAX_NESTING:
        return {str(key): inner(each) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth < MAX_NESTING:
        return [inner(each) for each in value]
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)
    return Opaque(reprlib.repr(value))


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of each process, since clients and semaphores bind to the first they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-loop", daemon=True).start()
    return loop
