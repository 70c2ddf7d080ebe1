"""The base of every command's settings. Each is declared once, and is a flag, a TOML key and a keyword."""

import functools
import inspect
import json
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from posttrain.config.names import advice_on
from posttrain.core import display, objects
from posttrain.core.errors import CONFIG, MANIFEST, UserError
from posttrain.core.files import WESTERN, detect_encoding, expanded


class Settings(BaseModel):
    """Frozen settings. A field's docstring is its help.

    Values are laid over those of the `config` file, and `model_fields_set` names what either one gave.
    Whatever is wrong with them is raised as one `UserError`.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    help_group: ClassVar[str | None] = None
    """The heading in `--help` of the fields that this class is the first to declare."""
    rivals: ClassVar[frozenset[str]] = frozenset()
    """Ways to say one thing. Giving any of them overrides whichever the `config` file has."""

    config: str | Path | None = Field(default=None, exclude=True)
    """A TOML file whose keys are these settings. Flags win over it."""

    def __init__(self, /, **given: Any) -> None:
        fields = type(self).model_fields
        given = _by_field_name(given, fields, where="")
        stored = _read_config(given.get("config"), fields)
        if any(given.get(name) is not None for name in self.rivals):
            stored = {name: value for name, value in stored.items() if name not in self.rivals}
        sources = {name: f" (in {given['config']})" for name in stored if name not in given}
        values = {
            name: _adapt(value, fields[name].annotation, flag(name) + sources.get(name, ""))
            for name, value in (stored | given).items()
        }
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(_explain(error, type(self), sources)) from None


P = ParamSpec("P")
S = TypeVar("S", bound=Settings)
R = TypeVar("R")


def command(
    settings_class: Callable[P, S], positional: str | None = None
) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn `def rl(settings: RLSettings)` into the public `rl(**settings)`.

    The `positional` setting may also be given without its name, as it is on the command line.
    """

    def decorate(run: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(run)
        def public(*args: P.args, **kwargs: P.kwargs) -> R:
            if args and (not positional or positional in kwargs):
                raise TypeError(f"{run.__name__}() takes its settings as keyword arguments")
            unnamed = {positional: args[0] if len(args) == 1 else args} if args and positional else {}
            with objects.holding({**unnamed, **kwargs}, repeatable) as given, display.in_python():
                return display.readable(run(cast(Callable[..., S], settings_class)(**given)))

        fields = cast(type[Settings], settings_class).model_fields
        repeatable = [name for name, field in fields.items() if is_repeatable(field.annotation)]
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=_default(field),
                annotation=field.annotation,
            )
            for name, field in fields.items()
        ]
        signature = inspect.signature(run).replace(parameters=parameters)
        public.__signature__ = signature  # type: ignore[attr-defined]
        public.__annotations__ = {each.name: each.annotation for each in parameters}
        public.__annotations__["return"] = signature.return_annotation
        return public

    return decorate


def with_defaults(settings: S, defaults: Mapping[str, object]) -> S:
    """Fill in the settings that the user left alone."""
    unset = {
        name: value
        for name, value in defaults.items()
        if name in type(settings).model_fields
        and (name not in settings.model_fields_set or getattr(settings, name) is None)
    }
    return settings.model_copy(update=unset)


def require(rules: Mapping[str, object]) -> None:
    """In a validator, refuses the settings with the message of each rule whose condition is false."""
    if broken := [message for message, holds in rules.items() if not holds]:
        raise ValueError("\n".join(broken))


def defaults_of(settings: Settings) -> dict[str, Any]:
    """Returns the default of each setting that a run stores, as JSON would hold it."""
    fields = type(settings).model_fields.items()
    defaults = {name: _default(each) for name, each in fields if not (each.is_required() or each.exclude)}
    return dict(json.loads(json.dumps(defaults)))


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, None aside."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return tuple(member for member in members if member is not type(None))


def is_repeatable(annotation: Any) -> bool:
    """Whether a setting holds several values, so that its flag may be given more than once."""
    return any(get_origin(member) is tuple for member in alternatives(annotation))


def choices(annotation: Any) -> tuple[Any, ...]:
    """The values that a setting is limited to; empty if it is not."""
    kinds = (kind for kind in alternatives(annotation) if get_origin(kind) is Literal)
    return tuple(value for kind in kinds for value in get_args(kind))


