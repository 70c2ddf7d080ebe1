"""Fine-tune SmolVLM on a fixed subset of a visual question set, and check the saved model in `transformers`.

The subset is every question on a split's first few images. Where held-out questions share their images with
training ones, as in VQA-RAD, the training questions are those on the same images.
"""

import argparse
import sys
from collections.abc import Collection
from pathlib import Path

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import posttrain
from benchmarks import markdown
from posttrain.tables import Row, read_rows, write_rows

MAX_NEW_TOKENS = 16


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--data", type=Path, required=True, default=argparse.SUPPRESS, help="holds train.jsonl and test.jsonl"
    )
    add("--out", type=Path, default=Path("runs/vision"), help="holds the subsets and the run")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a Hub id or a folder")
    add("--train-images", type=int, default=24, help="if the splits share no images")
    add("--test-images", type=int, default=12, help="the first of the test split")
    add("--epochs", type=float, default=1, help="over the subset")
    add("--lr", type=float, default=1e-4, help="the peak")
    add("--checked", type=int, default=4, help="questions also answered by plain transformers")
    args = parser.parse_args(argv)

    out, (train, test) = (
        args.out / args.data.name,
        ([*read_rows(args.data / f"{each}.jsonl")] for each in ("train", "test")),
    )
    held_out = first_images(test, args.test_images)
    asked = {(row.values["image"], row.values["question"].casefold()) for row in test}
    train = [row for row in train if (row.values["image"], row.values["question"].casefold()) not in asked]
    subsets = {
        "train": on_images(train, held_out) or on_images(train, first_images(train, args.train_images)),
        "test": on_images(test, held_out),
    }
    for name, rows in subsets.items():
        write_rows(rows, out / f"{name}.jsonl")
    shared = {"image_folder": args.data, "max_new_tokens": MAX_NEW_TOKENS}
    result = posttrain.sft(
        model=args.model,
        data=out / "train.jsonl",
        benchmark=out / "test.jsonl",
        out=out / "run",
        epochs=args.epochs,
        lr=args.lr,
        **shared,
    )

    [before], [after] = result.benchmarks_before, result.benchmarks
    kinds = {
        "All": (before, after),
        "Yes/no": (before.yes_no, after.yes_no),
        "Open": (before.open, after.open),
    }
    table = [
        {
            "Questions": f"{kind} ({new.rows})",
            "Majority answer": f"{new.majority:.0%}",
            "Before": f"{old.accuracy:.0%}",
            "After": f"{new.accuracy:.0%} ({new.interval[0]:.0%} to {new.interval[1]:.0%})",
        }
        for kind, (old, new) in kinds.items()
        if old and new
    ]
    print(markdown.table(table), f"\n\n{result.rows} training questions, {result.steps} steps.")
    (responses := out / "responses.jsonl").unlink(missing_ok=True)
    posttrain.eval(
        model=result.out, data=out / "test.jsonl", limit=args.checked, responses=responses, **shared
    )
    plain = _plain_answers(result.model, subsets["test"][: args.checked], args.data)
    same = sum(
        ours.values["response"].strip() == theirs
        for ours, theirs in zip(read_rows(responses), plain, strict=True)
    )
    print(f"Plain transformers gives the same answer to {same} of {len(plain)} questions.")
    return 0


def first_images(rows: list[Row], count: int) -> list[str]:
    return list(dict.fromkeys(row.values["image"] for row in rows))[:count]


def on_images(rows: list[Row], images: Collection[str]) -> list[Row]:
    return [row for row in rows if row.values["image"] in images]


def _plain_answers(folder: str, rows: list[Row], images: Path) -> list[str]:
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    answers = []
    for row in rows:
        parts = [{"type": "image"}, {"type": "text", "text": row.values["question"]}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(
            text=[text], images=[[Image.open(images / row.values["image"])]], return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        answers.append(
            processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        )
    return answers


if __name__ == "__main__":
    sys.exit(main())
