"""A tiny random image encoder and a tiny SmolVLM, and what plain `transformers` computes with them."""

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Qwen2VLImageProcessorPil,
)

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<turn>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
_TOWER = {
    "hidden_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def save_tower(folder):
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model("dinov2", **_TOWER)).save_pretrained(folder)
    crop = {"height": 32, "width": 32}
    transformers.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=crop).save_pretrained(folder)
    return str(folder)


def save_vlm(folder, text_model):
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    tokenizer = AutoTokenizer.from_pretrained(text_model, pad_token="<end>")
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    config = transformers.Idefics3Config(
        text_config=AutoConfig.from_pretrained(
            text_model, vocab_size=len(tokenizer), tie_word_embeddings=False
        ),
        vision_config=_TOWER | {"intermediate_size": 32, "initializer_range": 0.15},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def plain(folder):
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


def asked(processor, question, images, answer=""):
    """The inputs for a question, followed by the text of its answer."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=[prompt + answer], images=[images] if images else None, return_tensors="pt")


def save_grid_model(folder, family, **changes):
    """A model of Qwen's kind, whose images take a token for each square of 8 pixels."""
    is_hybrid = family == "qwen3_5"
    shape = {"vocab_size": 300, "hidden_size": 64, "head_dim": 16} | changes
    text = AutoConfig.from_pretrained(
        tiny.save(folder, "qwen3_5_text" if is_hybrid else "qwen3", **shape)
    ).to_dict()
    rotary = {"rope_theta": 50.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text |= {"rope_parameters": {"rope_type": "default", **rotary}}
    del text["model_type"]
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
    tower |= {
        "out_hidden_size": 64,
        "window_size": 16,
        "deepstack_visual_indexes": [0],
        "initializer_range": 0.2,
    }
    tower |= {"embed_dim": 16, "hidden_size": 64} if family == "qwen2_vl" else {}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<pad>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {% for part in ([{'text': m.content}] if m.content is string "
        "else m.content) %}{{ part.text if 'text' in part else '[<pad>]' }}{% endfor %}<turn>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, image_token_id=tiny.TURN + 1)
    for each in (
        AutoModelForImageTextToText.from_config(config),
        tokenizer,
        Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600}),
    ):
        each.save_pretrained(folder)
    return folder
