"""Choosing the device and the precision, and measuring memory."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
from transformers import PreTrainedConfig

from morph_trl.models.architectures import architecture
from morph_trl.utils.errors import MorphError

BF16_FROM_WIDTH = 512  # on a CPU, narrower models spend too little of their time in matrix products to gain from bf16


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


def cpu_has_bf16() -> bool:
    """Whether oneDNN can multiply bf16 with this CPU's own instructions: AVX-512 BF16, which every CPU with AMX has."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def model_precision(device: torch.device, config: PreTrainedConfig) -> torch.dtype:
    """The device's precision, but fp32 instead of fp16 for an architecture that overflows in fp16."""
    dtype = pick_precision(device)
    return torch.float32 if dtype == torch.float16 and not architecture(config).fp16_safe else dtype


def describe_device(device: torch.device) -> str:
    """As in "cuda:0 (Tesla T4, 15.6 GB)" or "cpu (2 threads)"."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, {card.total_memory / 1e9:.1f} GB)"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device.type == "cpu" else device.type


def unused_gpu() -> str | None:
    """Why PyTorch cannot use this machine's NVIDIA card; None if it can, there is none, or the user has hidden it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or torch.cuda.is_available() or not (program := shutil.which("nvidia-smi")):
        return None
    try:
        subprocess.run([program, "-L"], capture_output=True, timeout=10, check=True)  # fails if there is no card
    except (OSError, subprocess.SubprocessError):
        return None
    if torch.version.cuda is None:
        cause = "is a CPU-only build. Install a CUDA build"
    else:
        cause = f"cannot start CUDA {torch.version.cuda}. Update the driver, or install a build for an older CUDA"
    return f"This machine has an NVIDIA GPU, but torch {torch.__version__} {cause}: https://pytorch.org/get-started/"


def use_all_cores() -> None:
    """Without `--cpu`, `accelerate launch` gives its process one thread. Undo that, unless the user asked for it."""
    alone = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("WORLD_SIZE", "1") == "1"
    if alone and pick_device().type == "cpu" and torch.get_num_threads() == 1:
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            if "OMP_NUM_THREADS" not in launcher.environ() and "cpu_threads" not in " ".join(launcher.cmdline()):
                torch.set_num_threads(psutil.cpu_count(logical=False) or 1)


def free_memory(device: torch.device) -> int:
    """In bytes, counting what PyTorch's allocator has cached but does not use."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    if device.type == "mps":
        return max(0, min(available, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()))
    return available


def peak_memory(device: torch.device) -> int:
    """This process's peak memory in bytes: allocated on the GPU for CUDA, else resident in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an exception for it; the CPU and MPS allocators raise a plain `RuntimeError`."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    matches = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return matches or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def oom_advice(advice: list[str]) -> Iterator[None]:
    """Turn running out of memory into an error that gives `advice`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MorphError("Out of memory. In this order, try to:" + "".join(f"\n  {line}" for line in advice)) from error
