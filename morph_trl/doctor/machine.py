"""What the machine has, and which kernels a run will use on it."""

import platform
import shutil

import psutil
import torch
from transformers.utils import is_triton_available

from morph_trl.doctor.sandbox import CheckFailed, Precision
from morph_trl.fastpath.attention import varlen_works
from morph_trl.fastpath.gpu_layers import runs_on
from morph_trl.models import record
from morph_trl.models.hardware import describe_device, free_memory, pick_precision, unused_gpu


def dtypes(device: torch.device) -> list[torch.dtype]:
    """The precisions that a run can ask for. A CPU has bf16 autocast, but no fp16 training."""
    if device.type == "cuda":
        return list(dict.fromkeys([torch.float32, torch.float16, pick_precision(device)]))
    return [torch.float32, torch.bfloat16] if device.type == "cpu" else [torch.float32]


def device(device: torch.device) -> str:
    if reason := unused_gpu():
        raise CheckFailed(reason, "To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=-1.")
    found = describe_device(device)
    if device.type == "cuda":
        found += ", compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    return f"{found}, on {platform.platform()}"


def memory(device: torch.device) -> str:
    host = psutil.virtual_memory()
    found = f"{host.available / 1e9:.1f} of {host.total / 1e9:.1f} GB of RAM free"
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        found = f"{free_memory(device) / 1e9:.1f} of {total / 1e9:.1f} GB free on the GPU, {found}"
    return f"{found}, {shutil.disk_usage('.').free / 1e9:.0f} GB of disk free here"


def precision(device: torch.device) -> str:
    found = f"{Precision(pick_precision(device))} by default, of {', '.join(str(Precision(d)) for d in dtypes(device))}"
    if device.type == "cuda":
        found += f"; TF32 is {'on' if torch.backends.cuda.matmul.fp32_precision == 'tf32' else 'off'}"
    return found


def versions(device: torch.device) -> str:
    found = record.versions() | {"torch": torch.__version__, "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version)


def kernels(device: torch.device) -> str:
    """In the default precision, and for the usual head size of 64."""
    flash = device.type == "cuda" and varlen_works(device, pick_precision(device), 64)
    attention = "variable-length flash attention" if flash else "SDPA, in blocks of rows"
    if device.type == "cpu":
        return f"attention: {attention}; LM head: one-pass; LoRA, RMSNorm and MLP: fused"
    head = "Triton" if device.type == "cuda" and is_triton_available() else "torch"
    layers = "direct layers" if runs_on(device) else "PEFT's and Transformers'"
    return f"attention: {attention}; LM head: TRL's chunked, in {head}; LoRA, RMSNorm and MLP: {layers}"
