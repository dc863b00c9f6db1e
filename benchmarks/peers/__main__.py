"""`make benchmark`: time every contender at its best batch size, in turns, in each dtype."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.pages import markdown
from benchmarks.peers.contender import Contender
from benchmarks.peers.families import CANDIDATES, FAMILIES
from benchmarks.peers.transformers import LAYERS, OURS, TRANSFORMERS, WIDTH
from tabtransformer.backbone import timing
from tabtransformer.backbone.timing import Call, Timer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
KINDS = ("training step", "forward")
TOKENS = (16, 40)
BATCHES = (32, 64, 128, 256, 512, 1024)
LONGEST_SECONDS = 0.4  # larger batches are not tried after a call this long
HOPELESS = 0.25  # a dtype with this share of a contender's best rate is not timed again


@dataclass(frozen=True)
class Result:
    name: str
    kind: str
    columns: int
    dtype: str
    batch: int
    rows_per_second: float
    peak_mb: float
    parameters: int


def _best_batch(timer: Timer, call_at: Callable[[int], Call]) -> tuple[int, float]:
    rates = {}
    for rows in BATCHES:
        call = call_at(rows)
        tries = 1 if timer.once(call) > LONGEST_SECONDS else 3
        seconds = min(timer.once(call) for _ in range(tries))
        rates[rows] = rows / seconds
        if seconds > LONGEST_SECONDS:
            break
    return max(rates.items(), key=lambda entry: entry[1])


def race(
    timer: Timer,
    makers: Mapping[str, Callable[[int], Contender]],
    kind: str,
    columns: int,
    dtypes: Iterable[str] = DTYPES,
) -> list[Result]:
    print(f"{kind}, {columns} columns: {', '.join(makers)}", file=sys.stderr)
    calls, results = {}, {}
    for name, dtype in product(makers, dtypes):
        contender = makers[name](columns)

        def call_at(rows: int, contender: Contender = contender, dtype: str = dtype) -> Call:
            return contender.call(kind, rows, columns, DTYPES[dtype])

        rows, rate = _best_batch(timer, call_at)
        calls[name, dtype] = call = call_at(rows)
        peak = timer.peak_bytes(call) / 1e6
        results[name, dtype] = Result(
            name, kind, columns, dtype, rows, rate, peak, contender.parameters
        )
    for key, result in results.items():
        best = max(r.rows_per_second for r in results.values() if r.name == result.name)
        if result.rows_per_second < HOPELESS * best:
            del calls[key]
    for key, seconds in timer.interleaved(calls).items():
        results[key] = replace(results[key], rows_per_second=results[key].batch / seconds)
    return list(results.values())


def multiply_limit(timer: Timer, dtype: torch.dtype) -> float:
    """Return the multiply-adds a second of torch's quickest square product."""
    squares = [torch.randn(size, size).to(dtype) for size in (256, 512, 1024)]
    return max(len(x) ** 3 / timer.once(partial(torch.mm, x, x)) for x in squares * 30)


def _rates(results: list[Result]) -> str:
    """A row per contender, and a column per measurement: rows a second in fp32 / bf16."""
    cases = list(dict.fromkeys((r.kind, r.columns) for r in results))
    rows = []
    for name in dict.fromkeys(r.name for r in results):
        own = [r for r in results if r.name == name]
        cells = [
            " / ".join(f"{r.rows_per_second:,.0f}" for r in own if (r.kind, r.columns) == case)
            for case in cases
        ]
        rows.append([name, *cells, f"{own[0].parameters:,}"])
    return markdown(["", *(f"{kind}, {n} columns" for kind, n in cases), "Parameters"], rows)


def _ratios(results: list[Result], limits: Mapping[str, float]) -> str:
    rows = []
    for kind, tokens in product(KINDS, TOKENS):
        case = [r for r in results if (r.kind, r.columns) == (kind, tokens)]
        ours = {r.dtype: r.rows_per_second for r in case if r.name == OURS}
        theirs = {
            d: max(r.rows_per_second for r in case if r.name != OURS and r.dtype == d)
            for d in DTYPES
        }
        work = LAYERS * tokens * WIDTH * (12 * WIDTH + 2 * tokens) * (1 if kind == "forward" else 3)
        shares = " / ".join(f"{work * ours[dtype] / limit:.0%}" for dtype, limit in limits.items())
        best, plain = max(ours.values()) / max(theirs.values()), ours["fp32"] / theirs["fp32"]
        rows.append([f"{kind}, {tokens} columns", f"{best:.1f}", f"{plain:.1f}", shares])
    header = (
        "",
        "Speed-up over the fastest peer, each in its best dtype",
        "Speed-up, all in fp32",
        f"Share of the rate of torch's square product, {' / '.join(limits)}",
    )
    return markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=...", description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    timer = Timer(torch.device("cpu"), min(10, options.repeats), options.repeats)
    rivals = [r for k, n in product(KINDS, TOKENS) for r in race(timer, TRANSFORMERS, k, n)]
    # Without instructions for it, bf16 has no limit to speak of, and the large families crawl.
    dtypes = list(DTYPES) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["fp32"]
    limits = {name: multiply_limit(timer, DTYPES[name]) for name in dtypes}
    fewer = Timer(timer.device, 2, max(1, options.repeats // 5))  # some take seconds a call
    families = {OURS: TRANSFORMERS[OURS], **FAMILIES}
    others = [r for kind in KINDS for r in race(fewer, families, kind, 16, dtypes)]

    setting = {"hardware": timing.hardware(timer.device), "software": timing.software()}
    giga = " / ".join(f"{limit / 1e9:.0f}" for limit in limits.values())
    page = [
        "# Against other packages",
        f"{setting['hardware']}. {setting['software']}. Square products: {giga} G multiply-adds/s.",
        _ratios(rivals, limits),
        "Rows a second in fp32 / bf16, by number of columns:",
        _rates(rivals),
        f"DeepTab's other families at their default sizes, in {' / '.join(dtypes)}. "
        f"TabR has {CANDIDATES:,} candidates.",
        _rates(others),
    ]
    found = {"transformers": list(map(asdict, rivals)), "families": list(map(asdict, others))}
    options.output.mkdir(parents=True, exist_ok=True)
    document = json.dumps(setting | {"multiply_adds_per_second": limits} | found, indent=1)
    (options.output / "peers.json").write_text(document)
    (options.output / "peers.md").write_text(text := "\n\n".join(page) + "\n")
    print(text)


if __name__ == "__main__":
    main()
