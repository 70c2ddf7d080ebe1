"""What an export must hold: the values that the kernels multiply by."""

import torch

from tests import tiny

WHOLE_GROUPS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
DENSE_GRANITE_4 = {
    **tiny.FAMILIES["granite"],
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 8,
}
QWEN35 = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 448}
_PARAMETERS = {
    "city": {"type": "string", "description": 'Such as "Zürich" or <none> & so on.'},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "From today."},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Gives the {name} in a city.",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["city", "unit"]},
        },
    }
    for name in ("weather", "temperature")
]
_CALLS = [
    {
        "type": "function",
        "function": {"name": name, "arguments": {"city": "Oslo", "days": [0, 1], "unit": "C"}},
    }
    for name in ("weather", "temperature")
]
TOOL_CHAT = [
    {"role": "user", "content": "What is the weather in Oslo?"},
    {"role": "assistant", "content": "", "tool_calls": _CALLS},
    {"role": "tool", "content": "Rain"},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "Once more.", "tool_calls": _CALLS[:1]},
    {"role": "tool", "content": "Snow"},
]


def packed_values(policy):
    """By parameter name, as [experts, outputs, inputs]."""
    network, values = policy.network, {}
    names = {id(weight): name for name, weight in network.weights.items()}
    for matrix in network.matrices:
        matrix.refresh(policy.scheme)
        packed = matrix.packed(policy.scheme)
        whole = torch.stack([network.backend.unpack(packed, expert) for expert in range(matrix.experts)])
        for weight, part in zip(matrix.weights, whole.split(matrix.widths, dim=1), strict=True):
            values[names[id(weight)]] = part.mT if weight.transposed else part
    return values


def assert_holds(model, policy):
    """Every parameter of a `transformers` model is the packed one, or else the master."""
    expected = dict(policy.network.model.named_parameters()) | packed_values(policy)
    actual = {name: each for name, each in model.named_parameters() if ".weight_" not in name}  # no scales
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        assert torch.equal(values, expected[name].reshape(values.shape)), name
