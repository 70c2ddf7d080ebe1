"""A `transformers` model running on our kernels."""

from posttrain.models.batch import Example, PackedBatch, split_by_budget
from posttrain.models.cache import KVCache
from posttrain.models.lora import Lora
from posttrain.models.network import Network
from posttrain.models.size import ModelSize
from posttrain.models.source import ModelSource
from posttrain.models.tape import Tape
from posttrain.models.template import Template, Transcript
from posttrain.models.tokens import Prompt, Tokens

__all__ = [
    "Example",
    "KVCache",
    "Lora",
    "ModelSize",
    "ModelSource",
    "Network",
    "PackedBatch",
    "Prompt",
    "Tape",
    "Template",
    "Tokens",
    "Transcript",
    "split_by_budget",
]
