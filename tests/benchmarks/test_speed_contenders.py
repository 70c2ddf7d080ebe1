"""Each contender on a tiny model: it must do the work that it is credited with."""

import json
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed import gguf_file, peer_generate, results
from benchmarks.speed.__main__ import main
from benchmarks.speed.workload import Workload, make_batches


@pytest.fixture
def measure(tiny_llama, tiny_tokenizer, sums, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def measure(function, samples=3, **options):
        workload = Workload(tiny_llama, 1, prompts=2, samples=samples, new_tokens=5, forced_length=True)
        recorded = []
        batches = make_batches(sums, tiny_tokenizer, workload, repeats=2)
        function(workload, batches, lambda *pair: recorded.append(pair), **options)
        return [(batch.repeat, timing.completion_tokens) for batch, timing in recorded]

    return measure


def test_padding_is_not_useful():
    completions = torch.tensor([[5, 6, 7, 8], [5, 2, 2, 2], [3, 9, 9, 2]])
    assert peer_generate.useful_tokens(completions, [2, 3]) == 4 + 2 + 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_generate(measure, precision):
    assert measure(peer_generate.sample, precision=precision) == [(0, 30), (1, 30)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_trl(measure, precision):
    peer_trl = pytest.importorskip("benchmarks.speed.peer_trl")
    assert measure(peer_trl.step, precision=precision) == [(0, 30), (1, 30)]


def test_a_trial_file_keeps_the_first_layers(tiny_llama, tmp_path):
    gguf_file.write_files(tiny_llama, "Q4_0", {tmp_path / "trial": 2, tmp_path / "full": None})
    for name, layers in (("trial", 2), ("full", 3)):
        file = gguf.GGUFReader(tmp_path / name)
        kinds = {each.name: each.tensor_type.name for each in file.tensors}
        assert file.fields["llama.block_count"].contents() == layers
        assert len(kinds) == 2 + 9 * layers
        assert (kinds["token_embd.weight"], kinds["blk.1.ffn_up.weight"]) == ("Q8_0", "Q4_0")


def test_llama_cpp_with_more_sequences_than_a_context_holds(measure, tiny_llama):
    peer = pytest.importorskip("benchmarks.speed.peer_llama_cpp")
    peer.prepare(Workload(tiny_llama, 1), "Q4_0")
    assert measure(peer.decode, samples=130, quant="Q4_0") == [(0, 1300), (1, 1300)]


def test_llama_cpp_computes_the_same_model_under_every_setting(tiny_llama, tmp_path):
    peer = pytest.importorskip("benchmarks.speed.peer_llama_cpp")
    original = AutoModelForCausalLM.from_pretrained(tiny_llama)
    gguf_file.write_files(tiny_llama, "Q8_0", {tmp_path / "model.gguf": None})
    prompts, steps = [[2, 9, 30, 11, 3], [2, 40, 3]], [[7, 8, 9, 10], [20, 21, 22, 23]]
    sequences = [prompts[i // 2] + [step[i] for step in steps] for i in range(4)]
    expected = np.stack([original(torch.tensor([ids])).logits[0, -1].detach() for ids in sequences])

    workload = Workload(tiny_llama, 1, prompts=2, samples=2, new_tokens=3)
    with peer.load(tmp_path / "model.gguf") as model:
        for attention in peer.CANDIDATES:
            with closing(peer.Decoder(model, prompts, workload, attention)) as decoder:
                decoder.warm_up()
                decoder.prefill(logits=True)
                for number, tokens in enumerate(steps):
                    decoder.advance(number, tokens, logits=True)
                logits = np.ctypeslib.as_array(peer.llama.llama_get_logits(decoder.context), expected.shape)
                assert np.linalg.norm(logits - expected) < 0.06 * np.linalg.norm(expected), attention


@pytest.fixture
def command(tiny_llama, sums, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    data = tmp_path / "sums.jsonl"
    data.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in sums))
    shape = ["--prompts", "2", "--samples", "2", "--new-tokens", "4", "--repeats", "2", "--threads", "1"]
    return ["--model", tiny_llama, "--data", str(data), "--out", str(tmp_path / "out"), *shape]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sample/generate-fp32", "decode/w8a16", "step/lean", "step/w8a16-every-group"]
)
def test_the_command(command, name, tmp_path, capsys):
    assert main([*command, "--contenders", name]) == 0
    assert f"| {name.partition('/')[2]} | 2 |" in capsys.readouterr().out
    saved = results.read(tmp_path / "out" / "results.jsonl")
    assert [(result.repeat, result.prompt_tokens) for result in saved] == [(0, 14), (1, 14)]
    if name == "step/w8a16-every-group":
        assert all(result.details["trained_tokens"] == result.completion_tokens for result in saved)


def test_bad_input_is_one_message(command, capsys):
    assert main([*command, "--repeats", "7"]) == 2
    assert "need 14 problems" in capsys.readouterr().err
