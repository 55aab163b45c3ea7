"""Several frozen linear layers and their LoRA as one differentiable product, for direct layers on a CPU.

The joined weight is built for each use and never stored. That takes a hundredth of the product's time, unless a pass
has only a token a row, as in the latent loop. A backbone for `many_passes` therefore keeps it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from morph_trl.fastpath.direct import Before, DirectBackbone, direct_groups, swiglu
from morph_trl.fastpath.kernels import LinearParts, inverse_rms, linear_parts, rms_norm_gradient
from morph_trl.fastpath.matmul import compute_dtype, linear
from morph_trl.fastpath.packing import Group, Product
from morph_trl.models.common import AutogradContext


def trainable_backbone(lm: PreTrainedModel, many_passes: bool = False) -> DirectBackbone | None:
    """`lm`'s backbone as it is now, or None unless it can run directly and nothing in its layers but LoRA trains."""
    if lm.device.type != "cpu" or not direct_groups(lm):
        return None
    if compute_dtype(next(lm.base_model.layers.parameters())) == torch.float16:
        return None
    parameters = [*lm.base_model.layers.named_parameters(), *lm.base_model.norm.named_parameters()]
    if torch.is_grad_enabled() and any(weight.requires_grad and "lora_" not in name for name, weight in parameters):
        return None
    return DirectBackbone(lm, partial(_project, many_passes))


def _project(keeps_weight: bool, group: Group, before: Before) -> Product:
    layers = [parts for module in group if (parts := linear_parts(module))]
    dtype = compute_dtype(layers[0].weight)
    matrices = [matrix for layer in layers if layer.lora for matrix in (layer.lora.a, layer.lora.b)]
    join = partial(_joined, [layer.weight for layer in layers], dtype)
    constants = before, dtype, layers, cache(join) if keeps_weight else join
    return lambda x: _Projection.apply(x.to(dtype) if before in (None, "gate") else x, *constants, *matrices)


