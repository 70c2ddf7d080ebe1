"""How much of a gain in accuracy is only the form of the answer. It reads two files from `eval --responses`.

A lenient grader accepts the gold number anywhere in a response's last sentence. What remains of the gain
under it, and on the problems that both models finished, is not owed to the form.
"""

import argparse
import re
from typing import Any

import numpy as np

from benchmarks import markdown
from benchmarks.trials import with_interval
from posttrain.tables import read_rows


def is_in_last_sentence(line: dict[str, Any]) -> bool:
    last = re.split(r"(?<=[.!?])\s+|\n+", line["response"].strip())[-1]
    numbers = re.findall(r"\d+(?:\.\d+)?", last.replace(",", ""))
    return line["correct"] or float(line["answer"].replace(",", "")) in map(float, numbers)


def compare(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> str:
    pairs = list(zip(before, after, strict=True))
    finished = [pair for pair in pairs if all(each["finish_reason"] == "stop" for each in pair)]
    rows = []
    for name, chosen, is_right in (
        ("As graded", pairs, lambda line: line["correct"]),
        ("Where both finished", finished, lambda line: line["correct"]),
        ("Leniently, where both finished", finished, is_in_last_sentence),
    ):
        first, second = 100 * np.array([[*map(is_right, pair)] for pair in chosen]).T
        scores = {"Before": f"{first.mean():.1f}%", "After": f"{second.mean():.1f}%"}
        rows.append(
            {"": name, "Problems": str(len(chosen)), **scores, "Gain": with_interval(second - first, "+")}
        )
    return markdown.table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, help="before training, and after")
    print(compare(*([row.values for row in read_rows(each)] for each in parser.parse_args().files)))
