"""Builds the command line from the table of commands, and turns outcomes into exit statuses."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from rich.console import Console

import posttrain
from posttrain.cli import flags, process
from posttrain.cli.commands import COMMANDS, Command
from posttrain.cli.display import printable, reporting_to, say
from posttrain.core import strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.interrupts import die_with_parent
from posttrain.core.settings import flag
from posttrain.core.streams import stdout_sent_to_stderr

DONE, USER_FAULT, INTERRUPTED = 0, 2, 130

_AS_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool, typer.Option("--json", metavar="", help="Print the result as one JSON document.")
    ],
)


def _show_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        typer.echo(context.get_help())
        raise typer.Exit


# In place of typer's own, which is listed as if it took a value.
_Help = Annotated[
    bool,
    typer.Option("--help", "-h", metavar="", help="Show this and exit.", callback=_show_help, is_eager=True),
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
        say(
            console,
            f"error: {_usage_fault(error, arguments, commands)}\nAdd --help to see the choices.",
            "red",
        )
        return USER_FAULT
    return int(status or DONE)


def _usage_fault(error: typer.TyperException, arguments: Sequence[str], commands: Sequence[Command]) -> str:
    """Some commands take their input as `--data`, so that is a likely slip on those that take it bare."""
    unknown = getattr(error, "option_name", None)
    for command in commands:
        if (
            command.name in arguments[:1]
            and (bare := command.positional)
            and unknown in ("--data", flag(bare))
        ):
            return f"{command.name} has no {unknown}. Write `posttrain {command.name} {bare.upper()}`."
    return error.format_message()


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


def _callback(command: Command, console: Console) -> Callable[..., int]:
    settings_class = resolve_name(command.settings)

    def run(as_json: bool, wants_help: bool, **values: Any) -> int:
        typed, overrides = flags.settle(settings_class, values)
        if command.positional and not typed.keys() & {command.positional, "config"}:
            raise typer.TyperException(f"{command.positional.upper()} is required.")
        try:
            with (
                process.sigterm_as_interrupt(),
                process.among_peers(command.name, console),
                explaining_storage_errors("continue"),
            ):
                settings = settings_class(**typed)  # first, so that a typo need not wait for torch to load
                for warning in overrides:  # only now, as a refused value may hold a secret
                    say(console, f"warning: {warning}", "yellow")
                with stdout_sent_to_stderr(), reporting_to(console):
                    result = resolve_name(command.function).__wrapped__(settings)
                process.print_result(strict_json.dumps(result) if as_json else printable(str(result)))
        except KeyboardInterrupt as interrupt:
            say(console, str(interrupt) or "Interrupted.", "yellow")
            return INTERRUPTED
        return DONE

    parameters = [*flags.parameters(settings_class, command.positional), _AS_JSON, _HELP]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run
