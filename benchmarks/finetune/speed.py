"""One epoch of `posttrain sft` beside TRL's SFTTrainer, on the same rows, each in a process of its own.

With --dpo it is `posttrain dpo` beside DPOTrainer, and a row's rejected reply is the next row's response.
Loading and saving are not timed. Reading images, the vision tower and the reference log-probabilities are.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import markdown
from benchmarks.speed.machine import in_own_process, peak_memory_bytes, this_machine
from posttrain.data import Conversation, Conversations
from posttrain.data.messages import images_in

BATCH, LR, MAX_TOKENS = 8, 5e-5, 2048
TRL = {
    "TRL, padded": {"per_device_train_batch_size": BATCH},
    "TRL, one row a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    "TRL, padding-free": {"per_device_train_batch_size": BATCH, "padding_free": True, "max_length": None},
}
TRL_DPO = {
    "TRL, padded": {"per_device_train_batch_size": BATCH},
    "TRL, one pair a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
}
_TRL_CONFIG = {
    "num_train_epochs": 1,
    "learning_rate": LR,
    "max_length": MAX_TOKENS,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="single-turn rows, with or without images")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    add("--rows", type=int, default=32, help="from the top of the data")
    add("--quant", nargs="+", default=["none", "w8a16"], help="our schemes")
    add("--peers", nargs="+", default=list(TRL), choices=list(TRL), help="TRL's settings")
    add("--dpo", action="store_true", help="train on preference pairs")
    args = parser.parse_args(argv)

    has_images = images_in(_rows(args)[0].messages)
    peers = {name: TRL[name] for name in args.peers if not (has_images and "padding_free" in TRL[name])}
    peers = dict(TRL_DPO) if args.dpo else peers
    if this_machine().has_bf16:
        peers |= {f"{name}, bf16": options | {"bf16": True} for name, options in peers.items()}
    jobs = {name: (_trl_dpo if args.dpo else _trl, options) for name, options in peers.items()}
    jobs |= {f"posttrain, `{quant}`": (_our_dpo if args.dpo else _ours, quant) for quant in args.quant}
    results = {}
    for name, (function, choice) in jobs.items():
        with tempfile.TemporaryDirectory() as out:
            results[name] = in_own_process(function, args, choice, out, is_peer=name in peers)
    seconds, memory, _ = min(results[name] for name in peers)
    table = [
        {
            "Trainer": name,
            "Seconds": f"{own:.1f}",
            "Speed": f"{seconds / own:.2f}×",
            "Peak GB": f"{peak / 1e9:.1f}",
            "Memory": f"{peak / memory:.2f}×",
            "First loss": f"{loss:.4f}",
        }
        for name, (own, peak, loss) in results.items()
    ]
    print(markdown.table(table), f"\n\nRatios are to TRL's fastest. {this_machine().processor}.")
    return 0


def _rows(args: argparse.Namespace) -> list[Conversation]:
    return [
        row for row in itertools.islice(Conversations(args.data), args.rows) if isinstance(row, Conversation)
    ]


def _ours(args: argparse.Namespace, quant: str, out: str) -> tuple[float, int, float]:
    import posttrain
    from posttrain.tables import read_rows

    settings = {"batch_size": BATCH, "lr": LR, "max_tokens": MAX_TOKENS, "shuffle": False, "limit": args.rows}
    result = posttrain.sft(model=args.model, data=args.data, out=out, quant=quant, **settings)
    return result.seconds, peak_memory_bytes(), next(read_rows(Path(out, "metrics.jsonl"))).values["loss"]


def _pairs(args: argparse.Namespace) -> list[dict[str, Any]]:
    rows = _rows(args)
    return [
        {
            "prompt": [{"role": "user", "content": row.instruction}],
            "chosen": [{"role": "assistant", "content": row.response}],
            "rejected": [{"role": "assistant", "content": other.response}],
        }
        for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)
    ]


def _our_dpo(args: argparse.Namespace, quant: str, out: str) -> tuple[float, int, float]:
    from posttrain.train.dpo import DPOSettings, DPOTrainer

    (data := Path(out, "pairs.jsonl")).write_text("".join(json.dumps(each) + "\n" for each in _pairs(args)))
    settings = {"batch_size": BATCH, "lr": LR, "max_tokens": MAX_TOKENS, "shuffle": False, "dry_run": True}
    trainer = DPOTrainer(DPOSettings(model=args.model, data=data, quant=quant, **settings))
    trainer.prepare()
    trainer.load()
    start = perf_counter()
    trainer.before_training({}, 0)
    losses = [trainer.step()[0]["loss"] for _ in range(trainer.steps)]
    return perf_counter() - start, peak_memory_bytes(), losses[0]


def _trl_dpo(args: argparse.Namespace, options: dict[str, Any], out: str) -> tuple[float, int, float]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    models = [AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32) for _ in range(2)]
    config = DPOConfig(out, **_TRL_CONFIG | options)
    return _timed(DPOTrainer(*models, args=config, train_dataset=Dataset.from_list(_pairs(args))))


def _timed(trainer: Any) -> tuple[float, int, float]:
    start = perf_counter()
    trainer.train()
    return perf_counter() - start, peak_memory_bytes(), trainer.state.log_history[0]["loss"]


def _trl(args: argparse.Namespace, options: dict[str, Any], out: str) -> tuple[float, int, float]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    rows, processor = [], AutoProcessor.from_pretrained(args.model)
    for row in _rows(args):
        images = [picture.open() for picture in images_in(row.messages)]
        question = row.instruction.replace("<image>", "")
        turns = {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": row.response}],
        }
        rows.append(turns | ({"images": images} if images else {}))
    model = (AutoModelForImageTextToText if images else AutoModelForCausalLM).from_pretrained(
        args.model, dtype=torch.float32
    )
    if images:
        model.get_encoder(modality="image").requires_grad_(False)
        processor.image_processor.do_image_splitting = False
    trainer = SFTTrainer(
        model,
        SFTConfig(out, **_TRL_CONFIG | options),
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
    )
    return _timed(trainer)


if __name__ == "__main__":
    sys.exit(main())
