"""A tiny random image encoder and a tiny SmolVLM, and what plain `transformers` computes with them."""

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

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
