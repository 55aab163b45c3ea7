"""The reasoner's `lookup: pointer`: its state is a token, and each iteration moves it along one fact of the text.

    Facts: cat = dog, fox = red, dog = blue, cat?      cat → dog → blue, which it adds to the stream

States, keys and values are all projections of token embeddings, so matching works before any training, at any number
of hops. What it learns is small: where to start, which token of a fact is its value, and at which tokens to stop.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from morph_trl.features.components.base import Dense, ForwardPass, Host, gate_logit, normed, rms
from morph_trl.features.components.hops import LOOKBACK, iterate
from morph_trl.features.components.marks import bare

_MATCH = 8.0  # the attention logit of a token that follows the state's own
_ENTRY = 0.4  # the RMS of the projection's first weights; against it, an Adam step is small
_SALIENCE, _OUTPUT = 4.0, 0.5  # scale the effective learning rates


class Pointer(nn.Module):
    """The last of `width` channels carries a key's salience. The others are a token's *code*."""

    common: Tensor  # [hidden]
    leave: Tensor  # [width - 1, hidden]

    def __init__(self, width: int, iterations: int, cache_layer: int, host: Host) -> None:
        super().__init__()
        self.iterations, self.cache_layer = iterations, cache_layer
        self.enter = Dense(host.hidden, width - 1, bias=False)
        self.first, self.salience = Dense(host.hidden, 1 + LOOKBACK).zeroed(), Dense(host.hidden, 2).zeroed()
        self.move, self.gate = Dense(width, 1).zeroed(), Dense(host.hidden, 1).zeroed()
        self._fit_projections(*host.embeddings())

    @torch.no_grad()
    def _fit_projections(self, inputs: Tensor, outputs: Tensor) -> None:
        """Codes ignore the direction that all embeddings share, and `leave` maps them to the head's rows."""
        self.register_buffer("common", normalize(normed(inputs).mean(0), dim=0))
        nn.init.orthogonal_(self.enter.weight, _ENTRY * len(self.common) ** 0.5)
        codes = self._codes(normed(inputs))
        ridge = torch.eye(codes.shape[1], device=codes.device) * len(codes) / 100
        fitted = torch.linalg.solve(codes.T @ codes + ridge, codes.T @ (outputs - outputs.mean(0)))
        # It stays fixed. Trained, it learns the answers' format, and the codes stop telling tokens apart.
        self.register_buffer("leave", (fitted / rms((codes @ fitted).flatten())).contiguous())

    def _codes(self, tokens: Tensor) -> Tensor:
        common = self.common.float()
        return normed(self.enter(tokens - (tokens @ common)[..., None] * common))

    def forward(self, unit: Tensor, state: ForwardPass) -> Tensor:
        tokens, dtype = normed(state.embeddings(bare(state.cells))), unit.dtype
        as_value, as_link = (_SALIENCE * gate_logit(self.salience, tokens)).chunk(2, dim=-1)  # link: the "=" before it
        own = torch.cat([self._codes(tokens), as_link], dim=-1)  # [batch, tokens, width]
        recent = torch.stack([own, *state.layout.earlier(self.cache_layer, own, LOOKBACK)], dim=-1)
        codes = recent[:, :, :-1]  # [batch, tokens, width - 1, offsets]
        keys = torch.cat([codes[..., 1:].sum(-1), as_value + recent[:, :, -1:, 1]], dim=-1)[:, None].to(dtype)
        values = pad(codes[..., 0], (0, 1))[:, None].to(dtype)
        start = (codes * gate_logit(self.first, tokens).softmax(-1)[:, :, None]).sum(-1)

        def attend(queries: Tensor, active: Tensor | None) -> Tensor:
            queries = queries[:, None].to(dtype)
            return state.layout.attend(self.cache_layer + 1, queries, keys, values, 1.0, 0.0, None, active)

        result = iterate(normed(pad(start, (0, 1))), attend, _query, self._update, self.iterations, state)
        found, gate = result[..., :-1] @ self.leave.float(), gate_logit(self.gate, unit)
        # The walk learns as if the gate were open. Behind a negative one it would learn to find wrong answers.
        return _OUTPUT * (gate * found.detach() + gate.detach().clamp(min=1) * (found - found.detach()))

    def _update(self, old: Tensor, found: Tensor) -> Tensor:
        return normed(old.lerp(found, gate_logit(self.move, old).sigmoid()))


def _query(states: Tensor) -> Tensor:
    return pad(states[:, :-1] * (_MATCH / states.shape[1]), (0, 1), value=1.0)
