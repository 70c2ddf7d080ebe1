"""The jobs whose outputs lie in stored/, a folder for each release that changed a format.

`python -m tests.compatibility.stored NAME` writes a new one. Those already there never change.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from posttrain.cli import main
from tests import tiny

STORED = Path(__file__).with_suffix("")
_HERE = "$HERE"
"""Stands for the folder, where a format holds an absolute path."""

_TRAINING = "--model base --data rows.jsonl --steps 2 --lr 0.01 --memory-gb 4"
_COMMANDS = [
    f"rl {_TRAINING} --out rl --reward reward.py --prompts-per-step 2 --group-size 2 --max-new-tokens 4",
    f"sft {_TRAINING} --out sft --batch-size 2 --schedule constant",
    f"sft {_TRAINING} --out lora --batch-size 2 --schedule constant --lora-rank 2",
    f"sft {_TRAINING} --out packed --schedule constant --quant w4a8 --lora-rank 2 --lora-base packed",
    "score --model base --data rows.jsonl --out scores --limit 4",
    "fit curve.csv --law rl-data --out fit.json",
    "sweep sweep.toml --out sweep --no-keep-models",
    "trial scores --by length --eval-data rows.jsonl --tokens 30 --steps 1 --seeds 2 --out trial",
]
_INPUTS = {
    "rows.jsonl": "".join(json.dumps({"question": f"{n} + 2?", "answer": n + 2}) + "\n" for n in range(6)),
    "reward.py": "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
    "    return sum(map(ord, solution_str)) % 10 / 10\n",
    # Half the loss for sixteen times the samples, give or take a thousandth.
    "curve.csv": "params,samples,loss\n"
    + "".join(f"1B,{n},{0.8 * n**-0.25 + (-1) ** n / 1000:.4f}\n" for n in range(1, 13)),
    "sweep.toml": 'command = "sft"\n\n[settings]\nmodel = "base"\ndata = "rows.jsonl"\nsteps = 1\n',
}
_MICRO = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


def write(folder):
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        tiny.save("base", "llama", **_MICRO, num_attention_heads=2, num_key_value_heads=1)
        for name, text in _INPUTS.items():
            Path(name).write_text(text)
        for command in _COMMANDS:
            assert main(command.split()) == 0, command
    for path in [*folder.rglob(".lock"), *folder.rglob("*.log"), *folder.rglob("README.md")]:
        path.unlink()
    for path in [*folder.rglob("__pycache__"), folder / "trial" / "runs"]:
        shutil.rmtree(path)
    _replace(folder, str(folder.resolve()), _HERE)


def unpack(release, folder):
    """A copy of the release's outputs, as if they had been written in `folder`."""
    shutil.copytree(release, folder, dirs_exist_ok=True)
    _replace(folder, _HERE, folder.resolve().as_posix())


def _replace(folder, old, new):
    for path in [*folder.rglob("*.json"), *folder.rglob("*.toml")]:
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


if __name__ == "__main__":
    write(STORED / sys.argv[1])
