"""From settings to their defaults, adapters and an optimiser."""

from collections.abc import Mapping
from typing import Any

from posttrain.learner import Optimizer
from posttrain.models import Lora, Network
from posttrain.runs import trained_settings
from posttrain.settings import TrainingSettings
from posttrain.training import memory


def shared_defaults(settings: TrainingSettings, model: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` is the settings of the run that is being resumed, if any."""
    return {
        "lora_alpha": 2.0 * settings.lora_rank if settings.lora_rank else None,
        "split_images": trained_settings(model).get("split_images", False),
        # The budget decides the order in which gradients are added, so a resumed run keeps its own.
        "memory_gb": stored.get("memory_gb") or memory.default_gb(),
    }


def lora_for(settings: TrainingSettings, seed: int) -> Lora | None:
    return Lora(settings.lora_rank, settings.lora_alpha or 0, seed) if settings.lora_rank else None


def optimizer_for(
    network: Network, settings: TrainingSettings, lr_factors: Mapping[str, float] | None = None
) -> Optimizer:
    return Optimizer(
        network.backend,
        network.parameters(),
        settings.max_grad_norm,
        settings.weight_decay,
        small_state=settings.optimizer_state == "bf16",
        muon=network.hidden_matrices() if settings.optimizer == "muon" else (),
        lr_factors=lr_factors or {},
    )
