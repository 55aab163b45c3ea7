"""`coordinator`: scales what each other component adds by a learned per-token gate in (0, 2), which starts at 1."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from morph_trl.features.components.base import (
    Component,
    ComponentConfig,
    Dense,
    ForwardPass,
    Host,
    Readings,
    gate_logit,
)

_GAIN = 4.0  # at the learning rate of the other gates, these barely learn to tell kinds of text apart


@dataclass(frozen=True)
class CoordinatorConfig(ComponentConfig):
    name = "coordinator"
    stateless = True
    serves = ("skill_module", "code_bias", "memory", "reasoner", "moe_block")


class Coordinator(Component):
    config_class = CoordinatorConfig

    def __init__(self, config: CoordinatorConfig, host: Host) -> None:
        super().__init__(config, host)
        served = [name for name in config.serves if name in host.configs]
        self.gates = nn.ModuleDict({name: Dense(host.hidden, 1).zeroed() for name in served})

    def weigh(self, name: str, x: Tensor, state: ForwardPass) -> Tensor | None:
        if name not in self.gates:
            return None
        weight = 2 * (_GAIN * gate_logit(self.gates[name], x)).sigmoid()  # [batch, tokens, 1]
        state.record(f"coordinator/{name}", weight[..., 0])
        return weight

    def statistics(self, readings: Readings) -> dict[str, Tensor]:
        keys = {name: f"coordinator/{name}" for name in self.gates}
        return {name: torch.stack(readings[key]).mean(0) for name, key in keys.items() if key in readings}
