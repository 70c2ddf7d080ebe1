"""Plans a job's memory from the model's config alone. The same budget always gives the same plan.

The `plan_` functions choose sizes that fit, and the functions after them estimate each part, in bytes.
"""

import logging
import math
from dataclasses import dataclass, replace

from posttrain.config import TaskSettings
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.distributed import current_group
from posttrain.kernels import GROUP, backend, memory, round_up
from posttrain.model import ModelSize, ModelSource
from posttrain.model.size import logit_rows
from posttrain.policy import Policy
from posttrain.quant import FULL_PRECISION, SCHEMES, Scheme, fastest_scheme
from posttrain.train.settings import OfflineSettings, RLSettings, TrainerSettings

logger = logging.getLogger(__name__)

GB = 1e9
PROGRAM = 0.7 * GB  # Python, torch, transformers and a little data
_IMPORTED_LATER = 0.1 * GB
_HEAP = 0.3 * GB  # freed activations, which the C allocator keeps for the next pass
_UNPAGED = 1.0 * GB  # the small matrices of a mapped file, which are not paged out
_RESPONSE_TOKEN = 200  # its id, log-probability and text, as Python objects


@dataclass(frozen=True)
class MemoryPlan:
    cache_slots: int
    """The tokens that the sampler's KV cache may hold."""
    peak_bytes: float
    """An upper bound from loading to saving, which holds even if every response runs to the length limit."""
    micro_batch_tokens: int = 0
    kept_rows: int = 0
    """The sampled tokens whose activations are kept for the learner."""
    gradient_checkpointing: bool = False
    learner_scheme: Scheme | None = None
    takes_turns: bool = False
    """Whether sampler and learner each free their cache for the other."""

    def apply_to(self, policy: Policy) -> None:
        policy.sampler.cache_slots, policy.sampler.frees_cache = self.cache_slots, self.takes_turns
        policy.micro_batch_tokens = self.micro_batch_tokens or policy.micro_batch_tokens
        policy.gradient_checkpointing = self.gradient_checkpointing
        policy.learner_scheme = self.learner_scheme or policy.scheme

    def __str__(self) -> str:
        processes = current_group().size
        return f"{self.peak_bytes / GB:.1f} GB" + (
            f" in each of {processes} processes" if processes > 1 else ""
        )


def plan_offline(
    size: ModelSize, settings: OfflineSettings, longest: int, samples: bool = False, others: float = 0
) -> MemoryPlan:
    """Fits a run first by smaller micro-batches, then by gradient checkpointing.

    `longest` is in tokens, and is a prompt if the trainer `samples`. `others` is the bytes of any teacher.
    """
    scheme, sizes = fastest_scheme(settings.quant), backend().sizes
    fixed = (
        program(size)
        + trained_weights(size, settings, scheme, current_group().size)
        + packed(size, scheme)
        + updating(size, settings)
        + (widened_head(size) if settings.lora_rank and scheme.on_masters else 0)
        + others
    )
    slot = size.cached_per_token * scheme.cache_dtype.itemsize
    sequence = round_up(longest) + round_up(settings.max_new_tokens) if settings.benchmark or samples else 0
    if sequence:
        fixed += sequence * slot + sampling_pass(size, sizes.prefill_tokens + longest, sizes.sequences)
    longest += settings.max_new_tokens if samples else 0

    def with_choices(micro_batch: int, checkpointing: bool) -> MemoryPlan:
        rows = max(min(micro_batch, settings.batch_size * longest), longest)
        kept = 0 if checkpointing else learner_activations(size, scheme, rows, micro_batch)
        # Held-out rows fill whole micro-batches, however small a step is.
        largest_pass = max(rows, micro_batch) if settings.has_held_out_rows else rows
        running = fixed + kept + learning_pass(size, scheme, largest_pass)
        return MemoryPlan(
            0,
            max(running, loading(size, settings, scheme)),
            micro_batch,
            gradient_checkpointing=checkpointing,
        )

    chosen = settings.gradient_checkpointing
    plans = [
        with_choices(micro_batch, checkpointing)
        for checkpointing in ((False, True) if chosen is None else (chosen,))
        for micro_batch in micro_batches(settings.micro_batch_tokens)
    ]
    lora = "".join(f"{change}, " for change, helps in _lora_advice(settings).items() if helps)
    shard = "--shard, " if would_gain_by_sharding(settings) else ""
    budget = require(
        plans[-1].peak_bytes,
        settings.memory_gb,
        f"Try {shard}{lora}a lower --max-tokens, or a smaller model.",
    )
    best = next(each for each in plans if each.peak_bytes <= budget)
    more = int(min((sizes.sequences - 1) * sequence, (budget - best.peak_bytes) / slot))
    return replace(best, peak_bytes=best.peak_bytes + more * slot + surplus(), cache_slots=sequence + more)


