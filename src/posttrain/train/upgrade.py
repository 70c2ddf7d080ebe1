"""Resumes a run of version 0.1.0, which tidied users' text and rendered some rows in another way."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from posttrain.core.errors import MANIFEST, UserError
from posttrain.core.files import expanded
from posttrain.core.text import counted
from posttrain.data import Conversation, Conversations, Dataset, Problem, Problems, Reading, UnusableRow
from posttrain.data.layout import RATED_BAD
from posttrain.data.messages import as_messages, text_of
from posttrain.data.problems import digest_of
from posttrain.model import Template
from posttrain.runs import RunFolder
from posttrain.tables import Split

logger = logging.getLogger(__name__)


def first_release_digests(
    stored: Mapping[str, str],
    datasets: Mapping[str, Dataset[Any]],
    template: Template,
    settings: Mapping[str, Any],
) -> dict[str, str]:
    """Each data set's digest as that version took it. Warns of the rows that are now trained differently."""
    digests = {}
    for name, dataset in datasets.items():
        reader, digest = _read_as_first_release(name, dataset, settings)
        changed = _changed_rows(dataset, reader, template) if name in stored else 0
        if name in stored and digest != stored[name] and _is_untouched(dataset.source, settings["out"]):
            # Some of that version's misreadings, such as a wrong encoding, cannot be repeated.
            digest, changed = stored[name], max(changed, 1)
        if changed and digest == stored[name]:
            logger.warning(
                f"This run began with posttrain 0.1.0, which altered or dropped part of at least "
                f"{counted(changed, 'row')} of {dataset.source}. "
                "From here on, rows are used as they are written."
            )
        digests[name] = digest
    return digests


def _read_as_first_release(
    name: str, dataset: Dataset[Any], settings: Mapping[str, Any]
) -> tuple[Conversations | Problems, str]:
    reading = replace(Reading.of(settings), as_first_release=True)
    split: Split = "train" if name == "--data" else "test"
    if isinstance(dataset.reader, Conversations):
        conversations = Conversations(dataset.source, split, reading)
        for _ in itertools.islice(conversations, settings["limit" if name == "--data" else "eval_limit"]):
            pass
        return conversations, conversations.digest
    problems = Problems(dataset.source, split, reading, need_answers=not settings.get("reward"))
    rows = (_or_none(problems.read, row, number) for number, row in enumerate(problems.layout.table.rows))
    return problems, digest_of(replace(each, tools=[]) for each in rows if each)


def _changed_rows(dataset: Dataset[Any], before: Conversations | Problems, template: Template) -> int:
    changed = sum(each.reason == RATED_BAD for each in dataset.rejected)
    for row, number in map(dataset.row, range(len(dataset))):
        now, was = (_or_none(reader.read, row, number) for reader in (dataset.reader, before))
        if now and (was is None or was.digest != now.digest or _or_none(_renders_differently, now, template)):
            changed += 1
    return changed


def _renders_differently(example: Problem | Conversation, template: Template) -> bool:
    """That version gave the whole row to the template, and the template's text to the tokenizer."""
    tokenizer = template.tokenizer
    if isinstance(example, Problem):
        ids, messages = template.prompt(example.prompt, example.tools).ids, as_messages(example.prompt)
        text = tokenizer.render(messages, add_generation_prompt=True) if tokenizer.has_chat_template else ""
        plain = template.ids_of_text("\n".join(map(text_of, messages)))
        return min(ids) >= 0 and ids != (plain if template.is_plain else tokenizer.ids_of(text))
    (first, *others), _ = template.transcripts(example)
    ids = [*first.prompt_ids, *first.token_ids[:-1]]
    text = tokenizer.render(example.messages, tools=example.tools or None, chat_template=template.jinja)
    return bool(others) or (min(ids) >= 0 and ids != tokenizer.ids_of(text)[: len(ids)])


def _is_untouched(source: str, out: str) -> bool:
    """Whether the run named this very file, and last wrote its own settings after the file was saved."""
    file, manifest, ran_with = expanded(source), expanded(out) / MANIFEST, RunFolder.stored_settings(out)
    named = (ran_with["data"], ran_with.get("eval_data"), *ran_with.get("benchmark", ()))
    if source not in named or not file.is_file():
        return False
    return file.stat().st_ctime < manifest.stat().st_mtime


def _or_none(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except (UnusableRow, UserError):
        return None
