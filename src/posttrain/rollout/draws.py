"""Turns logits into each sequence's next token, and decides when the sequence ends."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.kernels import Backend
from posttrain.models import Tokens, support
from posttrain.rollout.records import Rollout, Sampling
from posttrain.rollout.scheduler import Group, Sequence


@dataclass
class _Record:
    random: np.random.Generator
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    supports: list[bytes] = field(default_factory=list)


class Draws:
    def __init__(
        self, backend: Backend, tokens: Tokens, sampling: Sampling, prompts: list[list[int]]
    ) -> None:
        self._backend, self._tokens, self._sampling = backend, tokens, sampling
        # A stop string spans at most one token a byte; one more keeps a leading space from being stripped.
        self._stop_window = 1 + max((len(text.encode()) for text in sampling.stop), default=0)
        self._records: dict[Sequence, _Record] = {}
        self.groups = [Group(prompt) for prompt in prompts]
        seen: Counter[bytes] = Counter()
        for group in self.groups:
            # Keyed by the prompt's content, not its place, so that no other prompt can change a sample.
            digest = hashlib.sha256(np.array(group.prompt_ids, dtype="<i8").tobytes()).digest()[:16]
            for _ in range(sampling.n):
                key = [int.from_bytes(digest), seen[digest], *sampling.seed]
                group.sequences.append(Sequence(group))
                self._records[group.sequences[-1]] = _Record(np.random.Generator(np.random.PCG64(key)))
                seen[digest] += 1

    def extend(self, sequences: list[Sequence], logits: Tensor) -> None:
        sampling, records = self._sampling, [self._records[sequence] for sequence in sequences]
        temperature = sampling.temperature or 1.0
        if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
            allowed = support.allowed(self._backend, logits, temperature, sampling.top_k, sampling.top_p)
            logits = logits.masked_fill(~allowed, -torch.inf)
            for record, row in zip(records, allowed.cpu(), strict=True):
                record.supports.append(support.encode(row))
        uniforms = [record.random.random() if sampling.temperature else -1 for record in records]
        tokens, logprobs, entropies = self._backend.draw(
            logits,
            torch.full((len(records),), temperature, dtype=torch.float32, device=logits.device),
            torch.tensor(uniforms, dtype=torch.float64).to(logits.device, non_blocking=True),
        )
        if not (logprobs := logprobs.cpu()).isfinite().all():
            raise UserError(
                "The model's logits are not finite. Its weights are damaged, or training diverged: "
                "if so, start again with a lower --lr."
            )
        drawn = zip(sequences, records, tokens.tolist(), logprobs.tolist(), entropies.tolist(), strict=True)
        for sequence, record, token, logprob, entropy in drawn:
            sequence.token_ids.append(token)
            record.logprobs.append(logprob)
            record.entropy += entropy
            if token in sampling.stop_ids or self._ends_in_stop_string(sequence.token_ids):
                sequence.finish_reason = "stop"
            elif len(sequence.token_ids) == sampling.max_new_tokens:
                sequence.finish_reason = "length"

    def rollout(self, sequence: Sequence) -> Rollout:
        assert sequence.finish_reason
        record, ids = self._records[sequence], sequence.token_ids
        text = self._tokens.decode(ids[:-1] if ids[-1] in self._sampling.stop_ids else ids)
        for stop in self._sampling.stop:
            text = text.partition(stop)[0]
        return Rollout(
            prompt_ids=list(sequence.group.prompt_ids),
            token_ids=ids,
            logprobs=record.logprobs,
            text=text,
            finish_reason=sequence.finish_reason,
            temperature=self._sampling.temperature,
            entropy=record.entropy / len(ids),
            supports=record.supports or None,
        )

    def _ends_in_stop_string(self, ids: list[int]) -> bool:
        if not self._sampling.stop:
            return False
        tail = self._tokens.decode(ids[-self._stop_window :], special=True)
        return any(stop in tail for stop in self._sampling.stop)
