"""The base of trainers that learn from given rows. A subclass says what its loss is, in `backward`.

By default rows are conversations, and the assistant's turns are trained. For other rows, a subclass
overrides `reader` and `encode`. `sft.py` is the first such trainer.
"""

from __future__ import annotations

import itertools
import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from pydantic import TypeAdapter

from posttrain.config import TaskSettings
from posttrain.config.base import with_defaults
from posttrain.core import limits
from posttrain.core.errors import UserError
from posttrain.core.statistics import known_mean
from posttrain.core.text import counted
from posttrain.data import Conversations, Dataset, Example, Problems, Reading, Tokenized
from posttrain.data.dataset import Reader, epoch_order
from posttrain.distributed import current_group
from posttrain.evaluation.problems import Task, open_user_code
from posttrain.evaluation.samples import Rewarder, draw_samples
from posttrain.evaluation.scores import Benchmark, Evaluation, held_out_metrics
from posttrain.runs import Checkpoint
from posttrain.tables import Split
from posttrain.train.dry_run import SFTDryRunResult, try_offline
from posttrain.train.settings import OfflineSettings
from posttrain.train.summary import SFTResult
from posttrain.train.trainer import Metrics, Trainer, warn_of_overlap

if TYPE_CHECKING:
    from posttrain.model import ModelSource
    from posttrain.train.logger import RunLogger

logger = logging.getLogger(__name__)

_WARMUP_SHARE = 0.05
_BENCHMARK_SETTINGS = {
    *("model", "match", "max_new_tokens", "system", "template_kwargs", "template_date"),
    *("reward", "reward_weight", "reward_timeout", "reward_input", "device", "trust_remote_code"),
}

S = TypeVar("S", bound=OfflineSettings)


@dataclass
class Counters:
    step: int = 0
    examples_seen: int = 0
    tokens_seen: int = 0
    image_tokens_seen: int = 0


