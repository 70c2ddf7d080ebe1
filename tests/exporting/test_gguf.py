"""GGUF files, read back by the `gguf` package."""

import gguf
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import posttrain
from posttrain import Policy, UserError
from tests import tiny
from tests.exporting import vocabularies
from tests.exporting.models import DENSE_GRANITE_4, WHOLE_GROUPS, packed_values


@pytest.fixture
def exported(tmp_path):
    def read(model, quant="w8a8", **settings):
        result = posttrain.export(model, format="gguf", quant=quant, out=tmp_path / "m.gguf", **settings)
        file = gguf.GGUFReader(result.out)
        fields = {name: field.contents() for name, field in file.fields.items()}
        return fields, {each.name: each for each in file.tensors}, " ".join(result.notes)

    return read


def values_of(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(("family", "quant", "kind"), [("llama", "w4a8", "Q4_0"), ("qwen2", "w8a16", "Q8_0")])
def test_blocks_hold_the_policys_weights(exportable, exported, family, quant, kind):
    fields, tensors, _ = exported(exportable(family), quant)
    policy = Policy.load(exportable(family), quant)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    neighbours = [
        head + channel + half for head in range(0, 64, 16) for channel in range(8) for half in (0, 8)
    ]
    expected = dict(policy.network.model.named_parameters()) | packed_values(policy)
    assert len(tensors) == len(expected)
    for name, values in expected.items():
        values = values.squeeze(0)
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values[neighbours[: len(values)]]
        assert torch.equal(values_of(tensors[names.get_name(name, (".weight", ".bias"))]), values), name
    kinds = [tensors[f"{name}.weight"].tensor_type.name for name in ("token_embd", "blk.0.ffn_up", "output")]
    assert (fields["general.architecture"], kinds) == (family, ["F32", kind, "Q8_0"])


def test_granite_has_its_multipliers_and_a_gate_of_its_own(exported, tmp_path):
    folder = tiny.save(tmp_path / "model", "granitemoehybrid", **WHOLE_GROUPS | DENSE_GRANITE_4)
    fields, tensors, _ = exported(folder)
    scales = ("logit_scale", "embedding_scale", "residual_scale", "attention.scale", "feed_forward_length")
    assert [fields[f"granite.{name}"] for name in scales] == pytest.approx([3, 2, 0.5, 0.1, 128])
    [stacked] = packed_values(Policy.load(folder, "w8a8"))["model.layers.1.shared_mlp.input_linear.weight"]
    halves = [values_of(tensors[f"blk.1.ffn_{name}.weight"]) for name in ("gate", "up")]
    assert torch.equal(torch.cat(halves), stacked)


def test_a_rounded_embedding_is_also_the_tied_head(exportable, exported):
    _, tensors, notes = exported(exportable(), "w4a8", round_embedding=True)
    head = packed_values(Policy.load(exportable(), "w4a8"))["lm_head.weight"][0]
    assert "output.weight" not in tensors and "embedding is rounded" in notes
    assert torch.equal(values_of(tensors["token_embd.weight"]), head)


def test_an_embedding_keeps_the_bits_that_it_came_in(exportable, exported):
    folder = exportable(dtype=torch.bfloat16, chat=True)
    fields, tensors, _ = exported(folder)
    assert tensors["token_embd.weight"].tensor_type.name == "BF16"
    assert torch.equal(values_of(tensors["token_embd.weight"]), tiny.plain(folder).model.embed_tokens.weight)
    assert fields["tokenizer.chat_template"] == tiny.CHAT_TEMPLATE


def test_a_sliding_window_limits_the_context(exportable, exported):
    fields, _, notes = exported(exportable("mistral"))
    assert fields["llama.context_length"] == 5 and "cut to 5 tokens" in notes


def test_end_tokens_beyond_three_are_named(exported, tmp_path):
    fields, _, notes = exported(
        tiny.save(tmp_path / "model", "llama", eos_token_id=[3, 4, 5], **WHOLE_GROUPS)
    )
    assert [fields[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot", "eom")] == [tiny.END, 3, 4]
    assert "yourself: [5]" in notes


@pytest.mark.parametrize("name", vocabularies.SPLITTERS)
def test_a_tokenizer_is_named_by_how_it_splits(exported, name, tmp_path):
    fields, _, notes = exported(vocabularies.save_model(tmp_path / "model", name, **WHOLE_GROUPS))
    pieces, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    assert (fields["tokenizer.ggml.pre"], len(pieces)) == (name, vocabularies.SIZE)
    assert [kinds[pieces.index(each)] for each in ("a", "<turn>", "<think>", pieces[-1])] == [1, 3, 4, 5]
    assert fields["tokenizer.ggml.add_bos_token"] == (name == "llama-bpe")
    assert ("NFC" in notes) == (name == "qwen2")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (models.WordLevel({"a": 0, "b": 1}, "a"), "is WordLevel"),
        (models.BPE({"a": 0, "b": 1}, []), "splits text"),
    ],
)
def test_other_tokenizers_are_refused(exported, model, cause, tmp_path):
    folder, backend = tiny.save(tmp_path / "model", "llama", **WHOLE_GROUPS), Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    with pytest.raises(UserError, match=cause):
        exported(folder)
