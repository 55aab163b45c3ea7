"""A layer of routed, gated experts for training on a CPU.

Transformers' grouped product ignores autocast, and so stays in fp32. Here each expert gathers its tokens and adds its
output in turn, in sizes that recur, and the gate weight multiplies the inner activations.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from morph_trl.fastpath.matmul import compute_dtype, linear, padding
from morph_trl.models.common import AutogradContext

_FEWEST_TOKENS = 64  # below this, as in decoding, a loop in Python costs more than it saves


def experts_forward(self: nn.Module, x: Tensor, experts: Tensor, gates: Tensor) -> Tensor:
    """The `forward` of fused experts with SiLU. `x` is [tokens, hidden], and the others are [tokens, top-k]."""
    gate_up, down = cast(Tensor, self.gate_up_proj), cast(Tensor, self.down_proj)
    dtype = compute_dtype(down)
    if not x.is_cpu or len(x) < _FEWEST_TOKENS or down.dtype != torch.float32 or dtype == torch.float16:
        return type(self).forward(self, x, experts, gates)
    with torch.autocast("cpu", enabled=False):
        return _Experts.apply(x.to(dtype), experts, gates.float(), gate_up, down).to(x.dtype)


def assignments(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has tokens, with its places in the flattened `experts` [tokens, top-k]."""
    flat = experts.flatten()
    for expert, places in enumerate(flat.argsort(stable=True).split(flat.bincount(minlength=count).tolist())):
        if len(places):
            yield expert, places


class _Experts(torch.autograd.Function):
    """The products are in the dtype of `x`. Of the activations, only those of the gate and up projections are saved."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, experts: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        out, projected = torch.zeros(x.shape), []
        for expert, _, tokens, weights in _batches(experts, gates, len(down), x.dtype):
            projected.append(linear(x.index_select(0, tokens), gate_up[expert].to(x.dtype)))
            gate, up = projected[-1].chunk(2, 1)
            out.index_add_(0, tokens, linear(silu(gate).mul_(up).mul_(weights), down[expert].to(x.dtype)).float())
        ctx.save_for_backward(x, experts, gates, gate_up, down, *projected)
        return out

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, experts, gates, gate_up, down, *projected = ctx.saved_tensors
        upstream, d_x, d_gates = upstream.to(x.dtype), torch.zeros(x.shape), torch.zeros(gates.shape)
        d_gate_up, d_down = (
            torch.zeros_like(weight) if needed else None
            for weight, needed in zip((gate_up, down), ctx.needs_input_grad[3:], strict=True)
        )
        with torch.autocast("cpu", enabled=False):
            for (expert, places, tokens, weights), own in zip(
                _batches(experts, gates, len(down), x.dtype), projected, strict=True
            ):
                (gate, up), d_out, d_own = own.chunk(2, 1), upstream.index_select(0, tokens), torch.empty_like(own)
                activated, d_inner = silu(gate), linear(d_out, down[expert].to(x.dtype).T)
                inner = activated * up
                d_gates.view(-1)[places] = (d_inner * inner)[: len(places)].sum(1, dtype=torch.float32)
                d_gate, d_up = d_own.chunk(2, 1)
                torch.mul(activated, d_inner.mul_(weights), out=d_up)
                torch.ops.aten.silu_backward(d_inner.mul_(up), gate, grad_input=d_gate)
                d_x.index_add_(0, tokens, linear(d_own, gate_up[expert].to(x.dtype).T).float())
                if d_down is not None:
                    d_down[expert] = d_out.T @ inner.mul_(weights)
                if d_gate_up is not None:
                    d_gate_up[expert] = d_own.T @ x.index_select(0, tokens)
        return d_x, None, d_gates, d_gate_up, d_down


def _batches(
    experts: Tensor, gates: Tensor, count: int, dtype: torch.dtype
) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """`assignments`, with the tokens and their gate weights. Padding repeats the last token with a weight of zero."""
    for expert, places in assignments(experts, count):
        extra, tokens = padding(len(places), dtype), places // experts.shape[1]
        weights = pad(gates.flatten()[places], (0, extra))
        yield expert, places, torch.cat([tokens, tokens[-1:].expand(extra)]), weights[:, None].to(dtype)
