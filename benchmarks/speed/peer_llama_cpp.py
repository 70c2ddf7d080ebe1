"""llama.cpp's batched decoding, through the low-level API of llama-cpp-python.

It is charged for the prefill and for every step's logits, but not for sampling: we feed it arbitrary tokens.
"""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import llama_cpp as llama

from benchmarks.speed.workload import Batch, Record, Timing, Workload

# Attention settings act on every layer alike, so a model cut this short ranks them at a small cost.
TRIAL_LAYERS = 2


@dataclass(frozen=True)
class Attention:
    flash: bool
    unified_cache: bool
    cache_type: str


CANDIDATES = [Attention(*choice) for choice in product((True, False), (True, False), ("F16", "F32"))]


def prepare(workload: Workload, quant: str) -> None:
    full, trial = _gguf_paths(workload.model, quant)
    if full.exists() and trial.exists():
        return
    # Imported here to keep torch out of the measured process.
    from benchmarks.speed.gguf_file import write_files

    full.parent.mkdir(parents=True, exist_ok=True)
    write_files(workload.model, quant, {full: None, trial: TRIAL_LAYERS})


def decode(workload: Workload, batches: list[Batch], record: Record, quant: str) -> None:
    full, trial = _gguf_paths(workload.model, quant)
    with load(trial) as model:
        trials = {each: _time(model, workload, batches[0], each, logits=False) for each in CANDIDATES}
    best = min(trials, key=trials.__getitem__)
    details = {
        "attention": asdict(best),
        "trials": [asdict(attention) | {"seconds": seconds} for attention, seconds in trials.items()],
        "build": llama.llama_print_system_info().decode(),
    }
    with load(full) as model:
        for batch in batches:
            tokens = len(batch.prompts) * workload.samples * workload.new_tokens
            record(batch, Timing(_time(model, workload, batch, best, logits=True), tokens, details))


@contextmanager
def load(path: Path) -> Iterator[Any]:
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    params.n_gpu_layers = 0
    params.use_extra_bufts = True  # repack the weights for this processor's blocked kernels
    model = llama.llama_model_load_from_file(bytes(path), params)
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}")
    try:
        yield model
    finally:
        llama.llama_model_free(model)


class Decoder:
    """A context in which `samples` sequences continue each prompt, which is computed once."""

    def __init__(
        self, model: Any, prompts: list[list[int]], workload: Workload, attention: Attention
    ) -> None:
        self.prompts, self.samples = prompts, workload.samples
        self.sequences = len(prompts) * workload.samples
        prompt_tokens = sum(map(len, prompts))
        params = llama.llama_context_default_params()
        if attention.unified_cache:
            params.n_ctx = prompt_tokens + self.sequences * workload.new_tokens
        else:
            params.n_ctx = self.sequences * (max(map(len, prompts)) + workload.new_tokens)
        params.n_batch = max(prompt_tokens, self.sequences)
        params.n_seq_max = self.sequences
        params.n_threads = params.n_threads_batch = workload.threads
        params.kv_unified = attention.unified_cache
        params.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if attention.flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        params.type_k = params.type_v = getattr(llama, f"GGML_TYPE_{attention.cache_type}")
        context = llama.llama_init_from_model(model, params)
        if not context:
            raise RuntimeError(f"llama.cpp refused a context with {attention}")
        self.context = context
        self.memory: Any = llama.llama_get_memory(context)
        self.batch: Any = llama.llama_batch_init(params.n_batch, 0, 1)

    def warm_up(self) -> None:
        self._run([(0, 0, sequence, True) for sequence in range(self.sequences)])
        llama.llama_memory_clear(self.memory, True)

    def prefill(self, logits: bool) -> None:
        self._run(
            [
                (token, position, group * self.samples, logits and position == len(prompt) - 1)
                for group, prompt in enumerate(self.prompts)
                for position, token in enumerate(prompt)
            ]
        )
        for sequence in range(self.sequences):
            if place := sequence % self.samples:
                llama.llama_memory_seq_cp(self.memory, sequence - place, sequence, -1, -1)

    def advance(self, step: int, tokens: list[int], logits: bool) -> None:
        self._run(
            [
                (token, len(self.prompts[sequence // self.samples]) + step, sequence, logits)
                for sequence, token in enumerate(tokens)
            ]
        )

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)

    def _run(self, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama.llama_synchronize(self.context)


def _time(model: Any, workload: Workload, batch: Batch, attention: Attention, logits: bool) -> float:
    """Seconds for a batch, which is split evenly if it has more sequences than a context can hold."""
    waves = math.ceil(len(batch.prompts) / (llama.llama_max_parallel_sequences() // workload.samples))
    seconds = 0.0
    for wave in range(waves):
        prompts = [prompt.token_ids for prompt in batch.prompts[wave::waves]]
        with closing(Decoder(model, prompts, workload, attention)) as decoder:
            tokens = [sequence % 32 for sequence in range(decoder.sequences)]  # in any vocabulary
            decoder.warm_up()
            start = perf_counter()
            decoder.prefill(logits)
            for step in range(workload.new_tokens - 1):  # the prefill's logits give the first token
                decoder.advance(step, tokens, logits)
            seconds += perf_counter() - start
    return seconds


def _gguf_paths(model: str, quant: str) -> tuple[Path, Path]:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "posttrain", "benchmarks")
    local_weights = [(file.resolve(), file.stat().st_mtime_ns) for file in Path(model).glob("*.safetensors")]
    digest = hashlib.sha256(repr((model, sorted(local_weights))).encode()).hexdigest()[:12]
    stem = f"{Path(model).name}-{digest}-{quant}"
    return folder / f"{stem}.gguf", folder / f"{stem}-{TRIAL_LAYERS}-layers.gguf"
