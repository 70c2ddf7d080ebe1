"""Runs in the worker process, where it imports a user's function and calls it with its errors contained.

It also hashes the user's files that the function imports, so that a run notices when they change.
"""

import ast
import asyncio
import hashlib
import importlib
import inspect
import os
import reprlib
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

from posttrain.core import objects
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.limits import MAX_NESTING

T = TypeVar("T")

_INIT = "__init__.py"
_MAX_REASON_CHARACTERS = 200


@dataclass(frozen=True)
class Address:
    """Where a user's function or class is."""

    module: Path | str
    """A file, a dotted name, or the name of an object that a Python caller gave."""
    name: str
    """Empty for a whole module."""
    folder: Path
    """The working directory of the command."""
    given: Any = field(default=None, compare=False)
    """That object."""

    def __str__(self) -> str:
        return f"{self.module}:{self.name}" if self.name and self.given is None else str(self.module)


def address_of(spec: str, flag: str, default_name: str) -> Address:
    """Reads FILE.py:NAME or MODULE:NAME. A file alone stands for its `default_name`."""
    if objects.is_object(spec):
        given = objects.named(spec)
        named = given.func if isinstance(given, partial) else given
        return Address(spec, getattr(named, "__name__", type(named).__name__), Path.cwd(), given)
    where, colon, name = spec.rpartition(":")
    if not colon or spec.endswith(".py"):
        where, name = spec, default_name
    path = expanded(where).absolute()
    try:
        path.open("rb").close()
    except OSError as error:
        if colon and not where.endswith(".py") and all(map(str.isidentifier, where.split("."))):
            return Address(where, name, Path.cwd())
        form = {"--reward": "FILE.py:FUNCTION", "--environment": "FILE.py:CLASS"}.get(flag, "FILE.py")
        raise UserError(
            f"Cannot read the {flag[2:]} file {path}: {error.strerror}. Give {flag} {form}."
        ) from error
    return Address(path, name, Path.cwd())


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
    """The hash of the file that defines it."""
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
    """An argument that the function may call. Its calls come back in the `CallResult`."""

    parameters: tuple[str, ...]
    calls: list[dict[str, Any]] = field(default_factory=list)

    def __call__(self, *values: Any, **named: Any) -> None:
        signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.parameters]
        )
        self.calls.append(_plain(signature.bind(*values, **named).arguments))


@dataclass(frozen=True)
class CallResult:
    value: Any
    """What the function returned, as plain data, or a Failure."""
    recorded: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Environments:
    """An argument that stands for the environments in these slots, which never leave the worker."""

    slots: tuple[int | None, ...]


@dataclass(frozen=True)
class Found:
    member: Any
    path: Path
    digest: str
    imported: dict[str, str]


_stores: list[dict[Any, Any]] = []


def new_store() -> dict[Any, Any]:
    """Returns a dictionary for what the worker holds, which `forget` empties."""
    _stores.append({})
    return _stores[-1]


_loaded: dict[Address, tuple[Callable[..., Any], UserFunction, Path]] = new_store()
_ran: dict[str, ModuleType] = new_store()
environments: dict[int, Any] = new_store()


def forget() -> None:
    """Lets go of a command's code and objects. A worker in the caller's process outlives its command."""
    for name in _ran:
        sys.modules.pop(name, None)
    for store in _stores:
        store.clear()
    _import_file.cache_clear()


def find(address: Address) -> Found:
    if address.given is not None:
        return _given(address.given)
    # Cached bytecode is matched to its source by size and second, so it could outlive a quick edit.
    sys.dont_write_bytecode = True
    where, name = address.module, address.name
    try:
        user = _import_file(where) if isinstance(where, Path) else _import_name(where, address.folder)
        member = getattr(user.module, name, None) if name else user.module
    except BaseException as error:
        raise UserError(
            f"{where} failed to load. {describe(error, Path(where))}. Fix it, or install what it imports."
        ) from None
    if member is None:
        defined = [
            key
            for key, value in vars(user.module).items()
            if callable(value) and getattr(value, "__module__", None) == user.module.__name__
        ]
        raise UserError(f"{where} has no function {name!r}. It defines: {', '.join(defined) or 'none'}.")
    if user.module.__name__.startswith("posttrain."):  # A run resumes across releases of our own functions.
        return Found(member, user.path, "", {})
    imported = {module: _digest(file) for module, file in sorted(user.sources(member).items())}
    return Found(member, user.path, _digest(user.path), imported)


def _given(member: Any) -> Found:
    """An object is known by its code, and by any plain values that are bound into it."""
    codes, values = list[CodeType](), list[object]()

    def visit(each: Any) -> None:
        if isinstance(each, partial):
            for part in (each.func, *each.args, *each.keywords.values()):
                visit(part)
        elif isinstance(each, CodeType):
            codes.append(each)
            values.append((each.co_code, each.co_names))
            for constant in each.co_consts:
                visit(constant)
        elif inspect.isfunction(each) or inspect.ismethod(each):
            if each.__code__ not in codes:
                for part in (
                    each.__code__,
                    *(each.__defaults__ or ()),
                    *inspect.getclosurevars(each).nonlocals.values(),
                ):
                    visit(part)
        elif isinstance(each, str | bytes | int | float):
            values.append(each)
        elif each is member or inspect.isclass(each):
            for _, method in inspect.getmembers(
                each if inspect.isclass(each) else type(each), inspect.isfunction
            ):
                visit(method)

    visit(member)
    path = Path(codes[0].co_filename if codes else "Python")
    return Found(member, path, hashlib.sha256(repr(values).encode()).hexdigest(), {})


