"""Steps of the agent in examples/agent, against TRL's GRPOTrainer with the same tools and rewards.

python -m benchmarks.agent [--steps N] [--model M]
"""

import argparse
import json
import resource
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from time import perf_counter

from benchmarks.markdown import table
from benchmarks.speed.machine import in_own_process, this_machine

EXAMPLE = Path(__file__).parents[1] / "examples/agent"
LEARNING_RATE = 1e-9  # Both sides then sample from the same model at every step.
MICRO_BATCH = 2  # About 900 tokens, as in benchmarks/speed.


def never_equal(completions, **_):
    return [at * 1e-3 for at in range(len(completions))]


def ours(recipe, every_group=False):
    import posttrain

    extra = (
        {"reward": [*recipe["reward"], f"{__file__}:never_equal"], "reward-weight": None}
        if every_group
        else {}
    )
    out = posttrain.rl(**recipe | extra, out=f"run-{every_group}", shuffle=False).out
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def trl(recipe, dtype="float32"):
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    tools, rewards, steps = runpy.run_path("tools.py"), runpy.run_path("rewards.py"), []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = perf_counter()

        def sampled(self, completions, **_):
            calls = sum(message["role"] == "tool" for each in completions for message in each)
            steps.append({"rollout_seconds": perf_counter() - self.start, "tool_calls": calls})
            return [0.0] * len(completions)

        def on_step_end(self, *_, **__):
            steps[-1]["seconds"] = perf_counter() - self.start

    # TRL has no parser for Granite's calls, which are written as Qwen's are.
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"], padding_side="left")
    if "<|start_of_role|>" in tokenizer.chat_template:
        anchor = {"start_anchor": "<|start_of_role|>assistant<|end_of_role|>"}
        parser = json.dumps(qwen3_template | anchor).replace("im_end", "end_of_text")
        tokenizer.response_template = json.loads(parser)
    rows = map(json.loads, Path(recipe["data"]).read_text().splitlines())
    data = [{"prompt": [{"role": "user", "content": r["question"]}], "answer": r["answer"]} for r in rows]
    config = GRPOConfig(
        output_dir="trl",
        model_init_kwargs={"dtype": dtype, "device_map": None},
        use_cpu=True,
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        learning_rate=recipe["lr"],
        max_steps=recipe["steps"],
        num_generations=recipe["group-size"],
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=recipe["prompts-per-step"] * recipe["group-size"] // MICRO_BATCH,
        max_completion_length=recipe["max-new-tokens"],
        max_tool_calling_iterations=recipe["max-turns"] - 1,
        temperature=recipe["temperature"],
        reward_weights=[*recipe["reward-weight"], 0],
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    stopwatch = Stopwatch()
    functions = [*(rewards[each.partition(":")[2]] for each in recipe["reward"]), stopwatch.sampled]
    GRPOTrainer(
        *(recipe["model"], functions, config, Dataset.from_list(data)),
        processing_class=tokenizer,
        tools=[tools["colleagues"], tools["room_of"]],
        callbacks=[stopwatch],
    ).train()
    return steps


def _measured(contender, *arguments):
    steps, unit = contender(*arguments), 1 if sys.platform == "darwin" else 1024
    means = {
        name: fmean(each[name] for each in steps) for name in ("seconds", "rollout_seconds", "tool_calls")
    }
    return means | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def main():
    recipe = tomllib.loads((EXAMPLE / "rl.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--model", default=recipe["model"])
    recipe = {name: value for name, value in recipe.items() if not name.startswith(("eval", "out", "keep"))}
    recipe |= vars(parser.parse_args()) | {"lr": LEARNING_RATE}
    contenders = {
        "TRL, fp32": (trl, recipe),
        **({"TRL, bf16": (trl, recipe, "bfloat16")} if this_machine().has_bf16 else {}),
        "`w8a16`, every group trained": (ours, recipe, True),
        "`w8a16`, the default": (ours, recipe),
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder, chdir(shutil.copytree(EXAMPLE, Path(folder, "agent"))):
        subprocess.run([sys.executable, "make_data.py"], check=True)
        for name, work in contenders.items():
            results[name] = in_own_process(_measured, *work, is_peer=name.startswith("TRL"))
            print(name, results[name], file=sys.stderr, flush=True)
    fastest = min(each["seconds"] for name, each in results.items() if name.startswith("TRL"))
    rows = [
        {
            "": name,
            "Seconds": f"{each['seconds']:.0f}",
            "Sampling": f"{each['rollout_seconds']:.0f}",
            "Tool calls": f"{each['tool_calls']:.0f}",
            "Against TRL's fastest": f"{fastest / each['seconds']:.1f}×",
            "Peak GB": f"{each['peak']:.1f}",
        }
        for name, each in results.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
