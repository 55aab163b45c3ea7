"""One timed run, under a memory cap. Off CUDA it has a process of its own."""

import contextlib
import gc
import io
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from morph_trl.methods import METHODS

# Each run is forked from a process that has imported these, and has done nothing else.
_PRELOADED = ["benchmarks.workloads", *(method.trainer.partition(":")[0] for method in METHODS.values())]
# Multiply-adds a token, in passes over the weights: forward and backward; plus the reference's, or the sampler's.
# KTO also runs both models on mismatched answers, and distillation its teacher.
_PASSES = {"sft": 2, "dpo": 3, "grpo": 3, "kto": 5, "distill": 4, "generate": 1}


@dataclass(frozen=True)
class Bench:
    model: str
    device: str
    data: Path
    cap_gb: float

    def measure(self, work: Any, ours: bool, setting: dict[str, Any], precision: str) -> dict[str, Any] | None:
        """The run's figures, or None if it went over the cap."""
        return self.under_cap(_run, work, ours, setting, precision)

    def under_cap(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(self, *args)`, or None if it went over the cap."""
        if self.device == "cuda":  # the libraries start CUDA when they are imported, and a fork cannot use it then
            _reset_gpu(self.cap_gb)
            return _quietly(function, self, *args)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_child, args=(sender, function, self, *args))
        process.start()
        sender.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            watched = psutil.Process(process.pid)
            while not receiver.poll(0.05):
                # A little early, because a run can grow by a tenth of a gigabyte between two looks.
                if self.device == "cpu" and watched.memory_info().rss > (self.cap_gb - 0.1) * 1e9:
                    process.kill()
                    process.join()
                    return None
        result = receiver.recv()
        process.join()
        return result


def _child(sender: Any, function: Callable[..., Any], *args: Any) -> None:
    sender.send(_quietly(function, *args))


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    import torch

    with contextlib.suppress(torch.OutOfMemoryError), contextlib.redirect_stdout(io.StringIO()):
        return function(*args)
    return None


def _reset_gpu(cap_gb: float) -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap_gb * 1e9 / torch.cuda.mem_get_info()[1]))
    torch.backends.cuda.enable_cudnn_sdp(False)  # stock's `generate` takes nearly three times as long with it


def multiplied_weights(model: Any) -> int:
    """The base model's weights that each token is multiplied by."""
    weights = sum(p.numel() for name, p in model.named_parameters() if p.ndim == 2 and "lora_" not in name)
    return weights - (0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.numel())


def _run(bench: Bench, work: Any, ours: bool, setting: dict[str, Any], precision: str) -> dict[str, Any]:
    import torch

    from benchmarks import limits, workloads
    from morph_trl.models.hardware import peak_memory

    device, dtype = torch.device(bench.device), getattr(torch, precision)
    # On a CPU our default keeps the weights in fp32. Stock TRL gets them in bf16, which spares it the casts.
    stored = torch.float32 if ours and device.type == "cpu" else dtype
    model, tokenizer = workloads.load(bench.model, device, stored, stock=not ours)
    weights, run = multiplied_weights(model), workloads.generate if work.method == "generate" else workloads.train
    setting, probe = setting | {"bf16": dtype == torch.bfloat16}, partial(limits.matmul_gflops, device, dtype)
    result = run(work, workloads.read_rows(work, bench.data), model, tokenizer, ours, setting, probe)
    result |= {"tokens_per_second": result["tokens"] / result["seconds"], "peak_gb": peak_memory(device) / 1e9}
    limit = result["gflops"] * 1e9 / (2 * weights * _PASSES[work.method])
    return result | {"share_of_limit": result["tokens_per_second"] / limit}
