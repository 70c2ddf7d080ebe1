"""A folder for plain `transformers`.

A folder in the `pack-quantized` layout of compressed-tensors, which vLLM runs as W8A16 or W4A16.
"""

from pathlib import Path
from typing import Any

import torch

from posttrain.exporting.matrices import body_of, head_of, require_family, require_whole_groups, with_progress
from posttrain.kernels import GROUP
from posttrain.model import Tokenizer, saving
from posttrain.model.saving import save_folder
from posttrain.quant import Scheme


def write_hf(model: Any, tokenizer: Tokenizer, scheme: Scheme, folder: Path) -> None:
    """Takes over `model`. A low-bit scheme's weights are written as the fp32 values that they stand for."""
    if scheme.weight_bits != 32:
        round_head(model, scheme)
        for matrix in with_progress(body_of(model, scheme)):
            matrix.round_in_place()
    save_folder(model, tokenizer, folder)


def round_head(model: Any, scheme: Scheme) -> None:
    """The policy rounds its head but looks tokens up unrounded, so a tied pair has to be parted."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head_of(model, scheme).round_in_place()


FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def check(skeleton: Any, scheme: Scheme) -> list[str]:
    """Raise `Unsupported`, or return what a user must know."""
    require_family(skeleton.config, FAMILIES)
    require_whole_groups(skeleton, scheme)
    notes = ["Serve it in float16, as its config asks. In bfloat16 every scale would be rounded again."]
    if scheme.weight_bits == 4:
        notes.append("Leave VLLM_MARLIN_INPUT_DTYPE unset: its int8 path misreads negative scales like ours.")
    return notes


def write_compressed(model: Any, tokenizer: Tokenizer, scheme: Scheme, folder: Path) -> None:
    """Takes over `model`."""
    from compressed_tensors.compressors import pack_to_int32  # slow to import

    # The head has its own number of bits, and transformers dequantizes every dense layer by one scheme.
    round_head(model, scheme)
    for matrix in with_progress(body_of(model, scheme)):
        levels, scales = matrix.levels()
        module = model.get_submodule(matrix.name.removesuffix(".weight"))
        module.register_buffer("weight_packed", pack_to_int32(levels.flatten(1), matrix.bits))
        # The same fp16 values, widened: transformers may multiply in the type that they are stored in.
        module.register_buffer("weight_scale", scales.flatten(1).float())
        module.register_buffer("weight_shape", torch.tensor(module.weight.shape))
        del module.weight
    save_folder(model, tokenizer, folder)
    # vLLM casts scales to the model's type, and would serve a float32 model in bfloat16.
    model.config.dtype, model.config.quantization_config = torch.float16, _description(scheme.weight_bits)
    model.config.save_pretrained(folder)
    saving.widen_config(folder, model.config)


def _description(bits: int) -> dict[str, Any]:
    """Only the keys that are needed: each vLLM pins its own compressed-tensors, which refuses newer ones."""
    weights = {"type": "int", "num_bits": bits, "symmetric": True, "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
