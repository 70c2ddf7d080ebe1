"""Runs the user's tools and environments, which are written as for TRL, in the worker that runs rewards.

`Toolbox` is the trainer's end. The functions after it run in the worker. Only the functions that the user
named are ever called: a model chooses among them and supplies JSON arguments, and nothing else.
"""

import asyncio
import hashlib
import inspect
import json
import random
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from posttrain.core.errors import UserError
from posttrain.rewards import user_code
from posttrain.rewards.user_code import Address, Failure
from posttrain.rewards.worker import Worker

MAX_RESULT_CHARACTERS = 100_000
_GRACE_SECONDS = 3.0
"""How long past its limit a call that cannot be interrupted may run, before its worker is replaced."""

FailureKind = Literal["malformed", "unknown", "exception", "timeout", "crash", "too_long"]


@dataclass(frozen=True)
class ToolResult:
    text: str
    failure: FailureKind | None = None

    @classmethod
    def error(cls, kind: FailureKind, message: str) -> "ToolResult":
        """The model is shown an error in the form that TRL gives it."""
        return cls(str({"error": message[:1000]}), kind)


@dataclass(frozen=True)
class ToolSource:
    """What is known, outside the worker, of a file of tools, one tool or an environment."""

    address: Address
    schemas: list[dict[str, Any]]
    async_names: frozenset[str]
    digest: str
    imported: dict[str, str]
    reward_name: str | None = None
    """The name of an environment's class, if it has `get_reward`."""


@dataclass(eq=False)
class PendingCall:
    request: tuple[Any, ...] = ()
    is_async: bool = False
    result: ToolResult | None = None
    life: int = 0
    """Which of the worker's lives answered it."""
    future: Future[ToolResult] = field(default_factory=Future)


class Toolbox:
    """Calls return at once, and `poll` fills in their results. Only async tools run at the same time."""

    def __init__(self, tools: Sequence[str], environment: str | None, timeout: float, worker: Worker) -> None:
        self.worker, self._timeout, self._pending, self._heard_at = worker, timeout, list[PendingCall](), 0.0
        sources = [worker.load(user_code.address_of(each, "--tools", ""), load_tools) for each in tools]
        self.environment = None
        if environment:
            address = user_code.address_of(environment, "--environment", "")
            self.environment = worker.load(address, load_environment)
            sources.append(self.environment)
        self.reward_name = self.environment.reward_name if self.environment else None
        self.schemas = [schema for source in sources for schema in source.schemas]
        self._source_of: dict[str, ToolSource] = {}
        for source in sources:
            for name in (schema["function"]["name"] for schema in source.schemas):
                if self._source_of.setdefault(name, source) is not source:
                    raise UserError(f"Two tools are named {name}. Rename one.")
        facts = [[source.schemas, source.digest, source.imported] for source in sources]
        self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def reset(self, slot: int, row: Mapping[str, Any], seed: int) -> PendingCall:
        """Starts an episode in the environment numbered `slot`. The result's text is what it observes."""
        assert self.environment
        request = (_reset, self.environment.address, slot, dict(row), seed, self._timeout)
        return self._submit(PendingCall(request, "reset" in self.environment.async_names))

    def call(self, slot: int, name: str, arguments: dict[str, Any] | None) -> PendingCall:
        if arguments is None:
            message = "The tool call is malformed. Give a name, and the arguments as one JSON object."
            return PendingCall(result=ToolResult.error("malformed", message))
        if (source := self._source_of.get(name)) is None:
            return PendingCall(result=ToolResult.error("unknown", f"Tool {name} not found."))
        request = (_call, source.address, slot, name, arguments, self._timeout)
        return self._submit(PendingCall(request, name in source.async_names))

    def poll(self, wait: bool) -> None:
        """Collects the results that have come. With `wait`, it waits a moment for one."""
        ending = self.worker.ending() if self._pending else None
        futures.wait([each.future for each in self._pending], 0.2 if wait or ending else 0, _until(ending))
        for call in [each for each in self._pending if each.future.done()]:
            self._pending.remove(call)
            call.result, self._heard_at = call.future.result(), time.monotonic()
        if not self._pending:
            return
        silence = time.monotonic() - self._heard_at
        self.worker.give_up_if_unwanted(silence)
        if ending:
            self._start_again(ToolResult.error("crash", f"The tool {ending}."))
        elif silence > self._timeout + (0 if self.worker.in_process else _GRACE_SECONDS):
            self._start_again(_timed_out(self._timeout))

    def finish(self, calls: Sequence[PendingCall]) -> list[ToolResult]:
        while not all(each.result for each in calls):
            self.poll(wait=True)
        return [each.result for each in calls if each.result]

    def _submit(self, call: PendingCall) -> PendingCall:
        call.future, call.life = self.worker.submit(*call.request), self.worker.life
        if not self._pending:
            self._heard_at = time.monotonic()
        self._pending.append(call)
        return call

    def _start_again(self, failure: ToolResult) -> None:
        """Plain calls run in order, so the first without a result is at fault. The rest are made again."""
        culprit = min(self._pending, key=lambda each: each.is_async)
        culprit.result = failure
        others, self._pending = [each for each in self._pending if each is not culprit], []
        self.worker.close(gently=False)
        for call in others:
            self._submit(call)


