"""Copies of a model's linear layers for decoding on a CPU, where a step takes as long as reading the weights does.

The model's own weights are never written to, so nothing drifts however often this is done.

| `weights` | Stored as | LoRA | Kernel |
|---|---|---|---|
| "16bit" | fp16 | kept apart, so training it repacks nothing | FBGEMM's, with fp32 activations |
| "8bit" | 8 bits, with a scale and a bias for each 96 | merged | the same, and `_EightBit`'s for one token |
| "exact" | fp32 | merged | oneDNN's |
| "bf16" | bf16 | kept apart | oneDNN's, with bf16 activations: for many rows of a run that trains in bf16 |
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from morph_trl.fastpath.allocator import return_freed_memory
from morph_trl.fastpath.kernels import Linear, LinearParts, has_foreign_forward, linear_parts
from morph_trl.fastpath.matmul import HAS_ONEDNN

Weights: TypeAlias = Literal["16bit", "8bit", "exact"]
Format: TypeAlias = Weights | Literal["bf16"]
Product: TypeAlias = Callable[[Tensor], Tensor]  # [tokens, in] to [tokens, out]
Group: TypeAlias = tuple[Linear, ...]  # layers that read the same input, and run as one product
_BLOCK = 96  # the kernel's sums just fit in AVX2's registers
_PACKING_THREADS = 4  # FBGEMM packs on one thread. Each of these starts its own OpenMP team, and holds fp32 copies


@cache
def has_fbgemm() -> bool:
    """Whether this build of torch, on this CPU and with its current quantized engine, has the kernels."""
    try:
        return bool(_EightBit(torch.ones(2, 2))(torch.ones(1, 2)).eq(2).all())
    except (AttributeError, RuntimeError):
        return False


def _in_16_bits(weight: Tensor) -> Product:
    # `op` skips the Python wrapper, which searches the arguments for fake tensors on every call.
    packed, multiply = torch.ops.quantized.linear_prepack_fp16(weight, None), torch.ops.quantized.linear_dynamic_fp16.op
    return lambda x: multiply(x, packed)


def _for_onednn(weight: Tensor, rows: int) -> Product:
    if not (weight.is_cpu and HAS_ONEDNN):
        return partial(linear, weight=weight)
    # BLAS repacks the weight on every call, which is most of the work for a few rows. oneDNN takes it packed.
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(weight, rows), torch.ops.mkldnn._linear_pointwise
    dtype = weight.dtype
    return lambda x: multiply.default(x.to(dtype), packed, None, "none", [], "").float()


class _EightBit:
    """8-bit weights times fp32 activations.

    W x is the sum of W's columns weighted by x, which is what an embedding bag computes. So each column is cut into
    blocks, these are the rows of FBGEMM's 8-bit embedding table, and each block of the output is one bag. That costs a
    pass for each token, so several tokens go through a 16-bit copy of the same rounded weights.
    """

    def __init__(self, weight: Tensor) -> None:
        self.outputs, inputs = weight.shape
        blocks = pad(weight, (0, 0, 0, -self.outputs % _BLOCK)).view(-1, _BLOCK, inputs).mT  # [bags, inputs, block]
        self.bags, self.sum = len(blocks), torch.ops.quantized.embedding_bag_byte_rowwise_offsets.op
        self.table = torch.ops.quantized.embedding_bag_byte_prepack(blocks.flatten(0, 1).contiguous())
        self.indices, self.offsets = _bags(self.bags, inputs)
        rounded = torch.ops.quantized.embedding_bag_byte_unpack(self.table).view(blocks.shape).mT.flatten(0, 1)
        self.several = _in_16_bits(rounded[: self.outputs].contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] > 1:
            return self.several(x)
        factors = torch.from_numpy(x.numpy().repeat(self.bags, 0).ravel())  # a fifth of the time of torch's `repeat`
        sums = self.sum(self.table, self.indices, self.offsets, False, 0, False, factors, None, True).view(1, -1)
        return sums[:, : self.outputs] if self.outputs % _BLOCK else sums


@cache
def _bags(count: int, size: int) -> tuple[Tensor, Tensor]:
    return torch.arange(count * size, dtype=torch.int32), torch.arange(count + 1, dtype=torch.int32) * size


@dataclass(frozen=True)
class _Packed:
    product: Product
    checksum: Tensor


class PackedWeights:
    """Packs groups of layers, and keeps the 16- and 8-bit copies for as long as their weights stay the same."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Group, Format], _Packed] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def clear(self) -> None:
        self._kept = {}

    def products(self, groups: Sequence[Group], weights: Format, rows: int) -> dict[Group, Product]:
        """Each group's outputs side by side, with its bias and its adapter as they are now."""
        self._kept = {key: self._kept[key] for group in groups if (key := (group, weights)) in self._kept}
        packs_all = not self._kept
        with ThreadPoolExecutor(min(torch.get_num_threads(), _PACKING_THREADS)) as pool:
            products = dict(zip(groups, pool.map(partial(self._product, weights, rows), groups), strict=True))
        if packs_all:
            return_freed_memory()  # each thread has a heap of its own, which nothing else would use again
        return products

    @torch.no_grad()
    def _product(self, weights: Format, rows: int, group: Group) -> Product:
        layers = [parts for module in group if (parts := linear_parts(module))]
        merges = weights in ("8bit", "exact")
        if weights == "exact":
            product = _for_onednn(_joined(layers, merges), rows)
        else:
            # By content: PEFT's `merge`, and any other write to `.data`, leaves a tensor's version as it was.
            checksum = torch.cat([_checksum(layer, merges) for layer in layers])
            if (group, weights) not in self._kept or not torch.equal(self._kept[group, weights].checksum, checksum):
                self._kept.pop((group, weights), None)
                self._kept[group, weights] = _Packed(_pack(_joined(layers, merges), weights, rows), checksum)
            product = self._kept[group, weights].product
        if not merges and any(layer.lora for layer in layers):
            product = _with_lora(product, layers)
        if all(layer.bias is None for layer in layers):
            return product
        bias = torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers])
        return lambda x: product(x).add_(bias)


