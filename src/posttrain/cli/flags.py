"""Derives a command's flags from its settings class. Values stay text; the settings class parses them."""

import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from rich.markup import escape

from posttrain.core.settings import Settings, alternatives, describe, flag, is_repeatable


def parameters(settings_class: type[Settings], positional: str | None) -> list[inspect.Parameter]:
    """What typer needs to see in a signature. A flag arrives as the list of its values, or as None."""
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=(_argument if name == positional else _option)(settings_class, name),
        )
        for name in settings_class.model_fields
    ]


def _argument(settings_class: type[Settings], name: str) -> Any:
    argument = typer.Argument(
        help=escape(help_of(settings_class, name)), metavar=name.upper(), show_default=False
    )
    kind: Any = list[str] if is_repeatable(settings_class.model_fields[name].annotation) else str
    return Annotated[kind | None, argument]


def _option(settings_class: type[Settings], name: str) -> Any:
    annotation = settings_class.model_fields[name].annotation
    is_switch = alternatives(annotation) == (bool,)
    option = typer.Option(
        f"{flag(name)}/{flag('no_' + name)}" if is_switch else flag(name),
        help=escape(help_of(settings_class, name)),
        metavar=metavar(annotation),
        show_default=False,
        rich_help_panel=_group(settings_class, name),
    )
    kind: Any = list[bool] if is_switch else list[str]
    return Annotated[kind | None, option]


def settle(settings_class: type[Settings], values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings that were typed, and a warning for each flag whose last value overrode another.

    Scripts override a flag by repeating it, so that is not refused. The overridden values are never
    checked and could hold a secret, so the warning leaves them out.
    """
    typed, warnings = {name: value for name, value in values.items() if value is not None}, []
    for name, given in typed.items():
        if isinstance(given, list) and not is_repeatable(settings_class.model_fields[name].annotation):
            typed[name] = last = given[-1]
            if len(set(given)) > 1:
                used = flag(name if last else f"no_{name}") if isinstance(last, bool) else repr(last)
                warnings.append(
                    f"{flag(name)} takes one value, and was given {len(given)}. The last is used: {used}."
                )
    return typed, warnings


def metavar(annotation: Any) -> str:
    """What stands for the value after a flag; nothing after a switch."""
    if alternatives(annotation) == (bool,):
        return ""
    kind = alternatives(annotation)[0]
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    return "NAME" if get_origin(kind) is Literal else {int: "N", float: "X"}.get(kind, "TEXT")


def help_of(settings_class: type[Settings], name: str) -> str:
    field = settings_class.model_fields[name]
    default = field.get_default(call_default_factory=True)
    sentences = [describe(field)]
    if is_repeatable(field.annotation):
        sentences.append("Repeatable.")
    for rule in field.metadata:
        if (most := getattr(rule, "le", None)) is not None:
            sentences.append(f"At most {most:,}." if most <= 10**9 else f"At most {most:.3g}.")
    if field.is_required():
        sentences.append("Required.")
    elif isinstance(default, bool):
        sentences.append(f"Default: {'on' if default else 'off'}.")
    elif default not in (None, (), ""):
        sentences.append(f"Default: {default!r}.")
    return " ".join(sentences).strip()


def _group(settings_class: type[Settings], name: str) -> str | None:
    """The first class to declare the field, in words: `RewardModelSettings` gives "Reward model"."""
    owner = next(base for base in reversed(settings_class.__mro__) if name in inspect.get_annotations(base))
    title = re.sub(r"(?<=[a-z])[A-Z]", lambda m: " " + m[0].lower(), owner.__name__.removesuffix("Settings"))
    return title or None
