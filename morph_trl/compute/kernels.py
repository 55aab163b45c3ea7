"""LoRA, RMS norm and the gated MLP with fewer temporaries, for fp32 on a CPU.

There, an elementwise pass over an activation costs as much as a sizeable share of a matrix product, and what is saved
for the backward pass decides the peak memory. Any other device, precision or variant runs the library's own code.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import silu

# Classes with the same arithmetic as Llama's.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3", "Granite", "GraniteMoe", "Phi3")
_NORMS = {f"{family}RMSNorm" for family in _FAMILIES}
_MLPS = {f"{family}MLP" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Granite")}


def use_lean_layers(lm: nn.Module) -> None:
    """Give each module that has a lean version that version as its `forward`."""
    module: Any
    for module in lm.modules():
        forward: Callable[..., Tensor]
        if "forward" in vars(module):  # ours already, or another library's hook
            continue
        if type(module) is LoraLinear and type(module.base_layer) is nn.Linear:
            forward = _lora_forward
        elif type(module).__name__ in _NORMS:
            forward = _norm_forward
        elif type(module).__name__ in _MLPS and module.config.hidden_act == "silu":
            forward = _mlp_forward
        else:
            continue
        module.forward = MethodType(forward, module)


def _applies(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.float32 for x in tensors) and not torch.is_autocast_enabled("cpu")


def plain_lora(layer: Any) -> tuple[Tensor, Tensor, float, Any] | None:
    """A, B, the scale and the dropout of a LoRA layer that adds exactly one product `scale B A`; else None."""
    active = layer.active_adapters
    if layer.disable_adapters or layer.merged or len(active) != 1:
        return None
    name = active[0]
    if name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
        return None
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], layer.lora_dropout[name]


def _lora_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    lora, base = plain_lora(self), self.base_layer
    frozen = not base.weight.requires_grad and (base.bias is None or not base.bias.requires_grad)
    if lora is None or args or kwargs or not frozen or not _applies(x, base.weight, lora[0]):
        return type(self).forward(self, x, *args, **kwargs)
    a, b, scale, dropout = lora
    dropped = dropout(x) if self.training and getattr(dropout, "p", 0) else None
    return _Lora.apply(x, dropped, base.weight, base.bias, a, b, scale)


class _Lora(torch.autograd.Function):
    """x W' + scale (x A') B', the low-rank term accumulated into the large product in both directions."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, w: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        source = (x if dropped is None else dropped).flatten(0, -2)
        low = (source @ a.T).mul_(scale)  # [tokens, rank]
        out = x.new_empty(*x.shape[:-1], len(w))
        torch.mm(x.flatten(0, -2), w.T, out=out.view(-1, len(w))).addmm_(low, b.T)
        ctx.save_for_backward(source, low, w, a, b)
        ctx.scale, ctx.shape, ctx.dropped = scale, x.shape, dropped is not None
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        source, low, w, a, b = ctx.saved_tensors
        upstream = upstream.flatten(0, -2)
        d_low = (upstream @ b).mul_(ctx.scale)
        d_x = d_dropped = None
        if ctx.needs_input_grad[0]:
            d_x = upstream @ w
            if ctx.dropped:
                d_dropped = (d_low @ a).view(ctx.shape)
            else:
                d_x.addmm_(d_low, a)
            d_x = d_x.view(ctx.shape)
        return d_x, d_dropped, None, None, d_low.T @ source, (low.T @ upstream).T, None


def _norm_forward(self: Any, x: Tensor) -> Tensor:
    if self.weight.requires_grad or not _applies(x, self.weight):
        return type(self).forward(self, x)
    return _Norm.apply(x, self.weight, self.variance_epsilon)


class _Norm(torch.autograd.Function):
    """x / rms(x) * weight, for a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, weight, inverse = ctx.saved_tensors
        d_x = upstream * weight
        along = torch.linalg.vecdot(d_x, x).unsqueeze(-1).mul_(inverse.square()).div_(-x.shape[-1])
        return d_x.addcmul_(x, along).mul_(inverse), None, None


def _mlp_forward(self: Any, x: Tensor) -> Tensor:
    if not _applies(x):
        return type(self).forward(self, x)
    return self.down_proj(_Gate.apply(self.gate_proj(x), self.up_proj(x)))


class _Gate(torch.autograd.Function):
    """silu(gate) * up, without saving silu(gate)."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        d_gate = upstream * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, silu(gate).mul_(upstream)
