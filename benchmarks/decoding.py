"""Decoding at equal work: every row gets the same number of tokens, with no stop token and no drafts."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from benchmarks import limits, workloads
from benchmarks.measure import Bench, multiplied_weights
from morph_trl.export.gguf import Converter
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.hardware import pick_precision

PROMPT_TOKENS, NEW_TOKENS, ROWS = 16, 96, (1, 16, 64)
_ONLY_AT = {"ours, 8-bit": (1,), "ours, bf16": (16, 64)}  # at other sizes they run the 16-bit kernel
Side = Callable[[list[list[int]], int], float]  # the seconds for prompts and a number of new tokens


def measure(bench: Bench, precisions: list[str], checkout: Path | None, quick: bool) -> dict[str, Any] | None:
    """The figures, or None if they do not fit under the cap. The converter ends before any model is loaded."""
    with tempfile.TemporaryDirectory(prefix="morph-trl-bench-") as folder:
        llama_cpp = (checkout, _convert(checkout, bench.model, Path(folder))) if checkout else None
        return bench.under_cap(alternate, precisions, llama_cpp, quick)


def alternate(bench: Bench, precisions: list[str], llama_cpp: tuple[Path, Path] | None, quick: bool) -> dict[str, Any]:
    """Each side's tokens a second, prefill included, as the best of rounds in which the sides alternate."""
    device = torch.device(bench.device)

    def load(dtype: torch.dtype, stock: bool = False) -> Any:
        return workloads.with_trained_adapter(workloads.load(bench.model, device, dtype, stock)[0]).eval()

    model = load(pick_precision(device))
    weights, rounds = multiplied_weights(model), {1: 1, 16: 1} if quick else dict(zip(ROWS, (4, 3, 2), strict=True))
    prompts = torch.randint(model.config.vocab_size, (max(ROWS), PROMPT_TOKENS)).tolist()
    samplers = {"ours": Sampler(model, drafts=False)}
    if not samplers["ours"].cannot_round():
        samplers["ours, 8-bit"] = Sampler(model, "8bit", drafts=False)
    sides: dict[str, Side] = {name: partial(_ours, sampler) for name, sampler in samplers.items()}
    if device.type == "cpu" and "bfloat16" in precisions:  # as GRPO samples on such a CPU
        sides["ours, bf16"] = torch.autocast("cpu")(partial(_ours, Sampler(model, drafts=False)))
    sides |= {
        f"stock, {name}": partial(_stock, workloads.merged(load(getattr(torch, name), stock=True)))
        for name in precisions
    }
    first = {name: prompts[: _ONLY_AT.get(name, ROWS)[0]] for name in sides}
    startup = {name: side(first[name], 16) - side(first[name], 16) for name, side in sides.items()}
    results = []
    if llama_cpp:
        sides["llama.cpp, Q8_0"] = partial(_llama_cpp, *llama_cpp)
    for rows, count in rounds.items():
        running = {name: side for name, side in sides.items() if rows in _ONLY_AT.get(name, ROWS)}
        seconds, machine = {name: [] for name in running}, []
        for _ in range(count):
            machine.append((limits.bandwidth(device), limits.matmul_gflops(device, model.dtype)["gflops"]))
            for name, side in running.items():
                seconds[name].append(round(side(prompts[:rows], NEW_TOKENS), 3))
        gigabytes, gflops = map(max, zip(*machine, strict=True))
        step = max(2 * weights / gigabytes, 2 * weights * rows / gflops) / 1e9
        speeds = {name: round(rows * NEW_TOKENS / min(times), 1) for name, times in seconds.items()}
        found = {"gb_per_second": round(gigabytes, 1), "gflops": round(gflops), "limit": round(rows / step)}
        results.append({"rows": rows, "tokens_per_second": speeds, "seconds": seconds, **found})
    return {"startup": {name: round(max(value, 0), 1) for name, value in startup.items()}, "results": results}


def _ours(sampler: Sampler, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    sampler.generate(prompts, Sampling(tokens, []), batch_size=len(prompts))
    return time.perf_counter() - start


def _stock(model: Any, prompts: list[list[int]], tokens: int) -> float:
    ids, lengths = torch.tensor(prompts, device=model.device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "repetition_penalty": 1.0, **lengths}
    return limits.best_seconds(lambda: model.generate(input_ids=ids, **options), 1)


def _convert(checkout: Path, model: str, folder: Path) -> Path:
    """The base model in Q8_0. A merged adapter would not change its speed."""
    source, file = Path(cached_file(model, "config.json")).parent, folder / "model.gguf"
    script = Converter.find(str(checkout), "q8_0").script
    _output([sys.executable, script, source, "--outtype", "q8_0", "--outfile", file])
    return file


def _llama_cpp(checkout: Path, file: Path, prompts: list[list[int]], tokens: int) -> float:
    """By its own benchmark, which leaves out sampling: the faster of flash attention on and off."""
    sizes = ["-npp", PROMPT_TOKENS, "-ntg", tokens, "-npl", len(prompts), "-c", len(prompts) * 128]
    command = [checkout / "build/bin/llama-batched-bench", "-m", file, "-t", torch.get_num_threads(), *sizes]
    runs = (_output([*command, "--output-format", "jsonl", "-fa", flash]) for flash in ("on", "off"))
    return min(json.loads(run.strip().splitlines()[-1])["t"] for run in runs)


def _output(command: list[object]) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-1000:]}")
    return done.stdout


def table(decoding: dict[str, Any]) -> str:
    """Markdown. The limit is for 16-bit weights: the slower of reading them and of multiplying by them."""
    names = sorted({name for result in decoding["results"] for name in result["tokens_per_second"]})
    lines = [f"| Rows | {' | '.join(names)} | Ours ÷ best stock | Limit |", "|---" * (len(names) + 3) + "|"]
    for result in decoding["results"]:
        speeds = result["tokens_per_second"]
        ratio = speeds["ours"] / max(speed for name, speed in speeds.items() if name.startswith("stock"))
        limit = f"{result['limit']}, at {result['gb_per_second']:.0f} GB/s and {result['gflops']} GFLOP/s"
        cells = [result["rows"], *(speeds.get(name, "") for name in names), f"**{ratio:.2f}×**", limit]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    startup = (str(decoding["startup"].get(name, "")) for name in names)
    return "\n".join([*lines, f"| Start-up, s | {' | '.join(startup)} | | |"])
