"""Tells what a module computes, by its shape and by trying it, so that new families need no table."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from posttrain.kernels import Activation, Norm
from posttrain.quant import Weight

_ACTIVATION_CLASSES: Any = tuple(each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values())


class NormKind(NamedTuple):
    norm: Norm
    offset: float
    """Added to the weight. Gemma stores its own as a difference from 1."""


def decoder_of(model: Any) -> Any:
    """The language model's layers: without the head, and without a vision tower or projector."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def name_of(model: Any, part: Any) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def weights_of(module: Any) -> dict[str, Weight]:
    """The matrices that a module multiplies by, by parameter name."""
    if type(module) in (nn.Linear, Conv1D):
        return {"weight": Weight(module.weight, module.bias, transposed=isinstance(module, Conv1D))}
    if is_experts(module):
        return {"gate_up_proj": Weight(module.gate_up_proj), "down_proj": Weight(module.down_proj)}
    return {"weight": Weight(module.weight)} if is_router(module) else {}


def is_experts(module: Any) -> bool:
    shapes = {name: parameter.dim() for name, parameter in module.named_parameters(recurse=False)}
    return (
        shapes == {"gate_up_proj": 3, "down_proj": 3}
        and activation_of(getattr(module, "act_fn", None)) is not None
    )


def is_router(module: nn.Module) -> bool:
    names = [name for name, _ in module.named_parameters()]
    return type(module).__name__.endswith("TopKRouter") and names == ["weight"] and hasattr(module, "top_k")


def activation_of(module: object) -> Activation | None:
    if not isinstance(module, _ACTIVATION_CLASSES) or list(module.parameters()):
        return None
    probe = torch.linspace(-6, 6, 49)
    known: dict[Activation, torch.Tensor] = {
        "silu": functional.silu(probe),
        "gelu_tanh": functional.gelu(probe, approximate="tanh"),
    }
    result = type(module).forward(module, probe.clone())  # the instance's own may be swapped already
    return next((kind for kind, values in known.items() if torch.allclose(result, values, atol=1e-5)), None)


def norm_of(module: Any) -> NormKind | None:
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not type(module).__name__.endswith("Norm") or weight is None or weight.dim() != 1 or epsilon is None:
        return None
    probe = torch.linspace(-1, 3, len(weight), device=weight.device)[None]
    with torch.no_grad():
        result = module(probe)
        for centred, function in ((False, functional.rms_norm), (True, functional.layer_norm)):
            for offset in (0.0, 1.0):
                expected = function(probe, weight.shape, weight + offset, eps=epsilon)
                if getattr(module, "bias", None) is not None:
                    expected += module.bias
                if torch.allclose(result, expected, rtol=1e-4, atol=1e-4):
                    return NormKind(Norm(epsilon, centred), offset)
    return None
