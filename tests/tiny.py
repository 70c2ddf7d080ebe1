"""Tiny random models of each family, and what plain `transformers` computes with them."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}assistant:"
CHARACTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
END, TURN = len(CHARACTERS), len(CHARACTERS) + 1

# No width is a multiple of the quantization group, or of the vector's 16 lanes.
_SHAPE = {
    "vocab_size": TURN + 1,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_GRANITE = {
    "logits_scaling": 3.0,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_SLIDING},
    "qwen3": {},
    "gpt2": {"n_inner": 100, "num_key_value_heads": 4},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0, **_SLIDING},
    "gemma3_text": _SLIDING,
    "gemma4_text": {
        "sliding_window": 5,
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 24,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": TURN + 1,
        "final_logit_softcapping": 4.0,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 18,
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "norm_topk_prob": False,
    },
}


def save(folder, family, chat=False, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **_SHAPE | FAMILIES.get(family, {}) | changes)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start at 1 or 0, where a fault would not show
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder)
    characters = Tokenizer(models.BPE({character: i for i, character in enumerate(CHARACTERS)}, []))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    characters.add_special_tokens(["<end>", "<turn>"])
    template = CHAT_TEMPLATE if chat else None
    PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def packed(backend, weights, bits, rows_at_once=7):
    result = backend.allocate(*weights.shape, bits)
    for expert, matrix in enumerate(weights):
        backend.pack(matrix.split(rows_at_once), result, expert)
    return result


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_logits(model, rollout):
    ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    return model(ids).logits[0, len(rollout.prompt_ids) - 1 : -1] / (rollout.temperature or 1)


def plain_logprobs(model, rollout):
    return (
        plain_logits(model, rollout).log_softmax(1).gather(1, torch.tensor(rollout.token_ids)[:, None])[:, 0]
    )


def flat_gradient(parameters):
    return torch.cat(
        [torch.zeros(p.numel()) if p.grad is None else p.grad.flatten().cpu() for p in parameters]
    ).double()


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def plain_loss(model, prompt_ids, response_ids):
    """The mean over the response."""
    labels = [-100] * len(prompt_ids) + response_ids
    return model(torch.tensor([prompt_ids + response_ids]), labels=torch.tensor([labels])).loss


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def loaded(trainer):
    """The trainer, ready for its first step."""
    trainer.prepare()
    trainer.load()
    return trainer