def _pack(weight: Tensor, weights: Format, rows: int) -> Product:
    if weights == "bf16":
        return _for_onednn(weight.bfloat16(), rows)
    # FBGEMM would clamp a larger weight, and hide a divergence.
    if not torch.stack(weight.aminmax()).abs().max() <= torch.finfo(torch.float16).max:
        return _for_onednn(weight, rows)
    return _EightBit(weight) if weights == "8bit" else _in_16_bits(weight)


def _joined(layers: list[LinearParts], merges: bool) -> Tensor:
    weights = [
        torch.addmm(x.weight.float(), x.lora.b.float(), x.lora.a.float(), alpha=x.lora.scale)
        if merges and x.lora
        else x.weight.detach().float()
        for x in layers
    ]
    return torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()


def _checksum(layer: LinearParts, merges: bool) -> Tensor:
    tensors = [layer.weight, *([layer.lora.a, layer.lora.b * layer.lora.scale] if merges and layer.lora else [])]
    return torch.cat([x.sum(1).float() for x in tensors])


def _with_lora(product: Product, layers: list[LinearParts]) -> Product:
    a = torch.cat([x.lora.a for x in layers if x.lora]).float().T  # [in, ranks]
    blocks = (x.lora.b.float() * x.lora.scale if x.lora else torch.empty(len(x.weight), 0) for x in layers)
    b = torch.block_diag(*blocks).T.contiguous()  # [ranks, out]
    return lambda x: product(x).addmm_(x.mm(a), b)


def linear_layers(parent: nn.Module) -> Iterator[Linear]:
    """The layers under `parent` that can be packed."""
    for module in parent.children():
        if linear_parts(module) and not any(map(has_foreign_forward, module.modules())):
            yield module
        elif not hasattr(module, "base_layer"):  # other PEFT layers read the weights of their parts directly
            yield from linear_layers(module)


@contextmanager
def running(products: dict[Group, Product]) -> Iterator[None]:
    """Replace the `forward` of each group's one layer with its product."""
    previous = {module: vars(module).get("forward") for (module,) in products}
    try:
        for (module,), product in products.items():
            vars(module)["forward"] = partial(_forward, product)
        yield
    finally:
        for module, forward in previous.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


def _forward(product: Product, x: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        out = product(x.reshape(-1, x.shape[-1]).float())
    return out.to(x.dtype).view(*x.shape[:-1], out.shape[1])
