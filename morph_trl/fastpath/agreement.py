"""Whether two computations of the same log-probabilities and gradients agree, allowing for their precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from morph_trl.data.masks import IGNORE

# The largest differences that rounding explains: (mean log-probability error in nats, relative gradient error).
TOLERANCES = {torch.float32: (1e-3, 0.01), torch.float16: (0.03, 0.1), torch.bfloat16: (0.15, 0.3)}
_PROBE_TOKENS = 64
_PROBE_PARAMETERS = 2**25  # two copies of their gradient are held at once


@dataclass(frozen=True)
class Outcome:
    """The log-probabilities and the gradient that one path computed."""

    log_probs: Tensor
    gradient: Tensor  # flat; empty if none was taken

    def is_finite(self) -> bool:
        return bool(self.log_probs.isfinite().all() and self.gradient.isfinite().all())


def compare(found: Outcome, expected: Outcome, precision: torch.dtype) -> tuple[bool, str]:
    """Whether the two agree, and a description of their differences. NaN agrees with nothing."""
    loss_limit, gradient_limit = TOLERANCES[precision]
    loss = (found.log_probs - expected.log_probs).abs().mean().item()
    if not len(expected.gradient):
        return loss <= loss_limit, f"loss differs by {loss:.1e}"
    gradient = relative_error(found.gradient, expected.gradient)
    return (
        loss <= loss_limit and gradient <= gradient_limit,
        f"loss differs by {loss:.1e}, gradients by {gradient:.1e} of their norm",
    )


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm().clamp(min=1e-20)).item()


def coarsest_precision(model: nn.Module, device: torch.device) -> torch.dtype:
    """The lowest precision among the weights, the 4-bit compute dtype and autocast. TF32 counts as fp16."""
    used = {p.dtype for p in model.parameters()} | {getattr(m, "compute_dtype", None) for m in model.modules()}
    if torch.is_autocast_enabled(device.type):
        used.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        used.add(torch.float16)
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in used), torch.float32)


def probe_batch(tokens: Tensor, position_limit: int | None = None) -> dict[str, Tensor]:
    """Two short rows cut from `tokens`, with every case that a plan handles: a shared prefix, a branch and padding."""
    length = min(_PROBE_TOKENS, position_limit // 2) if position_limit else _PROBE_TOKENS  # a feature may add positions
    quarter = max(length // 4, 1)
    needed = 5 * quarter
    tokens = tokens[-needed:].repeat(needed)[:needed]
    first, other = tokens[:-quarter], tokens[-quarter:]
    input_ids = torch.stack([first, torch.cat([first[: 2 * quarter], other, other])])
    mask = torch.ones_like(input_ids)
    mask[1, -quarter:] = 0
    labels = input_ids.masked_fill(mask == 0, IGNORE)
    labels[:, :quarter] = IGNORE
    return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}


def probe_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Trainable parameters from all depths, few enough that their gradients take little memory."""
    small = [p for p in model.parameters() if p.requires_grad and p.numel() <= _PROBE_PARAMETERS // 2]
    step = 1
    while sum(p.numel() for p in small[::step]) > _PROBE_PARAMETERS:
        step += 1
    return small[::step]


def measure(score: Callable[[], Tensor], parameters: Sequence[nn.Parameter]) -> Outcome:
    """The log-probabilities from `score`, and the gradient of their sum. `.grad` and DDP's hooks are not touched.

    A sum and not a mean, because there is no loss scaling here to keep fp16 gradients from underflowing.
    """
    log_probs = score().float()
    flat = [log_probs.new_zeros(0)]
    if parameters and log_probs.requires_grad:
        with torch.autocast(log_probs.device.type, enabled=False):
            gradients = torch.autograd.grad(log_probs.sum(), parameters, materialize_grads=True)
        flat = [gradient.float().flatten() for gradient in gradients]
    return Outcome(log_probs.detach(), torch.cat(flat))
