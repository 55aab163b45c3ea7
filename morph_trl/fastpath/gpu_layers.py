"""`direct.DirectBackbone` on CUDA, for training and decoding: the model's own weights, in few kernel launches.

A small model's step on a GPU takes as long as Python needs to launch its kernels. Through the modules, each LoRA casts
its own copy of the input twice, and a norm is eight kernels. Here a group of layers shares one input and one product
with its A matrices, and a norm is one kernel. Autograd differentiates it all, so any weight may be trained.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, rms_norm, silu
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from morph_trl.fastpath.direct import Before, DirectBackbone, direct_groups
from morph_trl.fastpath.kernels import Lora, base_and_lora
from morph_trl.fastpath.matmul import compute_dtype
from morph_trl.fastpath.packing import Group, Product


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_backbone(lm: PreTrainedModel) -> Callable[..., Tensor] | None:
    """`lm`'s backbone with its adapter as it is now, or None if the model's own modules have to run."""
    if not runs_on(lm.device) or not (groups := direct_groups(lm, base_and_lora)):
        return None
    dtype, first = compute_dtype(lm.base_model.norm.weight), groups[0][0]
    if getattr(getattr(first, "base_layer", first), "compute_dtype", dtype) != dtype:
        return None  # only autocast would keep such a 4-bit layer from multiplying in fp32
    backbone = DirectBackbone(lm, partial(_project, dtype), _norm, in_fp32=False)
    return torch.autocast(lm.device.type, enabled=False)(backbone.__call__)


def _norm(module: LlamaRMSNorm) -> Product:
    weight, epsilon = module.weight, module.variance_epsilon
    return lambda x: rms_norm(x, weight.shape, weight.to(x.dtype), epsilon)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return silu(gate) * up


def _project(dtype: torch.dtype, group: Group, before: Before) -> Product:
    first = None if before is None else _swiglu if before == "gate" else _norm(before)
    layers = [parts for module in group if (parts := base_and_lora(module))]
    bases = [partial(_linear, base.weight, base.bias) if type(base) is nn.Linear else base for base, _ in layers]
    adapted = {place: lora for place, (_, lora) in enumerate(layers) if lora}
    down = _down_projections(list(adapted.values()), dtype) if adapted else None
    ups = [(place, lora.b.to(dtype).T, lora.scale) for place, lora in adapted.items()]

    def product(x: Tensor) -> Tensor:
        x = (first(x) if first else x).to(dtype)
        outputs = [base(x) for base in bases]
        for low, (place, b, scale) in zip(down(x) if down else (), ups, strict=True):
            outputs[place].addmm_(low, b, alpha=scale)
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    return product


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _down_projections(loras: list[Lora], dtype: torch.dtype) -> Callable[[Tensor], list[Tensor]]:
    """Each LoRA's dropout(x) A' [tokens, rank]. Each has a dropout mask of its own."""
    if len(loras) == 1 or any(lora.dropout for lora in loras):
        parts = [(lora.a.to(dtype), lora.dropout) for lora in loras]
        return lambda x: [linear(dropout(x, rate) if rate else x, a) for a, rate in parts]
    joined, ranks = torch.cat([lora.a for lora in loras]).to(dtype), [len(lora.a) for lora in loras]
    return lambda x: list(linear(x, joined).split_with_sizes(ranks, 1))
