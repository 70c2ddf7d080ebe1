"""The model card: what an export holds, how to run it, and the run's results and settings."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w
from huggingface_hub import ModelCardData

from posttrain.core.statistics import with_interval
from posttrain.core.words import counted
from posttrain.exporting.history import History
from posttrain.exporting.result import ExportResult

_STEPS_AVERAGED = 5
_LOAD = 'AutoModelForCausalLM.from_pretrained({name!r}, dtype="float32")'
_USE = {
    "hf": f"```python\nfrom transformers import AutoModelForCausalLM\n\nmodel = {_LOAD}\n```",
    "gguf": "```sh\nllama-server --model {quoted}\n```",
    "compressed-tensors": "```sh\nvllm serve {quoted} --dtype float16\n```",
}
_PATHS = ("model", "data", "eval_data", "benchmark", "reward", "image_folder", "vision_tower")


def model_card(result: ExportResult, history: History | None, *, sees: bool) -> str:
    name = Path(result.out).name
    base = history.settings.get("model", "") if history else result.source
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        library_name="gguf" if result.format == "gguf" else "transformers",
        pipeline_tag="image-text-to-text" if sees else "text-generation",
        tags=["posttrain"],
    )
    origin = f"`{_public(base)}`"
    if history:
        steps = (
            "an unknown number of steps" if (saved := history.steps.saved) is None else counted(saved, "step")
        )
        origin += f", trained by `posttrain {history.command}` for {steps}"
    use = _USE[result.format].replace("CausalLM", "ImageTextToText" if sees else "CausalLM")
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {name}",
        f"This is {origin}. It holds {result.contents()}.",
        use.format(name=name, quoted=shlex.quote(name)),
        "\n".join(f"- {note}" for note in result.notes),
        *([*_results(history), *_settings(history)] if history else []),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _results(history: History) -> list[str]:
    if not history.results:
        return []
    lines = []
    evaluated = [line for line in history.results if line.keys() & {"eval_accuracy", "eval_loss"}]
    for line in evaluated[:1] + evaluated[1:][-1:]:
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
