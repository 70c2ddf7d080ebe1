"""`posttrain dpo`: direct preference optimisation (Rafailov et al., 2023), on pairs of replies.

The loss of a pair is -log sigmoid(beta (c - r)), where c and r are how much likelier the chosen and the
rejected reply have become since the start, in log-probability. Those at the start are computed once, before
the first step, so no second model is held.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from posttrain.config.base import command
from posttrain.core import progress
from posttrain.core.text import counted
from posttrain.data import Example, Reading, UnusableRow
from posttrain.data.preferences import Pair, Pairs
from posttrain.distributed import current_group, in_process_group
from posttrain.tables import Split
from posttrain.train.dry_run import SFTDryRunResult
from posttrain.train.offline import OfflineTrainer, checked_examples
from posttrain.train.settings import OfflineSettings
from posttrain.train.summary import SFTResult
from posttrain.train.trainer import Metrics

if TYPE_CHECKING:
    from torch import Tensor

    from posttrain.train.logger import RunLogger

_SCORED_AT_ONCE = 32


class DPOSettings(OfflineSettings):
    help_group = "The objective"

    beta: float = Field(default=0.1, gt=0, le=100)
    """Higher values keep the model nearer to where it began."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The peak learning rate. Default: 2e-6, or 2e-5 with LoRA."""


@dataclass(frozen=True)
class DPOResult(SFTResult):
    eval_preferred: float | None = None
    """The share of held-out pairs in which training has favoured the chosen reply."""
    eval_pairs: int = 0

    def __str__(self) -> str:
        if self.eval_preferred is None:
            return super().__str__()
        share = f"{self.eval_preferred:.1%} of {counted(self.eval_pairs, 'held-out pair')}"
        return f"Training favoured the chosen reply in {share}.\n{super().__str__()}"


@command(DPOSettings)
@in_process_group()
def dpo(settings: DPOSettings) -> DPOResult | SFTDryRunResult:
    """Train a model to prefer the chosen reply of each pair to the rejected one."""
    return DPOTrainer(settings).run()


class DPOTrainer(OfflineTrainer[DPOSettings]):
    command = "dpo"
    default_lr, default_lora_lr = 2e-6, 2e-5
    together = 2
    """A pair's examples are neighbours, the chosen one first, so their prompt is computed once."""

    def backward(self, examples: Sequence[Example], tokens: int) -> float:
        from torch.nn.functional import logsigmoid

        def loss(part: Sequence[Example], logprobs: Tensor) -> Tensor:
            import torch

            totals = torch.stack(
                [each.sum() for each in logprobs.double().split([e.trained_tokens for e in part])]
            )
            rewards = self.settings.beta * (totals - totals.new_tensor([self._start[_key(e)] for e in part]))
            self._rewards += rewards.tolist()
            return -logsigmoid(rewards[0::2] - rewards[1::2]).sum()

        self._rewards: list[float] = []
        pairs = sum(current_group().gather(len(examples) // 2))
        return self.policy.backward(examples, loss, divisor=pairs, together=2)

    def step(self) -> tuple[Metrics, tuple[()]]:
        metrics, _ = super().step()
        return metrics | _figures(
            [each for part in current_group().gather(self._rewards) for each in part]
        ), ()

    def held_out_metrics(self, examples: Sequence[Example]) -> Metrics:
        rewards = self.settings.beta * (
            np.array(self._totals(examples)) - [self._start[_key(e)] for e in examples]
        )
        loss = float(np.logaddexp(0, rewards[1::2] - rewards[0::2]).mean())
        return {"eval_loss": loss} | {
            f"eval_{name}": each for name, each in _figures(rewards.tolist()).items()
        }

    # The rows.

    def reader(self, source: str, split: Split) -> Pairs:
        return Pairs(source, split, Reading.of(vars(self.settings)))

    def encode(self, row: Pair) -> tuple[list[Example], list[str]]:
        """Only the replies are trained, and none of the assistant's turns in their prompt."""
        shared = next(
            at
            for at, (a, b) in enumerate(zip([*row.messages, 0], [*row.rejected, 1], strict=False))
            if a != b
        )
        examples, notes = [], []
        for messages in (row.messages, row.rejected):
            (*_, last), own_notes = super().encode(replace(row, messages=messages))
            earlier, own = (
                sum(m["role"] == "assistant" for m in part) for part in (messages[:shared], messages[shared:])
            )
            if not own:
                raise UnusableRow("one reply is only the start of the other")
            if earlier and last.cut_tokens:
                raise UnusableRow("a conversation of several turns is over --max-tokens")
            examples.append(_last_turns(last, own))
            notes += own_notes
        return examples, list(dict.fromkeys(notes))

    # The log-probabilities at the start.

    def before_training(self, state: Mapping[str, Any], steps_done: int) -> None:
        self._start: dict[str, float] = dict(state.get("start", {}))
        batches = (
            self.batch(step)
            for step in range(steps_done + 1, min(self.steps, steps_done + 2 * self.steps_per_epoch) + 1)
        )
        held_out = checked_examples(self.held_out) if self.held_out else []
        needed = {_key(each): each for batch in (held_out, *batches) for each in batch}
        missing = [each for key, each in needed.items() if key not in self._start]
        with progress.task("Scoring the replies before training", total=len(missing)) as task:
            for at in range(0, len(missing), _SCORED_AT_ONCE):
                part = missing[at : at + _SCORED_AT_ONCE]
                self._start.update(zip(map(_key, part), self._totals(part), strict=True))
                task.advance(len(part))

    def _totals(self, examples: Sequence[Example]) -> list[float]:
        group = current_group()
        ranks = [at // 2 % group.size for at in range(len(examples))]
        own = self.policy.score(group.share(examples, ranks))
        return group.merge([float(each.double().sum()) for each in own], ranks)

    def state(self) -> dict[str, Any]:
        return super().state() | {"start": self._start}

    def status(self, metrics: Metrics) -> str:
        return f"{super().status(metrics)}  preferred {metrics['preferred']:.0%}"

    def summary(self, run: RunLogger) -> DPOResult:
        return DPOResult(
            **vars(super().summary(run)),
            eval_preferred=run.metrics()[-1].get("eval_preferred"),
            eval_pairs=len(self.held_out.checked) if self.held_out else 0,
        )


def _figures(rewards: Sequence[float]) -> Metrics:
    """Takes each chosen reply's implicit reward, followed by the rejected one's."""
    chosen, rejected = rewards[0::2], rewards[1::2]
    margins = [better - worse for better, worse in zip(chosen, rejected, strict=True)]
    return {
        "preferred": fmean(each > 0 for each in margins),
        "margin": fmean(margins),
        "chosen_reward": fmean(chosen),
        "rejected_reward": fmean(rejected),
    }


def _last_turns(example: Example, count: int) -> Example:
    """Moves all but the last `count` trained turns into the prompt."""
    assert example.mask
    start = [each.start() for each in re.finditer(b"\1+", example.mask)][-count:][0]
    prompt_ids, token_ids = [*example.prompt_ids, *example.token_ids[:start]], example.token_ids[start:]
    return replace(example, prompt_ids=prompt_ids, token_ids=token_ids, mask=example.mask[start:])


def _key(example: Example) -> str:
    ids = np.array([len(example.prompt_ids), *example.prompt_ids, *example.token_ids], dtype="<i8")
    return hashlib.sha256(ids.tobytes()).hexdigest()[:20]
