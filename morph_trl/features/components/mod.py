"""`mod`: Mixture-of-Depths (Raposo et al., 2024). A token skips each sublayer whose gate is zero for it.

The paper routes the top-k tokens of a sequence, which is not causal. Here a gate is a ReLU of the token's own hidden
state, as in ReMoE (Wang et al., 2025). It scales the sublayer's output, so the LM loss resists a closing gate, and
skipping is exact. A token that skips attention still contributes its key and value.

That saves FLOPs, but little time: the gates cost as much as a small model's sublayer, and a batch reads a weight if any
row needs it. So `routing: static` skips the same sublayers for every token, a fixed number of them; see `budget`.
"""

import math
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor, nn

from morph_trl.features.components.base import (
    Component,
    ComponentConfig,
    Dense,
    Examples,
    ForwardPass,
    Host,
    Readings,
    gate_logit,
)
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger


@dataclass(frozen=True)
class ModConfig(ComponentConfig):
    """The options of `mod`.

    Args:
        weight: The coefficient of the sparsity loss.
        target: The share of open gates below which that loss is zero. Under static routing, the share that is kept.
        sublayers: "attention", "mlp" or both.
        layers: The layers to gate. By default, all but the first.
        routing: "token" for a learned gate per token, or "static".
    """

    name = "mod"
    stateless = True
    weight: float = 0.01
    target: float = 0.7
    sublayers: tuple[str, ...] = ("attention", "mlp")
    layers: tuple[int, ...] | None = None
    routing: str = "token"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.target <= 1, "target", "from 0 to 1")
        self.require(set(self.sublayers) <= {"attention", "mlp"}, "sublayers", "'attention', 'mlp' or both")
        self.require(self.routing in ("token", "static"), "routing", "'token' or 'static'")
        self.require(self.gates_tokens or self.weight == ModConfig.weight, "weight", "left out under static routing")

    @property
    def gates_tokens(self) -> bool:
        return self.routing == "token"


class Mod(Component):
    config_class = ModConfig
    config: ModConfig
    skips: Tensor  # under static routing, [sublayers, layers]: 1 where skipped

    def __init__(self, config: ModConfig, host: Host) -> None:
        super().__init__(config, host)
        self.costs = {name: host.skippable[name] for name in config.sublayers if name in host.skippable}
        if not self.costs:
            raise MorphError(
                f"In this model, mod cannot gate {' or '.join(config.sublayers)}: it gates neither routed MLPs nor "
                "sublayers whose output is normalised. Leave it out, or change its `sublayers`."
            )
        if len(self.costs) < len(config.sublayers):
            logger.info("mod gates attention only: this model's MLPs are routed already.")
        self.layers = host.layers(config.name, config.layers, range(min(1, host.depth - 1), host.depth))
        gated = self.layers if config.gates_tokens else ()
        self.gates = nn.ModuleDict({f"{s}_{i}": Dense(host.hidden, 1).zeroed() for i in gated for s in self.costs})
        self.budget = 0 if gated else math.ceil(round((1 - config.target) * len(self.layers), 6))  # of each kind
        if not gated:
            self.register_buffer("skips", torch.zeros(len(self.costs), len(self.layers)))

    def always_skipped(self) -> set[tuple[int, str]]:
        rows = zip(self.costs, self.skips.tolist(), strict=True) if self.budget else ()
        return {(layer, name) for name, row in rows for layer in compress(self.layers, row)}

    def gate(self, layer: int, sublayer: str, x: Tensor, state: ForwardPass) -> Tensor | None:
        if (key := f"{sublayer}_{layer}") not in self.gates:
            return x.new_zeros(*x.shape[:2], 1) if (layer, sublayer) in self.always_skipped() else None
        gate = (1 + gate_logit(self.gates[key], x)).relu()  # [batch, tokens, 1]
        state.record(f"mod/{sublayer}", gate[..., 0])
        return gate

    def read(self, hidden: Tensor, state: ForwardPass) -> None:
        if not self.gates and state.readings is not None:
            for name, skips in zip(self.costs, self.skips, strict=True):
                state.record(f"mod/skipped_{name}", skips.float().mean().expand(hidden.shape[:2]))

    def statistics(self, readings: Readings) -> dict[str, Tensor]:
        if self.gates:
            skipped = {name: (torch.stack(readings[f"mod/{name}"]) == 0).float().mean(0) for name in self.costs}
        else:
            skipped = {name: readings[f"mod/skipped_{name}"][0] for name in self.costs}
        return {"skipped": self._weighted_by_cost(skipped)} | {
            f"skipped_{name}": share for name, share in skipped.items()
        }

    def measure(self, readings: Readings, examples: Examples, training: bool) -> dict[str, Tensor]:
        if not self.gates:
            return {}
        uses = {}
        for name in self.costs:
            gates = torch.stack(readings[f"mod/{name}"])  # [layers, positions]
            # Straight-through: count the open gates, with the gradient of tanh, which is largest on nearly shut ones.
            soft = gates.tanh()
            uses[name] = ((gates > 0) + (soft - soft.detach())).mean(0)
        return {"loss": self.config.weight * (examples.mean(self._weighted_by_cost(uses)) - self.config.target).relu()}

    def _weighted_by_cost(self, shares: dict[str, Tensor]) -> Tensor:
        return torch.stack([shares[name] * cost for name, cost in self.costs.items()]).sum(0) / sum(self.costs.values())
