"""From settings to adapters and an optimiser."""

from collections.abc import Mapping

from posttrain.learner import Optimizer
from posttrain.models import Lora, Network
from posttrain.settings import TrainingSettings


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
