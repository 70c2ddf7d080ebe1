"""llama.cpp itself runs the files. These need `llama-server` on the PATH."""

import shutil

import pytest
import torch

import posttrain
from benchmarks.export import llama_server
from benchmarks.export.__main__ import main
from posttrain import Policy
from posttrain.model import Template
from tests import tiny
from tests.exporting import vocabularies
from tests.exporting.models import DENSE_GRANITE_4, WHOLE_GROUPS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which(llama_server.PROGRAM), reason="llama.cpp is not installed"),
]

_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_FULL_ATTENTION = {"use_sliding_window": False, "layer_types": None}


@pytest.mark.parametrize(
    ("family", "vocabulary", "quant", "changes"),
    [
        ("llama", "gpt-2", "w8a8", {"attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16}),
        ("llama", "smollm", "w4a8", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", "llama-bpe", "w8a8", {"rope_parameters": _LLAMA3}),
        ("mistral", "sentencepiece", "w8a8", {"sliding_window": 200}),
        ("mistral", "tekken", "w4a8", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", "qwen2", "w4a8", _FULL_ATTENTION),
        ("qwen3", "dbrx", "w8a8", {"head_dim": 32, "tie_word_embeddings": True}),
        ("granite", "smollm", "w8a8", {"attention_bias": True}),
        ("granitemoehybrid", "dbrx", "w4a8", DENSE_GRANITE_4),
    ],
)
def test_it_reads_the_same_ids_and_predicts_the_same(family, vocabulary, quant, changes, tmp_path):
    folder = vocabularies.save_model(tmp_path / "model", vocabulary, family, **WHOLE_GROUPS | changes)
    posttrain.export(folder, format="gguf", quant=quant, out=tmp_path / "m.gguf")
    posttrain.export(folder, format="hf", quant=quant, out=tmp_path / "hf")
    tokens, text = Policy.load(folder, quant).tokenizer, vocabularies.TEXT
    ids, chat = tokens.hf.encode(text), [{"role": "user", "content": "<think>Hi"}]
    with llama_server.serving(tmp_path / "m.gguf", context=200) as ask:
        assert ask("tokenize", content=text, add_special=True)["tokens"] == ids
        if tokens.has_chat_template:
            prompt = ask("apply-template", messages=chat)["prompt"]
            assert ask("tokenize", content=prompt)["tokens"] == Template(tokens).prompt(chat).ids
        letter = [[tokens.hf.convert_tokens_to_ids("a"), 100]]  # half a character would be held back
        reply = ask("completion", prompt=ids, n_predict=1, n_probs=vocabularies.SIZE, logit_bias=letter)
    theirs = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    actual = torch.tensor([theirs[token] for token in range(vocabularies.SIZE)])
    expected = tiny.plain(tmp_path / "hf")(torch.tensor([ids])).logits[0, -1].detach()
    # What is left comes from llama.cpp's 8-bit activations.
    error = tiny.relative_error(actual - actual.mean(), expected - expected.mean())
    assert error < 0.06


def test_the_benchmark(run, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    model = tiny.plain(run / "model")
    model.lm_head.weight.data[94:] = 0  # it writes only ASCII: the server refuses to return half a character
    model.save_pretrained(tmp_path / "ascii")
    (tmp_path / "ascii" / "model.safetensors").replace(run / "model" / "model.safetensors")
    assert main([str(run), "--limit", "2", "--gguf", "w4a8", "--compressed", "w4a16"]) == 0
    printed = capsys.readouterr().out
    assert "| yes | 2 of 2 |" in printed and "| 77,952 of 77,952 |" in printed
