"""llama.cpp itself runs the files. These need `llama-server` on the PATH."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import posttrain
from benchmarks.export.__main__ import main
from posttrain import Policy
from posttrain.cli import main as posttrain_main
from posttrain.exporting import gguf, gguf_families, llama_server
from posttrain.exporting.llama_server import LlamaServer
from posttrain.model import Template
from tests import tiny
from tests.exporting import vocabularies
from tests.exporting.models import DENSE_GRANITE_4, GEMMA4, QWEN35, TOOL_CHAT, TOOLS, WHOLE_GROUPS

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
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONG = {
    "rope_type": "longrope",
    "short_factor": [1, 3] * 3,
    "long_factor": [9] * 6,
    "partial_rotary_factor": 0.75,
}
_STRETCHED = {"original_max_position_embeddings": 256, "max_position_embeddings": 2048}
_QWEN3_MOE = {"moe_intermediate_size": 32, "norm_topk_prob": True}
_GEMMA3 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "query_pre_attn_scalar": 16,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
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
        ("qwen3", "qwen2", "w8a8", {"rope_parameters": _YARN}),
        ("smollm3", "llama-bpe", "w8a8", {"num_hidden_layers": 4, "initializer_range": 0.1}),
        ("phi3", "gpt-4o", "w4a8", {"rope_parameters": _LONG, **_STRETCHED}),
        ("lfm2", "llama-bpe", "w4a8", {"conv_bias": False}),
        ("qwen3_5_text", "qwen35", "w4a8", QWEN35),
        ("mixtral", "sentencepiece", "w8a8", {}),
        ("granitemoe", "smollm", "w4a8", {}),
        ("qwen3_moe", "qwen2", "w8a8", _QWEN3_MOE),
        ("gemma", "gemma", "w8a8", {}),
        ("gemma2", "gemma", "w8a8", {"query_pre_attn_scalar": 16}),
        ("gemma3_text", "gemma", "w4a8", _GEMMA3),
        ("gemma4_text", "gemma", "w8a8", GEMMA4),
    ],
)
def test_it_reads_the_same_ids_and_predicts_the_same(family, vocabulary, quant, changes, tmp_path):
    folder = vocabularies.save_model(tmp_path / "model", vocabulary, family, **WHOLE_GROUPS | changes)
    posttrain.export(folder, format="gguf", quant=quant, out=tmp_path / "m.gguf")
    posttrain.export(folder, format="hf", quant=quant, out=tmp_path / "hf")
    tokens, text = Policy.load(folder, quant).tokenizer, vocabularies.TEXT
    ids, chat = tokens.hf.encode(text), [{"role": "user", "content": "<think>Hi"}]
    with LlamaServer(tmp_path / "m.gguf", context=200) as server:
        assert server.tokenize(text) == ids
        if tokens.has_chat_template:
            assert (
                server.tokenize(server.apply_template(chat))[len(tokens.start_ids) :]
                == Template(tokens).prompt(chat).ids
            )
        actual = next_logprobs(server, ids, tokens)
    expected = tiny.plain(tmp_path / "hf")(torch.tensor([ids])).logits[0, -1].detach()
    # What is left comes from llama.cpp's 8-bit activations.
    error = tiny.relative_error(actual - actual.mean(), expected - expected.mean())
    assert error < 0.06


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("granitemoehybrid", DENSE_GRANITE_4),
        ("qwen3_5_text", QWEN35),
        ("qwen3_moe", _QWEN3_MOE),
        ("gemma4_text", GEMMA4),
        ("lfm2", {"conv_bias": False}),
    ],
)
def test_a_calibrated_base_and_its_adapter_predict_the_same(family, changes, jsonl, tmp_path):
    folder = vocabularies.save_model(tmp_path / "model", "smollm", family, **WHOLE_GROUPS | changes)
    data = jsonl([{"prompt": "Say it", "completion": vocabularies.TEXT}])
    packed = {"quant": "w4a8", "lora_rank": 4, "lora_alpha": 12, "lora_base": "packed"}
    posttrain.sft(model=folder, data=data, out=tmp_path / "run", steps=3, lr=0.02, **packed)
    file = posttrain.export(tmp_path / "run", format="gguf", out=tmp_path / "m.gguf")
    posttrain.export(tmp_path / "run", format="hf", out=tmp_path / "hf")
    ids = Policy.load(folder).tokenizer.hf.encode(vocabularies.TEXT)
    expected = tiny.plain(tmp_path / "hf")(torch.tensor([ids])).logits[0, -1].detach()
    errors = []
    for adapter in (file.adapter, None):
        with LlamaServer(file.out, context=200, adapter=adapter) as server:
            actual = next_logprobs(server, ids, Policy.load(folder).tokenizer)
        errors.append(tiny.relative_error(actual - actual.mean(), expected - expected.mean()))
    assert errors[0] < 0.06 < 0.2 < errors[1]


def next_logprobs(server, ids, tokens):
    letter = [[tokens.hf.convert_tokens_to_ids("a"), 100]]  # half a character would be held back
    reply = server.post("completion", prompt=ids, n_predict=1, n_probs=vocabularies.SIZE, logit_bias=letter)
    theirs = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    return torch.tensor([theirs[token] for token in range(vocabularies.SIZE)])


def test_granite_calls_a_tool_as_the_policy_does(tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    posttrain.export(name, format="gguf", quant="w8a8", out=tmp_path / "m.gguf")
    policy = Policy.load(name, "w8a8")
    ids = policy.template.prompt(TOOL_CHAT[:1], TOOLS).ids
    [ours] = policy.sample([policy.tokenizer.decode(ids, special=True)], max_new_tokens=40, temperature=0)
    with LlamaServer(tmp_path / "m.gguf") as server:
        assert server.tokenize(server.apply_template(TOOL_CHAT[:1], TOOLS)) == ids
        theirs = server.complete(ids, 12)
        [call] = server.chat(TOOL_CHAT[:1], 40, TOOLS)["tool_calls"]
    assert theirs.token_ids == ours.token_ids[:12]
    assert theirs.logprobs == pytest.approx(ours.logprobs[:12], abs=0.2)
    assert json.loads(call["function"]["arguments"])["city"] == "Oslo"


@pytest.fixture
def readable(edited):
    """A run that writes only ASCII, as the server withholds half a character."""

    def copy(**settings):
        folder = edited(**settings)
        path = folder / "model" / "model.safetensors"
        stored = {name: each.clone() for name, each in load_file(path).items()}
        stored["lm_head.weight"][94:] = 0
        save_file(stored, path)
        return folder

    return copy


def servers():
    return [each for each in psutil.Process().children(recursive=True) if each.name() == llama_server.PROGRAM]


def checked(run, out, rows=4):
    return posttrain.export(
        run, format="gguf", out=out / "m.gguf", check="builtin:arithmetic", check_limit=rows
    )


def test_the_check_of_a_sound_export(readable, tmp_path, capfd):
    flags = ["--out", str(tmp_path / "m.gguf"), "--check", "builtin:arithmetic", "--check-limit", "20"]
    assert posttrain_main(["export", str(readable()), "--format", "gguf", *flags, "--json"]) == 0
    check = json.loads(capfd.readouterr().out)["check"]
    assert (check["rows"], check["same_prompts"], check["verdict"]) == (20, 20, "agrees")
    assert check["same_responses"] >= 15 and 0 < check["mean_gap"] < 0.1 and not servers()


def test_it_loads_and_prompts_a_base_model_after_sft(exportable, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text('{"question": "1 + 1", "answer": "2"}\n')
    model = exportable(max_position_embeddings=1024)
    posttrain.sft(model=model, data=data, out=tmp_path / "sft", steps=1, system="Add.")
    result = posttrain.export(
        tmp_path / "sft", format="gguf", quant="w8a8", out=tmp_path / "m.gguf", check=data
    )
    assert (result.check.quant, result.check.same_prompts) == ("none", 1)
    with LlamaServer(result.out) as server:
        assert (
            server.apply_template([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == "Hi\n"
        )


def test_the_check_finds_wrong_weights_with_the_runs_reward(readable, tmp_path, monkeypatch):
    (reward := tmp_path / "reward.py").write_text(
        "def first(completion_ids, **_):\n    return [float(ids[0]) for ids in completion_ids]\n"
    )
    monkeypatch.setattr(gguf_families.Llama, "turns_neighbours", False)
    check = checked(readable(reward=[f"{reward}:first"]), tmp_path).check
    assert check.verdict in ("worse", "probabilities differ") and check.mean_gap > 0.3
    assert check.measure == "reward" and check.policy != check.export and check.policy > 1


def test_the_check_finds_a_wrong_prompt(edited, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.gguf.GGUFWriter, "add_chat_template", lambda *_: None)
    result = checked(edited(template="chat"), tmp_path)
    assert (result.check.same_prompts, result.check.verdict) == (0, "prompts differ")
    assert "after 0 tokens, the policy reads ['u', 's', 'e', 'r'" in str(result)


def test_the_check_counts_responses_that_are_not_text(run, tmp_path):
    result = checked(run, tmp_path)
    assert result.check.verdict == "unreadable" and "Withheld by llama.cpp" in str(result)


def test_the_server_does_not_outlive_a_killed_caller(run, tmp_path):
    file = posttrain.export(run, format="gguf", out=tmp_path / "m.gguf").out
    code = f"from {llama_server.__name__} import *\nwith LlamaServer({file!r}): input('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        caller.stdout.readline()
        [server] = servers()
        caller.kill()
    server.wait(60)
    assert not server.is_running()


def test_the_benchmark(readable, capsys):
    assert main([str(readable()), "--limit", "2", "--gguf", "w4a8", "--compressed", "w4a16"]) == 0
    printed = capsys.readouterr().out
    assert "| 2 of 2 |" in printed and "| agrees |" in printed and "| 77,952 of 77,952 |" in printed
