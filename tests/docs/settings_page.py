"""Writes docs/settings.md from the settings classes: `python -m tests.docs.settings_page`."""

from collections import defaultdict
from pathlib import Path
from pkgutil import resolve_name

from posttrain.cli.commands import COMMANDS, help_of, metavar
from posttrain.config.base import flag

PAGE = Path(__file__).parents[2] / "docs/settings.md"
REGENERATE = "python -m tests.docs.settings_page"

_OPENING = f"""\
# Settings reference

<!-- Written by `{REGENERATE}`. To change a line, edit that setting's docstring. -->

Every setting is a flag (`--group-size 16`), a key of a `--config` file (`group_size = 16`) and a keyword \
argument; see [Settings and run folders](runs.md). N is a whole number and X any number. A flag with no \
value is a switch, and `--no-NAME` turns it off. Every command also takes `--config FILE` and `--json`.
"""


def page():
    users = defaultdict(list)
    for command in COMMANDS:
        settings = resolve_name(command.settings)
        for name, field in settings.model_fields.items():
            typed = f"{flag(name)} {metavar(field.annotation)}".strip()
            row = (f"`{name.upper() if name == command.positional else typed}`", help_of(settings, name))
            if name != "config":
                users[row].append(command.name)
    shared = [(*row, ", ".join(names)) for row, names in users.items() if len(names) > 1]

    links = ["[Shared](#shared-settings)", *(f"[{each.name}](#{each.name})" for each in COMMANDS)]
    parts = [_OPENING, " · ".join(links) + "\n", "## Shared settings\n"]
    parts.append(_table(("Setting", "Meaning", "Commands"), sorted(shared)))
    for command in COMMANDS:
        own = [row for row, names in users.items() if names == [command.name]]
        shares = any(command.name in names for names in users.values() if len(names) > 1)
        also = " See also the [shared settings](#shared-settings)." * shares
        parts += [f"## {command.name}\n", f"{command.summary}{also}\n"]
        parts += [_table(("Setting", "Meaning"), own)] if own else []
    return "\n".join(parts)


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
