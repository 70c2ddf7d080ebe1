"""The share of tokens in repeated or garbled spans, by position, under each quantization scheme.

Each scheme's responses are saved as they finish, so the same command resumes.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import posttrain
from benchmarks import markdown
from posttrain.evaluation import error_tokens
from posttrain.quant import CPU_SCHEMES


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="questions and answers, such as SVAMP's")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub id or a folder")
    add("--out", type=Path, default=Path("runs/error-tokens"), help="holds the responses")
    add("--limit", type=int, default=24, help="problems")
    add("--samples", type=int, default=2, help="of each problem")
    add("--max-new-tokens", type=int, default=384, help="the most in a response")
    add("--temperature", type=float, default=0.7, help="with no top-k or top-p")
    settings = vars(parser.parse_args(argv))
    folder = settings.pop("out") / hashlib.sha256(repr(settings).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for quant in CPU_SCHEMES:
        saved = folder / f"{quant}.jsonl"
        try:
            if not saved.exists():
                posttrain.eval(**settings, quant=quant, responses=saved)
        except posttrain.UserError as error:
            print(error, file=sys.stderr)
            return 2
        rows.append(_row(quant, [json.loads(line) for line in saved.read_bytes().splitlines()]))
    columns = max(rows, key=len)
    print(markdown.table([{column: row.get(column, "") for column in columns} for row in rows]))
    return 0


def _row(quant: str, responses: list[dict]) -> dict[str, str]:
    flags = [
        error_tokens.flags([error_tokens.ErrorSpan(**span) for span in each["error_spans"]], each["tokens"])
        for each in responses
    ]
    return {
        "Scheme": quant,
        "Correct": f"{np.mean([each['correct'] for each in responses]):.0%}",
        "Mean length": f"{np.mean([each['tokens'] for each in responses]):.0f}",
        "Cut off": str(sum(each["finish_reason"] == "length" for each in responses)),
        "With an error span": f"{sum(each.any() for each in flags)} of {len(flags)}",
    } | {span: f"{rate:.1%}" for span, rate in error_tokens.rate_by_position(flags).items()}


if __name__ == "__main__":
    sys.exit(main())
