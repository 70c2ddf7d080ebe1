"""Which column plays which role."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from posttrain.core.errors import UserError
from posttrain.scaling.quantities import unit_of
from posttrain.scaling.reading.table import Table
from posttrain.tables import Row, fold

_TOKENS = "tokens_seen tokens training_tokens train_tokens *num_input_tokens_seen num_tokens train_num_tokens"
_SAMPLES = "samples_seen samples examples prompts_seen episodes"
_NAMES = {
    "params": "params model_params parameters n_params num_params num_parameters model_size size n",
    "samples": _SAMPLES,
    "tokens": f"{_TOKENS} sft_tokens d",
    "sft_tokens": f"sft_tokens fine_tuning_tokens finetuning_tokens {_TOKENS}",
    "pretrain_tokens": "pretrain_tokens pretraining_tokens pre_training_tokens pretraining_data_size",
    "unique_tokens": "unique_tokens",
    "data": f"data data_size sft_tokens {_TOKENS} {_SAMPLES} d",
    "flops": "flops flop compute training_flops training_flop",
    "loss": "eval_loss test_loss val_loss validation_loss *_val_loss loss train_loss error_rate",
    "score": "eval_accuracy test_accuracy val_accuracy val_core_*_mean@* val_test_score_* eval_reward score "
    "accuracy acc pass@1 reward train_reward critic_score_mean",
    "step": "train_global_step global_step step steps",
    "prompts": "prompts_seen prompts",
    "unique_prompts": "unique_prompts_seen unique_prompts",
    "seconds": "elapsed_seconds",
}
NAMES = {role: names.split() for role, names in _NAMES.items()}
"""Best first. Evaluations come before training figures, though in a plain table a role's own name wins."""

RUN_NAMES = ("run", "model", "name", "config_name", "seed")
CELL = "value"
"""The column that a wide table's cells go to."""

_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])\d+(?:\.\d+)?[mb](?![a-z\d])", re.IGNORECASE)
_NUMBER_HEADING = re.compile(r"[\d.,\s]+(e\+?\d+)?\s?[kmbt]?", re.IGNORECASE)


def plain(column: str) -> str:
    """One spelling for `eval/loss`, `Eval Loss` and `eval_loss (%)`."""
    return fold(unit_of(column)[0].replace("/", "_")).strip("_")


def named(table: Table, name: str) -> str | None:
    """The column that a user means by `name`."""
    if name in table.columns:
        return name
    if table.is_log and name.removeprefix("data.") in table.columns:  # as it stands in verl's file
        return name.removeprefix("data.")
    return next((column for column in table.columns if plain(column) == plain(name)), None)


def column_for(table: Table, role: str, chosen: Mapping[str, str]) -> str | None:
    if role in chosen:
        if column := named(table, chosen[role]):
            return column
        closest = difflib.get_close_matches(chosen[role], table.columns, n=1, cutoff=0)[0]
        raise UserError(f"{table.name} has no column {chosen[role]!r}. The nearest is {closest!r}.")
    spellings = {column: plain(column) for column in table.columns if column not in chosen.values()}
    if role not in ("loss", "score"):  # one column may be both the step and the progress
        spellings = {column: plain(column) for column in table.columns}
    names = NAMES.get(role, [role])
    for name in [role, *names] if role in ("loss", "score") and not table.is_log else names:
        matches = [column for column, spelling in spellings.items() if fnmatchcase(spelling, name)]
        if len(matches) > 1:
            raise UserError(
                f"{table.name}: {matches[0]!r} and {matches[1]!r} could both be the {role}. "
                f"Choose with --column {role}=NAME."
            )
        if matches:
            return matches[0]
    return None


def size_in(name: str) -> str | None:
    """The `0.5B` of `Qwen2.5-0.5B-Instruct`."""
    sizes = _SIZE_IN_NAME.findall(name)
    return sizes[0] if len(sizes) == 1 else None


def lengthen(table: Table, missing: Collection[str]) -> Table:
    """A row for each cell of a wide table, whose headings are values of the last `missing` input."""
    headings = {column: column for column in table.columns if _NUMBER_HEADING.fullmatch(column)}
    role = list(missing)[-1]
    if role == "params":
        headings |= {column: size for column in table.columns if (size := size_in(column))}
    if len(headings) < 2:
        return table
    rows = []
    for row in table.rows:
        shared = {column: cell for column, cell in row.values.items() if column not in headings}
        for column, value in headings.items():
            cell = {role: value, CELL: row.values.get(column)}
            rows.append(Row(shared | cell, f"{row.where}, column {column}"))
    return replace(table, rows=rows)
