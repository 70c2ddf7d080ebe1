"""From settings to their defaults, a policy and its learner."""

from collections.abc import Mapping
from typing import Any

from posttrain.config import TrainingSettings
from posttrain.distributed import current_group
from posttrain.learner import Learner, Optimizer, Shards
from posttrain.model import Lora
from posttrain.policy import Policy
from posttrain.quant import Scheme, spread_masters
from posttrain.runs import trained_settings
from posttrain.training import memory


def shared_defaults(settings: TrainingSettings, model: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "lora_alpha": 2.0 * settings.lora_rank if settings.lora_rank else None,
        "split_images": trained_settings(model).get("split_images", False),
        # The budget decides the order in which gradients are added, so a resumed run keeps its own.
        "memory_gb": stored.get("memory_gb") or min(current_group().gather(memory.default_gb())),
    }


def lora_for(settings: TrainingSettings, seed: int) -> Lora | None:
    return Lora(settings.lora_rank, settings.lora_alpha or 0, seed) if settings.lora_rank else None


def learner_for(
    policy: Policy,
    scheme: Scheme,
    shards: Shards,
    settings: TrainingSettings,
    micro_batch_tokens: int,
    lr_factors: Mapping[str, float] | None = None,
) -> Learner:
    network = policy.network
    spread_masters(network.matrices, policy.scheme)
    optimizer = Optimizer(
        network.backend,
        network.parameters(),
        settings.max_grad_norm,
        settings.weight_decay,
        small_state=settings.optimizer_state == "bf16",
        muon=network.hidden_matrices() if settings.optimizer == "muon" else (),
        lr_factors=lr_factors or {},
        owners=shards.owners_of(network.parameters()),
    )
    learner = Learner(network, scheme, optimizer, micro_batch_tokens, shards, policy.scheme)
    learner.publish()
    return learner
