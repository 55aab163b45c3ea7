"""One layer's router and experts as plain tensors, run one expert at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import pad

from morph_trl.fastpath.experts import assignments
from morph_trl.fastpath.matmul import linear, padding
from morph_trl.features.pruning.masks import ExpertLayer


@dataclass(frozen=True)
class Mixture:
    """The router is in fp32, and the experts in the dtype of their products. Inputs and outputs are in fp32."""

    layer: ExpertLayer  # for the architecture's routing rule and activation
    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 × inner, hidden]
    down: Tensor  # [experts, hidden, inner]

    @classmethod
    def of(cls, layer: ExpertLayer, dtype: torch.dtype) -> "Mixture":
        """The experts that are not masked, numbered from 0."""
        experts = layer.experts
        whole = cls(layer, layer.router.weight.data.float(), experts.gate_up_proj.data, experts.down_proj.data)
        found = whole.select(layer.kept) if len(layer.kept) < layer.count else whole
        return replace(found, gate_up=found.gate_up.to(dtype), down=found.down.to(dtype))

    def __len__(self) -> int:
        return len(self.router)

    def select(self, kept: Sequence[int]) -> "Mixture":
        return Mixture(self.layer, *(weight[list(kept)] for weight in (self.router, self.gate_up, self.down)))

    def route(self, x: Tensor, router: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The gate weights and the experts [tokens, top-k], by the model's own rule, with this or another `router`."""
        module, router = self.layer.router, self.router if router is None else router
        stand_in = SimpleNamespace(
            **vars(module) | {"weight": router, "num_experts": len(router), "hidden_dim": x.shape[1]}
        )
        return type(module).forward(stand_in, x)[1:]

    def inner(self, expert: int, x: Tensor) -> Tensor:
        """An expert's activations [tokens, inner], which its down projection reads."""
        gate, up = product(x, self.gate_up[expert]).chunk(2, 1)
        return self.layer.experts.act_fn(gate) * up

    def output(self, expert: int, x: Tensor) -> Tensor:
        return product(self.inner(expert, x), self.down[expert]).float()

    def assignments(self, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each expert that gets any of `x`, with its tokens' indices and their gate weights [its tokens, 1]."""
        gates, experts = self.route(x)
        for expert, places in assignments(experts, len(self)):
            yield expert, places // experts.shape[1], gates.flatten()[places, None]

    def __call__(self, x: Tensor, counts: Tensor | None = None, sums: Tensor | None = None) -> Tensor:
        """The layer's output. `sums` [experts, 3] gains `Routing`'s statistics, with each token `counts` times."""
        result, inputs = torch.zeros_like(x), x.to(self.down.dtype)
        for expert, tokens, gates in self.assignments(x):
            output = self.output(expert, inputs[tokens]).mul_(gates)
            result.index_add_(0, tokens, output)
            if sums is not None and counts is not None:
                values = torch.cat([torch.ones_like(gates), gates, output.norm(dim=1, keepdim=True)], 1)
                sums[expert] += counts[tokens] @ values
        return result


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x W', in the dtype of the weight."""
    x = x.to(weight.dtype)
    if not x.is_cpu:
        return x @ weight.T
    extra = padding(len(x), x.dtype)
    return linear(pad(x, (0, 0, 0, extra)) if extra else x, weight)[: len(x)]
