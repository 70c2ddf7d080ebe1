"""Fits a run into its memory: first by smaller micro-batches, then by gradient checkpointing."""

from dataclasses import dataclass, replace

from posttrain.distributed import current_group
from posttrain.kernels import backend, round_up
from posttrain.model import ModelSize
from posttrain.quant import fastest_scheme
from posttrain.train.settings import SFTSettings
from posttrain.training import memory


@dataclass(frozen=True)
class Plan:
    micro_batch_tokens: int
    gradient_checkpointing: bool
    peak_bytes: float
    """From loading to saving, with little data."""
    cache_slots: int = 0
    """For answering benchmarks."""
    surplus_bytes: float = 0

    @property
    def expected_bytes(self) -> float:
        return self.peak_bytes + self.surplus_bytes


def plan(size: ModelSize, settings: SFTSettings, longest: int, longest_evaluated: int = 0) -> Plan:
    """The lengths are in tokens: of a training row, and of a held-out row or a benchmark's prompt."""
    evaluated = longest_evaluated or longest
    scheme, sizes = fastest_scheme(settings.quant), backend().sizes
    fixed = (
        memory.program(size)
        + memory.trained_weights(size, settings, scheme, current_group().size)
        + memory.packed(size, scheme)
        + memory.updating(size, settings)
        + (memory.widened_head(size) if settings.lora_rank and scheme.on_masters else 0)
    )
    slot = size.cached_per_token * scheme.cache_dtype.itemsize
    sequence = round_up(evaluated) + round_up(settings.max_new_tokens) if settings.benchmark else 0
    if settings.benchmark:
        fixed += sequence * slot + memory.sampling_pass(
            size, sizes.prefill_tokens + evaluated, sizes.sequences
        )

    def with_choices(micro_batch: int, checkpointing: bool) -> Plan:
        rows = max(min(micro_batch, settings.batch_size * longest), longest)
        tape = 0 if checkpointing else memory.learner_activations(size, scheme, rows, micro_batch)
        # Held-out rows fill whole micro-batches, however small a step is.
        largest_pass = max(rows, micro_batch, evaluated) if settings.eval_data else rows
        running = fixed + tape + memory.learning_pass(size, scheme, largest_pass)
        return Plan(micro_batch, checkpointing, max(running, memory.loading(size, settings, scheme)))

    chosen = settings.gradient_checkpointing
    plans = [
        with_choices(micro_batch, checkpointing)
        for checkpointing in ((False, True) if chosen is None else (chosen,))
        for micro_batch in memory.micro_batches(settings.micro_batch_tokens)
    ]
    lora = "" if settings.lora_rank else "--lora-rank 16, "
    shard = "--shard, " if memory.would_gain_by_sharding(settings) else ""
    budget = memory.require(
        plans[-1].peak_bytes,
        settings.memory_gb,
        f"Try {shard}{lora}a lower --max-tokens, or a smaller model.",
    )
    best = next(each for each in plans if each.peak_bytes <= budget)
    more = int(min((sizes.sequences - 1) * sequence, (budget - best.peak_bytes) / slot))
    return replace(
        best,
        peak_bytes=best.peak_bytes + more * slot,
        cache_slots=sequence + more,
        surplus_bytes=memory.surplus(),
    )
