"""The large matrix products of training on a CPU, in the precision that autocast asks for."""

import platform

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# Below this many multiply-adds, generating a kernel for a new shape costs oneDNN more than it saves.
_ONEDNN_FROM = 2**24
# The backward pass multiplies by a transposed weight. With AVX2, oneDNN does that at 0.7 of MKL's rate.
_ONEDNN_TRANSPOSES = torch.backends.cpu.get_cpu_capability() == "AVX512"
_BF16_ROWS = 64


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this `weight` would multiply."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def padding(rows: int, dtype: torch.dtype) -> int:
    """The rows to add to a product so that sizes recur: in bf16, oneDNN generates and keeps a kernel for each."""
    return -rows % _BF16_ROWS if dtype == torch.bfloat16 else 0


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x W' for CPU matrices, without autograd. `torch.mm` gives fp32 to MKL, which is slower than oneDNN on AMD."""
    suits = x.dtype == torch.float32 and (_ONEDNN_TRANSPOSES or weight.is_contiguous())
    if HAS_ONEDNN and suits and len(x) * weight.numel() >= _ONEDNN_FROM:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return x @ weight.T
