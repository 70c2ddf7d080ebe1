"""Small tokenizers that split text as the published ones of each family do."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from tests import tiny

SIZE = 448
TEXT = "She's paid 12345 for  2024 apples,\n\nand WE'LL keep McCoy's café/menu (x+y)!\n  Done 日本語"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_BYTES = pre_tokenizers.ByteLevel(False, use_regex=False)
_WORDS = pre_tokenizers.ByteLevel(False)


def _split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior, invert), _BYTES])


SPLITTERS = {
    "gpt-2": _WORDS,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), _WORDS]),
    "qwen2": _split(QWEN),
    "qwen35": _split(QWEN35),
    "gpt-4o": _split(_TEKKEN.replace("|[", _ENDING + "|[", 1).replace(r"|\p{N}|", _ENDING + r"|\p{N}{1,3}|")),
    "dbrx": _split(TikTokenConverter("").pattern, "removed", invert=True),  # as Granite 4 spells it
    "llama-bpe": _split(TikTokenConverter("").pattern),
    "tekken": _split(_TEKKEN),
}


def byte_level(name):
    """Its merges were learnt across word boundaries, so another way of splitting gives other ids."""
    backend = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    backend.pre_tokenizer, backend.decoder = _BYTES, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=tiny.CHARACTERS,
        special_tokens=["<b>", "<end>", "<turn>"],
        max_token_length=5,
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.pre_tokenizer = SPLITTERS[name]
    if name == "qwen2":
        backend.normalizer = normalizers.NFC()
    if name == "llama-bpe":
        backend.post_processor = processors.TemplateProcessing("<b> $A", special_tokens=[("<b>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<b>", eos_token="<end>", chat_template=tiny.CHAT_TEMPLATE
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def sentencepiece(like_gemma=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator([TEXT.replace("\n", " ").removesuffix("日本語")], trainer)
    learnt = json.loads(backend.to_str())["model"]
    pieces = learnt["vocab"], [*map(tuple, learnt["merges"])]
    if like_gemma:
        special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
        return GemmaTokenizer(*pieces, **special, add_bos_token=True)
    return LlamaTokenizer(*pieces, add_bos_token=True)


def save_model(folder, name, family="llama", **changes):
    tokenizer = sentencepiece(name == "gemma") if name in ("sentencepiece", "gemma") else byte_level(name)
    tiny.save(folder, family, vocab_size=SIZE, eos_token_id=tokenizer.eos_token_id, **changes)
    tokenizer.save_pretrained(folder)
    return folder
