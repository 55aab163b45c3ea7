"""What this machine can do at best, right now. A shared machine's limits drift, so measure them beside the work."""

import time
from collections.abc import Callable

import torch

from morph_trl.fastpath.matmul import linear


def best_seconds(work: Callable[[], torch.Tensor], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def matmul_gflops(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The rate of a large square product in `torch.mm`, and in the faster of that and the kernel that we train with."""
    size = 2048 if device.type == "cpu" else 8192
    a = torch.ones(size, size, device=device, dtype=dtype)
    stock = best_seconds(lambda: a @ a, 2)
    ours = best_seconds(lambda: linear(a, a), 2) if device.type == "cpu" and dtype == torch.float32 else stock
    return {"mm_gflops": 2 * size**3 / stock / 1e9, "gflops": 2 * size**3 / min(stock, ours) / 1e9}


def bandwidth(device: torch.device) -> float:
    """GB/s of summing half a gigabyte, which no cache holds."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / best_seconds(values.sum, 5) / 1e9
