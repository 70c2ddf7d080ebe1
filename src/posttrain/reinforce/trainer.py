"""One RL step: draw prompts, sample, reward, compute advantages, update."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from posttrain.core.statistics import known_mean
from posttrain.evaluation import error_tokens
from posttrain.learner import Shards
from posttrain.model import Network
from posttrain.objectives.advantages import length_penalty
from posttrain.policy import Policy
from posttrain.reinforce import budget, shared, task
from posttrain.reinforce.evaluation import Evaluation, RewardChange, mean_rewards
from posttrain.reinforce.job import Job
from posttrain.reinforce.order import Order
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.update import Updater, objective_for
from posttrain.runs import Checkpoint
from posttrain.sampler import ActivationAllocator
from posttrain.training.journal import Metrics
from posttrain.training.learning import learner_for, lora_for

Group = list[Sample]


@dataclass
class Counters:
    step: int = 0
    prompts_seen: int = 0
    tokens_seen: int = 0
    evaluations: dict[int, Evaluation] = field(default_factory=dict)


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, (settings := job.settings)
        shards, lora = Shards(), lora_for(settings, settings.seed)
        self.policy = Policy(
            job.source, settings.quant, lora, divide=shards.divide if settings.shard else None
        )
        self.counters = Counters()
        network, scheme = self.policy.network, budget.learner_scheme(settings)
        self.learner = learner_for(self.policy, scheme, shards, settings, job.plan.micro_batch_tokens)
        exact = all(shards.group.gather(self.policy.exact))
        aligned = exact and scheme.weight_bits == self.policy.scheme.weight_bits
        reference = (
            Network(
                job.source.load(as_saved=True), frozen=True, image_store=self.policy.tokenizer.image_store
            )
            if settings.kl
            else None
        )
        self._updater = Updater(self.learner, settings, reference, aligned)
        self._sampler = replace(self.policy.sampler, cache_slots=job.plan.cache_slots)
        self._activation_cache = (
            network.activation_cache(job.plan.kept_rows, scheme) if job.plan.kept_rows else None
        )
        self._order = Order(job.train.rows, settings.seed, settings.shuffle)
        self.judge = shared.judge(job.reward, settings.group_size, settings.steps, job.train.items)
        self._held_out_judge = shared.judge(
            job.reward, settings.group_size, settings.steps, job.held_out.items if job.held_out else ()
        )

    @property
    def steps_done(self) -> int:
        return self.counters.step

    def step(self) -> tuple[Metrics, list[Sample]]:
        step, start = self.counters.step + 1, perf_counter()
        allocator = (
            ActivationAllocator(self._activation_cache)
            if self._activation_cache and self._updater.aligned
            else None
        )
        groups, logged = self._draw_groups(step, allocator)
        sampled = perf_counter()

        chosen = [group for group in groups if _has_signal(group)] if self.settings.redraws else groups
        for group in chosen:
            self._set_advantages(group)
        lr = (self.settings.lr or 0) * min(1, step / (self.settings.warmup_steps or 1))
        updated = self._updater.update(
            _flat(chosen or groups), allocator.activation_cache if allocator else None, step, lr
        )
        end = perf_counter()

        self.counters.step = step
        times = {"seconds": end - start, "rollout_seconds": sampled - start, "update_seconds": end - sampled}
        rewards = _named("rewards/", mean_rewards(_flat(groups))) | _named("reward/", logged)
        metrics = {"step": step} | _describe(groups) | updated | times | self.totals() | {"lr": lr} | rewards
        return metrics, _flat(groups)

    def totals(self) -> Metrics:
        counters, size = self.counters, self.policy.network.size
        return {
            "params": size,
            "prompts_seen": counters.prompts_seen,
            "unique_prompts_seen": self._order.unique(counters.prompts_seen),
            "samples_seen": counters.prompts_seen * self.settings.group_size,
            "tokens_seen": counters.tokens_seen,
            "flops": 6.0 * self.job.size.active_parameters * counters.tokens_seen,
        }

    def evaluate(self) -> Metrics:
        """Greedily, with the quantized policy that is being trained."""
        assert self.job.held_out
        greedy = replace(task.sampling(self.settings, self.policy.tokenizer, n=1), temperature=0)
        answers = shared.draw(self._sampler, self.job.held_out.items, greedy)
        counters = self.counters
        self._held_out_judge.reward_held_out(answers, 1, counters.step, **self._progress())
        result = counters.evaluations[counters.step] = Evaluation.of(answers, per_row=1)
        metrics = {
            "eval_accuracy": result.accuracy,
            "eval_interval": result.interval,
            "eval_grader": result.grader,
            "eval_reward": result.reward,
        }
        if not self.job.reward:
            return metrics
        metrics |= {"eval_reward_interval": result.reward_interval} | _named("eval_rewards/", result.rewards)
        if counters.step and (change := RewardChange.of(counters.evaluations[0], result)):
            metrics["eval_reward_change"] = asdict(change)
        return metrics

    def state(self) -> dict[str, Any]:
        """With the learner's tensors, all that resuming needs."""
        counters = self.counters
        ends = {min(counters.evaluations), max(counters.evaluations)} if counters.evaluations else set()
        return {
            "prompts_seen": counters.prompts_seen,
            "tokens_seen": counters.tokens_seen,
            "evaluations": {step: asdict(counters.evaluations[step]) for step in sorted(ends)},
            "optimizer_steps": self.learner.optimizer.steps,
            "aligned": self._updater.aligned,
            "band_noise": self._updater.noise,
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        evaluations = TypeAdapter(dict[int, Evaluation]).validate_python(state["evaluations"])
        self.counters = Counters(checkpoint.step, state["prompts_seen"], state["tokens_seen"], evaluations)
        self.learner.optimizer.steps = state["optimizer_steps"]
        self._updater.aligned &= state["aligned"]
        self._updater.noise = state["band_noise"]

    def _draw_groups(
        self, step: int, allocator: ActivationAllocator | None
    ) -> tuple[list[Group], dict[str, float]]:
        """Every group drawn, those that were redrawn included, and what the reward function logged."""
        settings, counters, size = self.settings, self.counters, self.settings.group_size
        groups, logged = list[Group](), dict[str, float]()
        for attempt in range(1 + (settings.redraws or 0)):
            missing = settings.prompts_per_step - sum(map(_has_signal, groups))
            if not missing:
                break
            sampling = task.sampling(settings, self.policy.tokenizer, size, step, attempt)
            items = self._order.take(counters.prompts_seen + len(groups), missing)
            drawn = shared.draw(self._sampler, items, sampling, allocator)
            logged = self.judge.reward(drawn, counters.step, **self._progress()) | logged
            groups += [drawn[at : at + size] for at in range(0, len(drawn), size)]
        # Counted last, so that a step which is given up leaves no trace.
        counters.prompts_seen += len(groups)
        counters.tokens_seen += sum(
            len(s.rollout.prompt_ids) + len(s.rollout.token_ids) for s in _flat(groups)
        )
        return groups, logged

    def _progress(self) -> dict[str, float]:
        """Under the names that TRL's `trainer_state` has."""
        return {
            "epoch": self.counters.prompts_seen / len(self.job.train.rows),
            "num_input_tokens_seen": self.counters.tokens_seen,
        }

    def _set_advantages(self, group: Group) -> None:
        limit, share = self.settings.max_new_tokens, self.settings.length_penalty or 0
        shaped = [
            None
            if each.reward is None
            else each.reward + length_penalty(len(each.rollout.token_ids), limit, share)
            for each in group
        ]
        for sample, advantage in zip(group, objective_for(self.settings).advantage(shaped), strict=True):
            sample.advantage = advantage


def _flat(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def _named(prefix: str, figures: Mapping[str, float | None]) -> Metrics:
    return {prefix + name: value for name, value in figures.items()}


def _has_signal(group: Group) -> bool:
    return len({sample.reward for sample in group} - {None}) > 1


def _describe(groups: Sequence[Group]) -> Metrics:
    drawn = _flat(groups)
    rewards = [sample.reward for sample in drawn if sample.reward is not None]
    lengths, errors = [len(sample.rollout.token_ids) for sample in drawn], [s.error_flags for s in drawn]
    return {
        "reward": fmean(rewards) if rewards else None,
        "accuracy": known_mean(sample.correct for sample in drawn),
        "samples": len(drawn),
        "completion_tokens": sum(lengths),
        "entropy": fmean([sample.rollout.entropy for sample in drawn], lengths),
        "equal_groups": fmean(not _has_signal(group) for group in groups),
        "cut_off": fmean(sample.cut_off for sample in drawn),
        "no_answer": fmean(sample.unanswered for sample in drawn),
        "reward_failures": len(drawn) - len(rewards),
        "error_token_rate": float(np.concatenate(errors).mean()),
        "error_token_rate_by_position": error_tokens.rate_by_position(errors),
    }
