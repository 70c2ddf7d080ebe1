"""What a job will take of the memory, from the model's config alone, and what there is."""

from posttrain import kernels
from posttrain.core.errors import UserError
from posttrain.kernels import memory
from posttrain.models import ModelSize
from posttrain.models.size import logit_rows
from posttrain.parallel import current_team
from posttrain.quant import Scheme
from posttrain.settings import TrainingSettings

GB = 1e9
PROGRAM = 0.7 * GB  # Python, torch, transformers and the data


def free_bytes() -> int:
    return memory.free_bytes(kernels.backend().device)


def micro_batches(chosen: int | None) -> list[int]:
    """The sizes to try, fastest first."""
    fastest = kernels.backend().sizes.micro_batch_tokens
    return [chosen] if chosen else [fastest >> halvings for halvings in range((fastest // 128).bit_length())]


def default_gb() -> float:
    return round(0.9 * free_bytes() / GB, 1)


def frozen_weights(size: ModelSize) -> float:
    return size.body * size.saved_bytes + 4 * (size.parameters - size.body)


def trained_weights(size: ModelSize, settings: TrainingSettings, scheme: Scheme, processes: int) -> float:
    """One process's masters, gradients and moments, and the frozen base under any adapters."""
    # Matrices are dealt out whole, so a share may be too large by one, and one more may be in transit.
    elsewhere = max(0, size.body * (1 - 1 / processes - 1 / size.layers)) if settings.shard else 0
    moments = (4 if settings.optimizer_state == "bf16" else 8) / processes
    masters_elsewhere = 0 if scheme.on_masters else elsewhere
    if settings.lora_rank:
        base = frozen_weights(size) - size.saved_bytes * masters_elsewhere
        return base + size.adapters_per_rank * settings.lora_rank * (4 + 4 + moments)
    return size.parameters * (4 + 4 + moments) - 4 * (elsewhere + masters_elsewhere)


def would_gain_by_sharding(settings: TrainingSettings) -> bool:
    return current_team().size > 1 and not settings.shard


def kept_row(size: ModelSize, scheme: Scheme) -> float:
    """A token's row of the tape."""
    return size.kept_per_token * (2.0625 if scheme.integer_backward else 4)


def packed(size: ModelSize, scheme: Scheme) -> float:
    if scheme.on_masters:
        return 0
    return (size.body * (scheme.weight_bits + 0.5) + size.head * (scheme.head_bits + 0.5)) / 8


def one_pass(size: ModelSize, rows: int) -> float:
    """One layer's activations and their gradients, a chunk of logits, and the head's backward operands."""
    layer = size.kept_per_token / size.layers
    return (
        20 * rows * layer
        + 12 * min(rows, logit_rows(size.vocabulary, kernels.backend())) * size.vocabulary
        + 2 * size.head
    )


def require(needed: float, memory_gb: float | None, advice: str) -> float:
    """The budget in bytes, if what is `needed` fits in it."""
    budget = (memory_gb or default_gb()) * GB
    if needed > min(budget, free_bytes()):
        limit = f"{free_bytes() / GB:.1f} GB is free"
        limit += f", of which --memory-gb allows {budget / GB:.1f}" if needed > budget else ""
        raise UserError(f"This needs about {needed / GB:.1f} GB of memory, and {limit}. {advice}")
    return budget


def described(peak_bytes: float) -> str:
    processes = current_team().size
    return f"{peak_bytes / GB:.1f} GB" + (f" in each of {processes} processes" if processes > 1 else "")
