"""LoRA, RMS norm and the gated MLP with fewer temporaries, for fp32 on a CPU.

There, an elementwise pass over an activation costs as much as a sizeable share of a matrix product, and what is saved
for the backward pass decides the peak memory. Any other device, precision or variant runs the library's own code.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from morph_trl.fastpath.experts import experts_forward
from morph_trl.models.architectures import KNOWN
from morph_trl.models.common import AutogradContext

Linear: TypeAlias = nn.Linear | Conv1D | LoraLinear
# By name, since importing bitsandbytes takes seconds.
_LINEAR_4_BIT, _LORA_4_BIT = "bitsandbytes.nn.modules.Linear4bit", "peft.tuners.lora.bnb.Linear4bit"
_NORMS, _MLPS, _EXPERTS = (
    {name for known in KNOWN.values() for name in known.llama_like if name.endswith(kind)}
    for kind in ("Norm", "MLP", "Experts")
)


def use_lean_layers(lm: PreTrainedModel) -> None:
    """Replace the `forward` of each LoRA layer, norm, MLP and layer of experts that has a leaner version here.

    Call it before each use: Transformers resets the norms whenever a pretrained model switches between train and eval.
    """
    for module in lm.modules() if lm.device.type == "cpu" else ():
        forward: Callable[..., Tensor]
        if getattr(module.forward, "__func__", None) is not type(module).forward:
            continue  # already patched, by us or by another library
        if type(module) is LoraLinear and type(module.base_layer) is nn.Linear:
            forward = _lora_forward
        elif type(module).__name__ in _NORMS:
            forward = _norm_forward
        elif type(module).__name__ in _MLPS and module.config.hidden_act == "silu":
            forward = _mlp_forward
        elif type(module).__name__ in _EXPERTS and module.config.hidden_act == "silu":
            forward = experts_forward
        else:
            continue
        module.forward = MethodType(forward, module)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something other than `use_lean_layers` has replaced `module.forward`."""
    patch = vars(module).get("forward")
    unpatched = patch is None or getattr(patch, "__func__", None) is type(module).forward
    return not unpatched and getattr(patch, "__module__", None) not in (__name__, experts_forward.__module__)


def _applies(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.float32 for x in tensors) and not torch.is_autocast_enabled("cpu")


