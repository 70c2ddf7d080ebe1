"""Models and commands that between them make the launches that a user's would.

Widths are compile-time constants, so the families share theirs, and with them most compiled kernels. Shared
memory depends on a head's width, and on a product's loop having several steps, so heads are as wide as real
ones, and matrices are several tiles deep.
"""

import json

import torch
from PIL import Image

import posttrain
from posttrain import Policy
from posttrain.kernels.gpu.linear import BULK_ROWS
from posttrain.model.verify import TESTED_FAMILIES
from posttrain.train.optimizer import Optimizer
from tests import tiny, tiny_vision

_SHARED = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
_ONE_LAYER = {"num_hidden_layers": 1}
_THREE_EXPERTS = _ONE_LAYER | {"num_local_experts": 3}
_GRANITE = {"attention_multiplier": 128**-0.5}
_OWN = {
    "gpt2": _ONE_LAYER | {"n_inner": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64},
    "qwen2": {},
    "gemma2": {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma3_text": {"query_pre_attn_scalar": 128},
    "gemma4_text": {
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 512,
        "vocab_size_per_layer_input": 1024,
    },
    "lfm2": {},
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "granite": _ONE_LAYER | _GRANITE,
    "granitemoe": _THREE_EXPERTS | _GRANITE,
    "mixtral": _THREE_EXPERTS,
    "qwen3_moe": _ONE_LAYER | {"num_experts": 3, "moe_intermediate_size": 512},
}
IN_EVERY_SCHEME = ("llama", "large", "gemma2", "qwen3_moe")
# Its last product is deep enough to be cut into parts, and its vocabulary fills the largest softmax tile.
_LARGE = _SHARED | _ONE_LAYER | {"intermediate_size": 1536, "vocab_size": 8200}


def save_models(folder):
    shapes = {family: _SHARED | _OWN.get(family, _ONE_LAYER) for family in sorted(TESTED_FAMILIES)}
    models = {family: tiny.save(folder / family, family, **shape) for family, shape in shapes.items()}
    return models | {"large": tiny.save(folder / "large", "llama", dtype=torch.bfloat16, **_LARGE)}


def sample_and_learn(model, quant):
    """The prompt is long enough for the tiles of large batches, even when experts share its tokens."""
    policy = Policy.load(model, quant)
    rollouts = policy.sample(["a" * 2 * BULK_ROWS], n=2, max_new_tokens=2, top_k=5, top_p=0.9)
    torch.cat(policy.logprobs(rollouts, grad=True)).sum().backward()
    Optimizer(policy.network.backend, policy.network.parameters(), max_norm=1.0).step(1e-3)


def alternating(completions, **_):
    """Unequal rewards, without which a step has nothing to learn."""
    return [index % 2 for index in range(len(completions))]


def run_commands(folder, models):
    Image.new("RGB", (30, 20), "red").save(folder / "red.png")
    text, images = folder / "text.jsonl", folder / "images.jsonl"
    text.write_text(json.dumps({"question": "Colour?", "answer": "red"}))
    images.write_text(json.dumps({"question": "Colour?", "answer": "red", "image": "red.png"}))
    job = {"model": models["llama"], "data": text, "steps": 1}
    lora = {"model": models["large"], "lora_rank": 4}

    rl = job | {"reward": f"{__file__}:alternating", "prompts_per_step": 1, "max_new_tokens": 2}
    posttrain.rl(**rl, out=folder / "kept", keep_activations=True, top_k=5, top_p=0.9, optimizer_state="fp32")
    posttrain.rl(**rl, out=folder / "fp32 backward", backward="fp32", optimizer="muon")
    posttrain.rl(**rl | lora, out=folder / "adapted", kl=0.01)
    posttrain.rl(**rl | lora, out=folder / "packed", quant="w4a8", lora_base="packed", calibration_tokens=8)
    posttrain.distill(**job, out=folder / "taught", teacher=models["llama"], max_new_tokens=2)
    posttrain.sft(**job, out=folder / "tuned")
    four_bits = {"quant": "w4a16", "calibration_tokens": 0}
    posttrain.sft(**job | lora | four_bits, out=folder / "tuned adapters", gradient_checkpointing=True)

    # This one keeps the tiny widths, which fill no tile.
    seeing = tiny_vision.save_vlm(folder / "vlm", tiny.save(folder / "tiny", "llama"))
    posttrain.rl(**rl | {"model": seeing, "data": images}, out=folder / "seeing")