class OfflineTrainer(Trainer[S]):
    default_lr: ClassVar[float] = 5e-5
    default_lora_lr: ClassVar[float] = 5e-4
    reads_columns: ClassVar[bool] = False
    """Whether `encode` reads `row.source.values` itself. Every column then counts as used, and as data."""
    together: ClassVar[int] = 1
    """Each run of this many examples goes to one process, and is planned for as one pass."""
    samples = False
    """Whether the rows are prompts, to which `responses` samples up to --max-new-tokens."""
    may_change = (*Trainer.may_change, "epochs", "benchmark", "eval_points", "gradient_checkpointing")
    _before_training: Evaluation | None = None
    """Each benchmark problem's reward at step 0, with which later ones are paired."""

    @abstractmethod
    def backward(self, examples: Sequence[Example], tokens: int) -> float:
        """Adds the gradient of the loss on `examples`, through `self.policy.backward`, and returns the loss.

        They are this process's share of the batch, and `tokens` counts the trained tokens of all of it.
        """

    def reader(self, source: str, split: Split) -> Reader[Any]:
        return Conversations(source, split, Reading.of(vars(self.settings)))

    def encode(self, row: Any) -> tuple[list[Example], list[str]]:
        """Returns a row's examples, and notes on whatever they leave out. Raises UnusableRow."""
        examples, notes = self.template.transcripts(row, self.settings.max_tokens)
        if any(each.cut_tokens for each in examples):
            notes.append("the text is over --max-tokens or the model's context, and loses its end")
        return examples, notes

    def responses(self, batch: list[Example], step: int) -> list[Example]:
        """Returns the examples to train on, for a batch of encoded rows."""
        return batch

    def held_out_metrics(self, examples: Sequence[Example]) -> Metrics:
        """Returns `eval_loss`, which by default is the cross-entropy, and any other figures."""
        total = sum(current_group().gather(self.policy.total_logprob(self.own_share(examples))))
        return {"eval_loss": -total / sum(each.trained_tokens for each in examples)}

    def default_learning_rate(self) -> float:
        return self.default_lora_lr if self.settings.lora_rank else self.default_lr

    def other_bytes(self, longest: int) -> float:
        """Returns the memory that the trainer takes beside the policy, for examples of `longest` tokens."""
        return 0

    def step(self) -> tuple[Metrics, tuple[()]]:
        step, start = self.steps_done + 1, perf_counter()
        batch, lr = self.responses(self.batch(step), step), self.settings.learning_rate(step, self.steps)
        trained = sum(each.trained_tokens for each in batch)
        loss = self.backward(self.own_share(batch), trained)
        norm = self.optimizer.step(lr)
        self.policy.requantize()

        counters, tokens = self._counters, sum(map(len, batch))
        self.steps_done = counters.step = step
        counters.examples_seen += len(self.row_numbers(step))
        counters.tokens_seen += tokens
        if self.source.sees:  # An image's tokens have negative ids.
            counters.image_tokens_seen += sum(
                t < 0 for each in batch for t in (*each.prompt_ids, *each.token_ids)
            )
        return {
            "step": step,
            "loss": sum(current_group().gather(loss)),
            "grad_norm": norm,
            "skipped_updates": 0 if math.isfinite(norm) else 1,
            "lr": lr,
            "tokens": tokens,
            "trained_tokens": trained,
            "seconds": perf_counter() - start,
        } | self.totals(), ()

    def own_share(self, examples: Sequence[Example]) -> list[Example]:
        group = current_group()
        ranks = group.partition(self._lengths(examples))
        return group.share(examples, [rank for rank in ranks for _ in range(self.together)])

    def _lengths(self, examples: Sequence[Example]) -> list[int]:
        return [
            sum(map(len, examples[at : at + self.together])) for at in range(0, len(examples), self.together)
        ]

    def calibration_text(self) -> Iterator[Example]:
        return (each for step in range(self.steps_per_epoch) for each in self.batch(step + 1))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.settings.batch_size)

    def row_numbers(self, step: int) -> Sequence[int]:
        """Steps count from 1. An epoch's last batch may be short."""
        settings, size = self.settings, self.settings.batch_size
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        order = epoch_order(len(self.train), settings.seed, epoch, settings.shuffle)
        return order[number * size : (number + 1) * size]

    def batch(self, step: int) -> list[Example]:
        """If every row of the batch proves unusable, one that was checked at the start stands in."""
        batch = [each for number in self.row_numbers(step) for each in self.train[number] or ()]
        return batch or self.train.checked[step % len(self.train.checked)]

    def totals(self) -> Metrics:
        counters = self._counters
        return {
            "params": self.policy.network.size,
            "epoch": counters.examples_seen / len(self.train),
            "examples_seen": counters.examples_seen,
            "tokens_seen": counters.tokens_seen,
            "text_tokens_seen": counters.tokens_seen - counters.image_tokens_seen,
            "image_tokens_seen": counters.image_tokens_seen,
            "flops": 6.0 * self.size.active_parameters * counters.tokens_seen,
        }

    # Evaluating.

    def evaluate(self) -> Metrics:
        """Returns the loss on the held-out rows, and greedy scores on the benchmarks."""
        metrics = self.held_out_metrics(checked_examples(self.held_out)) if self.held_out else {}
        if not self.benchmarks:
            return metrics
        results, scores = zip(*map(self._answer, self.benchmarks), strict=True)
        metrics["eval_accuracy"] = known_mean(each.accuracy for each in scores)
        metrics["eval_benchmarks"] = [asdict(each) for each in scores]
        if self.reward:
            result = Evaluation.mean_of(results)
            metrics |= held_out_metrics(result, self._before_training)
            if not self.steps_done:
                self._before_training = result
        return metrics

    def _answer(self, benchmark: str) -> tuple[Evaluation, Benchmark]:
        task = self.benchmarks[benchmark]
        answers = draw_samples(self.policy, task.problems, task.sampling(1, stop_ids=self.template.end_ids))
        state = {  # These are the names that TRL gives them.
            "global_step": self.steps_done,
            "max_steps": self.steps,
            "epoch": self._counters.examples_seen / len(self.train),
            "num_input_tokens_seen": self._counters.tokens_seen,
        }
        self._rewarders[benchmark].reward_held_out(answers, 1, state)
        result = Evaluation.of(answers, per_row=1)
        score = Benchmark.measured(benchmark, task.problems, result.rates)
        if self.reward:
            score = replace(score, reward=result.reward, reward_interval=result.reward_interval)
        return result, score

    def leading_figure(self) -> str:
        return super().leading_figure() if self.benchmarks else "eval_loss"

    def evaluated_steps(self) -> set[int]:
        steps = super().evaluated_steps()
        if count := self.settings.eval_points:
            sizes = (sum(map(len, self.batch(step))) for step in range(1, self.steps + 1))
            seen = np.log(list(itertools.accumulate(sizes)))
            steps |= {1 + int(np.abs(seen - mark).argmin()) for mark in np.linspace(seen[0], seen[-1], count)}
        return steps if self.settings.eval_before else steps - {0}

    # Setting up.

    def read(self) -> None:
        settings, reading = self.settings, Reading.of(vars(self.settings))
        train = self.reader(settings.data, "train")
        held_out = self.reader(settings.eval_data, "test") if settings.eval_data else None
        keep = partial(Dataset[Any], limit_counts_rejected=True, digest_columns=self.reads_columns)
        self._data = keep(train, limit=settings.limit, check_rows=settings.check_rows)
        self._eval_data = keep(held_out, limit=settings.eval_limit) if held_out else None
        if settings.eval_split:
            self._data, self._eval_data = self.split(self._data)
        self._benchmark_data = {
            source: Dataset(
                Problems(source, "test", reading, need_answers=not settings.reward),
                limit=settings.eval_limit,
                digest_columns=bool(settings.reward),
            )
            for source in settings.benchmark
        }
        self._posing = TaskSettings(
            **settings.model_dump(include=_BENCHMARK_SETTINGS & settings.model_fields_set), temperature=0
        )
        _, self.reward = open_user_code(self._posing, self.cleanup)

    def open_model(self) -> ModelSource:
        from posttrain.model import ModelSource

        return ModelSource.of(self.settings)

    def prepare(self) -> None:
        from posttrain.model import ModelSize, Template
        from posttrain.train import memory

        self.use_defaults(
            {
                "epochs": 1.0 if self.settings.steps is None else None,
                "warmup_steps": self.stored.get("warmup_steps"),
            }
        )
        self.use_shared_defaults()
        self.source = self.open_model()
        self.use_default_calibration()
        self.use_defaults({"lr": self.settings.lr or self.default_learning_rate()})
        settings, tokenizer = self.settings, self.source.tokenizer
        self.template = Template.of(tokenizer, vars(settings), spaced=self._data.reader.layout.formatted)
        if self.template.jinja and not self.samples:  # The saved model is then prompted as it was trained.
            tokenizer.hf.chat_template = self.template.jinja

        tokenized = partial(Tokenized, encode=self.encode, columns_are_used=self.reads_columns)
        self.train, self.held_out = tokenized(self._data), None
        self.rows = {"--data": self.train}
        if self._eval_data:
            self.held_out = self.rows[self.held_out_flag] = tokenized(self._eval_data)
            warn_of_overlap(_token_ids(self.train), _token_ids(self.held_out), "rows")
        self.benchmarks = {}
        for number, (name, problems) in enumerate(self._benchmark_data.items(), 1):
            self.benchmarks[name] = Task.of(
                problems, tokenizer, with_defaults(self._posing, problems.reader.layout.defaults)
            )
            self.rows[f"--benchmark {number}"] = self.benchmarks[name].rows

        by_epochs = max(1, round((settings.epochs or 1) * self.steps_per_epoch))
        self.steps = by_epochs if settings.steps is None else settings.steps
        self.size = ModelSize.of(self.source.skeleton())
        longest = max(self._lengths(checked_examples(self.train)))
        others = self.other_bytes(longest + (settings.max_new_tokens if self.samples else 0))
        self.plan = memory.plan_offline(self.size, settings, longest, self.samples, others)
        self._require_within_limits()
        self.record_choices()
        warmup, checkpointing = round(_WARMUP_SHARE * self.steps), self.plan.gradient_checkpointing
        self.use_defaults({"warmup_steps": warmup, "gradient_checkpointing": checkpointing})

    def _require_within_limits(self) -> None:
        """With --epochs, the steps are known only once the rows have been counted."""
        settings, most = self.settings, {"a run": limits.MAX_STEPS}
        if settings.eval_points:
            most["a run with --eval-points"] = limits.MAX_STEPS_WITH_EVAL_POINTS
        if settings.eval_every:
            most["a run with this --eval-every"] = settings.eval_every * limits.MAX_EVALUATIONS
        for kind, limit in most.items():
            if self.steps > limit:
                raise UserError(
                    f"This is {self.steps:,} steps, and {kind} has at most {limit:,}. "
                    f"Lower {'--steps' if settings.steps else '--epochs'}."
                )

    def load(self) -> None:
        super().load()
        self.policy.stop_also_at(self.template.end_ids)
        self._counters = Counters()
        self._rewarders = {name: Rewarder(self.reward, 1, t.problems) for name, t in self.benchmarks.items()}

    def state(self) -> dict[str, Any]:
        before = asdict(self._before_training) if self._before_training else None
        return {"counters": asdict(self._counters), "before_training": before}

    def restore(self, checkpoint: Checkpoint) -> None:
        self._counters = Counters(**checkpoint.state["counters"])
        if before := checkpoint.state.get("before_training"):
            self._before_training = TypeAdapter(Evaluation).validate_python(before)

    # What the user is told.

    def announce(self) -> None:
        trained = sum(each.numel() for each in self.policy.parameters())
        logger.info(
            f"Training {trained / 1e6:,.1f}M of {self.policy.network.size / 1e6:,.1f}M parameters on "
            f"{counted(len(self.train), 'row')}, in "
            f"{'plain text' if self.template.is_plain else 'the chat template'}, "
            f"{'with gradient checkpointing, ' if self.plan.gradient_checkpointing else ''}"
            f"in at most about {self.plan}."
        )

    def status(self, metrics: Metrics) -> str:
        return f"loss {metrics['loss']:.3f}  {metrics['tokens'] / metrics['seconds']:,.0f} tokens/s"

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        if not history[-1]["skipped_updates"]:
            return {}
        step = history[-1]["step"]
        return {
            "skipped": f"The gradient of step {step} was not finite, so it was skipped. Try a lower --lr."
        }

    def summary(self, run: RunLogger) -> SFTResult:
        # A run that stopped early may have done so between two evaluations.
        is_evaluated = self.leading_figure() in run.metrics()[-1]
        return SFTResult.of(
            run, len(self.train), len(self.train.rejected), None if is_evaluated else self.evaluate()
        )

    def dry_run(self) -> SFTDryRunResult:
        return try_offline(self)


def checked_examples(rows: Tokenized[list[Example]]) -> list[Example]:
    """Returns the examples of the rows that were checked at the start, which in held-out data is all."""
    return [each for row in rows.checked for each in row]


def _token_ids(rows: Tokenized[list[Example]]) -> list[list[int]]:
    return [[*each.prompt_ids, *each.token_ids] for each in checked_examples(rows)]
