"""Carries a run's prompt settings over to the commands that resume it or use its model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from posttrain.config import ReadingSettings
from posttrain.config.base import flag, with_defaults
from posttrain.core.errors import UserError
from posttrain.data import Problems, Reading
from posttrain.distributed import current_group
from posttrain.runs import RunFolder, trained_settings
from posttrain.tables import Split

logger = logging.getLogger(__name__)

CHECKED_ROWS = 10_000
_EVERY_ROW = 10**12
_REMEMBERED = ("template", "prompt_format", "system", "template_kwargs", "template_date")

S = TypeVar("S", bound=ReadingSettings)


def stored_settings(out: str | None) -> dict[str, Any]:
    """Returns the settings of the run in `out`, as rank 0 reads them. They are empty for a new run."""
    return current_group().on_rank_zero(lambda: RunFolder.stored_settings(out)) if out else {}


def prompting_of(model: str) -> dict[str, Any]:
    """How the run in the folder `model` was prompted. It is empty for any other model."""
    trained = trained_settings(model)
    remembered = {name: trained[name] for name in _REMEMBERED if trained.get(name) not in (None, "auto")}
    if "batch_size" in trained and trained.get("text", "given") == "given":
        # `sft` saves the template that it used as the model's chat template.
        remembered.pop("template", None)
    return remembered


def as_trained(
    settings: S, model: str | None, data: str, split: Split, resumed: Mapping[str, Any] | None = None
) -> S:
    """Fill in what was not given, from the `resumed` run's settings or else from the run that is `model`."""
    remembered = prompting_of(model) if model else {}
    if resumed:
        kept = {name: resumed[name] for name in (*remembered, "template_date") if name in resumed}
        # A run from before `check_rows` existed left its unusable rows out before it shuffled the rest.
        return with_defaults(settings, kept | {"check_rows": resumed.get("check_rows") or _EVERY_ROW})
    remembered = {name: value for name, value in remembered.items() if name not in settings.model_fields_set}
    if (prompt_format := remembered.get("prompt_format")) and not _fits(prompt_format, settings, data, split):
        logger.warning(
            "%s was trained with --prompt-format %r, but %s lacks its columns.", model, prompt_format, data
        )
        del remembered["prompt_format"]
    if remembered:
        flags = ", ".join(f"{flag(name)} {value!r:.80}" for name, value in remembered.items())
        logger.info("Prompting as %s was trained: %s.", model, flags)
    return with_defaults(settings, remembered | {"check_rows": CHECKED_ROWS})


def _fits(prompt_format: str, settings: ReadingSettings, data: str, split: Split) -> bool:
    reading = replace(Reading.of(vars(settings)), prompt_format=prompt_format)
    try:
        Problems(data, split, reading, need_answers=False)
    except UserError as error:
        return "--prompt-format" not in str(error)  # Any other fault is reported when the data is read.
    return True
