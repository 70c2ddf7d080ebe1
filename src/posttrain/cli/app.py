"""Builds the command line from the table of commands, runs one, and turns its outcome into an exit status.

While a command runs, SIGTERM and SIGHUP act as Ctrl-C, and standard output is kept for its result. If a
launcher started several processes, only rank 0 prints.
"""

import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from pkgutil import resolve_name
from types import FrameType
from typing import Annotated, Any, TextIO, cast

import typer
from rich.console import Console

import posttrain
from posttrain.cli.commands import COMMANDS, GENERAL, Command, parameters, settle
from posttrain.config.base import alternatives, flag
from posttrain.config.names import advice_on
from posttrain.core import strict_json
from posttrain.core.display import printable, reporting_to, say
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.interrupts import STDOUT, die_with_parent, hang_ups, stdout_sent_to_stderr
from posttrain.distributed import current_group, in_process_group, was_launched

DONE, USER_FAULT, INTERRUPTED = 0, 2, 130

_AS_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool,
        typer.Option(
            "--json", metavar="", help="Print the result as one JSON document.", rich_help_panel=GENERAL
        ),
    ],
)


def _show_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        typer.echo(context.get_help())
        raise typer.Exit


# In place of typer's own, which is listed as if it took a value.
_Help = Annotated[
    bool,
    typer.Option(
        "--help",
        "-h",
        metavar="",
        help="Show this and exit.",
        callback=_show_help,
        is_eager=True,
        rich_help_panel=GENERAL,
    ),
]
_HELP = inspect.Parameter("wants_help", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Help)


def main(arguments: Sequence[str] | None = None, commands: Sequence[Command] = COMMANDS) -> int:
    """Run one command line, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    console = Console(stderr=True)
    die_with_parent()
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": []})
    app.callback()(_root)
    for command in commands:
        callback = _callback(command, console) if command.name in arguments else lambda: None  # only listed
        app.command(command.name, help=command.summary)(callback)
    try:
        status = typer.main.get_command(app).main(arguments or ["--help"], "posttrain", standalone_mode=False)
    except UserError as error:
        say(console, f"error: {error}", "red")
        return USER_FAULT
    except typer.TyperException as error:
        fault = _usage_fault(error, arguments, commands)
        say(console, f"error: {fault}\nAdd --help to see the choices.", "red")
        return USER_FAULT
    return int(status or DONE)


def _callback(command: Command, console: Console) -> Callable[..., int]:
    """Returns the function that typer calls for `command`, whose signature lists the command's flags."""
    settings_class = resolve_name(command.settings)

    def run(as_json: bool, wants_help: bool, **values: Any) -> int:
        typed, overrides = settle(settings_class, values)
        if command.positional and not typed.keys() & {command.positional, "config"}:
            raise typer.TyperException(f"{command.positional.upper()} is required.")
        try:
            with (
                _sigterm_as_interrupt(),
                _joining_process_group(command, console),
                explaining_storage_errors("continue"),
            ):
                settings = settings_class(**typed)  # first, so that a typo need not wait for torch to load
                for warning in overrides:  # only now, as a refused value may hold a secret
                    say(console, f"warning: {warning}", "yellow")
                streams = command.streams and not as_json
                with nullcontext() if streams else stdout_sent_to_stderr(), reporting_to(console):
                    result = resolve_name(command.function).__wrapped__(settings)
                if not streams:
                    _print_result(strict_json.dumps(result) if as_json else printable(str(result)))
        except KeyboardInterrupt as interrupt:
            say(console, str(interrupt) or "Interrupted.", "yellow")
            return INTERRUPTED
        return DONE

    flags = [*parameters(settings_class, command.positional), _AS_JSON, _HELP]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run


def _usage_fault(error: typer.TyperException, arguments: Sequence[str], commands: Sequence[Command]) -> str:
    """An unknown flag gets the same advice as an unknown keyword or key would."""
    unknown = getattr(error, "option_name", None)
    command = next((each for each in commands if each.name in arguments[:1]), None)
    if not (unknown and command and type(error).__name__ == "NoSuchOption"):
        return error.format_message()
    bare = command.positional
    if bare and unknown in ("--data", flag(bare)):  # a likely slip, as other commands take `--data`
        return f"{command.name} has no {unknown}. Write `posttrain {command.name} {bare.upper()}`."
    fields = resolve_name(command.settings).model_fields
    negated = [f"no_{name}" for name, field in fields.items() if alternatives(field.annotation) == (bool,)]
    known = [*fields, *negated, "json", "help"]
    advice = advice_on(unknown, known, lambda name: name.upper() if name == bare else flag(name))
    return f"No such option: {unknown}. {advice}".strip()


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"posttrain {posttrain.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", metavar="", help="Show the version and exit.", callback=_show_version)
    ] = False,
    wants_help: _Help = False,
) -> None:
    """Post-train Hugging Face models on your own machine."""


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Unwind on SIGTERM or SIGHUP, so that half-written files are removed and the cursor comes back."""

    def hang_up(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # both the shell and the system may send it
        raise KeyboardInterrupt

    handlers = {signal.SIGTERM: signal.default_int_handler, **dict.fromkeys(hang_ups(), hang_up)}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    messages = _ForgivingStderr(sys.stderr)
    try:
        with redirect_stderr(cast(TextIO, messages)):
            yield
    finally:
        messages.probe()
        for number, handler in previous.items():
            signal.signal(number, handler)


class _ForgivingStderr:
    """Wraps standard error so that, once its reader has gone, messages are dropped and work goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    def probe(self) -> None:
        """Detects a closed terminal by an empty write, so that the command's last message cannot fail."""
        with self._dropping(), suppress(io.UnsupportedOperation):
            os.write(self._stream.fileno(), b"")

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            _silence(self._stream.fileno())


def _silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def _joining_process_group(command: Command, console: Console) -> Iterator[None]:
    """Under a launcher, join the other processes first, so that even a typo is reported once."""
    if not was_launched():
        yield
        return
    with ExitStack() as stack:
        with stdout_sent_to_stderr():  # gloo announces its connections
            group = stack.enter_context(in_process_group())
        if not group.is_rank_zero:
            console.quiet = True
            logging.getLogger("posttrain").addHandler(handler := _ToRankZero(logging.WARNING))
            stack.callback(logging.getLogger("posttrain").removeHandler, handler)
        if not command.is_distributed:
            raise UserError(f"`{command.name}` runs in one process. Start it without a launcher.")
        yield


class _ToRankZero(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        current_group().pass_on(record.getMessage())


def _print_result(text: str) -> None:
    if not current_group().is_rank_zero:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:
        # Python would flush the unwritten text again at exit, and complain a second time.
        _silence(STDOUT)
        raise
