"""The table of commands. It names its code as `module:name`, so that only what a user runs is imported."""

from dataclasses import dataclass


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


COMMANDS = (
    Command(
        "rl",
        "Train a model by reinforcement learning on its own graded responses.",
        settings="posttrain.settings:RLSettings",
        function="posttrain.workflows.rl:rl",
    ),
    Command(
        "sft",
        "Fine-tune a text or vision-language model on conversations.",
        settings="posttrain.settings:SFTSettings",
        function="posttrain.workflows.sft:sft",
    ),
    Command(
        "eval",
        "Measure a model's accuracy on problems with known answers.",
        settings="posttrain.settings:EvalSettings",
        function="posttrain.workflows.eval:eval",
    ),
    Command(
        "export",
        "Write a trained policy for transformers, llama.cpp or vLLM.",
        settings="posttrain.exporting.settings:ExportSettings",
        function="posttrain.workflows.export:export",
        positional="folder",
    ),
    Command(
        "grade",
        "Grade a file of responses against their answers.",
        settings="posttrain.workflows.grade:GradeSettings",
        function="posttrain.workflows.grade:grade_file",
        positional="file",
    ),
    Command(
        "check",
        "Report a data set's layout, lengths, duplicates and unusable rows.",
        settings="posttrain.workflows.check:CheckSettings",
        function="posttrain.workflows.check:check",
        positional="file",
    ),
    Command(
        "score",
        "Score rows by gradient spectra, IFD, InsTag, Difficulty or Reward.",
        settings="posttrain.settings:ScoreSettings",
        function="posttrain.workflows.score:score",
    ),
    Command(
        "select",
        "Write the rows that a score ranks best, within a budget.",
        settings="posttrain.workflows.select:SelectSettings",
        function="posttrain.workflows.select:select",
        positional="folder",
    ),
    Command(
        "compare",
        "Set the scores of data sets or models side by side.",
        settings="posttrain.workflows.compare:CompareSettings",
        function="posttrain.workflows.compare:compare",
        positional="folders",
    ),
    Command(
        "trial",
        "Fine-tune on what each score would select, to see which of them helps.",
        settings="posttrain.workflows.trial:TrialSettings",
        function="posttrain.workflows.trial:trial",
        positional="folder",
    ),
    Command(
        "fit",
        "Fit a scaling law to runs, with intervals and a back-test.",
        settings="posttrain.scaling.settings:FitSettings",
        function="posttrain.workflows.fit:fit",
        positional="source",
    ),
    Command(
        "forecast",
        "Forecast what a longer run or a larger model would reach.",
        settings="posttrain.scaling.settings:ForecastSettings",
        function="posttrain.workflows.forecast:forecast",
        positional="fit",
    ),
    Command(
        "plan",
        "Find the best use of a compute budget, or the cheapest way to a target.",
        settings="posttrain.scaling.settings:PlanSettings",
        function="posttrain.workflows.plan:plan",
        positional="fit",
    ),
    Command(
        "sweep",
        "Run a grid of rl or sft jobs, and fit scaling laws to them.",
        settings="posttrain.workflows.sweep:SweepSettings",
        function="posttrain.workflows.sweep:sweep",
        positional="file",
    ),
    Command(
        "report",
        "Write one HTML page about any mix of runs, scores and fits.",
        settings="posttrain.workflows.report:ReportSettings",
        function="posttrain.workflows.report:report",
        positional="sources",
    ),
    Command(
        "doctor",
        "Show the back end, instruction set, threads and memory, and try the kernels.",
        settings="posttrain.settings:DeviceSettings",
        function="posttrain.workflows.doctor:doctor",
    ),
)
