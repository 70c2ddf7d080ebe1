import re
import shlex
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import tomli_w

from posttrain.cli import main
from posttrain.cli.commands import COMMANDS
from posttrain.commands.sweep import Sweep
from posttrain.config.base import flag
from tests.docs import settings_page

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# Also behind a prompt, a path, variables or a launcher, as in `torchrun ... -m posttrain rl`.
COMMAND = re.compile(r"(?:^(?:\$ )?(?:\w+=\S+ )*|bin/|-m |srun |&& )posttrain +(.*)")
SETTINGS = {each.name: resolve_name(each.settings) for each in COMMANDS}

accept = SimpleNamespace(__wrapped__=lambda settings: "")
"""Stands in for each command's work."""


def words_of(text):
    words = shlex.split(text, comments=True)
    ends = [at for at, word in enumerate(words) if word in ("|", ">", ">>", "2>", "&&", "&", ";")]
    return words[: min(ends, default=None)]


def commands_in(page):
    """The lines of shell blocks, which are whole, and the mentions in the text, which need not be."""
    blocks = [text for kind, text in BLOCK.findall(page) if kind in ("sh", "bash", "shell", "console", "")]
    lines = [line.strip() for text in blocks for line in text.replace("\\\n", " ").splitlines()]
    mentions = re.findall(r"`([^`\n]+)`", BLOCK.sub("", page))
    return [
        [words_of(found[1]) for text in texts if (found := COMMAND.search(text))]
        for texts in (lines, mentions)
    ]


def fault_in(words, capfd):
    words = list(words)
    if "--config" in words:
        at = words.index("--config") + 1
        if (ROOT / words[at]).is_file():
            words[at] = str(ROOT / words[at])
        else:  # the reader's own file, which is taken to hold what is required
            fields = SETTINGS[words[0]].model_fields
            required = {name: "x" for name, field in fields.items() if field.is_required() or name == "out"}
            Path("own.toml").write_text(tomli_w.dumps(required))
            words[at] = "own.toml"
    status = main(words, [replace(each, function=f"{__name__}:accept") for each in COMMANDS])
    printed = capfd.readouterr()
    return printed.err if status else None


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_every_command_line_is_valid(name, capfd):
    whole, mentioned = commands_in(PAGES[name])
    assert {shlex.join(words): fault for words in whole if (fault := fault_in(words, capfd))} == {}
    for command, *rest in (words for words in mentioned if words and re.fullmatch("[a-z]+", words[0])):
        assert command in SETTINGS
        known = {flag(no + each) for each in SETTINGS[command].model_fields for no in ("", "no_")}
        typed = {word.partition("=")[0] for word in rest if word.startswith("--")}
        assert typed <= {*known, "--help", "--json"}, command


def test_faulty_lines_would_be_found(capfd):
    page = """Run `posttrain check FILE`.
```sh
$ posttrain rl --model M --data D \\
    --out run --quant int8    # a comment
torchrun --nproc-per-node 2 -m posttrain sft --model M --out run | tee log
.venv/bin/posttrain grade a.jsonl --colum answer=gold
posttrain rl --config job.toml --group-size 4
```"""
    whole, mentioned = commands_in(page)
    faults = [fault_in(words, capfd) for words in whole]
    assert [re.search(r"--[\w-]+", fault)[0] for fault in faults[:3]] == ["--quant", "--data", "--colum"]
    assert (faults[3:], mentioned) == ([None], [["check", "FILE"]])


def test_the_sweep_files_shown_are_valid():
    blocks = [text for page in PAGES.values() for kind, text in BLOCK.findall(page) if kind == "toml"]
    sweeps = [text for text in blocks if re.search("^command = ", text, re.MULTILINE)]
    assert sweeps
    for text in sweeps:
        Path("sweep.toml").write_text(text, encoding="utf-8")
        assert Sweep.read(Path("sweep.toml")).jobs


def test_the_migration_tables_name_real_flags():
    known = {
        flag(no + name) for each in SETTINGS.values() for name in each.model_fields for no in ("", "no_")
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", PAGES["migrating.md"])) <= known


def test_the_settings_reference_is_current():
    assert PAGES["settings.md"] == settings_page.page(), f"Run `{settings_page.REGENERATE}`."