def describe(field: FieldInfo) -> str:
    """A setting's docstring on one line, with its choices."""
    words = (field.description or "").split()
    if allowed := choices(field.annotation):
        words.append(f"One of {', '.join(map(str, allowed))}.")
    return " ".join(words)


def _default(field: FieldInfo) -> Any:
    return inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def _read_config(path: object, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    if path is None:
        return {}
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"--config: expected the path of a TOML file, but got {reprlib.repr(path)}.")
    stored = _by_field_name(read_toml(expanded(path)), fields, where=f" in {path}")
    if "config" in stored:
        raise UserError(f"{path} sets `config`, but one settings file cannot include another. Merge them.")
    return _where_it_lies(stored, expanded(path), fields)


def _where_it_lies(stored: dict[str, Any], config: Path, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """An output folder's own config stands for that folder, wherever it has been moved or copied to."""
    config = config.resolve() if config.is_symlink() else config
    if config.name != CONFIG or "out" not in stored:
        return stored
    try:
        recorded = dict(json.loads(config.with_name(MANIFEST).read_bytes())["settings"])
    except FileNotFoundError:
        return stored
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return stored | {"out": str(config.parent)}  # opening the folder says what is wrong with it
    # Where a setting names a file, a folder may record that file's contents, which is no value to give back.
    stored = {
        name: value
        for name, value in stored.items()
        if not (isinstance(value, dict) and alternatives(fields[name].annotation) == (str,))
    }
    is_edited = stored["out"] != recorded.get("out")  # the user has named another folder
    return stored if is_edited else stored | {"out": str(config.parent)}


def _by_field_name(values: Mapping[str, Any], names: Collection[str], where: str) -> dict[str, Any]:
    renamed: dict[str, Any] = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in names:
            if where and isinstance(value, dict):
                advice = "Settings go at the top level, not under a [section]."
            else:
                advice = advice_on(
                    name, names, lambda each: f"{each!r} ({flag(each)})" if where else repr(each)
                )
            raise UserError(f"Unknown setting {key!r:.80}{where}. {advice}".strip())
        if name in renamed:
            raise UserError(f"{flag(name)} is set twice{where}, with dashes and with underscores. Keep one.")
        renamed[name] = value
    return renamed


def _adapt(value: Any, annotation: Any, label: str) -> Any:
    """Take a Path as text and a lone text as a tuple of one. Refuse true as 1, which pydantic takes."""
    if is_repeatable(annotation):
        items = [value] if isinstance(value, str | os.PathLike) else value
        return [_adapt(item, None, label) for item in items] if isinstance(items, list | tuple) else items
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) and bool not in alternatives(annotation):
        raise UserError(f"{label} needs a value; it is not a true-or-false switch.")
    if isinstance(value, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        raise UserError(f"{label}: {reprlib.repr(value)} is not valid text. Give it in UTF-8, without NULs.")
    return value


def _explain(error: ValidationError, settings_class: type[Settings], sources: Mapping[str, str]) -> str:
    """One line for each setting at fault."""
    lines: dict[str, str] = {}
    for fault in error.errors():
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
        name = str(fault["loc"][0]) if fault["loc"] else ""
        if not name:  # a rule between several settings, whose own message names them
            line = reason
        elif fault["type"] == "missing":
            line = f"{flag(name)} is required. {describe(settings_class.model_fields[name])}"
        else:
            line = f"{flag(name)} {reprlib.repr(fault['input'])}{sources.get(name, '')}: {reason}"
        lines.setdefault(name, line.strip())
    return "\n".join(lines.values())


MAX_TOML_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(raw) > MAX_TOML_BYTES:
        raise UserError(f"{path} is over {MAX_TOML_BYTES >> 20} MiB, too large for a settings file.")

    found = detect_encoding(raw)
    try:  # TOML is Unicode, and a wrong guess would change a prompt or a path.
        text = re.sub(r"\r\n?", "\n", raw.decode(found if found and found != WESTERN else "utf-8"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Settings are plain values or flat lists.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. {_advice(text, str(error))}") from None


def _advice(text: str, error: str) -> str:
    """What copying from a web page or a chat leaves behind is hard to see, so it is named."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if line.lstrip().startswith("```"):
        return "Remove the Markdown code fence."
    if re.search(r"[^\S \t]", line):
        return "The line has a no-break or other special space. Type plain spaces."
    if re.search(r"= *\[? *[“”‘’„]", line):
        return "The line has curly quotes. Type straight ones."
    return "Write one `key = value` a line, with text in quotes (single quotes if it holds backslashes)."
