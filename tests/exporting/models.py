"""What an export must hold: the values that the kernels multiply by."""

import torch

WHOLE_GROUPS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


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
