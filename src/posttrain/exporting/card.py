"""Writes the model card, which says what an export holds, how to run it, and how it was trained."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self, get_args

import tomli_w
from huggingface_hub import ModelCardData

from posttrain.config.common import Quant
from posttrain.core import objects
from posttrain.core.errors import MANIFEST, UserError, explaining_storage_errors
from posttrain.core.statistics import shown_reward, with_interval
from posttrain.core.text import counted
from posttrain.exporting.formats import FORMATS, FormatName
from posttrain.runs import Steps, run_of
from posttrain.runs.output import StepLog

if TYPE_CHECKING:
    from posttrain.exporting.check import ExportCheck


@dataclass(frozen=True)
class History:
    command: str
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    steps: Steps

    @classmethod
    def read(cls, model: str) -> Self | None:
        """Reads a run folder, or the run around a `model/`. Any other model has no history."""
        if not (run := run_of(model)):
            return None
        folder, manifest = run
        if not manifest.trains:
            raise UserError(f"{folder} was made by `posttrain {manifest.command}`, which trains no model.")
        if manifest.settings.get("quant") not in get_args(Quant):
            raise UserError(f"{folder / MANIFEST} is damaged: it names no known --quant. Restore it.")
        with explaining_storage_errors(f"read {folder}"):
            metrics = StepLog(folder / "metrics.jsonl").read()
        return cls(manifest.command, manifest.settings, metrics, Steps.of(folder, manifest, model))

    @property
    def quant(self) -> str:
        return str(self.settings["quant"])

    @property
    def results(self) -> list[dict[str, Any]]:
        """These are the lines of the log that lead up to the saved weights."""
        saved = self.steps.saved
        return [] if saved is None else [line for line in self.metrics if line["step"] <= saved]

    def notes(self) -> list[str]:
        notes = [stale] if (stale := self.steps.warning()) else []
        unit = "step" if self.settings.get("steps") else "epoch"
        done, planned = self.metrics[-1].get(unit, 0) if self.metrics else 0, self.settings.get(f"{unit}s")
        if planned and not self.steps.finished:
            notes.append(f"The run has logged {done:g} of its {planned:g} {unit}s.")
        return notes


_STEPS_AVERAGED = 5
_PATHS = (
    "model",
    "data",
    "eval_data",
    "benchmark",
    "reward",
    "image_folder",
    "vision_tower",
    "teacher",
    "tools",
    "environment",
)


@dataclass(frozen=True)
class ExportResult:
    source: str
    out: str
    card: str
    format: FormatName
    quant: str
    weights: str
    """It is `master`, `merged`, `dequantized`, `Q8_0`, `Q4_0`, `W8A16` or `W4A16`."""
    notes: list[str]
    """Each says where the export may behave otherwise than the policy that was trained."""
    bytes: int = 0
    modelfile: str | None = None
    """This file is for `ollama create`."""
    check: "ExportCheck | None" = None
    adapter: str | None = None
    """Where the adapters of a run with --lora-base packed are, in a format that holds them apart."""

    def contents(self) -> str:
        if self.quant == "none":
            adapters = ", with the LoRA adapters merged in" if self.weights == "merged" else ""
            return f"unrounded fp32 weights{adapters}"
        form = "dequantized to fp32" if self.weights == "dequantized" else f"as {self.format} {self.weights}"
        return f"the {self.quant} weights, {form}"

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Wrote {self.out} ({self.bytes / 1e6:,.1f} MB). It holds {self.contents()}.",
                f"Its model card is {self.card}",
                *([f"Its Modelfile for Ollama is {self.modelfile}"] if self.modelfile else []),
                *(f"Note: {note}" for note in self.notes),
                *([str(self.check)] if self.check else []),
            ]
        )


def model_card(result: ExportResult, history: History | None, *, is_multimodal: bool) -> str:
    name, format = Path(result.out).name, FORMATS[result.format]
    base = history.settings.get("model", "") if history else result.source
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        library_name=format.library,
        pipeline_tag="image-text-to-text" if is_multimodal else "text-generation",
        tags=["posttrain"],
    )
    origin = "a model that was given in Python" if objects.is_object(base) else f"`{_public(base)}`"
    if history:
        steps = (
            "an unknown number of steps" if (saved := history.steps.saved) is None else counted(saved, "step")
        )
        origin += f", trained by `posttrain {history.command}` for {steps}"
    auto_class = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {name}",
        f"This is {origin}. It holds {result.contents()}.",
        format.usage.format(auto_class=auto_class, name=name, quoted=shlex.quote(name)),
        _ollama_usage(result.modelfile),
        "\n".join(f"- {note}" for note in result.notes),
        *([*_results(history), *_settings(history)] if history else []),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _ollama_usage(modelfile: str | None) -> str:
    if not modelfile:
        return ""
    return f"```sh\nollama create my-model --file {shlex.quote(Path(modelfile).name)}\n```"


def _results(history: History) -> list[str]:
    if not history.results:
        return []
    lines = []
    evaluated = [line for line in history.results if line.keys() & {"eval_accuracy", "eval_loss"}]
    for line in evaluated[:1] + evaluated[1:][-1:]:
        if "eval_reward_interval" in line:  # Only a reward of the user's own has one.
            reward = shown_reward(line["eval_reward"], line["eval_reward_interval"])
            lines.append(f"Held-out reward at step {line['step']:,}: {reward}")
        if line.get("eval_accuracy") is not None:
            lines.append(f"Held-out accuracy at step {line['step']:,}: {_accuracy(line)}")
        if line.get("eval_loss") is not None:
            lines.append(f"Held-out loss at step {line['step']:,}: {line['eval_loss']:.4f}")
    key = "reward" if history.command == "rl" else "loss"
    if values := [line[key] for line in history.results if line.get(key) is not None]:
        few = min(_STEPS_AVERAGED, max(1, len(values) // 2))
        first, last = fmean(values[:few]), fmean(values[-few:])
        lines.append(f"Training {key}: {first:.3f} at the start, {last:.3f} at the end")
    return [
        "## Results",
        f"The run logged these with `--quant {history.quant}`. They were not measured again on this export."
        + ("" if evaluated else " It had no held-out data."),
        "\n".join(f"- {line}" for line in lines),
    ]


def _accuracy(line: dict[str, Any]) -> str:
    accuracy, interval = line["eval_accuracy"], line.get("eval_interval")
    return with_interval(accuracy, interval) if interval else f"{accuracy:.1%}"


def _settings(history: History) -> list[str]:
    shown = {
        name: _public(value) if name in _PATHS else value
        for name, value in history.settings.items()
        if value is not None and name != "out"
    }
    return ["## Settings", f"```toml\n{tomli_w.dumps(shown)}```"]


def _public(value: str | Sequence[str]) -> str | list[str]:
    """A card gets published, so it does not say where on the machine a file was."""
    if not isinstance(value, str):
        return [str(_public(each)) for each in value]
    return Path(value).name if Path(value).is_absolute() else value


def _is_hub_id(model: str) -> bool:
    return model.count("/") == 1 and not model.startswith((".", "/", "~")) and not Path(model).exists()