def _learner_scheme(settings: RLSettings) -> Scheme:
    scheme = SCHEMES[settings.quant] if settings.align == "exact" else FULL_PRECISION
    if settings.backward == "fp32":
        return replace(scheme, integer_backward=False)
    return replace(scheme, thinned=settings.backward == "sampled")


def plan_sampling(size: ModelSize, settings: TaskSettings, longest_prompt: int) -> MemoryPlan:
    scheme = SCHEMES[settings.quant]
    sequence = round_up(longest_prompt) + round_up(settings.max_new_tokens)
    slot = size.cached_per_token * scheme.cache_dtype.itemsize
    sizes, loaded = backend().sizes, program(size) + loading_packed(size, scheme)
    least = (
        program(size)
        + packed_only(size, scheme)
        + sampling_pass(size, sizes.prefill_tokens + longest_prompt + sizes.sequences, sizes.sequences)
        + sequence * slot
    )
    budget = require(
        max(least, loaded),
        settings.memory_gb,
        "Use a lower-bit --quant, a lower --max-new-tokens, or a smaller model.",
    )
    more = int(min((sizes.sequences - 1) * sequence, (budget - least) / slot))
    return MemoryPlan(sequence + more, max(least + more * slot, loaded) + surplus())


def load_for_sampling(source: ModelSource, settings: TaskSettings, longest_prompt: int) -> Policy:
    """Loads a policy that will only sample, once it is known to fit."""
    plan = plan_sampling(ModelSize.of(source.skeleton()), settings, longest_prompt)
    with progress.task(f"Loading {source.name}"):
        policy = Policy(source, settings.quant, frozen=True)
    plan.apply_to(policy)
    return policy


def plan_rl(size: ModelSize, settings: RLSettings, longest_prompt: int, others: float = 0) -> MemoryPlan:
    """Gives the budget first to the micro-batch, then to the KV cache, and last to kept activations.

    If a GPU cannot hold the first two at once, they take turns, and each may have all of it. If one
    response's activations do not fit, the learner keeps only each layer's input.
    """
    sampler, learner = SCHEMES[settings.quant], _learner_scheme(settings)
    slot = size.cached_per_token * sampler.cache_dtype.itemsize
    row = kept_row(size, learner)
    prompt, response = round_up(longest_prompt), round_up(settings.max_new_tokens)
    group_rows = longest_prompt + settings.group_size * (settings.max_new_tokens - 1)
    prompts = math.ceil(settings.prompts_per_step / current_group().size)
    step_rows = prompts * group_rows * (1 + (settings.redraws or 0))
    sequences = min(backend().sizes.sequences, prompts * settings.group_size)
    samples = settings.prompts_per_step * settings.group_size * (1 + (settings.redraws or 0))
    resident = program(size) + _weights(size, settings)
    loaded = loading(size, settings, sampler)
    if settings.kl:  # The reference model is packed while the policy is already in memory.
        passing = loading_packed(size, learner) - packed_only(size, learner)
        loaded = max(loaded, resident + others + passing)
    fixed = (
        resident
        + updating(size, settings)
        + responses(samples, longest_prompt, settings.max_new_tokens)
        + (prompt + response) * slot
        + others
    )

    def rows_at_once(micro_batch: int) -> int:
        return max(min(micro_batch, step_rows), longest_prompt + settings.max_new_tokens)

    def own_activations(micro_batch: int, checkpointing: bool) -> float:
        return (
            0 if checkpointing else learner_activations(size, learner, rows_at_once(micro_batch), micro_batch)
        )

    sampling = _sampling_pass(size, settings, longest_prompt, prompts)

    def least(micro_batch: int, checkpointing: bool) -> float:
        learning = learning_pass(size, learner, rows_at_once(micro_batch))
        return fixed + own_activations(micro_batch, checkpointing) + max(learning, sampling)

    choices = [
        (each, again) for again in (False, True) for each in micro_batches(settings.micro_batch_tokens)
    ]
    needed = max(least(*choices[-1]), loaded)
    budget = require(needed, settings.memory_gb, _advice(settings, needed == calibrating(size, settings)))
    micro_batch, checkpointing = next(each for each in choices if least(*each) <= budget)
    spare = budget - least(micro_batch, checkpointing)
    if checkpointing:
        logger.info("Memory is short, so the backward pass will compute each layer again.")

    wanted_slots = math.ceil(sequences / settings.group_size) * prompt + (sequences - 1) * response
    takes_turns = not on_cpu() and wanted_slots * slot > spare
    for_cache = budget - fixed - sampling if takes_turns else spare
    more_slots = int(min(wanted_slots, for_cache / slot))
    spare = min(spare, for_cache - more_slots * slot)
    _warn_of_few_sequences(
        1 + int(more_slots / (response + prompt / settings.group_size)), sequences, settings
    )

    kept_rows = 0
    if (
        settings.keep_activations
        and settings.updates_per_rollout == 1
        and learner.weight_bits == sampler.weight_bits
    ):
        kept_rows = int(min(step_rows, spare / row))
        spare -= kept_rows * row
        if (
            kept_rows == step_rows and not takes_turns
        ):  # The learner then never writes activations of its own.
            spare += own_activations(micro_batch, checkpointing)
    peak = max(budget - spare, loaded) + surplus()
    if peak > free_bytes():
        logger.warning("This run may take %.1f GB, and only %.1f GB is free.", peak / GB, free_bytes() / GB)
    slots = prompt + response + more_slots
    return MemoryPlan(slots, peak, micro_batch, kept_rows, checkpointing, learner, takes_turns)


