"""Describes a tokenizer to llama.cpp, which must then split text as `transformers` does."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from posttrain.exporting.formats import Unsupported
from posttrain.model import Tokenizer

_SPACE = "▁"
# The plain template that `sft` saves opens with this. It calls `dict`, for which llama.cpp would refuse the
# whole file, and it is not needed there, as llama.cpp joins a message's parts itself.
_FLATTENS_PARTS = re.compile(r"(?s)\{%- set flat = namespace.*?\{%- set messages = flat\.messages -%\}\n")
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_MARKED_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)
# llama.cpp knows each way of splitting text by a name, which also says whether a word that is a token skips
# the merges. They are matched by what they do, so that a fine-tuned or extended tokenizer is recognised too.
_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "dbrx",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_MARKED_WORDS, "bytes"), False): "qwen35",
    ((_CASED_WORDS.replace("ENDING", "").replace("DIGITS", r"\p{N}"), "bytes"), True): "tekken",
    (
        (_CASED_WORDS.replace("ENDING", f"{_ENDINGS}?").replace("DIGITS", r"\p{N}{1,3}"), "bytes"),
        False,
    ): "gpt-4o",
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Raises `Unsupported` if llama.cpp would split text in another way."""
        self._tokens, self._tokenizer = tokenizer, tokenizer.hf
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise Unsupported("its tokenizer has no tokenizer.json")
        stored = json.loads(backend.to_str())
        self._model = stored["model"]
        if self._model["type"] != "BPE":
            raise Unsupported(f"its tokenizer is {self._model['type']}, and posttrain writes only BPE ones")
        normalizers = [*map(_meaning, _steps(stored["normalizer"], "normalizers"))]
        splitters = [*map(_meaning, _steps(stored["pre_tokenizer"], "pretokenizers"))]
        steps = tuple(step for step in (*normalizers, *splitters) if step != "NFC")
        if steps == ("spaces", "at spaces"):  # Gemma's finds no space left to split at.
            steps = steps[:1]
        self._composes, self._leading_space = "NFC" in normalizers, "leading space" in steps
        self._splitter = _SPLITTERS.get((steps, self._model["ignore_merges"]))
        is_sentencepiece = self._model["byte_fallback"] and {*steps} <= {"leading space", "spaces"} and steps
        if not self._splitter and not is_sentencepiece:
            raise Unsupported("its tokenizer splits text in a way that posttrain cannot name to llama.cpp")
        self._ends = sorted(
            filter(tokenizer.knows, tokenizer.stop_ids),
            key=lambda each: (each != self._tokenizer.eos_token_id, each),
        )

    def notes(self) -> list[str]:
        notes = []
        if self._composes:
            notes.append("llama.cpp does not normalise Unicode as this tokenizer does. Give it text in NFC.")
        if self._leading_space:
            notes.append(
                "llama.cpp adds a space at the start of a text and after each special token, even where this "
                "tokenizer would not. Send token ids where that matters."
            )
        if not self._ends:
            notes.append("The model names no end token, so llama.cpp will assume one.")
        if extra := self._ends[3:]:
            notes.append(f"GGUF names three end tokens. Stop at these ids yourself: {extra}.")
        if (beyond := len(self._tokenizer) - self._tokens.vocabulary) > 0:
            notes.append(f"The tokenizer's last {beyond:,} tokens are left out, as the model lacks them.")
        return notes

    def describe(self, writer: gguf.GGUFWriter) -> None:
        pieces, kinds = zip(*self._pieces(), strict=True)
        writer.add_token_list(pieces)
        writer.add_token_types(kinds)
        merges = self._model["merges"]
        if self._splitter:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            # llama.cpp insists on a merge. No byte is spelled as this one is, so it never applies.
            writer.add_token_merges([" ".join(pair) for pair in merges or [(_SPACE, _SPACE)]])
        else:
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
            writer.add_add_space_prefix(self._leading_space)
        self._describe_special_tokens(writer)
        if isinstance(template := self._tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        elif template:
            template = _FLATTENS_PARTS.sub("", template)
        if template:
            writer.add_chat_template(template)

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        ends = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(ends, self._ends, strict=False),
        ):
            if token is not None and self._tokens.knows(token):
                add(token)
        writer.add_add_bos_token(bool(self._tokens.start_ids))
        writer.add_add_eos_token(tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id])

    def _pieces(self) -> list[tuple[str, TokenType]]:
        """Returns one for each row of the embedding, which may have more than the tokenizer uses."""
        known = {token: (piece, TokenType.NORMAL) for piece, token in self._model["vocab"].items()}
        for token, (piece, _) in known.items():
            if not self._splitter and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                known[token] = piece, TokenType.BYTE
        for token, added in self._tokenizer.added_tokens_decoder.items():
            known[token] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        return [known.get(at, (f"[PAD{at}]", TokenType.UNUSED)) for at in range(self._tokens.vocabulary)]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return [step for each in stage[key] for step in _steps(each, key)] if key in stage else [stage]


def _meaning(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern  # It drops what the pattern misses, and those in `_SPLITTERS` miss nothing.
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return "spaces" if step["prepend_scheme"] == "never" else "leading space"
        case {"type": "Prepend", "prepend": "▁"}:
            return "leading space"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "spaces"
        case {"type": "Split", "pattern": {"String": " "}}:
            return "at spaces"
    return str(step["type"])
