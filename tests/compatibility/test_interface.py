import inspect
from pkgutil import resolve_name

import pytest

from posttrain.cli import main
from posttrain.cli.commands import COMMANDS
from tests.compatibility.interface import RECORD, breaks, current, recorded


def test_nothing_public_was_removed_or_changed():
    assert breaks(recorded(), current()) == []


def test_every_addition_is_recorded():
    assert current() == recorded(), f"Run `{RECORD}`."


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_each_promised_flag_is_on_the_command_line_and_is_a_keyword(command, capfd):
    promised = recorded().get(f"command {command.name}", {})
    keywords = {name.lstrip("-").replace("-", "_").lower() for name in promised}
    assert keywords <= set(inspect.signature(resolve_name(command.function)).parameters)
    typed = [name + "=1" * (kind != "switch") for name, kind in promised.items() if name.startswith("-")]
    assert main([command.name, *typed, "--json", "--config", "absent.toml"]) == 2
    assert "Cannot read the settings file" in capfd.readouterr().err  # so all the flags were parsed


@pytest.mark.parametrize(
    ("changes", "is_break"),
    [
        ({"--seed": "N"}, False),
        ({"--quant": "{a b c}"}, False),
        ({"--out": "TEXT"}, False),
        ({"--quant": None}, True),
        ({"--quant": "{a c}"}, True),
        ({"--quant": "{a b}, required"}, True),
        ({"--out": "N, required"}, True),
        ({"--seed": "N, required"}, True),
    ],
)
def test_what_counts_as_a_break(changes, is_break):
    old = {"--quant": "{a b}", "--out": "TEXT, required"}
    new = {name: kind for name, kind in (old | changes).items() if kind}
    assert bool(breaks({"rl": old}, {"rl": new, "new": {"--in": "TEXT, required"}})) == is_break
    assert breaks({"rl": old}, {}) == ["rl is gone"]