def _warn_of_few_sequences(fitting: int, wanted: int, settings: RLSettings) -> None:
    if fitting < wanted / 4:
        logger.warning(
            "Memory holds only %d of %d responses at once if they run to --max-new-tokens, so sampling may "
            "be slow. %s",
            *(fitting, wanted, _advice(settings, calibration_needs_most=False)),
        )


def _sampling_pass(size: ModelSize, settings: RLSettings, longest_prompt: int, prompts: int) -> float:
    sizes = backend().sizes
    if settings.has_held_out_rows:  # an evaluation may fill the sampler, however small a step is
        prompts = sizes.sequences
    sequences = min(sizes.sequences, prompts * settings.group_size)
    prefill = min(sizes.prefill_tokens + longest_prompt, prompts * longest_prompt)
    return sampling_pass(size, prefill + sequences, sequences)


def _weights(size: ModelSize, settings: RLSettings) -> float:
    sampler, learner = SCHEMES[settings.quant], _learner_scheme(settings)
    total = trained_weights(size, settings, learner, current_group().size)
    total += packed(size, sampler)
    if learner.weight_bits != sampler.weight_bits:
        total += packed(size, learner)
    if settings.kl:
        total += packed_only(size, learner)
    return total


def _advice(settings: RLSettings, calibration_needs_most: bool) -> str:
    changes = {
        "--calibration-tokens 0": calibration_needs_most,
        "--shard": would_gain_by_sharding(settings),
        **_lora_advice(settings),
        "--optimizer-state bf16": settings.optimizer_state != "bf16",
        "--kl 0": settings.kl,
        "--align exact": settings.align != "exact",
        "--quant w4a8": SCHEMES[settings.quant].weight_bits > 4,
        "a lower --micro-batch-tokens": settings.micro_batch_tokens,
        "a lower --max-new-tokens": True,
    }
    return f"Try {', '.join(change for change, helps in changes.items() if helps)}, or a smaller model."


def _lora_advice(settings: TrainerSettings) -> dict[str, bool]:
    return {
        "--lora-rank 16": not settings.lora_rank,
        "--lora-base packed with LoRA at --quant w4a8": settings.lora_base != "packed",
    }


def free_bytes() -> int:
    return memory.free_bytes(backend().device)


def on_cpu() -> bool:
    return backend().device == memory.CPU


def program(size: ModelSize) -> float:
    return PROGRAM + min(_HEAP, size.parameters)


def surplus() -> float:
    """What the process holds beyond `PROGRAM` before any weight loads: a large data set, or a caller's own.

    It varies between launches, so it is added to an estimate and never decides a plan.
    """
    return max(0, memory.resident_bytes() + _IMPORTED_LATER - PROGRAM) if on_cpu() else 0


