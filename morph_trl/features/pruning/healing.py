"""Healing: fit one layer's kept experts and router, so that the pruned model's state after it is the original's.

The inputs are the pruned model's own, so each layer also makes up for the error of those before it. The fit is Adam on
this layer alone, as in block-wise reconstruction for quantization (BRECQ, Li et al. 2021). On Granite it leaves less
error than ridge regression on the down projections, in less time.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from morph_trl.fastpath.matmul import padding
from morph_trl.features.pruning.mixture import Mixture
from morph_trl.features.pruning.reconstruction import error_scale
from morph_trl.features.pruning.stream import Block, Stream

BATCH_TOKENS = 1024
# Each is a share of its tensor's root mean square, and falls linearly to 0.
_EXPERT_RATE, _ROUTER_RATE = 0.012, 0.01
_BETAS = (0.5, 0.999)


def heal(mixture: Mixture, block: Block, pruned: Stream, original: Stream, epochs: int, seed: int) -> Mixture:
    """`pruned` has passed this layer's attention, and `original`, of the same documents, the whole layer."""
    # A tensor for each expert: the gradient of a slice would be as large as all of them.
    gate_up, down = ([_trainable(own) for own in weights] for weights in (mixture.gate_up, mixture.down))
    router, dtype = _trainable(mixture.router), mixture.down.dtype
    # A single gate weight may be normalized to 1, and then the router's gradient is only rounding error.
    rates = (gate_up, _EXPERT_RATE), (down, _EXPERT_RATE), ([router], _ROUTER_RATE * (mixture.layer.router.top_k > 1))
    groups = [{"params": weights, "lr": rate * _rms(weights)} for weights, rate in rates]
    optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=1e-12, fused=True)
    tokens, generator = pruned.counts.nonzero()[:, 0], torch.Generator().manual_seed(seed)
    orders = (tokens[torch.randperm(len(tokens), generator=generator)] for _ in range(epochs))
    batches = [batch for order in orders for batch in order.tensor_split(-(-len(tokens) // BATCH_TOKENS))]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        before, after = pruned.hidden[batch], original.hidden[batch]
        x = block.mlp_norm(before)
        with torch.enable_grad():
            error = before.float() - after
            for expert, rows, gates in replace(mixture, router=router).assignments(x.float()):
                inputs = pad(x[rows], (0, 0, 0, padding(len(rows), dtype)))
                gate, up = linear(inputs, gate_up[expert].to(dtype)).chunk(2, 1)
                output = linear(mixture.layer.experts.act_fn(gate) * up, down[expert].to(dtype))
                error.index_add_(0, rows, output[: len(rows)] * (gates * block.multiplier))
            (error * error_scale(before, after)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    # Rounded as they will be saved, so that later layers and the measured cost see the model that is written.
    stored = mixture.layer.router.weight.dtype
    experts = (torch.stack([own.detach().to(stored) for own in weights]).to(dtype) for weights in (gate_up, down))
    return Mixture(mixture.layer, router.detach().to(stored).float(), *experts)


def _trainable(weight: Tensor) -> Tensor:
    return weight.to(torch.float32, copy=True).requires_grad_()


def _rms(weights: list[Tensor]) -> float:
    return float(torch.stack([weight.square().mean() for weight in weights]).mean().sqrt())
