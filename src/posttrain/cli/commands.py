"""The table of commands, and the flags that each one's settings class gives it.

The table names its code as `module:name`, so that only what a user runs is imported. A flag's value stays
text here, and the settings class parses it.
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from rich.markup import escape

from posttrain.config.base import Settings, alternatives, describe, flag, is_repeatable

GENERAL = "General"
_GROUPS = (
    "Required", "The task and its reward", "Tools", "How long to train", None, "Measuring progress",
    "The model", "Reading the data", "The prompt", "Sampling", "The objective", "The optimiser",
    "Speed and memory", "The run folder", GENERAL,
)  # fmt: skip
"""The order of the headings in `--help`. A command's own headings come where None is."""


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    settings: str
    """A `Settings` class, in a module that does not import torch."""
    function: str
    """A function decorated with `@command`."""
    positional: str | None = None
    """The setting that is typed without a flag."""
    streams: bool = False
    """Whether it prints to standard output as it goes, when there is no --json."""

    @property
    def is_distributed(self) -> bool:
        """Whether several processes can share its work, as they can for every trainer."""
        return self.function.startswith("posttrain.train.") or self.name in ("score", "eval", "generate")


COMMANDS = (
    Command(
        "rl",
        "Train a model by reinforcement learning on its own graded responses.",
        settings="posttrain.train.settings:RLSettings",
        function="posttrain.train.rl:rl",
    ),
    Command(
        "sft",
        "Fine-tune a text or vision-language model on conversations.",
        settings="posttrain.train.sft:SFTSettings",
        function="posttrain.train.sft:sft",
    ),
    Command(
        "dpo",
        "Train a model to prefer the chosen reply of each pair.",
        settings="posttrain.train.dpo:DPOSettings",
        function="posttrain.train.dpo:dpo",
    ),
    Command(
        "distill",
        "Train a model to give the probabilities of a teacher.",
        settings="posttrain.train.distill:DistillSettings",
        function="posttrain.train.distill:distill",
    ),
    Command(
        "quantize",
        "Make a 4-bit model that stays close to the original.",
        settings="posttrain.train.quantize:QuantizeSettings",
        function="posttrain.train.quantize:quantize",
    ),
    Command(
        "eval",
        "Measure a model's accuracy on problems with known answers.",
        settings="posttrain.config:EvalSettings",
        function="posttrain.commands.eval:eval",
    ),
    Command(
        "generate",
        "Answer a file of prompts, and write the conversations.",
        settings="posttrain.commands.generate:GenerateSettings",
        function="posttrain.commands.generate:generate",
    ),
    Command(
        "chat",
        "Talk with a model in the terminal, with its tools.",
        settings="posttrain.commands.chat:ChatSettings",
        function="posttrain.commands.chat:chat",
        positional="model",
        streams=True,
    ),
    Command(
        "export",
        "Write a trained policy for transformers, llama.cpp or vLLM.",
        settings="posttrain.commands.export:ExportSettings",
        function="posttrain.commands.export:export",
        positional="folder",
    ),
    Command(
        "grade",
        "Grade a file of responses against their answers.",
        settings="posttrain.commands.grade:GradeSettings",
        function="posttrain.commands.grade:grade_file",
        positional="file",
    ),
    Command(
        "check",
        "Report a data set's layout, lengths, duplicates and unusable rows.",
        settings="posttrain.commands.check:CheckSettings",
        function="posttrain.commands.check:check",
        positional="file",
    ),
    Command(
        "score",
        "Score rows by their likeness to your task, their gradients, or a pass rate.",
        settings="posttrain.selection.settings:ScoreSettings",
        function="posttrain.commands.score:score",
    ),
    Command(
        "select",
        "Write the rows that a score ranks best, within a budget.",
        settings="posttrain.commands.select:SelectSettings",
        function="posttrain.commands.select:select",
        positional="folder",
    ),
    Command(
        "compare",
        "Set the scores of data sets or models side by side.",
        settings="posttrain.commands.compare:CompareSettings",
        function="posttrain.commands.compare:compare",
        positional="folders",
    ),
    Command(
        "trial",
        "Fine-tune on what each score would select, to see which of them helps.",
        settings="posttrain.commands.trial:TrialSettings",
        function="posttrain.commands.trial:trial",
        positional="folder",
    ),
    Command(
        "fit",
        "Fit a scaling law to runs, with intervals and a back-test.",
        settings="posttrain.scaling.settings:FitSettings",
        function="posttrain.commands.scaling:fit",
        positional="source",
    ),
    Command(
        "forecast",
        "Say whether a run should train longer, or what a larger model would reach.",
        settings="posttrain.scaling.settings:ForecastSettings",
        function="posttrain.commands.scaling:forecast",
        positional="fit",
    ),
    Command(
        "plan",
        "Find the best use of a compute budget, or the cheapest way to a target.",
        settings="posttrain.scaling.settings:PlanSettings",
        function="posttrain.commands.scaling:plan",
        positional="fit",
    ),
    Command(
        "sweep",
        "Run a grid of rl or sft jobs, and fit scaling laws to them.",
        settings="posttrain.commands.sweep:SweepSettings",
        function="posttrain.commands.sweep:sweep",
        positional="file",
    ),
    Command(
        "report",
        "Write one HTML page about any mix of runs, scores and fits.",
        settings="posttrain.commands.report:ReportSettings",
        function="posttrain.commands.report:report",
        positional="sources",
    ),
    Command(
        "doctor",
        "Show the back end, instruction set, threads and memory, and try the kernels.",
        settings="posttrain.commands.doctor:DoctorSettings",
        function="posttrain.commands.doctor:doctor",
    ),
)


def parameters(settings_class: type[Settings], positional: str | None) -> list[inspect.Parameter]:
    """What typer needs to see in a signature. A flag arrives as the list of its values, or as None."""
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=(_argument if name == positional else _option)(settings_class, name),
        )
        for name in sorted(settings_class.model_fields, key=lambda name: _rank(_group(settings_class, name)))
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


def _group(settings_class: type[Settings], name: str) -> str:
    """Returns a flag's heading: "Required", or that of the first class to declare it."""
    field = settings_class.model_fields[name]
    if field.is_required() or "Required" in (field.description or ""):
        return "Required"
    owner = next(base for base in reversed(settings_class.__mro__) if name in inspect.get_annotations(base))
    # A class with no heading of its own is named for it, so `RewardModelSettings` gives "Reward model".
    words = re.sub(r"(?<=[a-z])[A-Z]", lambda m: " " + m[0].lower(), owner.__name__.removesuffix("Settings"))
    return vars(owner).get("help_group") or words or GENERAL


def _rank(group: str) -> int:
    return _GROUPS.index(group) if group in _GROUPS else _GROUPS.index(None)
