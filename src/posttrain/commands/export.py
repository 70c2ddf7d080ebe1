"""The settings of `export`.

What `posttrain export` reports.

`posttrain export`: the policy that was trained, for transformers, llama.cpp or vLLM.
"""

import os
from dataclasses import replace
from pathlib import Path

from posttrain.config.base import command
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.exporting.card import ExportResult, History, model_card
from posttrain.exporting.destination import Destination
from posttrain.exporting.settings import ExportPlan, ExportSettings


@command(ExportSettings, positional="folder")
def export(settings: ExportSettings) -> ExportResult:
    """Write a trained policy for transformers, llama.cpp or vLLM."""
    out = Destination(Path(os.path.realpath(expanded(settings.out))), settings.format == "gguf")
    out.require_free()
    history = History.read(settings.folder)
    # A run is judged at once. Anything else may be a misspelling, which loading explains better.
    plan = ExportPlan.of(settings, history) if history else None

    from posttrain.exporting.formats import writer_for
    from posttrain.model import ModelSource
    from posttrain.model.saving import adopt_sampling
    from posttrain.quant import SCHEMES

    source = ModelSource(settings.folder, trust_remote_code=settings.trust_remote_code, flag="the model")
    plan = plan or ExportPlan.of(settings, None)
    writer = writer_for(settings, source, SCHEMES[plan.quant])
    notes = [*(history.notes() if history else []), *plan.notes, *writer.notes]
    result = ExportResult(
        settings.folder, str(out.path), str(out.card), settings.format, plan.quant, writer.weights, notes
    )
    with out.writing() as unfinished:
        with progress.task(f"Loading {settings.folder}"):
            model = source.load()
        if history:  # a run from release 0.1.0 saved its base's settings
            adopt_sampling(model, history.settings)
        for name, parameter in model.named_parameters():
            if not parameter.isfinite().all():
                raise UserError(f"Cannot export {settings.folder}: {name} holds values that are not finite.")
        with progress.task(f"Writing {out.path}"):
            writer.write(model, unfinished.path)
        unfinished.card.write_text(model_card(result, history, is_multimodal=source.is_multimodal), "utf-8")
    return replace(result, bytes=out.size())
