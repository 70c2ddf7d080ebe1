import dataclasses
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import posttrain
from posttrain.cli import main
from posttrain.cli.commands import COMMANDS
from posttrain.config.base import flag
from posttrain.config.names import TRL_NAMES

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8").partition("## Metrics")[0]
OURS = {name for each in COMMANDS for name in resolve_name(each.settings).model_fields}


@pytest.mark.parametrize(
    ("command", "name", "advice"),
    [
        ("rl", "learning_rate", "use '?(--)?lr"),
        ("rl", "num_generations", "use '?(--)?group.size"),
        ("eval", "num_generations", "use '?(--)?samples"),
        ("sft", "num_train_epochs", "use '?(--)?epochs"),
        ("sft", "beta", "does not apply to this command"),
        ("rl", "vllm_server_port", "no engine to set up"),
        ("rl", "lerning_rate", "use '?(--)?lr"),
        ("rl", "temprature", "Did you mean '?(--)?temperature"),
        ("rl", "banana", r"banana('( in \S+)?)?\.(\n|$)"),
    ],
)
def test_an_unknown_setting_gets_the_same_advice_everywhere(command, name, advice, tmp_path, capfd):
    (config := tmp_path / "job.toml").write_text(f"{name} = 1")
    for given in ({name: 1}, {"config": config}):
        with pytest.raises(posttrain.UserError, match=advice):
            getattr(posttrain, command)(**given)
    assert main([command, flag(name), "1"]) == 2
    assert re.search(advice, capfd.readouterr().err)


def test_the_names_are_those_of_the_migration_page():
    rows = [line.split("|")[1:-1] for line in PAGE.splitlines() if line.startswith("|")]
    listed = {name for cells in rows for name in re.findall(r"`([a-z][a-z\d_]*)[`=]", cells[0])}
    assert listed - OURS - {"tools"} <= TRL_NAMES.keys()
    for name, (ours, _) in TRL_NAMES.items():
        lines = " ".join(line for line in PAGE.splitlines() if re.search(f"`{name}[`=]", line))
        assert lines, name
        if ours and ours != ("objective",):  # that table has the flag in its heading
            assert any(re.search(f"`(--|--no-)?{each.replace('_', '[-_]')}\\b", lines) for each in ours), name


@pytest.mark.slow
def test_the_names_are_trls():
    trl = pytest.importorskip("trl")
    configs = (trl.GRPOConfig, trl.SFTConfig, trl.ModelConfig)
    names = {field.name for each in configs for field in dataclasses.fields(each)}
    assert TRL_NAMES.keys() <= names | inspect.signature(trl.GRPOTrainer.__init__).parameters.keys()
