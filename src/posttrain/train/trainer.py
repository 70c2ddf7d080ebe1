"""What every trainer shares: set-up, the policy and its optimiser, the run folder, and resuming.

A run goes through four stages, each slower than the last, so that a fault is reported as early as it can be:
`read` takes in the user's files, `prepare` tokenizes them and plans the memory, `load` reads the weights, and
then the loop calls `step`. Importing torch takes seconds, so a trainer's module leaves that to `prepare`.

To write a trainer that learns from given rows, subclass `OfflineTrainer`, as `sft.py` does.
"""

from __future__ import annotations

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from posttrain.config.base import flag, with_defaults
from posttrain.core import progress
from posttrain.core.text import counted
from posttrain.data import Dataset, Example, Tokenized
from posttrain.data.dataset import HeldOutRow, epoch_order
from posttrain.distributed import current_group
from posttrain.evaluation.samples import draw_samples
from posttrain.runs import Checkpoint, trained_settings
from posttrain.runs.prompting import as_trained, stored_settings
from posttrain.train.settings import TrainerSettings

if TYPE_CHECKING:
    from posttrain.evaluation.agent import Agent
    from posttrain.evaluation.problems import PosedProblem
    from posttrain.model import ModelSize, ModelSource, Template
    from posttrain.model.calibration import Calibration
    from posttrain.policy import Policy
    from posttrain.rewards import Reward
    from posttrain.sampler import SamplingParams
    from posttrain.train.logger import Logged, RunLogger
    from posttrain.train.memory import MemoryPlan
    from posttrain.train.optimizer import DistributedOptimizer
    from posttrain.train.summary import Ending

logger = logging.getLogger(__name__)

CALIBRATION_TOKENS = 16_384
_CALIBRATION_BATCH = 32
_MOST_CALIBRATION_REPLIES = 8  # More replies to one prompt would add little.

Metrics = dict[str, Any]
S = TypeVar("S", bound=TrainerSettings)


