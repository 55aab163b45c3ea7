"""morph-trl against stock TRL at its best: `python -m benchmarks.speed`. docs/performance.md gives the method."""

import argparse
import json
import logging
import os
import platform
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

# Set before the libraries read them.
os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch

from benchmarks import decoding, preparation
from benchmarks.inputs import ROWS, add_input_flags, prepared_inputs
from benchmarks.measure import Bench
from benchmarks.workloads import RANDOM, WORK, Work
from morph_trl.models.hardware import cpu_has_bf16, describe_device, pick_device, pick_precision
from morph_trl.utils.files import write_file

log = logging.getLogger("benchmark").warning
_PREPARED = "Preparing {rows:,} rows: {seconds:.1f} s, {speedup:.1f}× the rate of stock TRL on {stock_rows:,} of them."


def candidates(work: Work) -> list[dict[str, Any]]:
    """Stock settings to try. The last is TRL's default, at a batch of at most the effective one."""
    if work.method == "generate":
        return [*({"batch": size, "merged": True} for size in (work.batch // 2, work.batch)), {"batch": work.batch}]
    plain = {"activation_checkpointing": False}
    found: list[dict[str, Any]] = [{"batch": size, **plain} for size in (1, 2, 4)]
    if work.method == "kto":  # which needs two rows
        found = [*found[1:], {"batch": 2, "precompute_ref_log_probs": True, **plain}]
    if work.method == "sft":
        found += [{"batch": size, "padding_free": True, **plain} for size in (2, 4)]
        found += [{"batch": 1, "packing": True, "max_length": 768, **plain}]
        # Its default, and a batch of 8 without checkpointing, take over 7 GB on a CPU, and are not run.
        return [*found, {"batch": 4, "padding_free": True, "activation_checkpointing": True}]
    return [*found, {"batch": min(8, work.batch), "activation_checkpointing": True}]


def gpu_candidates(work: Work) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Stock settings to try, each with the whole batch at once, and those to fall back on if none of them fits."""
    if work.method == "generate":
        return [{"batch": work.batch, "merged": True}], []
    whole = {"batch": work.batch, "activation_checkpointing": False}
    # A packed row holds about as many tokens as a batch.
    unpadded = [whole | {"padding_free": True}, whole | {"batch": 1, "packing": True, "max_length": 192 * work.batch}]
    smaller = [whole | {"batch": work.batch // parts} for parts in (2, 4)]
    return [whole, *unpadded * (work.method == "sft")], [*smaller, whole | {"activation_checkpointing": True}]


def compare(bench: Bench, work: Work, precision: str, quick: bool, repeats: int) -> dict[str, Any]:
    on_gpu, search = bench.device == "cuda", []
    if on_gpu:
        work, (settings, fallbacks) = work.on_gpu(), gpu_candidates(work)
    else:
        settings, fallbacks = [work.best_stock_setting()] if quick else candidates(work), []
    for setting in [] if quick or len(settings) == 1 else settings:
        result = bench.measure(work.shortened(), False, setting, precision)
        search.append({"setting": setting, **_without_texts(result or {"tokens_per_second": 0, "over_cap": True})})
        log(f"{work.title}: stock {search[-1]}")
    ranked = [entry["setting"] for entry in sorted(search, key=lambda entry: -entry["tokens_per_second"])] or settings
    ranked += fallbacks
    ours = {"batch": work.batch} if work.method == "generate" or on_gpu else {"batch": min(8, work.batch)}
    ours |= {} if work.method == "generate" else {"activation_checkpointing": False}
    work, runs = work.shortened() if quick else work, {"stock": [], "ours": []}
    while len(runs["ours"]) < repeats:
        if not ranked:
            raise SystemExit(f"{work.title}: no stock setting fits in {bench.cap_gb} GB. Raise --cap_gb.")
        if (stock := bench.measure(work, False, ranked[0], precision)) is None:  # it fitted only in the shorter search
            log(f"{work.title}: {ranked.pop(0)} is over the cap at full length.")
            runs = {"stock": [], "ours": []}
            continue
        if (mine := bench.measure(work, True, ours, precision)) is None:
            raise SystemExit(f"{work.title}: morph-trl does not fit in {bench.cap_gb} GB.")
        mine["same_texts"] = sum(a == b for a, b in zip(stock.get("texts", ()), mine.get("texts", ()), strict=True))
        for side, result in (("stock", stock), ("ours", mine)):
            runs[side].append(_without_texts(result))
            log(f"{work.title}: {side} {runs[side][-1]}")
    settings = {"stock": ranked[0], "ours": ours}
    return {"title": work.title, "precision": precision, "search": search, "settings": settings, "runs": runs}


def _without_texts(result: dict[str, Any]) -> dict[str, Any]:
    return {key: round(value, 4) for key, value in result.items() if key != "texts"}


def table(results: list[dict[str, Any]]) -> str:
    """Markdown: the medians over the runs."""
    header = "Work | Side | Tokens/s | Ratio | Steps | Start-up, s | Peak GB | Of the limit | First loss | Setting"
    lines = [f"| {header} |", "|---" * 10 + "|"]
    for result in results:
        sides = {
            side: {key: median(run[key] for run in runs) for key in runs[0]} for side, runs in result["runs"].items()
        }
        for side, run in sides.items():
            same = f"{run['same_texts']:.0f} texts equal" if side == "ours" else ""
            cells = [
                f"{result['title']}, {result['precision']}" if side == "stock" else "",
                side,
                f"{run['tokens_per_second']:.0f}",
                f"**{run['tokens_per_second'] / sides['stock']['tokens_per_second']:.2f}×**" if side == "ours" else "",
                f"{run['steps']:.0f}",
                f"{run['startup']:.1f}" if "startup" in run else "",
                f"{run['peak_gb']:.1f}",
                f"{run['share_of_limit']:.0%} of {run['gflops']:.0f} GFLOP/s",
                f"{run['loss']:.4f}" if "loss" in run else same,
                _setting(result["settings"][side]),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "| Work | Stock setting searched | Tokens/s | Peak GB |", "|---|---|---|---|"]
    for result in results:
        for entry in result["search"]:
            fits = "over_cap" not in entry
            figures = f"{entry['tokens_per_second']:.0f} | {entry['peak_gb']:.1f}" if fits else "| over the cap"
            lines.append(f"| {result['title']}, {result['precision']} | {_setting(entry['setting'])} | {figures} |")
    return "\n".join(lines)


def _setting(setting: dict[str, Any]) -> str:
    names = [key if value is True else f"{key} {value}" for key, value in setting.items() if value]
    return ", ".join(names).replace("activation_", "")


def precisions(device: str) -> list[str]:
    """Those that training takes by default on this device or on its like, the fastest last."""
    usual = str(pick_precision(torch.device(device))).removeprefix("torch.")
    return [usual, "bfloat16"] if device == "cpu" and cpu_has_bf16() else [usual]


def _prepare(bench: Bench, rows: int) -> dict[str, Any]:
    return preparation.measure(rows, bench.model.removeprefix(RANDOM))


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), ["decode", "prepare", *WORK]
    add_input_flags(parser)
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], help="default: the machine's best")
    parser.add_argument("--work", nargs="+", choices=names, default=names)
    parser.add_argument("--llama_cpp", type=Path, help="a built checkout of llama.cpp, to decode beside on a CPU")
    parser.add_argument("--runs", type=int, default=1, help="of each side of each training work, in alternation")
    parser.add_argument("--cap_gb", type=float, help="of each run's memory (default: 6, or a GPU's whole memory)")
    parser.add_argument("--batch_factor", type=int, default=1, help="multiplies each step's batch, to fill a large GPU")
    parser.add_argument("--quick", action="store_true", help="a step of each work, in one precision, and no search")
    parser.add_argument("--output", type=Path, default=Path("output/benchmark.json"))
    args = parser.parse_args()
    device, works, tables = args.device or pick_device().type, [WORK[name] for name in args.work if name in WORK], []
    if min(args.runs, args.batch_factor) < 1:
        parser.error("--runs and --batch_factor must be positive")
    args.cap_gb = args.cap_gb or (round(torch.cuda.mem_get_info()[1] / 1e9, 1) if device == "cuda" else 6.0)
    works = [replace(work, batch=work.batch * args.batch_factor) for work in works]
    with prepared_inputs(args.model, args.data, [work.file for work in works], ROWS * args.batch_factor) as inputs:
        if args.llama_cpp and (device != "cpu" or "decode" not in args.work or inputs.model.startswith(RANDOM)):
            parser.error("--llama_cpp is for the work `decode`, on a CPU and with a real model")
        log(description := f"Model: {inputs.model_label}. Data: {inputs.data_label}. Device: {device}.")
        bench, dtypes = Bench(inputs.model, device, inputs.data, args.cap_gb), precisions(device)
        record = {"format_version": 1, "model": inputs.model_label, "data": inputs.data_label, "device": device}
        record |= {"cores": os.cpu_count(), "machine": platform.machine(), "batch_factor": args.batch_factor}
        record |= {"hardware": describe_device(torch.device(device)), "torch": torch.__version__, "results": []}

        def add(**results: Any) -> None:
            if None in results.values():
                raise SystemExit(f"The {next(iter(results))} does not fit in {args.cap_gb} GB. Raise --cap_gb.")
            record.update(results)
            write_file(args.output, json.dumps(record, indent=1).encode())

        if "decode" in args.work:
            add(decoding=decoding.measure(bench, dtypes, args.llama_cpp, args.quick))
            tables.append(decoding.table(record["decoding"]))
            log(tables[-1])
        if "prepare" in args.work:
            add(preparation=bench.under_cap(_prepare, 10_000 if args.quick else 200_000))
            tables.append(_PREPARED.format(**record["preparation"]))
            log(tables[-1])
        for work in works:
            for precision in dtypes if work.in_every_precision and not args.quick else dtypes[-1:]:
                add(results=[*record["results"], compare(bench, work, precision, args.quick, args.runs)])
    print(description, *tables, *[table(record["results"])] * bool(works), sep="\n\n")


if __name__ == "__main__":
    main()