class Lora(NamedTuple):
    """An adapter that adds `scale B A` to a layer's weight, and drops its inputs at the rate `dropout`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class LinearParts(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None
    lora: Lora | None

    @property
    def frozen(self) -> bool:
        return not self.weight.requires_grad and (self.bias is None or not self.bias.requires_grad)


def linear_parts(module: nn.Module) -> LinearParts | None:
    """What an unquantized linear layer computes, with at most one plain LoRA. None for any other module."""
    base, lora = base_and_lora(module) or (None, None)
    if base is None or type(base) not in (nn.Linear, Conv1D):
        return None
    return LinearParts(base.weight.T if type(base) is Conv1D else base.weight, base.bias, lora)


def base_and_lora(module: nn.Module) -> tuple[Linear, Lora | None] | None:
    """A plain or 4-bit linear layer, and its one plain LoRA if that is active. None for any other module."""
    if type(module) is not LoraLinear and _full_name(module) != _LORA_4_BIT:
        return (module, None) if _is_base(module) else None
    layer = cast(LoraLinear, module)
    base, active = layer.base_layer, [name for name in layer.active_adapters if name in layer.lora_A]
    if not _is_base(base) or layer.merged or len(active) > 1:
        return None
    if layer.disable_adapters or not active:
        return base, None
    (name,) = active
    up, dropout = layer.lora_B[name], layer.lora_dropout[name]
    if name in layer.lora_variant or up.bias is not None:
        return None
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    return base, Lora(layer.lora_A[name].weight, up.weight, layer.scaling[name], rate)


def _is_base(module: nn.Module) -> bool:
    plain = type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter
    return plain or _full_name(module) == _LINEAR_4_BIT


def _full_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _lean_lora(layer: LoraLinear, x: Tensor, up: Tensor | None = None) -> Tensor | None:
    """The layer's output for `x`, or for silu(x) * up; None if the layer is of a kind that needs PEFT's code."""
    parts = linear_parts(layer)
    if not parts or not parts.lora or not parts.frozen or not _applies(x, parts.weight, parts.lora.a):
        return None
    a, b, scale, rate = parts.lora
    if not rate:
        return _Lora.apply(x, up, None, parts.weight, parts.bias, a, b, scale)
    kept = torch.empty(x.shape, dtype=torch.bool).bernoulli_(1 - rate).flatten(0, -2)
    return _Lora.apply(x, up, kept, parts.weight, parts.bias, a, b, scale / (1 - rate) if rate < 1 else 0)


def _lora_forward(self: LoraLinear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    out = None if args or kwargs else _lean_lora(self, x)
    return type(self).forward(self, x, *args, **kwargs) if out is None else out


class _Lora(torch.autograd.Function):
    """u W' + scale ((u * kept) A') B', where u is x, or silu(x) * up if `up` is given.

    The low-rank term accumulates into the large product in both directions. Neither u nor its dropped copy is saved.
    """

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, up: Tensor | None, kept: Tensor | None, *layer: Any) -> Tensor:
        w, bias, a, b, scale = layer
        u = (x if up is None else silu(x).mul_(up)).flatten(0, -2)
        low = ((u if kept is None else u * kept) @ a.T).mul_(scale)  # [tokens, rank]
        out = x.new_empty(*x.shape[:-1], len(w))
        torch.mm(u, w.T, out=out.view(-1, len(w))).addmm_(low, b.T)
        ctx.save_for_backward(x, up, kept, low, w, a, b)
        ctx.scale = scale
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, up, kept, low, w, a, b = ctx.saved_tensors
        upstream = upstream.flatten(0, -2)
        activated = None if up is None else silu(x)
        u = (x if activated is None else activated * up).flatten(0, -2)
        d_low = (upstream @ b).mul_(ctx.scale)
        d_a, d_b = d_low.T @ (u if kept is None else u * kept), (low.T @ upstream).T
        d_x = d_up = None
        if any(ctx.needs_input_grad[:2]):
            d_u = upstream @ w
            d_x = (d_u.addmm_(d_low, a) if kept is None else d_u.add_((d_low @ a).mul_(kept))).view(x.shape)
            if activated is not None:
                d_up = activated.mul_(d_x)
                torch.ops.aten.silu_backward(d_x.mul_(up), x, grad_input=d_x)
        return d_x, d_up, None, None, None, d_a, d_b, None


def _norm_forward(self: LlamaRMSNorm, x: Tensor) -> Tensor:
    if self.weight.requires_grad or not _applies(x, self.weight):
        return type(self).forward(self, x)
    return RMSNorm.apply(x, self.weight, self.variance_epsilon)


class RMSNorm(torch.autograd.Function):
    """x / rms(x) * weight, for a frozen weight."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return rms_norm_gradient(upstream, *ctx.saved_tensors), None, None


def inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).pow_(2).div_(x.shape[-1]).add_(epsilon).rsqrt_()


def rms_norm_gradient(upstream: Tensor, x: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    d_x = upstream.to(x.dtype) * weight
    along = torch.linalg.vecdot(d_x, x).unsqueeze(-1).mul_(inverse.square()).div_(-x.shape[-1])
    return d_x.addcmul_(x, along).mul_(inverse)


def _mlp_forward(self: LlamaMLP, x: Tensor) -> Tensor:
    gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
    # The gate fuses into the down projection, unless that has been replaced or has hooks.
    ours = getattr(down.forward, "__func__", None) is _lora_forward
    out = _lean_lora(down, gate, up) if ours and not down._forward_hooks and not down._forward_pre_hooks else None
    return down(silu(gate) * up) if out is None else out
