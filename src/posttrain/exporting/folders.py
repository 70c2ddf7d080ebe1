"""Writes Hugging Face folders: plain ones, and the `pack-quantized` ones of compressed-tensors for vLLM."""

import shutil
from pathlib import Path
from typing import Any

import torch

from posttrain.exporting.formats import Writer
from posttrain.exporting.matrices import (
    adapters_of,
    body_of,
    head_of,
    require_family,
    require_whole_groups,
    side_adapters,
    with_progress,
)
from posttrain.kernels import GROUP
from posttrain.model import ModelSource, Tokenizer
from posttrain.model.fingerprints import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from posttrain.model.saving import save_folder, widen_config
from posttrain.quant import Scheme

_COMPRESSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def prepare_hf(source: ModelSource, scheme: Scheme, out: Path, weights: str | None) -> Writer:
    """The `weights` that were asked for have already chosen the scheme."""
    tokenizer, is_low_bit = source.tokenizer, scheme.weight_bits != 32

    def write(model: Any, folder: Path) -> None:
        if is_low_bit:
            _round_head(model, scheme)
            adapters = adapters_of(source, model, scheme)
            for matrix in with_progress(body_of(model, scheme)):
                matrix.round_in_place()
                if each := adapters.get(matrix.name):
                    for expert, (a, b) in enumerate(zip(each.a.detach(), each.b.detach(), strict=True)):
                        matrix.weight.values(expert).addmm_(b, a, alpha=each.scale)
        save_folder(model, tokenizer, folder)

    unrounded = "merged" if source.adapter else "master"
    notes = ["The adapters have been added to the rounded base."] if side_adapters(source, scheme) else []
    return Writer("dequantized" if is_low_bit else unrounded, notes, write)


def _round_head(model: Any, scheme: Scheme) -> None:
    """The policy rounds its head but looks tokens up unrounded, so a tied pair has to be parted."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head_of(model, scheme).round_in_place()


def prepare_compressed(source: ModelSource, scheme: Scheme, out: Path) -> Writer:
    skeleton = source.skeleton()
    require_family(skeleton.config, _COMPRESSED_FAMILIES)
    require_whole_groups(skeleton, scheme)
    notes = ["Serve it in float16, as its config asks. In bfloat16 every scale would be rounded again."]
    if scheme.weight_bits == 4:
        notes.append("Leave VLLM_MARLIN_INPUT_DTYPE unset: its int8 path misreads negative scales like ours.")
    adapter = out / "adapter" if side_adapters(source, scheme) else None
    if adapter:
        notes.append(
            f"This is the base alone. Give vLLM --enable-lora --lora-modules trained={adapter.name}."
        )

    def write(model: Any, folder: Path) -> None:
        _write_compressed(source.tokenizer, scheme, model, folder)
        if adapter and source.adapter:
            (folder / adapter.name).mkdir()
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                shutil.copy(source.adapter / name, folder / adapter.name)

    return Writer(f"W{scheme.weight_bits}A16", notes, write, adapter=str(adapter) if adapter else None)


def _write_compressed(tokenizer: Tokenizer, scheme: Scheme, model: Any, folder: Path) -> None:
    from compressed_tensors.compressors import pack_to_int32  # slow to import

    # The head has its own number of bits, and transformers dequantizes every dense layer by one scheme.
    _round_head(model, scheme)
    for matrix in with_progress(body_of(model, scheme)):
        levels, scales = matrix.levels()
        module = model.get_submodule(matrix.name.removesuffix(".weight"))
        module.register_buffer("weight_packed", pack_to_int32(levels.flatten(1), matrix.bits))
        # The fp16 scales are widened, as transformers may multiply in the type that they are stored in.
        module.register_buffer("weight_scale", scales.flatten(1).float())
        module.register_buffer("weight_shape", torch.tensor(module.weight.shape))
        del module.weight
    save_folder(model, tokenizer, folder)
    # vLLM casts scales to the model's type, and would serve a float32 model in bfloat16.
    model.config.dtype, model.config.quantization_config = torch.float16, _description(scheme.weight_bits)
    model.config.save_pretrained(folder)
    widen_config(folder, model.config)


def _description(bits: int) -> dict[str, Any]:
    """Each vLLM pins its own compressed-tensors, which refuses newer keys, so none is optional here."""
    weights = {"type": "int", "num_bits": bits, "symmetric": True, "strategy": "group", "group_size": GROUP}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
