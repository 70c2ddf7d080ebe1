"""Importing a user's file or module, and finding the other sources of theirs that it depends on."""

import ast
import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType

_INIT = "__init__.py"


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
def from_name(name: str, folder: Path) -> UserModule:
    """Import `package.module`, looking in `folder` first, as `python -m` would there."""
    _search(folder, first=True)
    module = importlib.import_module(name)
    path = Path(module.__file__ or name).resolve()
    depth = name.count(".") + (path.name == _INIT)
    return UserModule(module, path, tuple(path.parents[depth : depth + 1]))


@cache
def from_file(path: Path) -> UserModule:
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
    if already := _imported(path.stem, path):
        return already
    name = _free_name(path.stem, path)
    module = sys.modules[name] = ModuleType(name)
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


def _imported(name: str, path: Path) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if getattr(module, "__file__", None) == str(path) else None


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