def _until(ending: str | None) -> str:
    """The last replies of a worker that has died may still be on their way."""
    return futures.ALL_COMPLETED if ending else futures.FIRST_COMPLETED


def _timed_out(seconds: float) -> ToolResult:
    return ToolResult.error("timeout", f"The tool did not finish within {seconds:g} seconds.")


# The rest runs in the worker.

_functions: dict[Address, dict[str, Callable[..., Any]]] = user_code.new_store()
_factories: dict[Address, tuple[Callable[[], Any], Path]] = user_code.new_store()


def load_tools(address: Address) -> ToolSource:
    """Loads one function, or every public function that a file defines or lists in `__all__`."""
    found = user_code.find(address)
    if inspect.ismodule(module := found.member):
        own = [
            key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__
        ]
        names = [name for name in getattr(module, "__all__", own) if not name.startswith("_")]
        functions = [vars(module)[name] for name in names if _is_function(vars(module).get(name))]
    else:
        functions = [found.member] if _is_function(found.member) else []
    if not functions:
        raise UserError(f"--tools {address} has no public function.")
    schemas = [_schema(each, address) for each in functions]
    _functions[address] = {each.__name__: each for each in functions}
    return ToolSource(address, schemas, _async_names(_functions[address]), found.digest, found.imported)


def load_environment(address: Address) -> ToolSource:
    found = user_code.find(address)
    if not callable(found.member):
        raise UserError(f"--environment takes one class, as FILE.py:CLASS, and {address} is not one.")
    try:
        instance = found.member()
    except BaseException as error:
        raise UserError(
            f"--environment {address} cannot be made: {user_code.describe(error, found.path)}"
        ) from None
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
    methods = {name: getattr(instance, name) for name in names}
    if "reset" not in methods:
        raise UserError(f"--environment {address} has no `reset` method.")
    schemas = [
        _schema(each, address) for name, each in methods.items() if name not in ("reset", "get_reward")
    ]
    _factories[address], user_code.environments[0] = (found.member, found.path), instance
    reward_name = type(instance).__name__ if "get_reward" in methods else None
    return ToolSource(address, schemas, _async_names(methods), found.digest, found.imported, reward_name)


def _is_function(value: object) -> bool:
    return callable(value) and not inspect.isclass(value) and hasattr(value, "__name__")


def _async_names(functions: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, each in functions.items() if inspect.iscoroutinefunction(each))


def _schema(function: Callable[..., Any], address: Address) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"{address}: {function.__name__} cannot be described to the model. {str(error).rstrip('.')}. "
            "A tool needs type hints, and a docstring with `Args:`. Begin a helper's name with `_`."
        ) from None


