"""`posttrain export` writes the policy that was trained, for transformers, llama.cpp or vLLM."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from posttrain.config.base import command, flag
from posttrain.config.common import CodeSettings, Quant
from posttrain.core import progress
from posttrain.core.errors import UserError, located
from posttrain.core.files import expanded
from posttrain.exporting.card import ExportResult, History, model_card
from posttrain.exporting.destination import Destination
from posttrain.exporting.formats import FORMATS, FormatName

if TYPE_CHECKING:
    from posttrain.exporting.check import Checker

_ENGINES = ", ".join(f"`{each.name}` is for {each.engine}" for each in FORMATS.values())
_FILES = " or ".join(f"`{each.name}`" for each in FORMATS.values() if each.is_file)
_UNROUNDED = ("master", "merged")


class ExportSettings(CodeSettings):
    folder: str = Field(min_length=1)
    """A run folder. A model's folder or a Hub id also works."""
    format: FormatName = Field(description=f"{_ENGINES}.")
    out: str = Field(min_length=1, description=f"A new file for {_FILES}; otherwise a new or empty folder.")
    quant: Quant | None = None
    """The scheme to round the weights by. Default: the one that the run was trained through."""
    weights: Literal["dequantized", "master", "merged"] | None = None
    """For `hf`. `dequantized` is the low-bit policy in fp32, and the default if there is one. `master` and
    `merged` both give the unrounded weights, with LoRA adapters merged in."""
    round_embedding: bool = False
    """For `gguf`: store the embedding as Q8_0. The file is smaller, but training did not round it."""
    check: str | None = Field(default=None, min_length=1)
    """For `gguf`: held-out problems, on which the file is run in llama.cpp and compared with the policy. The
    run's own rewards and tools, if it had any, are run for both sides."""
    check_limit: int = Field(default=100, ge=1, le=10**6)
    """Use only the first this many problems of --check."""
    llama_server: str | None = Field(default=None, min_length=1)
    """The program that --check starts. Default: llama-server, from the PATH."""

    @model_validator(mode="after")
    def _fits_the_format(self) -> Self:
        for other in FORMATS.values():
            for name in other.flags:
                if getattr(self, name) and name not in FORMATS[self.format].flags:
                    raise ValueError(f"{flag(name)} is for --format {other.name}.")
        if self.check and not FORMATS[self.format].checker:
            checked = " or ".join(each.name for each in FORMATS.values() if each.checker)
            raise ValueError(f"--check is for --format {checked}.")
        if not self.check and (self.llama_server or "check_limit" in self.model_fields_set):
            raise ValueError("--check-limit and --llama-server have no use without --check DATA.")
        if self.weights in _UNROUNDED and self.quant not in (None, "none"):
            raise ValueError(f"--weights {self.weights} are unrounded. Leave out --quant, or --weights.")
        return self


@command(ExportSettings, positional="folder")
def export(settings: ExportSettings) -> ExportResult:
    """Write a trained policy for transformers, llama.cpp or vLLM."""
    format = FORMATS[settings.format]
    out = Destination(Path(os.path.realpath(expanded(settings.out))), format.is_file)
    out.require_free()
    history = History.read(settings.folder)
    trained = history.quant if history else None
    if history:  # A run is judged at once. Anything else may be a misspelling, which loading explains better.
        _choose_scheme(settings, trained)
    if not (settings.check and format.checker):
        return _write(settings, out, history, None)
    new_checker = resolve_name(format.checker)
    with closing(
        new_checker(settings.folder, settings.check, settings.check_limit, settings.llama_server)
    ) as checker:
        result = _write(settings, out, history, checker)
        with located(f"{result.out} was written, but --check failed"):
            return replace(result, check=checker.compare(result.out, result.adapter))


def _write(
    settings: ExportSettings, out: Destination, history: History | None, checker: "Checker | None"
) -> ExportResult:
    from posttrain.exporting.matrices import side_adapters
    from posttrain.model import ModelSource
    from posttrain.model.saving import adopt_sampling
    from posttrain.quant import SCHEMES

    format, trained = FORMATS[settings.format], history.quant if history else None
    source = ModelSource(settings.folder, trust_remote_code=settings.trust_remote_code, flag="the model")
    quant = _choose_scheme(settings, trained)
    writer = format.writer(source, SCHEMES[quant], out.path, settings)
    if checker:  # The export is held to the policy that was trained, unless that one needs a GPU.
        checker.pose(source, trained if trained and trained != "fp8" else quant)
    notes = [*(history.notes() if history else []), *format.notes(quant, trained), *writer.notes]
    result = ExportResult(
        settings.folder,
        str(out.path),
        str(out.card),
        format.name,
        quant,
        writer.weights,
        notes,
        modelfile=writer.modelfile,
        adapter=writer.adapter,
    )
    with out.writing() as unfinished:
        with progress.task(f"Loading {settings.folder}"):
            model = source.load(merge_adapter=not side_adapters(source, SCHEMES[quant]))
        if history:  # A run from release 0.1.0 saved its base's settings.
            adopt_sampling(model, history.settings)
        for name, parameter in model.named_parameters():
            if not parameter.isfinite().all():
                raise UserError(f"Cannot export {settings.folder}: {name} holds values that are not finite.")
        with progress.task(f"Writing {out.path}"):
            writer.write(model, unfinished.path)
        unfinished.card.write_text(model_card(result, history, is_multimodal=source.is_multimodal), "utf-8")
    return replace(result, bytes=out.size())


def _choose_scheme(settings: ExportSettings, trained: str | None) -> str:
    format = FORMATS[settings.format]
    quant = "none" if settings.weights in _UNROUNDED else settings.quant or trained or "none"
    if quant == "none" and (quant not in format.schemes or settings.weights == "dequantized"):
        asked = "--weights dequantized" if settings.weights else f"--format {format.name}"
        if settings.quant:
            cause = "--quant none has none"
        else:
            cause = f"{settings.folder} {'was trained with --quant none' if trained else 'is not a run'}"
        raise UserError(
            f"{asked} holds 8-bit or 4-bit weights, and {cause}. Use --quant w8a16 or --quant w4a16 to round "
            "them now, or --format hf --weights master to keep them in fp32."
        )
    format.require_holds(quant)
    return quant
