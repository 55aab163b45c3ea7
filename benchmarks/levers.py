"""What each lever gains, where the time goes, and the longest row: `python -m benchmarks.levers WHAT`.

A lever is switched off and on in alternation in one process, on a CPU, and the medians of three are compared.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AttentionInterface

from benchmarks import workloads
from benchmarks.inputs import add_input_flags, prepared_inputs
from morph_trl import MorphSFTConfig, MorphSFTTrainer
from morph_trl.fastpath import kernels, matmul, scoring
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.scoring import score_batch
from morph_trl.models import layouts
from morph_trl.models.layouts import accept_layouts

OPERATIONS = {
    "matrix products": ("aten::mm", "aten::addmm", "_linear_pointwise"),
    "attention": ("scaled_dot_product",),
    "copies and gathers": ("copy_", "aten::cat", "index", "_reorder_linear_weight"),
    "elementwise": ("mul", "add", "silu", "exp", "sum", "pow", "div", "neg", "sub", "max", "norm", "vecdot"),
}


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def levers(model: Any, tokenizer: Any, data: Path) -> None:
    lm, rows = model.get_base_model(), workloads.read_rows(workloads.WORK["sft"], data)
    accept_layouts(lm)
    kernels.use_lean_layers(lm)
    chats = [tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:120] for row in rows[:4]]
    tokens = torch.tensor([chat[: min(map(len, chats))] for chat in chats])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < 60, -100)
    head = Head(("log_probs", "entropy"))

    def step(head: Head = head, budget: int = 4096, **options: Any) -> None:
        score_batch(lm, head, budget, tokens, labels, **options)["log_probs"].sum().backward()

    def without(target: Any, name: str, value: Any, work: Callable[[], Any]) -> Callable[[], Any]:
        return patch.object(target, name, value)(lambda *_: work())

    samplers = {weights: Sampler(model, weights, drafts=False) for weights in (None, "exact")}

    def decode(weights: str | None = None) -> None:
        samplers[weights].generate([chats[0][:8]] * 8, Sampling(32, [], temperature=1.0))

    untuned = without(scoring, "keep_freed_memory", lambda _: None, step)
    untuned()
    before = median(seconds(untuned) for _ in range(3))  # glibc's own defaults cannot be brought back
    step()
    print("| Lever | Off, s | On, s |\n|---|---|---|")
    print(f"| The allocator keeps freed memory | {before:.2f} | {median(seconds(step) for _ in range(3)):.2f} |")
    pairs = {
        "Direct layers, against fused modules": (without(scoring, "trainable_backbone", lambda _: None, step), step),
        "oneDNN for fp32 products, against MKL": (without(matmul, "HAS_ONEDNN", False, step), step),
        "One-pass head, against TRL's chunked one": (lambda: step(replace(head, entropy_needs_grad=True)), step),
        "Early backward under a token budget, against recomputing": (
            lambda: step(budget=130),
            lambda: step(replace(head, summed=True), budget=130),
        ),
        "No backward pass for rows without advantage": (step, lambda: step(idle_rows=frozenset(range(4)))),
        "16-bit weights against exact ones, 32 decoding steps": (partial(decode, "exact"), decode),
    }
    for name, sides in pairs.items():
        off, on = zip(*([seconds(side) for side in sides] for _ in range(3)), strict=True)
        print(f"| {name} | {median(off):.2f} | {median(on):.2f} |", flush=True)


def saved(model: Any, tokenizer: Any, data: Path) -> None:
    lm, tokens = model.get_base_model(), torch.arange(256)[None]
    accept_layouts(lm)
    weights = {parameter.untyped_storage().data_ptr() for parameter in lm.parameters()}

    def megabytes() -> float:
        sizes: dict[int, int] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            score_batch(lm, Head(), 256, tokens, tokens)
        return sum(size for address, size in sizes.items() if address not in weights) / 1e6 / tokens.numel()

    with patch.object(scoring, "trainable_backbone", lambda _: None):
        plain = megabytes()
    print(f"MB saved for the backward pass, a token: {plain:.2f} with the libraries' layers, {megabytes():.2f} direct")


def compiled(model: Any, tokenizer: Any, data: Path) -> None:
    """`torch.compile` on the layers of a flat sequence padded to two sizes. Attention follows the plan, uncompiled."""
    lm, attend = model.get_base_model().train(), torch.compiler.disable(layouts._attention)
    accept_layouts(lm)
    AttentionInterface.register("morph_trl", attend)
    eager = [layer.forward for layer in lm.model.layers]
    forwards = {"modules": eager, "compiled": [torch.compile(forward, dynamic=False) for forward in eager]}

    def step(tokens: torch.Tensor, kind: str) -> None:
        with ExitStack() as patches:
            if kind != "direct":
                patches.enter_context(patch.object(scoring, "trainable_backbone", lambda _: None))
                for layer, forward in zip(lm.model.layers, forwards[kind], strict=True):
                    patches.enter_context(patch.object(layer, "forward", forward))
            score_batch(lm, Head(), 1024, tokens, tokens)["log_probs"].sum().backward()

    print("| Tokens | Compiling, s | Modules, s | Compiled, s | Direct, s |\n|---|---|---|---|---|")
    for rows in (2, 4):
        tokens = torch.arange(rows * 129).view(rows, -1)
        first, kinds = seconds(partial(step, tokens, "compiled")), ("modules", "compiled", "direct")
        times = [seconds(partial(step, tokens, kind)) for kind in kinds * 3]
        medians = [median(times[place::3]) for place in range(3)]
        print(f"| {rows * 128} | {first - medians[1]:.0f} | {' | '.join(f'{x:.2f}' for x in medians)} |", flush=True)


def profile(model: Any, tokenizer: Any, data: Path) -> None:
    work = replace(workloads.WORK["sft"], steps=2)
    setting = {"batch": 8, "activation_checkpointing": False}
    with torch.profiler.profile() as profiler:
        result = workloads.train(work, workloads.read_rows(work, data), model, tokenizer, True, setting)
    shares = Counter[str]()
    for event in profiler.key_averages():
        if kind := next((kind for kind, words in OPERATIONS.items() if any(w in event.key for w in words)), None):
            shares[kind] += event.self_cpu_time_total / 1e6 / result["seconds"]
    shares["Python and the optimizer"] = 1 - shares.total()
    print("\n".join(f"| {kind} | {share:.0%} |" for kind, share in shares.most_common()))


def long(model: Any, tokenizer: Any, data: Path) -> None:
    text = (data / "gsm8k/train.jsonl").read_text(encoding="utf-8")[:60_000]
    row = Dataset.from_list([{"input_ids": tokenizer(text, truncation=True, max_length=8192)["input_ids"]}])
    args = MorphSFTConfig("output/long-row", max_length=8192, max_steps=1, save_strategy="no", use_cpu=True)
    MorphSFTTrainer(model, args, train_dataset=row, processing_class=tokenizer).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["levers", "saved", "compile", "profile", "long"], default="levers")
    add_input_flags(parser)
    args = parser.parse_args()
    chosen = {"levers": levers, "saved": saved, "compile": compiled, "profile": profile, "long": long}[args.what]
    with prepared_inputs(args.model, args.data, [workloads.WORK["sft"].file]) as inputs:
        print(f"Model: {inputs.model_label}. Data: {inputs.data_label}.\n")
        chosen(*workloads.load(inputs.model, torch.device("cpu"), torch.float32), inputs.data)
