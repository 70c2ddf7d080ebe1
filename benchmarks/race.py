"""Held-out accuracy against wall time, for posttrain, TRL and, if it is given, an earlier posttrain.

The task is the built-in word problems, written to files, so that each version uses its general defaults. TRL
gets the learning rate that we chose. Evaluation is not timed. Run it alone. Finished contenders are saved.
"""

import argparse
import json
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks import markdown
from benchmarks.speed import rewards
from benchmarks.speed.machine import in_own_process, this_machine
from posttrain.data import load_problems
from posttrain.runs import RunFolder
from posttrain.runs.output import StepLog

PROMPTS, SAMPLES, NEW_TOKENS, TEMPERATURE = 8, 8, 16, 0.8
TRL = "TRL"


class Point(NamedTuple):
    step: int
    seconds: float
    accuracy: float


def write_task(folder: Path, rows: int) -> None:
    for split, limit in (("train", None), ("test", rows)):
        problems = load_problems(f"builtin:arithmetic:{split}", split=split).problems[:limit]
        lines = (json.dumps({"question": each.prompt, "answer": each.answer}) + "\n" for each in problems)
        (folder / f"{split}.jsonl").write_text("".join(lines))


def ours(args: argparse.Namespace, python: str, name: str, steps: int) -> list[Point]:
    """The mean curve of several seeds, since the time at which one noisy curve crosses a level is luck."""
    curves = [one_seed(args, python, f"{name}-{seed}", steps, seed) for seed in range(args.seeds)]
    return [
        Point(points[0].step, fmean(each.seconds for each in points), fmean(each.accuracy for each in points))
        for points in zip(*curves, strict=True)
    ]


def one_seed(args: argparse.Namespace, python: str, name: str, steps: int, seed: int) -> list[Point]:
    """Goes through the command line, which every version has."""
    flags = {"model": args.model, "data": "train.jsonl", "eval-data": "test.jsonl", "out": name, "seed": seed}
    flags |= {"steps": steps, "eval-every": steps // args.points, "max-new-tokens": NEW_TOKENS, "stop": "\n"}
    command = [python, "-m", "posttrain", "rl", *(f"--{flag}={value}" for flag, value in flags.items())]
    subprocess.run(command, cwd=args.out, stdout=sys.stderr, check=True)
    lines = StepLog(args.out / name / "metrics.jsonl").read()
    return [
        Point(line["step"], seconds, line["eval_accuracy"])
        for line, seconds in zip(lines, accumulate(each.get("seconds", 0) for each in lines), strict=True)
        if "eval_accuracy" in line
    ]


def peer(args: argparse.Namespace) -> list[Point]:
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    train, test = (
        load_problems(str(args.out / f"{split}.jsonl"), split=split).problems for split in ("train", "test")
    )
    bf16, points = this_machine().has_bf16, []

    def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
        return rewards.correct([text.partition("\n")[0] for text in completions], answer)

    class Clock(TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = perf_counter()

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            self.seconds += perf_counter() - self.start
            if state.global_step % (args.steps // args.points) == 0:
                evaluate(state.global_step, self.seconds)

    def evaluate(step: int, seconds: float) -> None:
        tokenizer = trainer.processing_class
        inputs = tokenizer([e.prompt for e in test], return_tensors="pt", padding=True, padding_side="left")
        was_training = trainer.model.training
        ids = trainer.model.eval().generate(
            **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=ends
        )
        trainer.model.train(was_training)
        texts = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        points.append(Point(step, seconds, sum(correct(texts, [each.answer for each in test])) / len(test)))

    words = AutoTokenizer.from_pretrained(args.model)
    ends = [words.eos_token_id, *words.encode("\n", add_special_tokens=False)]
    config = GRPOConfig(
        output_dir=str(args.out / TRL),
        # Steps this small would be lost on bf16 weights, so only the arithmetic is in bf16.
        model_init_kwargs={"dtype": torch.float32, "device_map": None},
        bf16=bf16,
        use_cpu=True,
        gradient_checkpointing=False,
        beta=0.0,
        loss_type="grpo",
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        learning_rate=RunFolder.stored_settings(str(args.out / "posttrain-0"))["lr"],
        lr_scheduler_type="constant",
        max_steps=args.steps,
        num_generations=SAMPLES,
        per_device_train_batch_size=2 * SAMPLES,
        gradient_accumulation_steps=PROMPTS // 2,
        max_completion_length=NEW_TOKENS,
        temperature=TEMPERATURE,
        generation_kwargs={"eos_token_id": ends, "cache_implementation": "static"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"prompt": each.prompt, "answer": each.answer} for each in train])
    trainer = GRPOTrainer(args.model, correct, config, rows, callbacks=[Clock()])
    evaluate(0, 0)
    trainer.train()
    return points


def seconds_to(accuracy: float, curve: list[Point]) -> float | None:
    """Returns when the curve first reaches `accuracy`, on a straight line between two evaluations."""
    for before, after in zip([curve[0], *curve], curve, strict=False):
        if after.accuracy >= accuracy:
            share = (after.accuracy - accuracy) / (after.accuracy - before.accuracy or 1)
            return after.seconds - share * (after.seconds - before.seconds)
    return None


def report(curves: dict[str, list[Point]], plot: Path) -> str:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Seconds of training", "ylabel": "Held-out accuracy, %"})
    for name, curve in curves.items():
        axes.plot([each.seconds for each in curve], [100 * each.accuracy for each in curve], "o-", label=name)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)
    shared = min(max(each.accuracy for each in curve) for curve in curves.values())
    return markdown.table(
        [
            {
                "Trainer": name,
                "Steps": str(curve[-1].step),
                "Seconds a step": f"{curve[-1].seconds / curve[-1].step:.1f}",
                "Last accuracy": f"{curve[-1].accuracy:.1%}",
                f"Seconds to {shared:.1%}": f"{seconds_to(shared, curve):.0f}",
            }
            for name, curve in curves.items()
        ]
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub id, or a folder's full path")
    add("--out", type=Path, default=Path("runs/race"), help="holds the runs, the curves and the plot")
    add("--steps", type=int, default=20, help="of each run; the earlier version takes twice as many")
    add("--seeds", type=int, default=5, help="of each posttrain; TRL is too slow to run more than once")
    add("--points", type=int, default=5, help="evaluations after the first")
    add("--rows", type=int, default=200, help="held-out problems")
    add("--earlier", help="the Python of an environment that has an earlier posttrain")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    write_task(args.out, args.rows)

    contenders = {"posttrain": lambda: ours(args, sys.executable, "posttrain", args.steps)}
    if args.earlier:
        contenders["posttrain, earlier"] = lambda: ours(args, args.earlier, "earlier", 2 * args.steps)
    contenders[TRL] = lambda: in_own_process(peer, args, is_peer=True)
    saved = args.out / "curves.json"
    curves = json.loads(saved.read_text()) if saved.exists() else {}
    for name, run in contenders.items():
        curves[name] = curves.get(name) or run()
        saved.write_text(json.dumps(curves))
    print(report({name: [Point(*each) for each in curves[name]] for name in curves}, args.out / "race.png"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
