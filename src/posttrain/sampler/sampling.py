"""The sampling settings, the drawing of each token from its logits, and the rollout that results."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.data.example import FinishReason, Rollout
from posttrain.kernels import Backend
from posttrain.model import Tokenizer, support


@dataclass(frozen=True)
class SamplingParams:
    """These alone decide the distribution. A checkpoint's own generation settings are never applied."""

    n: int
    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    seed: tuple[int, ...] = (0,)

    def __post_init__(self) -> None:
        rules = {
            "n must be a whole number, 1 or more": _is_count(self.n),
            "max_new_tokens must be a whole number, 1 or more": _is_count(self.max_new_tokens),
            "temperature must be 0, or 0.001 or more": self.temperature == 0
            or 1e-3 <= self.temperature < math.inf,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "top_k must be None or a whole number, 1 or more": self.top_k is None or _is_count(self.top_k),
            "a stop string must not be empty": all(self.stop),
            "seed must be a whole number, 0 or more": all(_is_count(part + 1) for part in self.seed),
        }
        if broken := [rule for rule, kept in rules.items() if not kept]:
            raise UserError(f"Cannot sample: {'; '.join(broken)}.")

    @cached_property
    def truncates(self) -> bool:
        """Whether top-k or top-p rules some tokens out."""
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)

    @cached_property
    def stop_window(self) -> int:
        """How many of the latest tokens must be decoded to find a stop string."""
        # A stop string spans at most one token a byte; one more keeps a leading space from being stripped.
        return 1 + max((len(text.encode()) for text in self.stop), default=0)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


def random_streams(prompt_ids: list[int], samples: range, seed: tuple[int, ...]) -> list[np.random.Generator]:
    """Streams are keyed by the prompt's content, not its place, so no other prompt can change a sample."""
    digest = hashlib.sha256(np.array(prompt_ids, dtype="<i8").tobytes()).digest()[:16]
    return [np.random.Generator(np.random.PCG64([int.from_bytes(digest), each, *seed])) for each in samples]


@dataclass(eq=False)
class Completion:
    """The tokens that follow a prompt so far. A turn is a run of drawn tokens, and given ones lie between."""

    sampling: SamplingParams
    random: np.random.Generator
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    supports: list[bytes] = field(default_factory=list)
    mask: bytearray = field(default_factory=bytearray)
    total_entropy: float = 0.0
    turn_start: int = 0
    finish_reason: FinishReason | None = None
    """Why the latest turn ended. It is None while that turn is being drawn."""

    @property
    def last_turn(self) -> list[int]:
        """The token ids drawn since the last given ones, with the token that stopped them."""
        return self.token_ids[self.turn_start :]

    @property
    def room(self) -> int:
        """The most tokens that can be given, leaving one to draw. It is -1 at `max_new_tokens`."""
        return self.sampling.max_new_tokens - len(self.token_ids) - 1

    def start_turn(self, given: Sequence[int]) -> None:
        self.token_ids += given
        self.logprobs += [0.0] * len(given)
        self.mask += bytes(len(given))
        if self.sampling.truncates:
            self.supports += [b""] * len(given)
        self.turn_start, self.finish_reason = len(self.token_ids), None


@dataclass(frozen=True)
class TokenSampler:
    """Turns logits into each response's next token, and decides when its turn ends."""

    backend: Backend
    tokenizer: Tokenizer

    def draw(self, responses: Sequence[Completion], logits: Tensor) -> None:
        """Appends a token to each response, from its row of `logits`, [responses, vocabulary]."""
        temperatures = [each.sampling.temperature or 1.0 for each in responses]
        uniforms = [each.random.random() if each.sampling.temperature else -1 for each in responses]
        tokens, logprobs, entropies = self.backend.draw(
            self._truncate(responses, logits),
            torch.tensor(temperatures, dtype=torch.float32).to(logits.device, non_blocking=True),
            torch.tensor(uniforms, dtype=torch.float64).to(logits.device, non_blocking=True),
        )
        if not (logprobs := logprobs.cpu()).isfinite().all():
            raise UserError(
                "The model's logits are not finite. Its weights are damaged, or training diverged: "
                "if so, start again with a lower --lr."
            )
        drawn = zip(responses, tokens.tolist(), logprobs.tolist(), entropies.tolist(), strict=True)
        for response, token, logprob, entropy in drawn:
            response.token_ids.append(token)
            response.logprobs.append(logprob)
            response.mask.append(1)
            response.total_entropy += entropy
            if token in response.sampling.stop_ids or self._ends_in_stop_string(response):
                response.finish_reason = "stop"
            elif len(response.token_ids) == response.sampling.max_new_tokens:
                response.finish_reason = "length"

    def rollout(self, prompt_ids: list[int], response: Completion) -> Rollout:
        if response.finish_reason is None:
            raise ValueError("A sequence has a rollout only once it has finished or paused.")
        sampling, ids = response.sampling, response.token_ids
        text = self.tokenizer.decode(ids[:-1] if ids[-1] in sampling.stop_ids else ids)
        last_turn = len(self.tokenizer.decode(ids[: response.turn_start])) if response.turn_start else 0
        for stop in sampling.stop:
            text = text[:last_turn] + text[last_turn:].partition(stop)[0]
        return Rollout(
            prompt_ids=list(prompt_ids),
            token_ids=list(ids),
            logprobs=list(response.logprobs),
            text=text,
            finish_reason=response.finish_reason,
            temperature=sampling.temperature,
            entropy=response.total_entropy / response.mask.count(1),
            supports=list(response.supports) or None,
            mask=None if all(response.mask) else bytes(response.mask),
        )

    def _truncate(self, responses: Sequence[Completion], logits: Tensor) -> Tensor:
        """Hides the tokens that top-k and top-p rule out, and notes in each response which were left."""
        rows_by_rule = defaultdict(list)
        for row, response in enumerate(responses):
            if (sampling := response.sampling).truncates:
                rows_by_rule[sampling.temperature, sampling.top_k, sampling.top_p].append(row)
        if not rows_by_rule:
            return logits
        hidden = torch.zeros(logits.shape, dtype=torch.bool, device=logits.device)
        for rule, rows in rows_by_rule.items():
            chosen = slice(None) if len(rows) == len(responses) else rows  # A slice copies no logits.
            allowed = support.allowed(self.backend, logits[chosen], *rule)
            hidden[chosen] = ~allowed
            for row, encoded in zip(rows, support.encode(allowed), strict=True):
                responses[row].supports.append(encoded)
        return logits.masked_fill(hidden, -torch.inf)

    def _ends_in_stop_string(self, response: Completion) -> bool:
        sampling, ids = response.sampling, response.token_ids
        if not sampling.stop:
            return False
        start = max(response.turn_start, len(ids) - sampling.stop_window)
        tail = self.tokenizer.decode(ids[start:], special=True)
        return any(stop in tail for stop in sampling.stop)
