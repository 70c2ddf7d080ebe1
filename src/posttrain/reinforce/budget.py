"""Shares out a memory budget, from the model's config alone. The same budget always gives the same plan."""

import logging
from dataclasses import dataclass, replace

from posttrain.config import TaskSettings
from posttrain.distributed import current_group
from posttrain.kernels import backend, round_up
from posttrain.model import ModelSize
from posttrain.quant import FULL_PRECISION, SCHEMES, Scheme
from posttrain.train.settings import RLSettings
from posttrain.training import memory
from posttrain.training.memory import GB, free_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    cache_slots: int
    peak_bytes: float
    """From loading to saving, if every response runs to the length limit."""
    micro_batch_tokens: int = 0
    kept_rows: int = 0


def learner_scheme(settings: RLSettings) -> Scheme:
    scheme = SCHEMES[settings.quant] if settings.align == "exact" else FULL_PRECISION
    return scheme if settings.backward == "integer" else replace(scheme, integer_backward=False)


def for_sampling(size: ModelSize, settings: TaskSettings, longest_prompt: int) -> Plan:
    scheme = SCHEMES[settings.quant]
    sequence = round_up(longest_prompt) + round_up(settings.max_new_tokens)
    slot = size.cached_per_token * scheme.cache_dtype.itemsize
    sizes, loading = backend().sizes, memory.loaded_in_fp32(size)
    least = (
        memory.program(size)
        + 4 * size.parameters
        + memory.packed(size, scheme)
        + memory.sampling_pass(size, sizes.prefill_tokens + longest_prompt + sizes.sequences, sizes.sequences)
        + sequence * slot
    )
    budget = memory.require(
        max(least, loading),
        settings.memory_gb,
        "Use a lower-bit --quant, a lower --max-new-tokens, or a smaller model.",
    )
    more = int(min((sizes.sequences - 1) * sequence, (budget - least) / slot))
    return Plan(sequence + more, max(least + more * slot, loading) + memory.surplus())


def for_training(size: ModelSize, settings: RLSettings, longest_prompt: int) -> Plan:
    sampler, learner = SCHEMES[settings.quant], learner_scheme(settings)
    slot = size.cached_per_token * sampler.cache_dtype.itemsize
    kept_row = memory.kept_row(size, learner)
    prompt, response = round_up(longest_prompt), round_up(settings.max_new_tokens)
    group_rows = longest_prompt + settings.group_size * (settings.max_new_tokens - 1)
    prompts = -(-settings.prompts_per_step // current_group().size)
    step_rows = prompts * group_rows * (1 + (settings.redraws or 0))
    sequences = min(backend().sizes.sequences, prompts * settings.group_size)
    samples = settings.prompts_per_step * settings.group_size * (1 + (settings.redraws or 0))
    loading = memory.loading(size, settings, sampler)
    fixed = (
        memory.program(size)
        + _weights(size, settings)
        + memory.updating(size, settings)
        + memory.responses(samples, longest_prompt, settings.max_new_tokens)
        + (prompt + response) * slot
    )

    def rows_at_once(micro_batch: int) -> int:
        return max(min(micro_batch, step_rows), longest_prompt + settings.max_new_tokens)

    def own_activations(micro_batch: int) -> float:
        return memory.learner_activations(size, learner, rows_at_once(micro_batch), micro_batch)

    def least(micro_batch: int) -> float:
        learning = memory.learning_pass(size, learner, rows_at_once(micro_batch))
        sampling = _sampling_pass(size, settings, longest_prompt, prompts)
        # The kernels keep the head's backward operand for the next step, so it is there while sampling.
        return fixed + own_activations(micro_batch) + max(learning, sampling + 2 * size.head)

    choices = memory.micro_batches(settings.micro_batch_tokens)
    budget = memory.require(max(least(choices[-1]), loading), settings.memory_gb, _advice(settings))
    micro_batch = next(each for each in choices if least(each) <= budget)
    spare = budget - least(micro_batch)

    wanted_slots = (-(-sequences // settings.group_size) * prompt) + (sequences - 1) * response
    more_slots = int(min(wanted_slots, spare / slot))
    spare -= more_slots * slot

    kept_rows = 0
    if (
        settings.keep_activations
        and settings.updates_per_rollout == 1
        and learner.weight_bits == sampler.weight_bits
    ):
        kept_rows = int(min(step_rows, spare / kept_row))
        spare -= kept_rows * kept_row
        if kept_rows == step_rows:  # the learner then never writes a tape of its own
            spare += own_activations(micro_batch)
    peak = max(budget - spare, loading) + memory.surplus()
    if peak > free_bytes():
        logger.warning("This run may take %.1f GB, and only %.1f GB is free.", peak / GB, free_bytes() / GB)
    return Plan(prompt + response + more_slots, peak, micro_batch, kept_rows)


def _sampling_pass(size: ModelSize, settings: RLSettings, longest_prompt: int, prompts: int) -> float:
    sizes = backend().sizes
    if settings.eval_data:  # an evaluation may fill the sampler, however small a step is
        prompts = sizes.sequences
    sequences = min(sizes.sequences, prompts * settings.group_size)
    prefill = min(sizes.prefill_tokens + longest_prompt, prompts * longest_prompt)
    return memory.sampling_pass(size, prefill + sequences, sequences)


def _weights(size: ModelSize, settings: RLSettings) -> float:
    sampler, learner = SCHEMES[settings.quant], learner_scheme(settings)
    total = memory.trained_weights(size, settings, learner, current_group().size)
    total += memory.packed(size, sampler)
    total += memory.packed(size, learner) if learner.weight_bits != sampler.weight_bits else 0
    if settings.kl:  # the reference model is packed in the first update, when all the rest is there
        total += memory.frozen_weights(size) + memory.packed(size, learner) + memory.widened_head(size)
    return total


def _advice(settings: RLSettings) -> str:
    changes = {
        "--shard": memory.would_gain_by_sharding(settings),
        "--lora-rank 16": not settings.lora_rank,
        "--optimizer-state bf16": settings.optimizer_state != "bf16",
        "--kl 0": settings.kl,
        "--align exact": settings.align != "exact",
        "--quant w4a8": SCHEMES[settings.quant].weight_bits > 4,
        "a lower --micro-batch-tokens": settings.micro_batch_tokens,
        "a lower --max-new-tokens": True,
    }
    return f"Try {', '.join(change for change, helps in changes.items() if helps)}, or a smaller model."
