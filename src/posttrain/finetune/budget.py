"""Fits a run into its memory: first by smaller micro-batches, then by gradient checkpointing."""

from dataclasses import dataclass

from posttrain.models import ModelSize
from posttrain.parallel import current_team
from posttrain.quant import fastest_scheme
from posttrain.settings import SFTSettings
from posttrain.training import memory


@dataclass(frozen=True)
class Plan:
    micro_batch_tokens: int
    gradient_checkpointing: bool
    peak_bytes: float


def plan(size: ModelSize, settings: SFTSettings, longest: int) -> Plan:
    scheme = fastest_scheme(settings.quant)
    weights = memory.trained_weights(size, settings, scheme, current_team().size)
    fixed = memory.PROGRAM + weights + memory.packed(size, scheme)

    def with_choices(micro_batch: int, checkpointing: bool) -> Plan:
        rows = max(min(micro_batch, settings.batch_size * longest), longest)
        row = 4 * size.layers * size.width + (0 if checkpointing else memory.kept_row(size, scheme))
        return Plan(micro_batch, checkpointing, fixed + memory.one_pass(size, rows) + rows * row)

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
    return next(each for each in plans if each.peak_bytes <= budget)
