"""Whether aimed and diverse selections beat random ones, by `posttrain trial` on two pools. It resumes."""

import itertools
import json
import random
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import tomli_w

import posttrain
from benchmarks.trials import conduct, study_parser
from posttrain.data import Conversation, Conversations

Rows = list[dict[str, str]]

TASKS = {
    "arithmetic": {"match": "math", "max_new_tokens": 8},
    "orders": {"match": "exact", "max_new_tokens": 32},
}
PUZZLES = ("word_sorting", "spell_backward", "family_relationships", "count_bits", "gcd", "leg_counting")
MOST_CHARACTERS, TARGET_ROWS = 400, 8


def _read(source: str | Path, most: int = 700) -> Rows:
    rows = (row for row in Conversations(str(source)) if isinstance(row, Conversation))
    pairs = ((row.instruction, row.response) for row in itertools.islice(rows, 5 * most))
    short = dict(pair for pair in pairs if len("".join(pair)) <= MOST_CHARACTERS)
    return [{"prompt": prompt, "completion": reply} for prompt, reply in short.items()][:most]


def kinds_of_row(others: Iterable[Path]) -> dict[str, Rows]:
    """Each kind's rows have distinct prompts, so slices of them hold one another out."""
    with TemporaryDirectory() as folder:
        script = Path(__file__).parents[2] / "examples/orders/make_data.py"
        subprocess.run([sys.executable, script], cwd=folder, check=True)
        kinds = {"orders": _read(Path(folder, "train.jsonl")), "arithmetic": _read("builtin:arithmetic")}
    kinds |= {name: _read(f"gym:{name}:size=400", 200) for name in PUZZLES}
    return kinds | {path.stem: _read(path) for path in others}


def _write(path: Path, rows: Iterable[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _trial(args: Namespace, scores: str, name: str, held_out: Rows, **flags: object) -> str:
    (further := args.out / "sft.toml").write_text(tomli_w.dumps({"lr": args.lr, "quant": "w8a16"}))
    shared = {name: getattr(args, name) for name in ("seeds", "steps", "workers", "tokens")}
    eval_data = _write(args.out / f"{name}-held-out.jsonl", held_out)
    result = posttrain.trial(scores, eval_data=eval_data, out=args.out / name, sft=further, **shared | flags)
    return f"## {name}\n\n{result}\n"


def aimed(args: Namespace, kinds: dict[str, Rows], task: str) -> str:
    """An eighth of the pool is of each task."""
    chance, share = random.Random(0), args.pool // 8
    rest = [row for name, rows in kinds.items() if name not in TASKS for row in rows]
    pool = [row for name in TASKS for row in kinds[name][:share]] + chance.sample(rest, args.pool - 2 * share)
    chance.shuffle(pool)
    target, held_out = kinds[task][share:][:TARGET_ROWS], kinds[task][share + TARGET_ROWS :][: args.rows]
    files = {
        "data": _write(args.out / "mixed.jsonl", pool),
        "target": _write(args.out / f"{task}.jsonl", target),
    }
    scores = posttrain.score(model=args.model, **files, out=args.out / "mixed").out
    chosen = posttrain.select(scores, tokens=args.tokens, out=args.out / f"{task}-chosen.jsonl").selected
    report = _trial(args, scores, task, held_out, by="similarity", measure="accuracy", **TASKS[task])
    on_target = sum(pool[at] in kinds[task] for at in chosen)
    return f"{report}\n{on_target} of {len(chosen)} chosen rows are of the task.\n"


def repetitive(args: Namespace, kinds: dict[str, Rows]) -> str:
    """The kinds' shares follow Zipf's law, as do a row's copies within its kind. Held out, they are equal."""
    chance, each = random.Random(0), args.rows // len(kinds)
    held_out, pool = [row for rows in kinds.values() for row in rows[:each]], []
    for rows in chance.choices(
        [*kinds.values()], [1 / (1 + at) for at in range(len(kinds))], k=args.pool // 4
    ):
        pool += chance.choices(rows[each:], [1 / (1 + at) for at in range(len(rows) - each)])
    data = _write(args.out / "repetitive.jsonl", pool)
    scores = posttrain.score(model=args.model, data=data, metrics="gradient", out=args.out / "repetitive").out
    report = _trial(args, scores, "no-target", held_out, by="distinct,diversity")
    return f"{report}\n{len({row['prompt'] for row in pool})} of the pool's {len(pool)} rows are distinct.\n"


def study(args: Namespace) -> str:
    kinds = kinds_of_row(args.others)
    return "\n".join([*(aimed(args, kinds, task) for task in TASKS), repetitive(args, kinds)])


def main(argv: list[str] | None = None) -> int:
    parser = study_parser("spectra.pools", __doc__, "HuggingFaceTB/SmolLM2-135M", seeds=3, steps=24, rows=100)
    add = parser.add_argument
    add("--others", type=Path, nargs="*", default=[], help="further files of instructions, to mix in")
    add("--pool", type=int, default=2000, help="rows in the mixed pool; the repetitive one has a quarter")
    add("--tokens", type=int, default=4000, help="in each selection")
    add("--lr", type=float, default=1e-4, help="of each run")
    return conduct(study, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
