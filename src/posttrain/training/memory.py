"""What a job will take of the memory, from the model's config alone, and what there is."""

from posttrain import kernels
from posttrain.config import TrainingSettings
from posttrain.core.errors import UserError
from posttrain.distributed import current_group
from posttrain.kernels import memory
from posttrain.model import ModelSize
from posttrain.model.size import logit_rows
from posttrain.quant import Scheme

GB = 1e9
PROGRAM = 0.7 * GB  # Python, torch, transformers and a little data
_IMPORTED_LATER = 0.1 * GB
_HEAP = 0.3 * GB  # freed activations, which the C allocator keeps for the next pass
_RESPONSE_TOKEN = 200  # its id, log-probability and text, as Python objects


def free_bytes() -> int:
    return memory.free_bytes(kernels.backend().device)


def on_cpu() -> bool:
    return kernels.backend().device == memory.CPU


def program(size: ModelSize) -> float:
    return PROGRAM + min(_HEAP, size.parameters)


def surplus() -> float:
    """What the process holds beyond `PROGRAM` before any weight loads: a large data set, or a caller's own.

    It varies between launches, so it is added to an estimate and never decides a plan.
    """
    return max(0, memory.resident_bytes() + _IMPORTED_LATER - PROGRAM) if on_cpu() else 0


def micro_batches(chosen: int | None) -> list[int]:
    """The sizes to try, fastest first."""
    fastest = kernels.backend().sizes.micro_batch_tokens
    return [chosen] if chosen else [fastest >> halvings for halvings in range((fastest // 128).bit_length())]


def default_gb() -> float:
    return round(0.9 * free_bytes() / GB, 1)


def frozen_weights(size: ModelSize) -> float:
    """The matrices as they were saved, and the rest in fp32."""
    matrices = size.body + (0 if size.head_is_tied else size.head)
    return size.saved_bytes * matrices + 4 * (size.parameters - matrices) + _copied_from(size, matrices)


def _copied_from(size: ModelSize, unconverted: int) -> float:
    """The mapped file's pages behind weights that were copied. They stay for as long as the file is open."""
    copied = size.rearranged + (0 if size.saved_bytes == 4 else size.parameters - unconverted)
    return size.saved_bytes * min(copied, size.parameters) if on_cpu() else 0


def loaded_in_fp32(size: ModelSize) -> float:
    """The peak of loading every weight as a master. Experts are converted first, and stacked afterwards."""
    return program(size) + 4 * (size.parameters + size.rearranged) + _copied_from(size, 0)


def widened_head(size: ModelSize) -> float:
    """A frozen head is copied to fp32 to be packed, checked or multiplied by."""
    return 0 if size.head_is_tied or size.saved_bytes == 4 else 4 * size.head


def loading(size: ModelSize, settings: TrainingSettings, scheme: Scheme) -> float:
    """The peak of loading a model to train, and of comparing it with `transformers`."""
    if not (settings.lora_rank or settings.shard):
        return loaded_in_fp32(size)
    copies = packed(size, scheme) + max(widened_head(size), _merging(size))
    return program(size) + frozen_weights(size) + copies


def _merging(size: ModelSize) -> float:
    """Two frozen matrices with their adapters added, and one more on its way to fp32."""
    return 12 * size.largest_matrix


def updating(size: ModelSize, settings: TrainingSettings) -> float:
    """What an optimiser step, the packing that follows it, or saving takes for a moment."""
    if settings.lora_rank:
        return _merging(size)
    return max(24 * size.largest_matrix if settings.optimizer == "muon" else 0, 4 * size.rearranged)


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
    return current_group().size > 1 and not settings.shard


def kept_row(size: ModelSize, scheme: Scheme) -> float:
    """A token's row of the tape."""
    return size.kept_per_token * (2.0625 if scheme.integer_backward else 4)


def learner_activations(size: ModelSize, scheme: Scheme, rows: int, micro_batch: int) -> float:
    """It has room for a whole micro-batch, but on the CPU only the `rows` that are written take memory."""
    return (rows if on_cpu() else max(rows, micro_batch)) * kept_row(size, scheme)


def responses(count: int, prompt: int, new_tokens: int) -> float:
    """A step's samples, which stay in the host's memory."""
    return count * (8 * prompt + _RESPONSE_TOKEN * new_tokens) if on_cpu() else 0


def packed(size: ModelSize, scheme: Scheme) -> float:
    if scheme.on_masters:
        return 0
    return (size.body * (scheme.weight_bits + 0.5) + size.head * (scheme.head_bits + 0.5)) / 8


def sampling_pass(size: ModelSize, rows: int, sequences: int) -> float:
    """One layer's activations, and each sequence's logits with the copies that top-p makes of them."""
    return 10 * rows * size.kept_per_token / size.layers + 16 * sequences * size.vocabulary


def learning_pass(size: ModelSize, scheme: Scheme, rows: int) -> float:
    """Each layer's input, one layer's activations and their gradients, and a chunk of logits."""
    layer, chunk = size.kept_per_token / size.layers, logit_rows(size.vocabulary, kernels.backend())
    # The gradient passes through the head as 16-bit integers, or else through an unpacked copy.
    head = 0 if scheme.on_masters else 2 if scheme.integer_backward else 4
    return (
        rows * (4 * size.layers * size.width + 20 * layer)
        + 14 * min(rows, chunk) * size.vocabulary
        + head * size.head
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
    processes = current_group().size
    return f"{peak_bytes / GB:.1f} GB" + (f" in each of {processes} processes" if processes > 1 else "")