class _Projection(torch.autograd.Function):
    """Each layer's u W' + bias + scale (dropout(u) A') B', side by side, where u is x after `before`.

    Only x and the low-rank activations are saved. Dropout masks are drawn again from their seeds.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        before: Before,
        dtype: torch.dtype,
        layers: list[LinearParts],
        weight: Callable[[], Tensor],
        *_: Tensor,
    ) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            u, inverse = x, None
            if before == "gate":
                u = swiglu(x)
            elif before is not None:
                inverse = inverse_rms(x, before.variance_epsilon)
                u = (x * inverse).mul_(before.weight).to(dtype)
            out, adapters = linear(u, weight()), _Adapters(layers, dtype)
            low = adapters.forward(u, out) if adapters.loras else None
            for layer, part in zip(layers, out.split([len(layer.weight) for layer in layers], 1), strict=True):
                if layer.bias is not None:
                    part += layer.bias
        ctx.save_for_backward(x, low, inverse)
        ctx.before, ctx.layers, ctx.weight, ctx.seeds = before, layers, weight, adapters.seeds
        return out

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, low, inverse = ctx.saved_tensors
        u, d_x, gradients, dtype = x, None, [], upstream.dtype
        with torch.autocast("cpu", enabled=False):
            if ctx.before == "gate":
                gate, up = x.chunk(2, 1)
                activated = silu(gate)
                u = activated * up
            elif inverse is not None and low is not None:
                u = (x * inverse).mul_(ctx.before.weight).to(dtype)
            if ctx.needs_input_grad[0]:
                d_x = linear(upstream, ctx.weight().T)
            if low is not None:
                gradients = _Adapters(ctx.layers, dtype, ctx.seeds).backward(upstream, u, low, d_x)
            if ctx.before == "gate" and d_x is not None:
                d_u, d_x = d_x, torch.empty_like(x)
                d_gate, d_up = d_x.chunk(2, 1)
                torch.mul(activated, d_u, out=d_up)
                torch.ops.aten.silu_backward(d_u.mul_(up), gate, grad_input=d_gate)
            elif inverse is not None and d_x is not None:
                d_x = rms_norm_gradient(d_x, x, ctx.before.weight, inverse)
        return d_x, None, None, None, None, *gradients


class _Adapters:
    """The LoRAs of one group of layers, as one A [ranks, in] and each one's B [out, rank]."""

    def __init__(self, layers: list[LinearParts], dtype: torch.dtype, seeds: list[int] | None = None) -> None:
        self.loras = [layer.lora for layer in layers if layer.lora]
        self.seeds = seeds
        if not self.loras:
            return
        if seeds is None and any(lora.dropout for lora in self.loras):
            self.seeds = torch.randint(2**62, (len(self.loras),)).tolist()
        self.scales = [lora.scale / (1 - lora.dropout) if lora.dropout < 1 else 0 for lora in self.loras]
        rows = zip(layers, _slices([len(layer.weight) for layer in layers]), strict=True)
        self.rows, self.ranks = [row for layer, row in rows if layer.lora], _slices([len(x.a) for x in self.loras])
        self.a = _joined([lora.a for lora in self.loras], dtype)
        self.b = [(lora.b * scale).to(dtype) for lora, scale in zip(self.loras, self.scales, strict=True)]

    def forward(self, u: Tensor, out: Tensor) -> Tensor:
        """Add the LoRAs to `out`, and return dropout(u) A' [tokens, ranks]. Each has a mask of its own."""
        if not self.seeds:
            low = u @ self.a.T
        else:
            low = torch.cat([self._drop(i, u.clone()) @ self.a[rank].T for i, rank in enumerate(self.ranks)], 1)
        for b, row, rank in zip(self.b, self.rows, self.ranks, strict=True):
            out[:, row].addmm_(low[:, rank], b.T)
        return low

    def backward(self, upstream: Tensor, u: Tensor, low: Tensor, d_u: Tensor | None) -> list[Tensor]:
        """The gradients of each A and B. That of `u` is added to `d_u`."""
        d_low = torch.cat([upstream[:, row] @ b for b, row in zip(self.b, self.rows, strict=True)], 1)
        d_b = [low[:, rank].T @ upstream[:, row] for row, rank in zip(self.rows, self.ranks, strict=True)]
        if not self.seeds:
            d_a = (d_low.T @ u).split([len(lora.a) for lora in self.loras])
            if d_u is not None:
                d_u.addmm_(d_low, self.a)
        else:
            d_a = tuple(d_low[:, rank].T @ self._drop(i, u.clone()) for i, rank in enumerate(self.ranks))
            if d_u is not None:
                for i, rank in enumerate(self.ranks):
                    d_u += self._drop(i, d_low[:, rank] @ self.a[rank])
        parts = zip(self.loras, d_a, d_b, self.scales, strict=True)
        return [x for lora, a, b, scale in parts for x in (a, b.T.to(lora.b.dtype) * scale)]

    def _drop(self, index: int, x: Tensor) -> Tensor:
        assert self.seeds
        return (
            x.view(-1)
            .index_fill_(0, dropped_places(x.numel(), self.loras[index].dropout, self.seeds[index]), 0)
            .view_as(x)
        )


def dropped_places(size: int, rate: float, seed: int) -> Tensor:
    """The indices below `size` that dropout zeroes. Drawing the gaps between them takes `rate` times the numbers."""
    if rate in (0, 1):
        return torch.arange(int(size * rate))
    count = int(size * rate + 8 * (size * rate) ** 0.5) + 32  # eight standard deviations to spare
    uniform = torch.from_numpy(np.random.default_rng(seed).random(count, dtype=np.float32))
    places = uniform.neg_().log1p_().div_(np.log1p(-rate)).long().add_(1).cumsum_(0).sub_(1)  # geometric gaps
    return places[: int(torch.searchsorted(places, size))]


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _joined(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(weights) == 1:
        return weights[0].to(dtype)
    joined = weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1], dtype=dtype)
    for weight, part in zip(weights, joined.split([len(weight) for weight in weights]), strict=True):
        part.copy_(weight)
    return joined
