"""A saved model gives the same token ids and loss in transformers 4.57 as its source does in 5."""

import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

import posttrain
from tests import tiny
from tests.exporting import vocabularies

pytestmark = pytest.mark.slow

PACKAGES = ["transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*"]
MEASURE = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[2:]:
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    print(json.dumps([inputs.input_ids.tolist(), model(**inputs, labels=inputs.input_ids).loss.item()]))
"""
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "rope_theta": 70.0, "factor": 2.0}
MODELS = [
    ("llama", "llama-bpe", LINEAR),
    ("mistral", "sentencepiece", PLAIN),
    ("qwen2", "qwen2", PLAIN),
    ("qwen3_moe", "qwen2", PLAIN),
    ("mixtral", "gpt-2", PLAIN),
    ("gemma3_text", "gpt-2", {"full_attention": LINEAR, "sliding_attention": PLAIN}),
]


def test_the_loss_is_the_same(tmp_path):
    older = tmp_path / "packages"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", older, *PACKAGES]
    if subprocess.run(install, capture_output=True).returncode:
        pytest.skip("transformers 4.57 could not be fetched")
    expected = {}
    for family, vocabulary, rope in MODELS:
        base = vocabularies.save_model(tmp_path / family, vocabulary, family, rope_parameters=rope)
        posttrain.Policy.load(base, "none").save(saved := tmp_path / f"saved-{family}")
        results = []
        for folder in (base, saved):
            ids = AutoTokenizer.from_pretrained(folder)(vocabularies.TEXT, return_tensors="pt").input_ids
            results.append([ids.tolist(), tiny.plain(folder)(ids, labels=ids).loss.item()])
        assert results[0] == results[1], family
        expected[saved] = results[0]
    command = [sys.executable, "-c", MEASURE, vocabularies.TEXT, *expected]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(older)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, (saved, (ids, loss)) in zip(done.stdout.splitlines(), expected.items(), strict=True):
        assert json.loads(line) == [ids, pytest.approx(loss, abs=1e-5)], saved.name