class Trainer(ABC, Generic[S]):
    command: ClassVar[str]
    needs_exact_policy: ClassVar[bool] = False
    """Whether it learns from its own samples, so that sampler and learner must give the same bits."""
    may_change: ClassVar[tuple[str, ...]] = (
        *("steps", "eval_every", "keep_best", "patience", "checkpoint_every", "check_rows", "log_to"),
        *("template_date", "device", "trust_remote_code", "memory_gb", "micro_batch_tokens", "shard"),
        *("model", "vision_tower", "data", "eval_data", "image_folder", "encoding"),
        *("reward", "reward_timeout"),
    )
    """The settings that a resumed run may change. Those in the second row change at most the order of
    sums, and with it a sampled backward pass's draws. Those after it say where something is or how to get at
    it, and what they lead to is fingerprinted."""

    # `read` may set these.
    reward: Reward | None = None
    """The user's own reward."""
    held_out_rows: Sequence[HeldOutRow] = ()
    """The rows that --eval-split took from --data."""
    # `prepare` sets these.
    source: ModelSource
    size: ModelSize
    template: Template
    plan: MemoryPlan
    steps: int
    rows: dict[str, Tokenized[Any]]
    """Every data set of the run, by the flag that names it."""
    # `load` sets these.
    policy: Policy
    optimizer: DistributedOptimizer

    def __init__(self, settings: S) -> None:
        self.stored = stored_settings(None if settings.dry_run else settings.out)
        """The settings of the run that is being resumed, if there is one."""
        self.settings = as_trained(settings, settings.model, settings.data, "train", self.stored)
        self._keep_the_models_scheme()
        self.steps_done = 0
        self.cleanup = ExitStack()
        """Whatever is put here is closed when the run ends."""
        self.read()

    def run(self) -> Any:
        """Starts or resumes the run, and returns its summary."""
        from posttrain import kernels
        from posttrain.kernels.memory import explaining_shortage
        from posttrain.train.loop import train

        with self.cleanup, kernels.on(self.settings.device), explaining_shortage():
            self.prepare()
            if self.settings.dry_run:
                if self.settings.calibration_tokens:
                    self.source.calibration = self.calibrate()
                return self.dry_run()
            with self.open_run(self.fingerprints()) as run:
                ending = train(self, run)
                return replace(self.summary(run), **vars(ending))

    # Setting up.

    def _keep_the_models_scheme(self) -> None:
        """A calibrated model, or adapters beside a packed base, would be another policy at any other."""
        settings, trained = self.settings, trained_settings(self.settings.model)
        is_packed = trained.get("lora_base") == "packed"
        if not (
            is_packed or (trained.get("calibration_tokens") is not None and trained["quant"][:2] == "w4")
        ):
            return
        names = ("quant", "lora_base") if is_packed and settings.may_pack_its_base else ("quant",)
        if kept := {name: trained[name] for name in names if name not in settings.model_fields_set}:
            flags = " ".join(f"{flag(name)} {value}" for name, value in kept.items())
            logger.info("Keeping %s, as %s was trained.", flags, settings.model)
            self.use_defaults(kept)

    @abstractmethod
    def read(self) -> None:
        """Reads the user's files, without importing torch."""

    def split(self, data: Dataset[Any]) -> tuple[Dataset[Any], Dataset[Any]]:
        """Returns the rows to train on, and those that --eval-split holds out."""
        assert self.settings.eval_split
        train, held_out, self.held_out_rows = data.split(self.settings.eval_split, self.settings.eval_limit)
        logger.info(f"Holding out {len(self.held_out_rows):,} of the {counted(len(data), 'row')} of --data.")
        return train, held_out

    @property
    def held_out_flag(self) -> str:
        return "--eval-split" if self.settings.eval_split else "--eval-data"

    @abstractmethod
    def prepare(self) -> None:
        """Settles all that needs no weights: every default, the tokenized rows and the memory plan."""

    def calibrate(self) -> Calibration:
        """Chooses the 4-bit rounding, on the run's own text. Every process calls it."""
        from posttrain.model.error_feedback import calibrate

        examples, tokens, wanted = [], 0, self.settings.calibration_tokens or 0
        with progress.task("Gathering text to calibrate on", total=wanted) as task:
            for example in self.calibration_text():
                examples.append(example)
                task.advance(min(len(example), wanted - tokens))
                if (tokens := tokens + len(example)) >= wanted:
                    break
        gc.collect()  # This frees the policy that wrote the text.
        merges = self.settings.lora_base == "merged"
        return current_group().on_rank_zero(lambda: calibrate(self.source, examples, merge_adapter=merges))

    @abstractmethod
    def calibration_text(self) -> Iterator[Example]:
        """Yields text like that which will be trained on. Only as much is taken as is needed."""

    def own_replies(
        self, problems: Sequence[PosedProblem], sampling: SamplingParams, agent: Agent | None = None
    ) -> Iterator[Example]:
        """Yields the model's replies to the problems, in a random order, at 8 bits if those can be held."""
        from posttrain.policy import Policy

        settings = self.settings
        quant = settings.quant if settings.lora_base == "packed" else "w8a16"
        policy = Policy(self.source, quant, exact=False, frozen=True)
        policy.sampler.cache_slots = self.plan.cache_slots
        passes = (
            epoch_order(len(problems), settings.seed, each, True) for each in range(_MOST_CALIBRATION_REPLIES)
        )
        order = [problems[at] for each in passes for at in each]
        for start in range(0, len(order), _CALIBRATION_BATCH):
            once = replace(sampling, n=1, seed=(settings.seed, 0, start))
            yield from (
                each.rollout
                for each in draw_samples(policy, order[start : start + _CALIBRATION_BATCH], once, agent)
            )

    def load(self) -> None:
        """Loads the policy, and builds its optimiser."""
        from posttrain.model import Lora
        from posttrain.policy import Policy
        from posttrain.train.optimizer import DistributedOptimizer
        from posttrain.train.sharding import Shards

        settings, shards, lora = self.settings, Shards(), Lora.of(vars(self.settings))
        divide = shards.divide if settings.shard else None
        self.policy = Policy(self.source, settings.quant, lora, exact=self.needs_exact_policy, divide=divide)
        self.plan.apply_to(self.policy)
        self.policy.after_backward = shards.end_pass
        self.optimizer = DistributedOptimizer(self.policy, shards, settings, self.learning_rate_factors())

    def before_training(self, state: Mapping[str, Any], steps_done: int) -> None:
        """Is called while the policy is still the one that the run began with, even if the run is resuming.

        The arguments are those of the checkpoint that is about to be restored, if there is one.
        """

    def after_training(self, run: RunLogger) -> None:
        """Is called between the last checkpoint and the saving of the model."""

    def learning_rate_factors(self) -> Mapping[str, float]:
        """Freezes what is not to be trained, and returns a multiple of --lr for parameters with their own."""
        return {}

    def use_defaults(self, defaults: Mapping[str, object]) -> None:
        """Fills in the settings that the user left alone."""
        self.settings = with_defaults(self.settings, defaults)

    def use_shared_defaults(self) -> None:
        from posttrain.train import memory

        settings = self.settings
        # The budget decides the order in which gradients are added, so a resumed run keeps its own.
        budget = self.stored.get("memory_gb") or min(current_group().gather(memory.default_gb()))
        self.use_defaults(
            {
                "lora_alpha": 2.0 * settings.lora_rank if settings.lora_rank else None,
                "split_images": trained_settings(settings.model).get("split_images", False),
                "memory_gb": budget,
            }
        )

    def record_choices(self) -> None:
        """Puts what `prepare` chose into the settings, so that a resumed run chooses the same."""
        day = self.template.today.isoformat() if self.template.shows_date else None
        self.use_defaults({"micro_batch_tokens": self.plan.micro_batch_tokens, "template_date": day})

    def use_default_calibration(self) -> None:
        """A run that began before there was any calibration goes on without it."""
        if self.settings.quant.startswith("w4"):
            fresh = 0 if self.source.calibration else CALIBRATION_TOKENS
            self.use_defaults(
                {"calibration_tokens": self.stored.get("calibration_tokens") if self.stored else fresh}
            )

    # What the loop calls.

    @abstractmethod
    def step(self) -> tuple[Metrics, Sequence[Logged]]:
        """Takes one step, and returns a line of metrics.jsonl and the lines of samples.jsonl."""

    @abstractmethod
    def totals(self) -> Metrics:
        """Returns the counts over the run so far, which scaling laws are fitted to."""

    @abstractmethod
    def evaluate(self) -> Metrics: ...

    def leading_figure(self) -> str:
        """Returns the field of `evaluate` by which --keep-best and --patience judge the run."""
        return "eval_reward" if self.reward else "eval_accuracy"

    def evaluated_steps(self) -> set[int]:
        """Returns the steps after which to evaluate. Step 0 is the start."""
        if len(self.rows) == 1:
            return set()
        return {*range(0, self.steps, self.settings.eval_every or self.steps or 1), self.steps}

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Returns all that resuming needs besides the optimiser's tensors, in a form that JSON can hold."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> None:
        """Is the inverse of `state`."""

    # What the user is told.

    @abstractmethod
    def announce(self) -> None:
        """Logs what is about to be trained."""

    @abstractmethod
    def status(self, metrics: Metrics) -> str:
        """Returns the words beside the progress bar."""

    def warnings(self, history: Sequence[Metrics]) -> Mapping[str, str]:
        """Returns warnings by kind, from the steps so far. Each kind is given once."""
        return {}

    def fault(self, history: Sequence[Metrics]) -> str | None:
        """Returns why the run cannot go on, from the steps since it was started or resumed."""
        return None

    @abstractmethod
    def summary(self, run: RunLogger) -> Ending: ...

    @abstractmethod
    def dry_run(self) -> object: ...

    # Telling this run from another.

    @property
    def datasets(self) -> dict[str, Dataset[Any]]:
        return {flag: rows.dataset for flag, rows in self.rows.items()}

    def fingerprints(self) -> dict[str, str]:
        """Returns a digest of each input that decides the result."""
        data = {flag: each.digest for flag, each in self.datasets.items()}
        return data | self.model_fingerprints() | ({"--reward": self.reward.digest} if self.reward else {})

    def model_fingerprints(self) -> dict[str, str]:
        return self.source.fingerprints()

    def first_release_fingerprints(self, stored: Mapping[str, str]) -> dict[str, str]:
        """Returns the fingerprints as version 0.1.0 took them."""
        from posttrain.train.upgrade import first_release_digests

        data = first_release_digests(stored, self.datasets, self.template, self.settings.model_dump())
        return data | ({"--reward": self.reward.released_digest or self.reward.digest} if self.reward else {})

    def open_run(self, fingerprints: Mapping[str, str]) -> AbstractContextManager[RunLogger]:
        from posttrain.train.logger import RunLogger

        released = self.first_release_fingerprints
        return RunLogger.open(self.command, self.settings, fingerprints, self.may_change, released)


def warn_of_overlap(train: Iterable[Sequence[int]], held_out: Iterable[Sequence[int]], what: str) -> None:
    """Warns if rows that are meant to be held out are trained on. Rows are given as their token ids."""
    trained = {hash(tuple(ids)) for ids in train}
    seen = [hash(tuple(ids)) in trained for ids in held_out]
    if any(seen):
        logger.warning(
            f"{sum(seen)} of {len(seen)} {what} in --eval-data are also in --data, so they are not held out."
        )
