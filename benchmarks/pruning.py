"""Held-out perplexity of a mixture of experts, unpruned and pruned by each criterion.

    python -m benchmarks.pruning --calibration train.jsonl --held_out test.jsonl

The model is loaded once, in the precision that it is stored in, and calibrated once. Each criterion is measured by
masking. The saliency-pruned model is then written, and a few documents go through it in stock Transformers. With the
default budgets Granite-3.1-1B-A400M takes about 34 TFLOP: six minutes at 100 GFLOP/s.
"""

import argparse
import gc
import json
import platform
import tempfile
import time
from copy import deepcopy
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from morph_trl.data.templates import apply_template
from morph_trl.evaluation.files import check_output, write_output
from morph_trl.evaluation.intervals import interval, jackknife, paired_interval, ratio
from morph_trl.export.merge import Saved, check_folder, load_merged, write_model
from morph_trl.features.pruning.calibration import CalibrationSample, calibrate, padded_batches, read_sample
from morph_trl.features.pruning.masks import expert_layers, set_masks
from morph_trl.features.pruning.routing import CRITERIA
from morph_trl.features.pruning.slicing import check_prunable, kept_count
from morph_trl.models.hardware import peak_memory, pick_device
from morph_trl.models.hub_kernels import without_hub_kernels
from morph_trl.models.record import versions
from morph_trl.models.upcast import in_fp32
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import warnings_only

RESULTS = Path(__file__).parent / "results" / "pruning.json"
Documents = list[list[int]]


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--calibration", nargs="+", required=True, metavar="DATA", help="drawn from in turn")
    parser.add_argument("--held_out", nargs="+", required=True, metavar="DATA", help="less any calibration document")
    parser.add_argument("--calibration_tokens", type=int, default=12288)
    parser.add_argument("--held_out_tokens", type=int, default=6144)
    parser.add_argument("--max_length", type=int, default=192, help="tokens of a document")
    parser.add_argument("--check_rows", type=int, default=2, help="documents that go through stock Transformers")
    parser.add_argument("--keep", type=float, default=0.75)
    parser.add_argument("--seed", type=int, default=0, help="for the documents and the random criterion")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the pruned model here")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args(argv)

    start, saved = time.perf_counter(), Saved.at(args.model)
    check_prunable(saved.config, args.keep)
    saved.check_mergeable()
    check_output(args.output, [*args.calibration, *args.held_out])
    if args.save:
        check_folder(args.save)
    calibration = documents(saved, args.calibration, args.calibration_tokens, args, [])
    held_out = documents(saved, args.held_out, args.held_out_tokens, args, calibration)
    result: dict[str, Any] = {
        "format_version": 1,
        "model": args.model,
        "keep": args.keep,
        "seed": args.seed,
        "max_length": args.max_length,
        "calibration": _described(args.calibration, calibration, args.max_length),
        "held_out": _described(args.held_out, held_out, args.max_length),
    }

    model, _ = load_merged(saved)
    routing, layer = calibrate(model, CalibrationSample(calibration)), expert_layers(model)[0]
    count = kept_count(layer.count, layer.router.top_k, args.keep)
    result["experts_without_tokens"] = int((routing.tokens == 0).sum())
    losses = {}
    for name in ("unpruned", *CRITERIA):
        set_masks(model, routing.kept if name == "unpruned" else routing.choose(count, name, args.seed))
        with in_fp32(model):
            losses[name] = document_losses(model, held_out, name)
        print(f"{name}: perplexity {np.exp(ratio(losses[name].sum(0))):.3f}", flush=True)
    result["perplexity"] = {name: perplexity(parts) for name, parts in losses.items()}
    result["ratio_to_unpruned"] = {name: paired_ratio(losses[name], losses["unpruned"]) for name in CRITERIA}
    result["ratio_to_saliency"] = {name: paired_ratio(losses[name], losses["saliency"]) for name in CRITERIA[1:]}
    _write(args.output, result)  # now as well: what follows needs the most memory and disk

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.save or Path(scratch)
        set_masks(model, routing.choose(count))
        result |= write_model(model, saved, folder, "prune", {})
        del model, layer
        gc.collect()
        with without_hub_kernels():
            stock = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", device_map={"": pick_device()})
        checked = document_losses(stock, held_out[: args.check_rows], "stock")
    result["stock_check"] = {
        "documents": len(checked),
        "masked_perplexity": float(np.exp(ratio(losses["saliency"][: len(checked)].sum(0)))),
        "stock_perplexity": float(np.exp(ratio(checked.sum(0)))),
    }
    result |= {
        "seconds": round(time.perf_counter() - start),
        "peak_memory_gb": round(peak_memory(pick_device()) / 1e9, 2),
        "machine": {"device": str(pick_device()), "cpu": platform.machine(), "threads": torch.get_num_threads()},
        "versions": versions(),
    }
    _write(args.output, result)
    print(json.dumps(result, indent=1))
    return result


