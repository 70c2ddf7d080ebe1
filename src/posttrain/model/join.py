"""Builds a vision-language model from an image encoder and a language model.

It is saved as Aya Vision, the LLaVA-like class of `transformers` whose projector pools neighbouring patches.
"""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AyaVisionConfig,
    AyaVisionForConditionalGeneration,
    GenerationConfig,
    LlavaProcessor,
)
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from posttrain.core.errors import UserError
from posttrain.data.messages import IMAGE_MARK
from posttrain.model.source import ModelSource, explaining_load, require_model_folder
from posttrain.model.template import FLATTEN_PARTS, plain_template
from posttrain.model.tokenizer import Tokenizer

_FLAG = "--vision-tower"


def join(text: ModelSource, tower_name: str, image_tokens: int | None, seed: int, folder: Path) -> None:
    """Write the joined model to `folder`. Only its projector is new, and that is drawn from `seed`."""
    if text.is_multimodal:
        raise UserError(f"--model {text.name} has a vision tower already. Leave out {_FLAG}.")
    tower, image_processor = _load_tower(tower_name)
    side, class_tokens = _grid(tower, image_processor, tower_name)
    sides = [each for each in range(side, 0, -1) if side % each == 0]
    pooled = math.isqrt(image_tokens or side**2)
    if pooled not in sides or pooled**2 != (image_tokens or side**2):
        raise UserError(
            f"With {tower_name}, --image-tokens is one of {', '.join(str(n * n) for n in sides)}."
        )

    factor, strategy = side // pooled, "default" if class_tokens else "full"
    pixels = tower.config.patch_size * factor
    processor = _processor(text.tokenizer, image_processor, pixels, strategy, class_tokens)
    language = _with_room_for(len(processor.tokenizer), text.load())
    text_config = language.config
    if not getattr(text_config, "logit_scale", None):
        text_config.logit_scale = 1 / getattr(text_config, "logits_scaling", 1.0)
    if not hasattr(language.base_model, "embed_tokens"):  # Aya Vision can tie its head to no other name
        head, text_config.tie_word_embeddings = language.get_output_embeddings(), False
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    config = AyaVisionConfig(
        vision_config=tower.config,
        text_config=text_config,
        vision_feature_select_strategy=strategy,
        downsample_factor=factor,
        image_token_index=processor.image_token_id,
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    config.alignment_intermediate_size = 2 * text_config.hidden_size
    with torch.device("meta"):
        model: Any = AyaVisionForConditionalGeneration(config)
    with torch.random.fork_rng(), explaining_load(_FLAG, tower_name):
        torch.manual_seed(seed)
        model.model.multi_modal_projector = type(model.model.multi_modal_projector)(config)
        model.model.vision_tower, model.model.language_model = tower, language.base_model
        model.lm_head = language.get_output_embeddings()
        model.generation_config = GenerationConfig(eos_token_id=sorted(text.tokenizer.stop_ids) or None)
        model.should_save_on_this_rank = lambda _: True  # each process of a launch has a folder of its own
        model.save_pretrained(folder)
        processor.save_pretrained(folder)


def _load_tower(name: str) -> tuple[Any, Any]:
    with explaining_load(_FLAG, name):
        require_model_folder(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # CLIP and SigLIP come with a text encoder
        if not isinstance(getattr(config, "patch_size", None), int):
            raise UserError(f"{_FLAG} {name} is a {config.model_type} model, not a vision transformer.")
        tower = AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        image_processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if getattr(image_processor, "do_center_crop", False):  # a crop would hide what a question may be about
        image_processor.size, image_processor.do_center_crop = image_processor.crop_size, False
    return tower, image_processor


@torch.no_grad()
def _grid(tower: Any, image_processor: Any, name: str) -> tuple[int, int]:
    """Returns the number of patches along an image's side, and the number of class tokens before them."""
    height, width = image_processor.size.get("height"), image_processor.size.get("width")
    if height and height == width:
        side = height // tower.config.patch_size
        class_tokens = tower(torch.zeros(1, 3, height, width)).last_hidden_state.shape[1] - side**2
        if class_tokens in (0, 1):
            return side, class_tokens
    raise UserError(f"{_FLAG} {name} must give a square grid of patches, after at most one class token.")


def _processor(
    tokenizer: Tokenizer, image_processor: Any, pixels: int, strategy: str, class_tokens: int
) -> Any:
    hf = tokenizer.hf
    if tokenizer.has_chat_template:
        template = FLATTEN_PARTS + hf.get_chat_template()
    else:
        # A model parks its spare attention on the first token, and breaks if that is an image's, which moves.
        template = plain_template(tokenizer, starts=True)
    hf.add_tokens([IMAGE_MARK], special_tokens=True)
    hf.chat_template = template
    return LlavaProcessor(image_processor, hf, pixels, strategy, template, IMAGE_MARK, class_tokens)


@torch.no_grad()
def _with_room_for(vocabulary: int, model: Any) -> Any:
    """Grows the embeddings. A new row is the mean of the others, so its token is never the likeliest."""
    known = model.config.vocab_size
    if vocabulary > known:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[known:] = table[:known].mean(0)
    return model
