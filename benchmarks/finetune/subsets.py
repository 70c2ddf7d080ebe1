"""Fixed subsets of visual question sets, for examples/testbed-vision.toml."""

import argparse
import random
import sys
from pathlib import Path

from posttrain.core import strict_json
from posttrain.tables import read_rows


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs="+", help="each holds train.jsonl and test.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/subsets"), help="holds the subsets")
    parser.add_argument("--train", type=int, default=800, help="questions from each set")
    parser.add_argument("--test", type=int, default=60, help="questions from each set")
    args = parser.parse_args(argv)

    files: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for folder in args.folders:
        train, test = (_shuffled(folder / f"{split}.jsonl") for split in ("train", "test"))
        asked = {(row["image"], row["question"].casefold()) for row in test}
        unasked = [row for row in train if (row["image"], row["question"].casefold()) not in asked]
        files["train"] += unasked[: args.train]
        files["test"] += files.setdefault(folder.name, test[: args.test])
    args.out.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (args.out / f"{name}.jsonl").write_text("".join(f"{strict_json.dumps(row)}\n" for row in rows))
    return 0


def _shuffled(path: Path) -> list[dict[str, str]]:
    """Answers are lower-cased, as the sets differ in that."""
    rows = [
        {
            "image": str((path.parent / row.values["image"]).resolve()),
            "question": row.values["question"],
            "answer": str(row.values["answer"]).lower(),
        }
        for row in read_rows(path)
    ]
    return random.Random(0).sample(rows, len(rows))


if __name__ == "__main__":
    sys.exit(main())
