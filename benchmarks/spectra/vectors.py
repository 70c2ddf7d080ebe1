"""Times similarity by hidden states beside `transformers`, and selection from a large pool. Run it alone.

It also says whether the low-bit kernels rank rows as fp32 does.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from scipy.stats import spearmanr
from transformers import AutoModel

import posttrain
from benchmarks import markdown
from posttrain.data import Conversation, Conversations, Example
from posttrain.model import ModelSource, Template, verify
from posttrain.quant import SCHEMES
from posttrain.selection.store import SCORES, SIMILARITIES, StoredScores, fingerprint
from posttrain.selection.vectors import hidden_vectors

_PEER_BATCH, _TARGET_ROWS = 16, 8


@torch.no_grad()
def plain_vectors(model: torch.nn.Module, rows: list[list[Example]]) -> torch.Tensor:
    """Rows of a like length share a batch, so that there is little padding."""
    texts = [torch.tensor([*row[0].prompt_ids, *row[0].token_ids]) for row in rows]
    order, sums = sorted(range(len(texts)), key=lambda at: len(texts[at])), {}
    for batch in (order[at : at + _PEER_BATCH] for at in range(0, len(order), _PEER_BATCH)):
        padded = torch.nn.utils.rnn.pad_sequence([texts[at] for at in batch], batch_first=True)
        for at, states in zip(batch, model(padded, use_cache=False).last_hidden_state, strict=True):
            sums[at] = torch.arange(1.0, len(texts[at]) + 1) @ states[: len(texts[at])]
    return torch.nn.functional.normalize(torch.stack([sums[at] for at in range(len(texts))]))


def speed(args: argparse.Namespace) -> str:
    source = ModelSource(args.model)
    template = Template(source.tokenizer, "plain", ends=False)
    read = [row for row in Conversations(args.data) if isinstance(row, Conversation)][: args.rows]
    rows, plain = (
        [template.transcripts(row)[0] for row in read],
        AutoModel.from_pretrained(args.model, dtype="float32"),
    )
    ways = {"`transformers`, fp32": lambda rows: plain_vectors(plain, rows)}
    for quant in ("w8a16", "w8a8"):
        network = verify.load_network(source, SCHEMES[quant], frozen=True)
        ways[f"`{quant}`"] = lambda rows, own=(network, SCHEMES[quant]): hidden_vectors(*own, rows)
    seconds, similarities = {name: [] for name in ways}, {}
    for _ in range(args.repeats):
        for name, embed in ways.items():
            start, vectors = perf_counter(), embed(rows)
            seconds[name].append(perf_counter() - start)
            similarities[name] = (vectors[_TARGET_ROWS:] @ vectors[:_TARGET_ROWS].T).amax(1)
    peer, tokens = next(iter(ways)), sum(len(row[0]) for row in rows)
    return markdown.table(
        [
            {
                "": name,
                "Tokens a second": f"{tokens / np.median(each):,.0f}",
                "Speed": f"{np.median(seconds[peer]) / np.median(each):.1f}×",
                "Spearman with fp32": f"{spearmanr(similarities[name], similarities[peer]).statistic:.4f}",
            }
            for name, each in seconds.items()
        ]
    )


def agreement(args: argparse.Namespace, folder: Path) -> str:
    (target := folder / "target.jsonl").write_text(Path(args.data).read_text().splitlines()[-1])
    job = {"model": args.model, "data": args.data, "target": target, "limit": args.rows // 4}
    exact, rounded = (
        StoredScores.read(
            posttrain.score(**job, metrics="spectrum,ifd,gradient", quant=quant, out=folder / quant).out
        )
        for quant in ("none", "w8a16")
    )
    fields = ("nuclear_norm", "effective_rank", "ifd", "similarity")
    ranks = {name: spearmanr(exact.column(name), rounded.column(name), nan_policy="omit") for name in fields}
    return markdown.table([{f"`{name}`": f"{each.statistic:.4f}" for name, each in ranks.items()}])


def large_pool(args: argparse.Namespace, folder: Path) -> str:
    """Scores a few rows, and makes up the vectors of the rest."""
    data, scores, random = folder / "pool.jsonl", folder / "scores", np.random.default_rng(0)
    data.write_text(
        "".join(json.dumps({"prompt": f"{n} " * 40, "completion": "ok"}) + "\n" for n in range(args.pool))
    )
    posttrain.score(model=args.model, data=data, metrics="gradient", limit=1, out=scores)
    line = json.loads((scores / SCORES).read_text()) | {"similarity": 1.0}
    lines = (line | {"row": row.row, "digest": fingerprint(row)} for row in Conversations(str(data)))
    (scores / SCORES).write_text("".join(json.dumps(each) + "\n" for each in lines))
    np.save(
        scores / "gradient.npy",
        (random.standard_normal((args.pool, 1024), np.float32) / 32).astype(np.float16),
    )
    np.save(scores / f"{SIMILARITIES}.npy", random.random((args.pool, 100), np.float32))
    results = []
    for by in ("similarity", "diversity"):
        flags = [
            "select",
            str(scores),
            f"--by={by}",
            f"--rows={args.pool // 10}",
            f"--out={folder / by}.jsonl",
        ]
        start = perf_counter()
        child = os.posix_spawn(sys.executable, [sys.executable, "-m", "posttrain", *flags], os.environ)
        _, status, usage = os.wait4(child, 0)
        assert status == 0
        peak = f"{usage.ru_maxrss / 1e6:.2f}"
        results.append({"`--by`": f"`{by}`", "Seconds": f"{perf_counter() - start:.0f}", "Peak GB": peak})
    return markdown.table(results)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="a JSONL file of instructions and responses")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub id or a folder")
    add("--rows", type=int, default=128, help="to time; a quarter of them are scored by every metric")
    add("--repeats", type=int, default=3, help="of each timing, taken in turn")
    add("--pool", type=int, default=100_000, help="rows to select a tenth of")
    args = parser.parse_args(argv)
    with TemporaryDirectory() as folder:
        # A child's peak memory starts from its parent's, so the large pool comes before any model is held.
        print(large_pool(args, Path(folder)), speed(args), agreement(args, Path(folder)), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
