"""Our spectra beside autograd and an SVD, on the same rows in one run."""

import argparse
import sys
from statistics import fmean
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM

from benchmarks import markdown
from benchmarks.speed.machine import this_machine
from posttrain.data import Conversation, Conversations, Example
from posttrain.model import ModelSource, Template, verify
from posttrain.quant import UNPACKED
from posttrain.selection.spectra import Spectra


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="instructions and responses, short and long")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama-like model")
    add(
        "--short",
        type=int,
        nargs=2,
        default=[200, 6],
        metavar=("TOKENS", "ROWS"),
        help="the first rows this short",
    )
    add(
        "--long",
        type=int,
        nargs=2,
        default=[1000, 2],
        metavar=("TOKENS", "ROWS"),
        help="rows cut to this length",
    )
    args = parser.parse_args(argv)

    source = ModelSource(args.model)
    template = Template(source.tokenizer, "plain", ends=False)
    rows = [
        template.transcripts(row, args.long[0])[0][0]
        for row in Conversations(args.data)
        if isinstance(row, Conversation)
    ]
    workloads = {
        f"Up to {args.short[0]}": [row for row in rows if len(row) <= args.short[0]][: args.short[1]],
        f"{args.long[0]:,}": [row for row in rows if len(row) == args.long[0]][: args.long[1]],
    }
    ours = Spectra(verify.load_network(source, UNPACKED, frozen=True), window=32)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    warm_up = min(rows, key=len)
    ours([warm_up]), _reference(model, warm_up, lean=True)
    print(markdown.table([_compare(name, each, ours, model) for name, each in workloads.items() if each]))
    print(f"\n{this_machine().processor}, {torch.get_num_threads()} threads")
    return 0


def _compare(name: str, rows: list[Example], ours: Spectra, model: torch.nn.Module) -> dict[str, str]:
    seconds, errors = {"ours": 0.0, "full": 0.0, "lean": 0.0}, []
    for row in rows:  # interleaved, so that a slow spell of the machine falls on all three
        results = {}
        for way in seconds:
            start = perf_counter()
            results[way] = ours([row]) if way == "ours" else _reference(model, row, lean=way == "lean")
            seconds[way] += (perf_counter() - start) / len(rows)
        errors += [
            abs(line[measure] / results["full"][line["layer"], line["projection"]][measure] - 1)
            for line in results["ours"]["layers"]
            for measure in ("nuclear_norm", "effective_rank")
        ]
    return {
        "Tokens": f"{name} (mean {fmean(map(len, rows)):.0f})",
        "posttrain, s a row": f"{seconds['ours']:.2f}",
        "Autograd and a full SVD": f"{seconds['full']:.2f} ({seconds['full'] / seconds['ours']:.1f}×)",
        "Only attention's gradients, only the values": (
            f"{seconds['lean']:.2f} ({seconds['lean'] / seconds['ours']:.1f}×)"
        ),
        "Largest relative error": f"{max(errors):.0e}",
    }


def _reference(
    model: torch.nn.Module, row: Example, *, lean: bool
) -> dict[tuple[int, str], dict[str, float]]:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not lean or "self_attn" in name)
    model.zero_grad()
    labels = [-100] * len(row.prompt_ids) + [*row.token_ids]
    model(
        torch.tensor([[*row.prompt_ids, *row.token_ids]]), labels=torch.tensor([labels]), use_cache=False
    ).loss.backward()
    results = {}
    for number, layer in enumerate(model.model.layers):
        for kind in "qkvo":
            gradient = getattr(layer.self_attn, f"{kind}_proj").weight.grad
            values = torch.linalg.svdvals(gradient) if lean else torch.linalg.svd(gradient).S
            rank = torch.special.entr(values / values.sum()).sum().exp()
            results[number, kind] = {"nuclear_norm": float(values.sum()), "effective_rank": float(rank)}
    return results


if __name__ == "__main__":
    sys.exit(main())
