"""Held-out perplexity of a mixture of experts: unpruned, pruned, and healed.

    python -m benchmarks.pruning --calibration train.jsonl --held_out test.jsonl [--other_domain news.jsonl]

It runs the passes of `morph-trl prune --heal` on documents that are drawn from several files in turn, and without the
model's chat template. The model is then written, and a few documents go through it in stock Transformers.
"""

import argparse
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
from morph_trl.export.merge import Saved, check_folder, write_model
from morph_trl.features.pruning.calibration import read_sample
from morph_trl.features.pruning.cost import HEALED, Cost
from morph_trl.features.pruning.one_shot import CHOICE_TOKENS, choose, criteria_to_try, open_pruner
from morph_trl.features.pruning.pruners import Healing
from morph_trl.features.pruning.slicing import check_prunable, kept_count
from morph_trl.features.pruning.stream import Documents
from morph_trl.models.hardware import peak_memory, pick_device, use_all_cores
from morph_trl.models.hub_kernels import without_hub_kernels
from morph_trl.models.record import versions
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import warnings_only


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--calibration", nargs="+", required=True, metavar="DATA", help="drawn from in turn")
    parser.add_argument("--held_out", nargs="+", required=True, metavar="DATA", help="less any calibration document")
    parser.add_argument("--other_domain", nargs="+", metavar="DATA", help="text of a kind that calibration lacks")
    parser.add_argument("--calibration_tokens", type=int, default=120_000)
    parser.add_argument("--held_out_tokens", type=int, default=20_200, help="and a fifth as many of the other domain")
    parser.add_argument("--max_length", type=int, default=192, help="tokens of a document")
    parser.add_argument("--check_rows", type=int, default=4, help="documents that go through stock Transformers")
    parser.add_argument("--keep", type=float, default=0.75)
    parser.add_argument("--criterion", default="auto")
    parser.add_argument("--heal_epochs", type=int, default=1, help="passes of healing over the documents")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the pruned model here")
    parser.add_argument("--output", type=Path, help="write every figure as JSON")
    args = parser.parse_args(argv)

    use_all_cores()
    start, saved = time.perf_counter(), Saved.at(args.model)
    criteria = criteria_to_try(args.criterion, True, args.heal_epochs, False)
    check_prunable(saved.config, args.keep)
    saved.check_mergeable()
    if args.output:
        check_output(args.output, [*args.calibration, *args.held_out, *(args.other_domain or ())])
    if args.save:
        check_folder(args.save)
    calibration = documents(saved, args.calibration, args.calibration_tokens, args, [])
    held_out = documents(saved, args.held_out, args.held_out_tokens, args, calibration)
    other = documents(saved, args.other_domain, args.held_out_tokens // 5, args, []) if args.other_domain else []
    result = {name: getattr(args, name) for name in ("model", "keep", "heal_epochs", "seed", "max_length")}
    result["calibration"] = _described(args.calibration, calibration)

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.save or Path(scratch)
        pruner, _ = open_pruner(saved, folder)
        layer = pruner.experts[0]
        count, result["experts_before"] = kept_count(layer.count, layer.router.top_k, args.keep), layer.count
        kept, facts = choose(pruner, calibration, count, criteria, args.seed, CHOICE_TOKENS)
        print(facts, flush=True)
        costs = pruner.remove(kept, [*held_out, *other], kept, Healing(calibration, args.heal_epochs, args.seed))
        result["held_out"] = _described(args.held_out, held_out) | _figures(costs, slice(len(held_out)))
        if other:
            result["other_domain"] = _described(args.other_domain, other) | _figures(costs, slice(len(held_out), None))
        print(json.dumps(result), flush=True)
        facts["experts_before"] = result["experts_before"]
        result |= write_model(pruner.model, saved, folder, "prune", facts, pruner.weights(), kept_experts=kept)
        del pruner, layer
        result |= {
            "seconds": round(time.perf_counter() - start),
            "peak_memory_gb": round(peak_memory(pick_device()) / 1e9, 2),
        }
        ours = _part(costs[HEALED], slice(min(args.check_rows, len(held_out))))
        result["stock_check"] = {
            "documents": len(ours.sums),
            "our_perplexity": ours.perplexity()["value"],
            "stock_perplexity": stock_perplexity(folder, held_out[: args.check_rows], ours.sums[:, 0]),
        }
    result["tokens_per_second"] = {name: round(cost.tokens_per_second) for name, cost in costs.items()}
    result["machine"] = {"device": str(pick_device()), "cpu": platform.machine(), "threads": torch.get_num_threads()}
    result["versions"] = versions()
    if args.output:
        write_output(args.output, json.dumps(result, indent=1).encode() + b"\n")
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


@torch.no_grad()
def stock_perplexity(folder: Path, rows: Documents, scored: np.ndarray) -> float:
    """Over the last `scored` tokens of each row."""
    with without_hub_kernels():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", device_map={"": pick_device()})
    total = 0.0
    for ids, count in zip(rows, scored.astype(int).tolist(), strict=True):
        ids = torch.tensor(ids, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, -count - 1 : -1].float()
        total += torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="sum").item()
    return float(np.exp(total / scored.sum()))


def _part(cost: Cost, rows: slice) -> Cost:
    return replace(cost, sums=cost.sums[rows])


def _figures(costs: dict[str, Cost], rows: slice) -> dict[str, Any]:
    parts = {name: _part(cost, rows) for name, cost in costs.items()}
    found = {
        name: {"perplexity": x.perplexity(), "ratio": x.perplexity_ratio(), "kl": x.kl()} for name, x in parts.items()
    }
    return {"scored_tokens": parts[HEALED].tokens} | found


def _described(sources: list[str], rows: Documents) -> dict[str, Any]:
    names = ["/".join(Path(source).parts[-2:]) for source in sources]
    return {"data": names, "documents": len(rows), "tokens": sum(map(len, rows))}


if __name__ == "__main__":
    main()
