"""The export formats. A new one is a record in `FORMATS` and the function that the record names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from posttrain.config.common import Quant
from posttrain.core.errors import UserError

if TYPE_CHECKING:
    from posttrain.model import ModelSource
    from posttrain.quant import Scheme

_WEIGHTS_ALONE = {"w8a8": "w8a16", "w4a8": "w4a16"}


class Unsupported(Exception):
    """The format cannot hold this model. The message is a clause that says why."""


class Writer(NamedTuple):
    weights: str
    notes: list[str]
    write: Callable[[Any, Path], None]
    """It is called with the fp32 model, which it may change, and the path to write."""
    modelfile: str | None = None
    adapter: str | None = None


@dataclass(frozen=True)
class Format:
    name: str
    engine: str
    """This is the program that runs the export, as `--help` names it."""
    prepare: str
    """This `module:function` is imported only when it is needed, as it needs torch. It is given the model's
    source, the scheme, `--out` and the values of `flags`. It returns a `Writer`, or raises `Unsupported`."""
    schemes: tuple[str, ...]
    usage: str
    """The model card shows this Markdown, which says how to run the export."""
    library: str = "transformers"
    flags: tuple[str, ...] = ()
    checker: str | None = None
    """This `module:class` serves `--check`, by running the export in its engine."""
    is_file: bool = False
    rounds_activations: bool = False

    def writer(self, source: "ModelSource", scheme: "Scheme", out: Path, settings: object) -> Writer:
        """Checks the model before its weights are read."""
        flags = {name: getattr(settings, name) for name in self.flags}
        try:
            return resolve_name(self.prepare)(source, scheme, out, **flags)
        except Unsupported as reason:
            raise UserError(
                f"--format {self.name} cannot hold {source.name}: {reason}. Use --format hf."
            ) from None

    def require_holds(self, quant: str) -> None:
        """Refuses a low-bit scheme that is not among `schemes`."""
        if quant in self.schemes:
            return
        if quant in _WEIGHTS_ALONE:
            raise UserError(
                f"--format {self.name} cannot hold {quant}: {self.engine} does not round activations to "
                "integers in groups of 32. Use --format gguf, which does, or --quant "
                f"{_WEIGHTS_ALONE[quant]} for the same weights with 16-bit activations."
            )
        raise UserError(
            f"--format {self.name} cannot hold {quant} with a scale to every 32 weights. Use --format "
            "hf, or --quant w8a16 to round the master weights to integers."
        )

    def notes(self, quant: str, trained: str | None) -> list[str]:
        """Says how an export at `quant` differs from a policy that was trained at `trained`."""
        notes, policy = [], trained or quant
        if _WEIGHTS_ALONE.get(quant, quant) != _WEIGHTS_ALONE.get(policy, policy):
            where = ", on a GPU" if quant == "fp8" else ""
            notes.append(
                f"The run was trained and evaluated with --quant {trained}, so these are not the weights "
                f"that its results describe. Measure them with `posttrain eval --quant {quant}`{where}."
            )
        policy_rounds = policy in (*_WEIGHTS_ALONE, "fp8")
        if self.rounds_activations and not policy_rounds:
            notes.append(
                f"On a CPU, {self.engine} rounds activations to 8 bits, which --quant {policy} does not."
            )
        if policy_rounds and not self.rounds_activations and quant != "none":
            notes.append(f"--quant {policy} also rounds activations to 8 bits, which this format does not.")
        return notes


_RECORDS = (
    Format(
        "hf",
        engine="transformers",
        prepare="posttrain.exporting.folders:prepare_hf",
        schemes=get_args(Quant),
        usage="```python\nfrom transformers import {auto_class}\n\n"
        'model = {auto_class}.from_pretrained({name!r}, dtype="float32")\n```',
        flags=("weights",),
    ),
    Format(
        "gguf",
        engine="llama.cpp",
        prepare="posttrain.exporting.gguf:prepare",
        schemes=("w8a16", "w4a16", "w8a8", "w4a8"),
        usage="```sh\nllama-server --model {quoted}\n```",
        library="gguf",
        flags=("round_embedding",),
        checker="posttrain.exporting.check:Checker",
        is_file=True,
        rounds_activations=True,
    ),
    Format(
        "compressed-tensors",
        engine="vLLM",
        prepare="posttrain.exporting.folders:prepare_compressed",
        schemes=("w8a16", "w4a16"),
        usage="```sh\nvllm serve {quoted} --dtype float16\n```",
    ),
)
FORMATS = {each.name: each for each in _RECORDS}

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[*FORMATS]
