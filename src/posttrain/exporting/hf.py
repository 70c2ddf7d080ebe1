"""A folder for plain `transformers`."""

from pathlib import Path
from typing import Any

import torch

from posttrain.exporting.matrices import body_of, head_of, with_progress
from posttrain.models import Tokens
from posttrain.models.saving import save_folder
from posttrain.quant import Scheme


def write_hf(model: Any, tokens: Tokens, scheme: Scheme, folder: Path) -> None:
    """Takes over `model`. A low-bit scheme's weights are written as the fp32 values that they stand for."""
    if scheme.weight_bits != 32:
        round_head(model, scheme)
        for matrix in with_progress(body_of(model, scheme)):
            matrix.round_in_place()
    save_folder(model, tokens, folder)


def round_head(model: Any, scheme: Scheme) -> None:
    """The policy rounds its head but looks tokens up unrounded, so a tied pair has to be parted."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head_of(model, scheme).round_in_place()
