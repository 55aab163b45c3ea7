"""`reasoner`: one narrow attention block, applied repeatedly. Each iteration is one more hop through the text.

Its weights are tied across iterations, as in the Universal Transformer (Dehghani et al., 2019). Unlike there, the keys
and values stay fixed, as in end-to-end memory networks (Sukhbaatar et al., 2015). So one KV cache serves all
iterations, and each token can halt on its own. `lookup: pointer` replaces the block; see `pointer`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from morph_trl.features.components.base import Component, ComponentConfig, Dense, ForwardPass, Host, normed
from morph_trl.features.components.hops import LOOKBACK, iterate
from morph_trl.features.components.pointer import Pointer

_DAMPING = 0.25  # scales the learned corrections, whose first noisy updates would erase the initialization
_GAIN = 16.0  # raises the effective learning rate of the mixing logits, which must move far


@dataclass(frozen=True)
class ReasonerConfig(ComponentConfig):
    name = "reasoner"
    iterations: int = 4
    width: int = 64
    heads: int = 2
    layer: int | None = None  # default: two thirds of the way up, and the last for a pointer
    ramp: float = 0.6  # the share of its first training run over which the iterations grow from one
    lookup: str = "attention"  # or "pointer"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.lookup in ("attention", "pointer"), "lookup", "attention or pointer")
        for option in ("heads", "ramp") if self.lookup == "pointer" else ():
            self.require(getattr(self, option) == getattr(ReasonerConfig, option), option, "left out with a pointer")
        self.require(self.width % self.heads == 0, "width", f"a multiple of `heads`, {self.heads}")
        self.require(self.ramp <= 1, "ramp", "a share from 0 to 1")

    def iterations_at(self, step: int, steps: int) -> int:
        """The curriculum on iterations. Untrained, each one corrupts the last, so they are added one at a time."""
        grown = int((self.iterations - 1) * step / (self.ramp * max(steps - 1, 1))) if self.ramp else self.iterations
        return min(1 + grown, self.iterations)


class Reasoner(Component):
    config_class = ReasonerConfig
    config: ReasonerConfig

    def __init__(self, config: ReasonerConfig, host: Host) -> None:
        super().__init__(config, host)
        points = config.lookup == "pointer"
        self.stream_layers = host.layers(config.name, config.layer, [host.depth - 1 if points else host.depth * 2 // 3])
        self.cache_layer = host.depth + 1  # it uses this and the next, after the model's layers and the cells
        self.pointer = Pointer(config.width, config.iterations, self.cache_layer, host) if points else None
        if not points:
            self._build_attention(config, host)

    def _build_attention(self, config: ReasonerConfig, host: Host) -> None:
        width = config.width
        self.enter, self.leave = Dense(host.hidden, width, bias=False), Dense(width, host.hidden, bias=False).zeroed()
        # Each head starts as an induction head: it finds what followed the token earlier, at its own offset.
        self.query, self.key = (Dense(width, width, bias=False).zeroed() for _ in range(2))
        distances = one_hot(1 + torch.arange(config.heads) % LOOKBACK, 1 + LOOKBACK)
        self.distances = nn.Parameter(3 * distances / _GAIN)
        self.keep = Dense(2 * width, width).zeroed()
        self.mlp = nn.Sequential(Dense(width, 2 * width), nn.SiLU(), Dense(2 * width, width).zeroed())

    @property
    def needs_ramp(self) -> bool:
        return self.pointer is None and not self.leave.weight.any()

    def write(self, layer: int, unit: Tensor, state: ForwardPass) -> Tensor:
        if self.pointer is not None:
            return self.pointer(unit, state)
        dtype = unit.dtype
        start = normed(self.enter(unit))  # [batch, tokens, width]
        own = start + _DAMPING * self.key(start)
        recent = (own, *state.layout.earlier(self.cache_layer, own, LOOKBACK))
        near = torch.stack([self._heads(x) for x in recent], dim=-1)  # [batch, heads, tokens, head size, offsets]
        keys = normed((near * (self.distances.float() * _GAIN).softmax(-1)[:, None, None]).sum(-1)).to(dtype)
        values = self._heads(start).to(dtype)
        scale = 2 * keys.shape[-1] ** -0.5

        def attend(queries: Tensor, active: Tensor | None) -> Tensor:
            queries = normed(self._heads(queries)).to(dtype)
            return state.layout.attend(self.cache_layer + 1, queries, keys, values, scale, 0.0, None, active)

        return self.leave(iterate(start, attend, self._query, self._update, self.config.iterations, state))

    def _query(self, states: Tensor) -> Tensor:
        return states + _DAMPING * self.query(states)

    def _update(self, old: Tensor, found: Tensor) -> Tensor:
        kept = (self.keep(torch.cat([old, found], dim=-1)) - 1).sigmoid()
        new = normed(kept * old + (1 - kept) * found)
        return normed(new + _DAMPING * self.mlp(new))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.heads, -1)).transpose(1, 2)  # [batch, heads, tokens, head size]
