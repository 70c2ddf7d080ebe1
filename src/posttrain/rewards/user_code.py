"""Running a user's function: sync or async, with its output and its errors contained."""

import asyncio
import inspect
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from posttrain.core.streams import stdout_sent_to_stderr

_MAX_REASON_CHARACTERS = 200


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., Any]
    name: str
    path: Path
    digest: str
    signature: inspect.Signature

    @property
    def required(self) -> list[str]:
        return [
            name
            for name, parameter in self.signature.parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]

    def call_each(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """The result of each call, or a Failure. Async calls run together."""
        with stdout_sent_to_stderr():
            results = [self._start(arguments) for arguments in calls]
            if any(inspect.isawaitable(result) for result in results):
                return asyncio.run_coroutine_threadsafe(self._gather(results), _loop(os.getpid())).result()
            return results

    def _start(self, arguments: dict[str, Any]) -> Any:
        parameters = self.signature.parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        try:
            return self.function(**arguments)
        except (Exception, SystemExit) as error:
            return Failure(describe(error, self.path))

    async def _gather(self, results: list[Any]) -> list[Any]:
        return await asyncio.gather(*(self._finish(result) for result in results))

    async def _finish(self, result: Any) -> Any:
        try:
            return await result if isinstance(result, Awaitable) else result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Failure(describe(error, self.path))


def describe(error: BaseException, path: Path) -> str:
    """One line on an error, with the last line of the user's file that it passed through."""
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines, message = [error.lineno], error.msg
    place = f"{path.name}, line {lines[-1]}" if lines else path.name
    message = " ".join(message.split())
    if len(message) > _MAX_REASON_CHARACTERS:
        message = message[:_MAX_REASON_CHARACTERS] + "..."
    return f"{place}: {type(error).__name__}: {message}".removesuffix(": ")


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of each process, since clients and semaphores bind to the first they meet.

    It has its own thread, because the caller's may be running a loop already, as a notebook's is.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reward-loop", daemon=True).start()
    return loop