def _reset(
    address: Address, slot: int, row: dict[str, Any], seed: int, seconds: float
) -> ToolResult | Future[ToolResult]:
    factory, path = _factories[address]

    def start() -> Any:
        # An environment may be slow to make, so each is made once and reset for every rollout.
        if slot not in user_code.environments:
            user_code.environments[slot] = factory()
        reset = user_code.environments[slot].reset
        parameters = inspect.signature(reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        with _seeded(seed):
            return reset(**{name: value for name, value in row.items() if takes_any or name in parameters})

    def observed(value: Any) -> ToolResult:
        if value is None or isinstance(value, str):
            return ToolResult(value or "")
        return ToolResult(f"reset returned a {type(value).__name__}, and not text or None", "exception")

    return _run(
        start, seconds, observed, lambda error: ToolResult(user_code.describe(error, path), "exception")
    )


def _call(
    address: Address, slot: int, name: str, arguments: dict[str, Any], seconds: float
) -> ToolResult | Future[ToolResult]:
    if address in _functions:
        function = _functions[address][name]
    elif slot in user_code.environments:
        function = getattr(user_code.environments[slot], name)
    else:
        return ToolResult.error("crash", "The environment was lost.")
    # A tool may change its arguments, which in one process are also those that are logged.
    given = json.loads(json.dumps(arguments))
    return _run(
        lambda: function(**given), seconds, _as_text, lambda error: ToolResult.error("exception", str(error))
    )


def _as_text(value: Any) -> ToolResult:
    text = str(value)
    return ToolResult(text) if len(text) <= MAX_RESULT_CHARACTERS else too_long(text)


def too_long(text: str) -> ToolResult:
    return ToolResult.error("too_long", f"The result is too long, at {len(text):,} characters.")


def _run(
    start: Callable[[], Any],
    seconds: float,
    returned: Callable[[Any], ToolResult],
    raised: Callable[[BaseException], ToolResult],
) -> ToolResult | Future[ToolResult]:
    async def finish(result: Awaitable[Any]) -> ToolResult:
        try:
            async with asyncio.timeout(seconds) as limit:
                return returned(await result)
        except BaseException as error:
            return _timed_out(seconds) if limit.expired() else raised(error)

    try:
        with _interrupted_after(seconds):
            result = start()
            if not inspect.isawaitable(result):
                return returned(result)
        return user_code.run_soon(finish(result))
    except _Overdue:
        return _timed_out(seconds)
    except BaseException as error:
        return raised(error)


class _Overdue(BaseException):
    """It is no Exception, so that a tool's own handlers do not swallow it."""


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Stops a slow call and spares the worker, with its environments. Only a main thread can be stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def overdue(*_: object) -> None:
        raise _Overdue

    previous = signal.signal(signal.SIGALRM, overdue)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """An environment that draws its task at random then gives a group one task, and the same on resuming."""
    numpy = sys.modules.get("numpy.random")
    states = random.getstate(), numpy and numpy.get_state()
    random.seed(seed)
    if numpy:
        numpy.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.set_state(states[1])


def environment_reward(environments: list[Any], **_: Any) -> list[Any] | Awaitable[list[Any]]:
    """The reward function that asks each rollout's environment. One that fails does not fail the others."""
    [(_factory, path)] = _factories.values()

    def ask(environment: Any) -> Any:
        try:
            return environment.get_reward()
        except Exception as error:
            return Failure(user_code.describe(error, path))

    async def together(pending: list[Any]) -> list[Any]:
        results = await asyncio.gather(*pending, return_exceptions=True)
        return [Failure(user_code.describe(r, path)) if isinstance(r, BaseException) else r for r in results]

    rewards = [ask(each) for each in environments]
    return together(rewards) if all(map(inspect.isawaitable, rewards)) else rewards
