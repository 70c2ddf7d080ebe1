"""The public interface as it is, and as interface.toml promises it.

`python -m tests.compatibility.interface` records what has been added.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import tomllib
import typing
from pathlib import Path
from pkgutil import resolve_name

import tomli_w

import posttrain
from posttrain.cli.commands import COMMANDS, metavar
from posttrain.config.base import choices, flag, is_repeatable

SNAPSHOT = Path(__file__).with_suffix(".toml")
RECORD = "python -m tests.compatibility.interface"
_REQUIRED = ", required"


def current():
    """For each command, function and type, a description of each of its members."""
    sections = {f"command {each.name}": _flags(each) for each in COMMANDS}
    sections["posttrain"], exposed = {}, []
    for name in posttrain.__all__:
        value = getattr(posttrain, name)
        sections["posttrain"][name] = "class" if inspect.isclass(value) else type(value).__name__
        exposed.append(value)
        for label, function in _functions(name, value):
            sections[f"def {label}"] = _signature(function)
            exposed.append(_resolved(inspect.signature(function).return_annotation, function))
    for result in _dataclasses_in(exposed):
        fields = {each.name: _spelt(each.type) for each in dataclasses.fields(result)}
        public = {name: kind for name, kind in fields.items() if not name.startswith("_")}
        sections[f"type {result.__name__}"] = public
    return dict(sorted(sections.items()))


def recorded():
    return tomllib.loads(SNAPSHOT.read_text(encoding="utf-8"))


def breaks(old, new):
    """What would stop a program that was written against `old`."""
    found = []
    for section, members in old.items():
        if section not in new:
            found.append(f"{section} is gone")
            continue
        for name in members | new[section]:
            was, now = members.get(name), new[section].get(name)
            if now is None:
                found.append(f"{section}: {name} is gone")
            elif was is None and now.endswith(_REQUIRED):
                found.append(f"{section}: {name} is new and required")
            elif was is not None and not _allows(was, now):
                found.append(f"{section}: {name} was `{was}` and is `{now}`")
    return found


def _allows(was, now):
    """Choices and types may grow, a flag may become repeatable, and what was required may stop being so."""
    if _takes_more_types(was, now):
        return True
    (old_rest, old_choices), (new_rest, new_choices) = map(_split_choices, (was, now))
    allowed = (old_rest, old_rest.removesuffix(_REQUIRED), f"{old_rest}, repeatable")
    return new_rest in allowed and old_choices <= new_choices


def _takes_more_types(was, now):
    typed = re.fullmatch(r"(argument \d+: [^=,]+)(, required| = .*)", was)
    return bool(typed and now.startswith(f"{typed[1]} | ") and now.endswith(typed[2]))


def _split_choices(description):
    listed = re.search(r"\{(.*)\}", description)
    return (description.replace(listed[0], "{}"), set(listed[1].split())) if listed else (description, set())


def _flags(command):
    members = {}
    for name, field in resolve_name(command.settings).model_fields.items():
        allowed = " ".join(map(str, choices(field.annotation)))
        value = f"{{{allowed}}}" if allowed else metavar(field.annotation) or "switch"
        members[name.upper() if name == command.positional else flag(name)] = (
            value + ", repeatable" * is_repeatable(field.annotation) + _REQUIRED * field.is_required()
        )
    return members


def _functions(name, value):
    if inspect.isfunction(value):
        forms = typing.get_overloads(value) or [value]
        return [(name + f" form {at}" * (len(forms) > 1), form) for at, form in enumerate(forms, 1)]
    members = vars(value).items() if inspect.isclass(value) else ()
    functions = {key: getattr(each, "fget", None) or getattr(each, "__func__", each) for key, each in members}
    return [
        (f"{name} {key}", function)
        for key, function in functions.items()
        if inspect.isfunction(function) and not key.startswith("_")
    ]


def _signature(function):
    signature = inspect.signature(function)
    members = {"returns": _spelt(signature.return_annotation)}
    if hasattr(function, "__signature__"):  # a command, whose keywords are its flags
        return members
    parameters = [each for each in signature.parameters.values() if each.name not in ("self", "cls")]
    for position, each in enumerate(parameters, 1):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {position}"
        default = _REQUIRED if each.default is each.empty else f" = {each.default!r}"
        members[each.name] = f"{place}: {_spelt(each.annotation)}{default}"
    return members


def _dataclasses_in(annotations):
    found, waiting = [], list(annotations)
    while waiting:
        kind = waiting.pop()
        waiting += typing.get_args(kind)
        if inspect.isclass(kind) and dataclasses.is_dataclass(kind) and kind not in found:
            found.append(kind)
            waiting += [_resolved(each.type, _declarer(kind, each.name)) for each in dataclasses.fields(kind)]
    return found


def _declarer(kind, name):
    return next(base for base in kind.__mro__ if name in inspect.get_annotations(base))


def _resolved(annotation, owner):
    """A quoted annotation, whose names its module may import only for type checkers."""
    if not isinstance(annotation, str):
        return annotation
    module = inspect.getmodule(owner)
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)
    ]
    names = {
        each.name: resolve_name(f"{node.module}:{each.name}")
        for node in imports
        for each in node.names
        if each.name in re.findall(r"\w+", annotation)
    }
    return eval(annotation, vars(module) | names)


def _spelt(annotation):
    """Without module names, which are not public, and alike in every version of Python."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, list):  # The arguments of a Callable.
        return f"[{', '.join(map(_spelt, annotation))}]"
    if origin is typing.Literal:
        return f"{{{' '.join(map(str, arguments))}}}"
    if origin in (typing.Union, type(int | str)):
        return " | ".join(map(_spelt, arguments))
    if arguments:
        return f"{_spelt(origin)}[{', '.join(map(_spelt, arguments))}]"
    named = {type(None): "None", ...: "..."}
    return named.get(annotation) or getattr(annotation, "__name__", str(annotation))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-breaks", action="store_true", help="also record removals and changes")
    options, interface = parser.parse_args(), current()
    if not options.allow_breaks and (broken := breaks(recorded(), interface)):
        parser.exit(1, "\n".join(["Nothing was recorded, because these break the promise:", *broken, ""]))
    SNAPSHOT.write_text(f"# Written by `{RECORD}`.\n\n{tomli_w.dumps(interface)}", encoding="utf-8")
