"""`posttrain rl`: reinforcement learning on the model's own responses. `RLTrainer.step` is the method."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from posttrain.config.base import command
from posttrain.core.files import expanded
from posttrain.core.text import counted
from posttrain.data import Example
from posttrain.distributed import current_group, in_process_group
from posttrain.evaluation.problems import Task, open_user_code, read_problems
from posttrain.evaluation.samples import Rewarder, Sample, draw_samples, in_groups
from posttrain.evaluation.scores import Evaluation, held_out_metrics
from posttrain.runs import Checkpoint, RunFolder
from posttrain.runs.output import StepLog
from posttrain.train import rl_metrics
from posttrain.train.dry_run import DryRunResult, try_rl
from posttrain.train.objectives import OBJECTIVES, length_penalty
from posttrain.train.problem_order import ProblemOrder
from posttrain.train.rl_metrics import has_signal
from posttrain.train.settings import RLSettings
from posttrain.train.summary import RLResult
from posttrain.train.trainer import Metrics, Trainer, warn_of_overlap

if TYPE_CHECKING:
    from posttrain.train.logger import RunLogger

logger = logging.getLogger(__name__)

RELATIVE_LR = 1e-4
"""The default learning rate over the size of a typical weight. Models have collapsed at five times this."""
LORA_LEARNING_RATE, LORA_LEARNING_RATE_FACTOR = 3e-5, 10
MOST_STEPS_WITHOUT_REWARD = 3


@command(RLSettings)
@in_process_group()
def rl(settings: RLSettings) -> RLResult | DryRunResult:
    """Train a model by reinforcement learning on its own graded responses."""
    return RLTrainer(settings).run()


class RLTrainer(Trainer[RLSettings]):
    command = "rl"
    needs_exact_policy = True
    may_change = (*Trainer.may_change, "tools", "environment", "tool_timeout", "teacher")

    def step(self) -> tuple[Metrics, list[Sample]]:
        policy, settings, step, start = self.policy, self.settings, self.steps_done + 1, perf_counter()
        groups, logged = list[list[Sample]](), dict[str, float]()
        # An aligned learner replays the sampler's activations in place of a forward pass of its own.
        with policy.keeping_activations(self.plan.kept_rows if self.loss.aligned else 0):
            # With --redraws, further rounds replace the groups whose rewards were all equal.
            for attempt in range(1 + (settings.redraws or 0)):
                if not (missing := settings.prompts_per_step - sum(map(has_signal, groups))):
                    break
                problems = self.order.take(missing)  # 1. Draw prompts.
                sampling = self.task.sampling(settings.group_size, step, attempt)
                samples = draw_samples(policy, problems, sampling, self.task.agent)  # 2. Sample.
                logged = self.rewarder.reward(samples, self.trainer_state()) | logged  # 3. Reward.
                groups += in_groups(samples, settings.group_size)
            sampled = perf_counter()

            samples = self.with_advantages(groups)  # 4. Compute advantages.
            lr, norms = settings.learning_rate(step, self.steps), []
            for rollouts, loss in self.loss.minibatches(samples, step, lr):
                policy.backward(rollouts, loss)  # 5. Compute the loss and its gradient.
                norms.append(self.optimizer.step(lr))  # 6. Step the optimiser.
        policy.requantize()  # 7. Pack the new weights for the next step's sampler and learner.

        drawn = self.count(groups)
        metrics = rl_metrics.of_samples(groups, logged) | self.loss.metrics(norms) | self.totals()
        return {"step": step} | metrics | rl_metrics.of_times(start, sampled) | {"lr": lr}, drawn

    def with_advantages(self, groups: list[list[Sample]]) -> list[Sample]:
        """Ranks each response against the rest of its group, and returns the samples to learn from."""
        settings = self.settings
        chosen = [group for group in groups if has_signal(group)] if settings.redraws else groups
        for group in chosen:
            advantages = self.loss.objective.advantage([self._shaped_reward(each) for each in group])
            for sample, advantage in zip(group, advantages, strict=True):
                sample.set_advantage(advantage)
        return [sample for group in chosen or groups for sample in group]

    def _shaped_reward(self, sample: Sample) -> float | None:
        if sample.reward is None:
            return None
        length, settings = len(sample.rollout.token_ids), self.settings
        return sample.reward + length_penalty(length, settings.max_new_tokens, settings.length_penalty or 0)

    def count(self, groups: list[list[Sample]]) -> list[Sample]:
        """Adds a step to the totals. This comes last, so that a step which is given up leaves no trace."""
        drawn = [sample for group in groups for sample in group]
        self.steps_done += 1
        self.prompts_seen += len(groups)
        self.order.settle([*map(has_signal, groups)])
        self.tokens_seen += sum(len(sample.rollout) for sample in drawn)
        return drawn

    def totals(self) -> Metrics:
        return {
            "params": self.policy.network.size,
            "prompts_seen": self.prompts_seen,
            "unique_prompts_seen": self.order.unique,
            **({"resting": self.order.resting} if self.settings.rest_epochs else {}),
            "samples_seen": self.prompts_seen * self.settings.group_size,
            "tokens_seen": self.tokens_seen,
            "flops": 6.0 * self.size.active_parameters * self.tokens_seen,
        }

    def trainer_state(self) -> dict[str, Any]:
        """Returns what reward functions are told of the run, under the names that TRL gives it."""
        return {
            "global_step": self.steps_done,
            "max_steps": self.steps,
            "epoch": self.prompts_seen / len(self.task.rows),
            "num_input_tokens_seen": self.tokens_seen,
        }

    def evaluate(self) -> Metrics:
        """Answers the held-out problems greedily, with the quantized policy that is being trained."""
        assert self.held_out
        greedy = replace(self.held_out.sampling(1), temperature=0)
        answers = draw_samples(self.policy, self.held_out.problems, greedy, self.held_out.agent)
        self.held_out_rewarder.reward_held_out(answers, 1, self.trainer_state())
        result = self.evaluations[self.steps_done] = Evaluation.of(answers, per_row=1)
        return held_out_metrics(result, self.evaluations[0] if self.steps_done else None)

    # Setting up.

    def read(self) -> None:
        settings = self.settings
        self._data = read_problems(settings, settings.data, "train", settings.limit, settings.check_rows)
        self._eval_data = None
        if settings.eval_data:
            self._eval_data = read_problems(settings, settings.eval_data, "test", settings.eval_limit)
        elif settings.eval_split:
            self._data, self._eval_data = self.split(self._data)
        self.toolbox, self.reward = open_user_code(settings, self.cleanup)

    def prepare(self) -> None:
        from posttrain.model import ModelSize, ModelSource
        from posttrain.train import memory
        from posttrain.train.teacher import Teacher

        for_data: Mapping[str, Any] = self._data.reader.layout.defaults
        # On a GPU, choosing the tokens would cost more than it saves.
        can_sample = self.settings.has_low_bit_learner and memory.on_cpu()
        own = {
            "lr": self.stored.get("lr"),
            "backward": self.stored.get("backward") or ("sampled" if can_sample else "integer"),
            "keep_activations": not self.settings.lora_rank,  # LoRA is chosen to save memory.
            "redraws": 0,
            "length_penalty": 0.0,
        }
        self.use_defaults({**for_data, **own, **OBJECTIVES[self.settings.objective].defaults})
        self.use_shared_defaults()

        settings, self.steps = self.settings, self.settings.steps
        self.source, self._teacher = ModelSource.of(settings), None
        if settings.teacher:
            self._teacher = Teacher(settings.teacher, settings.teacher_quant, self.source, settings)
        self.task, self.held_out = Task.of(self._data, self.source.tokenizer, settings, self.toolbox), None
        self.template, self.rows = self.task.template, {"--data": self.task.rows}
        longest = self.task.longest_prompt
        if self._eval_data:
            self.held_out = Task.of(self._eval_data, self.source.tokenizer, settings, self.toolbox)
            self.rows[self.held_out_flag] = self.held_out.rows
            longest = max(longest, self.held_out.longest_prompt)
            if not settings.environment:  # An environment may make different tasks of one prompt.
                warn_of_overlap(self.task.prompt_ids, self.held_out.prompt_ids, "problems")
        self.size = ModelSize.of(self.source.skeleton())
        self.use_default_calibration()
        others = self._teacher.bytes_for(longest + settings.max_new_tokens) if self._teacher else 0
        self.plan = memory.plan_rl(self.size, self.settings, longest, others)
        self.use_defaults({"lr": self.settings.lr or self._default_learning_rate(for_data.get("lr"))})
        self.record_choices()

    def _default_learning_rate(self, for_data: float | None) -> float:
        if self.settings.lora_rank:
            return for_data * LORA_LEARNING_RATE_FACTOR if for_data else LORA_LEARNING_RATE
        return for_data or float(f"{RELATIVE_LR * self.source.typical_weight:.1e}")

    def calibration_text(self) -> Iterator[Example]:
        return self.own_replies(self.task.problems, self.task.sampling(1), self.task.agent)

    def load(self) -> None:
        from posttrain.train.rl_loss import RLLoss

        super().load()
        settings = self.settings
        self.loss = RLLoss(
            self.policy, self.source, settings, self._teacher.load() if self._teacher else None
        )
        self.order = ProblemOrder(self.task.rows, settings.seed, settings.shuffle, settings.rest_epochs)
        self.rewarder = Rewarder(self.reward, settings.group_size, self.task.problems)
        if self.held_out:
            self.held_out_rewarder = Rewarder(self.reward, settings.group_size, self.held_out.problems)
        self.prompts_seen = self.tokens_seen = 0
        self.evaluations: dict[int, Evaluation] = {}

    # Resuming.

    def state(self) -> dict[str, Any]:
        ends = sorted({min(self.evaluations), max(self.evaluations)}) if self.evaluations else []
        return {
            "prompts_seen": self.prompts_seen,
            "tokens_seen": self.tokens_seen,
            "evaluations": {step: asdict(self.evaluations[step]) for step in ends},
            "aligned": self.loss.aligned,
            "band_noise": self.loss.noise,
            "order": self.order.state(),
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.prompts_seen, self.tokens_seen = state["prompts_seen"], state["tokens_seen"]
        self.evaluations = TypeAdapter(dict[int, Evaluation]).validate_python(state["evaluations"])
        self.loss.aligned &= state["aligned"]
        self.loss.noise = state["band_noise"]
        self.order.restore(state.get("order"), self.prompts_seen)

    def fingerprints(self) -> dict[str, str]:
        tools = {"--tools and --environment": self.toolbox.digest} if self.toolbox else {}
        return super().fingerprints() | tools | (self._teacher.source.fingerprints() if self._teacher else {})

    def open_run(self, fingerprints: Mapping[str, str]) -> AbstractContextManager[RunLogger]:
        """A run that stopped because its reward failed may go on with a mended one."""
        if self.reward and (
            failed := current_group().on_rank_zero(lambda: self._failed_reward(fingerprints))
        ):
            # It is opened as the run that it was, so that all else is seen to be the same.
            with super().open_run({**fingerprints, "--reward": failed}) as run:
                run.replace_fingerprints(fingerprints)
            logger.warning(
                "The reward has changed since it failed, and the run goes on with the new one. Earlier "
                "figures, the held-out reward before training among them, are of the old one."
            )
        return super().open_run(fingerprints)

    def _failed_reward(self, fingerprints: Mapping[str, str]) -> str | None:
        """Returns the stored digest of a reward that gave nothing at the last step, and was edited since."""
        assert self.settings.out
        stored = RunFolder.stored_manifest(self.settings.out)
        if not stored or stored.command != self.command or stored.fingerprint_version == 1:
            return None
        if (digest := stored.fingerprints.get("--reward")) == fingerprints["--reward"]:
            return None
        lines = StepLog(expanded(self.settings.out) / "metrics.jsonl").read()
        return digest if lines and lines[-1].get("reward") is None else None

    # What the user is told.

    def announce(self) -> None:
        policy = self.policy
        logger.info(
            f"{policy.network.size / 1e6:,.1f}M parameters at {policy.quant} on {policy.backend}, "
            f"{counted(len(self.task.rows), 'problem')}, a learning rate of {self.settings.lr:g}, "
            f"at most about {self.plan}."
        )
        if (processes := current_group().size) > self.settings.prompts_per_step:
            logger.warning("Some of the %d processes will be idle. Raise --prompts-per-step.", processes)

    def status(self, metrics: Metrics) -> str:
        return rl_metrics.status(metrics)

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        return rl_metrics.warnings(history, window=min(rl_metrics.WINDOW, self.steps))

    def fault(self, history: Sequence[Metrics]) -> str | None:
        latest = history[-MOST_STEPS_WITHOUT_REWARD:]
        if len(latest) < MOST_STEPS_WITHOUT_REWARD or any(line["reward"] is not None for line in latest):
            return None
        return (
            f"--reward gave no number for any response in steps {latest[0]['step']} to {latest[-1]['step']}: "
            f"{self.rewarder.last_failure}"
        )

    def summary(self, run: RunLogger) -> RLResult:
        if self.held_out and self.steps_done not in self.evaluations:
            self.evaluate()
        return RLResult.of(run, self)

    def dry_run(self) -> DryRunResult:
        return try_rl(self)