def documents(saved: Saved, sources: list[str], budget: int, args: Any, excluded: Documents) -> Documents:
    """Random documents, from each source in turn, until they have `budget` tokens."""
    # A model's own template may put the same long system prompt before each, which would be most of what is scored.
    tokenizer = deepcopy(saved.tokenizer)
    apply_template(tokenizer, "user_assistant", conversational=True)
    options = {"limit": budget // 8 + len(excluded) + 1, "max_length": args.max_length, "seed": args.seed}
    with warnings_only():  # it would count the pool, of which only a part is used
        pools = [
            read_sample(replace(saved, tokenizer=tokenizer), None, data, **options)[0].sequences for data in sources
        ]
    for pool in pools:
        np.random.default_rng(args.seed).shuffle(pool)
    chosen, seen = [], set(map(tuple, excluded))
    for document in chain.from_iterable(zip_longest(*pools, fillvalue=[])):
        if budget > 0 and len(document) > 1 and tuple(document) not in seen:
            chosen.append(document)
            seen.add(tuple(document))
            budget -= len(document)
    if len(chosen) < 2:
        raise MorphError(f"{', '.join(sources)} gives fewer than two documents. Give more rows, or a larger budget.")
    return chosen


def document_losses(model: Any, rows: Documents, title: str) -> np.ndarray:
    """[documents, 2]: the summed loss of every token but the first, and their number."""
    parts = np.zeros((len(rows), 2))
    with torch.no_grad():
        for members, input_ids, mask in padded_batches(rows, model.device, title):
            logits = model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits
            for place, index in enumerate(members):
                end = len(rows[index])
                scores, targets = logits[place, : end - 1].float(), input_ids[place, 1:end]
                parts[index] = torch.nn.functional.cross_entropy(scores, targets, reduction="sum").item(), end - 1
            del logits, scores
    return parts


def perplexity(parts: np.ndarray) -> dict[str, float]:
    return _exponential(interval(*jackknife(parts, ratio), None))


def paired_ratio(parts: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
    """One perplexity over another, with a 95% interval that pairs the documents."""
    (value, pseudo), (base, base_pseudo) = jackknife(parts, ratio), jackknife(baseline, ratio)
    return _exponential(paired_interval(value - base, pseudo - base_pseudo, None))


def _exponential(entry: dict[str, float]) -> dict[str, float]:
    return {key: float(np.exp(value)) for key, value in entry.items()}


def _described(sources: list[str], rows: Documents, max_length: int) -> dict[str, Any]:
    names = ["/".join(Path(source).parts[-2:]) for source in sources]
    lengths = [len(row) for row in rows]
    return {"data": names, "documents": len(rows), "tokens": sum(lengths), "at_max_length": lengths.count(max_length)}


def _write(path: Path, result: dict[str, Any]) -> None:
    write_output(path, json.dumps(result, indent=1).encode() + b"\n")


if __name__ == "__main__":
    main()
