import json
import logging
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import Field

from posttrain.cli import main
from posttrain.cli.commands import Command
from posttrain.config.base import Settings, command
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.interrupts import deferred_interrupt


class SamplingRuleSettings(Settings):
    stop: tuple[str, ...] = ()
    """Ends a response, as [/bold] might."""
    top_p: float = Field(default=0.9, le=1)


class JobSettings(SamplingRuleSettings):
    model: str
    """A Hub id or a folder."""
    quant: Literal["w8a16", "none"] = "w8a16"
    shuffle: bool = True


@dataclass(frozen=True)
class Result:
    given: dict
    loss: float = float("nan")

    def __str__(self):
        return f"Trained {self.given['model']}."


def during_the_job():
    """Tests replace this."""


@command(JobSettings)
def job(settings):
    during_the_job()
    return Result(settings.model_dump(exclude_unset=True))


@pytest.fixture
def run(capfd, monkeypatch):
    def run(*arguments, work=during_the_job):
        monkeypatch.setitem(globals(), "during_the_job", work)
        table = [Command("job", "Do a job.", f"{__name__}:JobSettings", f"{__name__}:job")]
        return (main(arguments, table), *capfd.readouterr())

    return run


def test_values_arrive_as_typed_and_only_if_typed(run):
    stops = ["--", "-x", "--json", "\\n", "a\nb", "[1, 2]", "a,b", " "]
    flags = [part for stop in stops for part in ("--stop", stop)]
    status, out, _ = run("job", "--model", "007", "--top-p", "-1e-3", "--no-shuffle", *flags, "--json")
    assert status == 0
    given = {"model": "007", "top_p": -0.001, "shuffle": False, "stop": stops}
    assert json.loads(out) == {"given": given, "loss": None}


@pytest.mark.parametrize(
    ("flags", "given", "warning"),
    [
        (
            "--top-p 0.1 --top-p=0.2",
            {"top_p": 0.2},
            "--top-p takes one value, and was given 2. The last is used: '0.2'.",
        ),
        ("--shuffle --no-shuffle", {"shuffle": False}, "The last is used: --no-shuffle."),
        ("--no-shuffle --shuffle", {"shuffle": True}, "The last is used: --shuffle."),
        ("--model m --shuffle --shuffle --stop a --stop b", {"shuffle": True, "stop": ["a", "b"]}, None),
    ],
)
def test_an_overridden_flag_is_warned_of(run, flags, given, warning):
    status, out, err = run("job", "--model", "m", *flags.split(), "--json")
    assert (status, json.loads(out)["given"]) == (0, {"model": "m"} | given)
    assert warning in err if warning else not err


def test_flags_win_over_the_file_and_defaults_do_not(run, tmp_path):
    config = tmp_path / "job.toml"
    config.write_text('model = "m"\nshuffle = false\nstop = ["a"]\nquant = "none"')
    _, out, _ = run("job", "--config", str(config), "--quant", "w8a16", "--json")
    assert json.loads(out)["given"] == {"model": "m", "shuffle": False, "stop": ["a"], "quant": "w8a16"}


def test_only_the_result_reaches_standard_output(run):
    def chatter():
        print("from Python")
        os.write(1, b"from native code\n")
        logging.getLogger("posttrain.data").warning("row [/b] :smile: \x1b[2J")
        with progress.task("Training", total=1) as task:
            task.advance(status="reward [red]1")

    status, out, err = run("job", "--model", "[/red]", work=chatter)
    assert (status, out) == (0, "Trained [/red].\n")
    assert err.splitlines() == [
        "from Python",
        "from native code",
        "warning: row [/b] :smile: \\x1b[2J",
        "Training  0/1",
        "Training  1/1  reward [red]1",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job"], "--model is required"),
        (["job", "--model"], "--model"),
        (["job", "--modle", "m"], "--model"),
        (["job", "--model", "m", "--top_p", "1"], "--top-p"),
        (["job", "--model", "m", "--quant", "[/x]"], "--quant '[/x]': should be 'w8a16' or 'none'"),
        (["job", "--model", "m", "stray"], "stray"),
        (["jbo"], "'job'"),
    ],
)
def test_a_bad_command_line_exits_with_2(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert message in err


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UserError("No such [/file]. " * 9), "No such [/file]. " * 9),
        (OSError(28, "No space left on device"), "Free some space"),
        (PermissionError(13, "Permission denied", "/theirs"), "Permission denied (/theirs)"),
    ],
)
def test_a_fault_of_the_user_or_their_disk_is_one_line(run, error, message):
    def fail():
        raise error

    status, out, err = run("job", "--model", "m", "--json", work=fail)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_bug_keeps_its_traceback(run):
    with pytest.raises(ZeroDivisionError):
        run("job", "--model", "m", work=lambda: 1 / 0)


def test_an_interrupt_exits_with_130(run):
    def save_and_stop():
        with deferred_interrupt() as interrupt:
            signal.raise_signal(signal.SIGTERM)
            if interrupt.requested:
                raise KeyboardInterrupt("Saved step 3.")

    status, out, err = run("job", "--model", "m", work=save_and_stop)
    assert (status, out, err.splitlines()[-1]) == (130, "", "Saved step 3.")
    undeferred = run("job", "--model", "m", work=lambda: signal.raise_signal(signal.SIGTERM))
    assert undeferred == (130, "", "Interrupted.\n")


def test_help_groups_flags_by_the_class_that_declares_them(run):
    status, out, _ = run("job", "--help")
    text = " ".join(out.replace("│", " ").split())
    assert status == 0
    landmarks = [
        "Required",
        "--model",
        "Sampling rule",
        "At most 1. Default: 0.9",
        "Job",
        "w8a16, none",
        "--config",
    ]
    assert sorted(landmarks, key=text.index) == landmarks


@pytest.mark.parametrize("arguments", ["", "--version", "grade --help", "rl --help", "eval --help"])
def test_help_and_version_import_no_torch(arguments):
    python = [sys.executable, "-X", "importtime", "-m", "posttrain"]
    done = subprocess.run([*python, *arguments.split()], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "posttrain" in done.stdout
    assert "posttrain.cli" in imported
    assert not imported & {"torch", "transformers", "sympy", "pyarrow"}


@pytest.mark.parametrize("arguments", ["-h", "check -h", "fit --law nonsense --help"])
def test_help_is_listed_as_a_switch_and_comes_before_any_check(arguments, capfd):
    assert main(arguments.split()) == 0
    shown = capfd.readouterr().out
    assert "--help" in shown
    assert "<bool>" not in shown


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [("check --data a.csv", "`posttrain check FILE`"), ("fit --source a.csv", "`posttrain fit SOURCE`")],
)
def test_a_flag_in_place_of_a_bare_argument_is_explained(arguments, advice, capfd):
    assert main(arguments.split()) == 2
    message = capfd.readouterr().err
    assert advice in message
    assert "--eval-data" not in message
