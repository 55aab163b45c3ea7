"""`moe_block`: a sparse mixture of low-rank experts (Shazeer et al., 2017), in parallel to the frozen MLP.

The load-balancing loss is Switch Transformer's (Fedus et al., 2022), E Σ f_e P_e, with two departures:

- The loads f are a moving average over earlier steps. Balancing each micro-batch would keep the experts from
  specializing (Qiu et al., 2025).
- A second loss, `focus`, raises the mutual information between examples and experts, by rewarding an example whose mean
  routing differs from the loads. Without it the router goes by token identity, and all domains use the experts alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from morph_trl.features.components.base import Component, ComponentConfig, Examples, ForwardPass, Host, Readings, normed


@dataclass(frozen=True)
class MoeBlockConfig(ComponentConfig):
    name = "moe_block"
    stateless = True
    experts: int = 8
    top_k: int = 2
    rank: int = 8
    weight: float = 0.01  # coefficient of the load-balancing loss
    focus: float = 0.02  # coefficient of the loss that keeps an example to a few experts
    layers: tuple[int, ...] | None = None  # default: every second one, counted from the last

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.top_k <= self.experts, "top_k", f"at most `experts`, {self.experts}")


class Router(nn.Module):
    def __init__(self, config: MoeBlockConfig, hidden: int) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.weight = nn.Parameter(torch.randn(config.experts, hidden) * hidden**-0.5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = linear(x.to(self.weight.dtype), self.weight).float()  # [tokens, experts]
        weights, indices = logits.softmax(-1).topk(self.top_k)  # [tokens, top_k]
        # A single weight, once renormalised, would be a constant and give the router no gradient.
        return logits, weights / weights.sum(-1, keepdim=True) if self.top_k > 1 else weights, indices


class Experts(nn.Module):
    def __init__(self, config: MoeBlockConfig, hidden: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(config.experts, config.rank, hidden) * hidden**-0.5)
        self.up = nn.Parameter(torch.zeros(config.experts, config.rank, hidden))

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        # At these ranks, one dense matmul for all experts is cheaper than sorting the tokens by expert.
        shares = weights.new_zeros(len(x), len(self.down)).scatter_add(1, indices, weights)  # [tokens, experts]
        inner = silu(linear(x.to(self.down.dtype), self.down.flatten(0, 1))).unflatten(1, self.down.shape[:2])
        return (inner * shares[..., None]).flatten(1).to(self.up.dtype) @ self.up.flatten(0, 1)


class RoutedExperts(nn.Module):
    """One layer's router and experts. Pruning observes, masks and slices them like a model's own, and relies on this:

    - The router has one parameter, `weight` [experts, hidden], and its `forward` reads only that and `top_k`.
    - The first dimension of each parameter of `experts` is the expert. It takes any number of choices per token.
    - Both are called as modules with positional arguments, so that hooks run, on all the backbone's tokens in order.
    - Under a mask the logits have columns for the kept experts only, while the indices still number all experts.
    """

    def __init__(self, config: MoeBlockConfig, hidden: int) -> None:
        super().__init__()
        self.router, self.experts = Router(config, hidden), Experts(config, hidden)

    def record_count(self, peft_config: LoraConfig, count: int) -> None:
        """Change the adapter's config so that it builds blocks of `count` experts."""
        components = peft_config.components
        peft_config.components = components | {"moe_block": replace(components["moe_block"], experts=count)}


class MoeBlock(Component):
    config_class = MoeBlockConfig
    config: MoeBlockConfig
    loads: Tensor

    def __init__(self, config: MoeBlockConfig, host: Host) -> None:
        super().__init__(config, host)
        self.mlp_layers = host.layers(config.name, config.layers, range(host.depth - 1, -1, -2))
        self.blocks = nn.ModuleDict({str(layer): RoutedExperts(config, host.hidden) for layer in self.mlp_layers})
        # Per layer, the moving average of each kept expert's load, then zeros. A buffer, so that resuming restores it.
        self.register_buffer("loads", torch.zeros(len(self.mlp_layers), config.experts))
        self.register_load_state_dict_pre_hook(_reset_mismatched_loads)
        self._choices: list[Tensor] = []  # each pass's routing counts since the last step, shaped like `loads`

    def beside_mlp(self, layer: int, x: Tensor, state: ForwardPass) -> Tensor:
        block = cast(RoutedExperts, self.blocks[str(layer)])
        flat = normed(x).flatten(0, 1)  # [tokens, hidden]
        logits, weights, indices = block.router(flat)
        state.record("moe_block", logits[None])
        return block.experts(flat, indices, weights).view(x.shape)

    def measure(self, readings: Readings, examples: Examples, training: bool) -> dict[str, Tensor]:
        logits = torch.stack(readings["moe_block"])  # [layers, positions, kept experts]
        count = logits.shape[-1]
        if training:
            picks = logits.detach()[:, examples.positions].topk(self.config.top_k).indices.flatten(1)
            choices = logits.new_zeros(self.loads.shape).scatter_add_(1, picks, logits.new_ones(picks.shape))
            choices[:, :count] += 1e-6  # distinguishes an unused expert from a pruned one
            self._choices.append(choices)
        probs, loads = logits.softmax(-1)[:, examples.positions], self._loads(count)[:, None]
        shares = probs.new_zeros(len(probs), examples.count, count).index_add(1, examples.owners, probs)
        shares = shares / shares.sum(-1, keepdim=True).clamp(min=1e-9)  # [layers, examples, kept experts]
        balance = count * (shares * loads).sum(-1)
        spread = math.log(count) - (shares * (shares.clamp(min=1e-9) / loads).log()).sum(-1)  # entropy, at even loads
        return {"loss": (self.config.weight * balance + self.config.focus * spread).mean(0)}

    def after_step(self, total: Callable[[Tensor], Tensor]) -> None:
        choices = total(sum(self._choices, torch.zeros_like(self.loads, dtype=torch.float32)))
        self._choices.clear()
        if count := int(choices[0].count_nonzero()):
            loads = (self._loads(count) + choices[:, :count] / choices.sum(1, keepdim=True)) / 2
            self.loads.zero_()[:, :count] = loads.clamp(min=1e-6)

    def _loads(self, count: int) -> Tensor:
        """Return the loads [layers, count]. They are uniform at the start, and after pruning has changed the count."""
        known = int(self.loads[0].count_nonzero()) == count
        return self.loads[:, :count].float().clone() if known else self.loads.new_ones(len(self.loads), count) / count


def _reset_mismatched_loads(module: MoeBlock, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    if f"{prefix}loads" in state and state[f"{prefix}loads"].shape != module.loads.shape:
        state[f"{prefix}loads"] = torch.zeros_like(module.loads)
