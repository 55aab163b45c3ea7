"""Muon (Jordan et al., 2024): momentum, then each matrix's update is replaced by a nearby orthogonal matrix.

Updates are scaled to the size of AdamW's (Liu et al., 2025, "Muon is Scalable for LLM Training"), so one learning rate
serves both. `torch.optim.Muon` takes neither stacked experts nor the other parameters, and always computes in bf16,
which most CPUs emulate slowly. This one does only if the run's products are in bf16.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainingArguments

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_ADAMW_RMS = 0.2


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Newton-Schulz: keep the singular vectors, and move the singular values near 1. Shape [..., rows, columns]."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _POLYNOMIAL
    x = (matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)).to(dtype)
    x = x.reshape(-1, *x.shape[-2:])
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(matrices.shape)


class Muon(torch.optim.AdamW):
    """Muon for the layers' matrices. AdamW for embeddings, the head, routers, norms and biases."""

    def __init__(self, model: PreTrainedModel, args: TrainingArguments) -> None:
        self.dtype = torch.bfloat16 if args.bf16 else torch.float32
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        outer = {module.weight for module in (*tables, model.get_output_embeddings())}
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                is_router = name.endswith(".gate.weight") or ".router." in name
                muon = weight.ndim > 1 and weight not in outer and not is_router
                groups.setdefault((muon, weight.ndim > 1), []).append(weight)
        super().__init__(
            [
                {"params": weights, "muon": muon, "weight_decay": args.weight_decay if decays else 0.0}
                for (muon, decays), weights in groups.items()
            ],
            lr=args.learning_rate,
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
        super().step(closure)

    def _update(self, weight: Tensor, grad: Tensor, rate: float, decay: float) -> None:
        # AdamW's `load_state_dict` expects a `step` in every state.
        state = self.state[weight] = self.state[weight] or {"step": 0, "momentum": torch.zeros_like(weight)}
        state["momentum"].lerp_(grad, 1 - _MOMENTUM)
        update = orthogonalize(grad.lerp(state["momentum"], _MOMENTUM), self.dtype)
        # Skip experts that got no token: their decaying momentum would be scaled up to a full step.
        update *= grad.any(dim=(-2, -1), keepdim=True)
        weight.mul_(1 - rate * decay).add_(update, alpha=-rate * _ADAMW_RMS * max(weight.shape[-2:]) ** 0.5)
        weight.grad = None  # so that AdamW skips it
