import re
import shlex
from pathlib import Path

from posttrain.cli import main
from tests import tiny

GUIDE = Path(__file__).parents[1] / "docs/guide.md"


def test_the_guides_commands_run(tiny_model, jsonl, tmp_path, monkeypatch, capfd):
    rows = [{"question": f"{n} + 2?", "answer": f"{n} + 2 = {n + 2}\n#### {n + 2}"} for n in range(20)]
    jsonl(rows[:17], "train.jsonl"), jsonl(rows[17:], "test.jsonl")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^posttrain (.*)", GUIDE.read_text().replace("$MODEL", tiny_model(chat=True)), re.MULTILINE
    )
    assert {each.split()[0] for each in commands} == {"check", "score", "select", "sft", "rl", "eval"}
    for command in map(shlex.split, commands):
        shorter = ["--max-new-tokens", "2"] if command[0] in ("rl", "eval") else []
        assert main([*command, *shorter]) == 0, capfd.readouterr().err
    assert len(tiny.lines_of("runs/rl/metrics.jsonl")) == 20