def load(address: Address) -> UserFunction:
    return register(address, find(address))


def register(address: Address, found: Found) -> UserFunction:
    """Makes a function ready for `call`."""
    function, where, name = found.member, address.module, address.name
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
        digest=found.digest,
        imported=found.imported,
    )
    _loaded[address] = function, described, found.path
    return described


def call(address: Address, arguments: dict[str, Any]) -> CallResult | Future[CallResult]:
    """Call a loaded function with those of the arguments that it takes. Async calls run together."""
    function, described, path = _loaded[address]
    if not described.takes_any_keyword:
        arguments = {name: value for name, value in arguments.items() if name in described.parameters}
    if isinstance(wanted := arguments.get("environments"), Environments):
        arguments = arguments | {"environments": [environments.get(slot or 0) for slot in wanted.slots]}
    recorded = {name: value.calls for name, value in arguments.items() if isinstance(value, Recorder)}

    async def finish(result: Awaitable[Any]) -> CallResult:
        try:
            return CallResult(_plain(await result), recorded)
        except BaseException as error:
            return CallResult(Failure(describe(error, path)))

    try:
        if inspect.isawaitable(result := function(**arguments)):
            return run_soon(finish(result))
        return CallResult(_plain(result), recorded)
    except BaseException as error:
        return CallResult(Failure(describe(error, path)))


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
    if value is None or type(value) in (bool, int, float, str, bytes, Failure):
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


def run_soon(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop(os.getpid()))


@cache
def event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of each process, since clients and semaphores bind to the first they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-loop", daemon=True).start()
    return loop


@dataclass(frozen=True)
class UserModule:
    module: ModuleType
    path: Path
    folders: tuple[Path, ...]
    """Where the user's own top-level modules and packages are."""

    def sources(self, member: object) -> dict[str, Path]:
        """The user's other files that it imports, at once or only when called, by their module names."""
        if {"site-packages", "dist-packages"} & set(self.path.parts):  # The rest is a library, not theirs.
            defining = inspect.getmodule(member)
            file = getattr(defining, "__file__", None)
            return {defining.__name__: Path(file)} if defining and file else {}
        found: dict[str, Path] = {}
        waiting = [*_imports(self.path, self.module.__package__), *sys.modules]
        while waiting:
            name = waiting.pop()
            if name not in found and (file := self._file_of(name)):
                found[name] = file
                waiting += _imports(file, name if file.name == _INIT else name.rpartition(".")[0])
        return {name: file for name, file in found.items() if file != self.path}

    def _file_of(self, name: str) -> Path | None:
        if name.partition(".")[0] == "posttrain":
            return None
        stems = (folder.joinpath(*name.split(".")) for folder in self.folders)
        files = (file for stem in stems for file in (stem / _INIT, Path(f"{stem}.py")))
        return next(filter(Path.is_file, files), None)


@cache
def _import_name(name: str, folder: Path) -> UserModule:
    """Import `package.module`, looking in `folder` first, as `python -m` would there."""
    _search(folder, first=True)
    module = importlib.import_module(name)
    path = Path(module.__file__ or name).resolve()
    depth = name.count(".") + 1 if path.name == _INIT else name.count(".")
    return UserModule(module, path, tuple(path.parents[depth : depth + 1]))


@cache
def _import_file(path: Path) -> UserModule:
    """Run a file once. One that has relative imports is imported as a part of its package."""
    source, path = path.read_bytes(), path.resolve()
    imports = (node for node in ast.walk(ast.parse(source, path)) if isinstance(node, ast.ImportFrom))
    levels = max((node.level for node in imports), default=0)
    root = path.parents[min(levels, len(path.parents) - 1)]
    while (root / _INIT).is_file() and root != root.parent:
        root = root.parent
    # These stay, as a function may import its neighbours only when it is called.
    _search(path.parent, first=not levels)
    _search(root, first=False)
    module = _import_from_package(path, root) if levels else _run_alone(source, path)
    return UserModule(module, path, (path.parent, root))


def _run_alone(source: bytes, path: Path) -> ModuleType:
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
        return sys.modules[path.stem]
    name = _free_name(path.stem, path)
    module = sys.modules[name] = _ran[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _import_from_package(path: Path, root: Path) -> ModuleType:
    top, *rest = (path.parent if path.name == _INIT else path.with_suffix("")).relative_to(root).parts
    folder = root / top
    known = str(folder) in getattr(sys.modules.get(top), "__path__", ())
    name = top if known else _free_name(top, folder)
    if name not in sys.modules:
        # Made by hand, as an installed package of the same name would be found first.
        spec = spec_from_file_location(name, folder / _INIT) if (folder / _INIT).is_file() else None
        spec = spec or ModuleSpec(name, None)
        spec.submodule_search_locations = [str(folder)]
        package = sys.modules[name] = module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(package)
    return importlib.import_module(".".join([name, *rest]))


def _free_name(name: str, path: Path) -> str:
    """Its own name if that is free, as a spawned process can then import it too."""
    if "." in name or name in sys.modules or name in sys.stdlib_module_names:
        return f"posttrain_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    return name


def _search(folder: Path, first: bool) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))


def _imports(file: Path, package: str | None) -> Iterator[str]:
    """Every module that the file's import statements may name, and the packages that hold them."""
    with suppress(OSError, SyntaxError, ValueError):  # A file that is never imported may be broken.
        for node in ast.walk(ast.parse(file.read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names = [f"{base}.{each.name}" for each in node.names]
            for name in names:
                parts = name.split(".")
                yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
