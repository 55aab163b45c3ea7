"""The device, the precision that suits it, and its memory."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from morph_trl.errors import MorphError


def pick_device(use_cpu: bool = False) -> torch.device:
    """CUDA, else MPS, else the CPU."""
    if use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def pick_precision(device: torch.device) -> torch.dtype:
    """bf16 on a GPU that has it natively, fp16 on an older one such as the T4, fp32 elsewhere."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def use_all_cores() -> None:
    """Without `--cpu`, `accelerate launch` gives its process one thread. Undo that, unless the user asked for it."""
    alone = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("WORLD_SIZE", "1") == "1"
    if alone and pick_device().type == "cpu" and torch.get_num_threads() == 1:
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            if "OMP_NUM_THREADS" not in launcher.environ() and "cpu_threads" not in " ".join(launcher.cmdline()):
                torch.set_num_threads(psutil.cpu_count(logical=False) or 1)


def free_memory(device: torch.device) -> int:
    """In bytes."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: on the card for CUDA, else resident in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explained_memory(advice: list[str]) -> Iterator[None]:
    """Turn running out of memory into an error that gives `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # CUDA has an exception for it; the CPU and MPS allocators raise a plain `RuntimeError`.
        phrases = ("out of memory", "can't allocate memory", "not enough memory")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(p in str(error) for p in phrases):
            raise
        raise MorphError("Out of memory. In this order, try to:" + "".join(f"\n  {line}" for line in advice)) from error
