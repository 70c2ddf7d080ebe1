"""A `transformers` model running on our kernels."""

from posttrain.model.activation_cache import ActivationCache
from posttrain.model.batch import PackedBatch, split_by_budget
from posttrain.model.kv_cache import KVCache
from posttrain.model.lora import Lora
from posttrain.model.network import Network
from posttrain.model.size import ModelSize
from posttrain.model.source import ModelSource
from posttrain.model.template import Template
from posttrain.model.tokenizer import Prompt, Tokenizer

__all__ = [
    "ActivationCache",
    "KVCache",
    "Lora",
    "ModelSize",
    "ModelSource",
    "Network",
    "PackedBatch",
    "Prompt",
    "Template",
    "Tokenizer",
    "split_by_budget",
]