def micro_batches(chosen: int | None) -> list[int]:
    """The sizes to try, fastest first."""
    fastest = backend().sizes.micro_batch_tokens
    return [chosen] if chosen else [fastest >> halvings for halvings in range((fastest // 128).bit_length())]


def default_gb() -> float:
    return round(0.9 * free_bytes() / GB, 1)


def frozen_weights(size: ModelSize) -> float:
    """The matrices as they were saved, and the rest in fp32."""
    matrices = size.body + (0 if size.head_is_tied else size.head)
    return size.saved_bytes * matrices + 4 * (size.parameters - matrices) + _copied_from(size, matrices)


def packed_only(size: ModelSize, scheme: Scheme) -> float:
    """A frozen model's packed matrices, its embedding, and the rest of it in fp32."""
    return packed(size, scheme) + size.narrow_embedding_bytes * size.head + 4 * size.unpacked


def loading_packed(size: ModelSize, scheme: Scheme) -> float:
    """While such a model is packed, a part of its file is in memory too, and one matrix in fp32.

    The head is packed first, while the body takes no memory yet.
    """
    packed_body = packed(replace(size, head=0), scheme)
    widened = max(4 * size.head - packed_body, _merging(size))
    return packed_only(size, scheme) + _mapped(size) + widened + 2 * size.saved_bytes * size.rearranged


def teacher(size: ModelSize, scheme: Scheme, tokens: int) -> float:
    """Its weights, a pass of its own, and its logits beside the student's."""
    logits = 12 * logit_rows(size.vocabulary, backend()) * size.vocabulary
    rows = max(tokens, backend().sizes.micro_batch_tokens)
    return packed_only(size, scheme) + sampling_pass(size, rows, 0) + logits


def calibrating(size: ModelSize, settings: TrainerSettings) -> float:
    """The largest of its stages: writing the text, solving one layer, and saving the offsets."""
    if not settings.calibration_tokens:
        return 0
    inputs = size.largest_matrix / size.width
    one_layer = max(14 * inputs**2 + 16 * size.largest_matrix, 4 * inputs**2 + 72 * size.largest_matrix)
    hidden_states = 8 * settings.calibration_tokens * size.width
    solving = hidden_states + one_layer + size.narrow_embedding_bytes * size.head + _mapped(size)
    writer = SCHEMES[settings.quant if settings.lora_base == "packed" else "w8a16"]
    return program(size) + max(loading_packed(size, writer), solving, _offsets(size))


def _mapped(size: ModelSize) -> float:
    """The part of a model's file that is in memory while its matrices are read one by one."""
    return min(size.saved_bytes * size.parameters, size.saved_bytes * size.head + _UNPAGED)


def _offsets(size: ModelSize) -> float:
    return size.body * (1 + 2 / GROUP)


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


def loading(size: ModelSize, settings: TrainerSettings, scheme: Scheme) -> float:
    """The peak of loading a model to train, and of comparing it with `transformers`."""
    if settings.lora_base == "packed":
        peak = program(size) + loading_packed(size, scheme)
    elif settings.lora_rank or settings.shard:
        peak = (
            program(size)
            + frozen_weights(size)
            + packed(size, scheme)
            + max(widened_head(size), _merging(size))
        )
    else:
        peak = loaded_in_fp32(size)
    return max(peak, calibrating(size, settings))


def _merging(size: ModelSize) -> float:
    """Two frozen matrices with their adapters added, and one more on its way to fp32."""
    return 12 * size.largest_matrix


def updating(size: ModelSize, settings: TrainerSettings) -> float:
    """What an optimiser step, the packing that follows it, or saving takes for a moment."""
    if settings.lora_rank:
        return _merging(size) if settings.lora_base == "merged" else 0
    return max(24 * size.largest_matrix if settings.optimizer == "muon" else 0, 4 * size.rearranged)


def trained_weights(size: ModelSize, settings: TrainerSettings, scheme: Scheme, processes: int) -> float:
    """One process's masters, gradients and moments, and the frozen base under any adapters."""
    # Matrices are dealt out whole, so a share may be too large by one, and one more may be in transit.
    elsewhere = max(0, size.body * (1 - 1 / processes - 1 / size.layers)) if settings.shard else 0
    moments = settings.moment_bytes / processes
    masters_elsewhere = 0 if scheme.on_masters else elsewhere
    # A model may bring a calibration, so every 4-bit run allows for one.
    offsets = _offsets(size) if settings.quant.startswith("w4") else 0
    if settings.lora_rank:
        base = frozen_weights(size) - size.saved_bytes * masters_elsewhere + offsets
        if settings.lora_base == "packed":
            base = (
                packed_only(size, scheme)
                - packed(size, scheme)
                + 12 * size.adapters_per_rank * settings.lora_rank
            )
        return base + size.adapters_per_rank * settings.lora_rank * (4 + 4 + moments)
    return size.parameters * (4 + 4 + moments) - 4 * (elsewhere + masters_elsewhere) + offsets


def would_gain_by_sharding(settings: TrainerSettings) -> bool:
    return current_group().size > 1 and not settings.shard


def kept_row(size: ModelSize, scheme: Scheme) -> float:
    """A token's row of the activation cache. Sixteen-bit values have a scale for every 64."""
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
    """One layer's activations, each sequence's logits with the copies that top-p makes, and any states."""
    states = 4 * size.state * min(2 * sequences, size.sequences(backend()) + 1)
    return 10 * rows * size.kept_per_token / size.layers + 16 * sequences * size.vocabulary + states


def learning_pass(size: ModelSize, scheme: Scheme, rows: int) -> float:
    """Each layer's input, one layer's activations and their gradients, and a chunk of logits."""
    layer, chunk = size.kept_per_token / size.layers, logit_rows(size.vocabulary, backend())
    # The gradient passes through an unpacked copy of the head, which the CPU's integer kernels do without.
    head = 0 if scheme.on_masters else 4 if not scheme.integer_backward else 0 if on_cpu() else 2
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
