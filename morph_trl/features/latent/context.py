"""A KV cache that gradients flow through, also under activation checkpointing.

Transformers' caches change in place, and a checkpointed layer runs again after later passes have changed them. Here
each pass reads the cache of the pass before it and writes only its own, so recomputing it gives the same result.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from morph_trl.fastpath.direct import DirectBackbone
from morph_trl.models.layouts import run_backbone

Routing = list[tuple[Tensor, tuple[Tensor, ...]]]  # for each pass, its attention mask and each layer's router logits


@dataclass
class Context:
    """An immutable KV cache of what the model has read so far. `read` returns a longer one."""

    lm: PreTrainedModel
    real: Tensor  # [rows, columns]: which columns are not padding
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # each [rows, heads, columns, head size]
    hidden: Tensor = torch.empty(0)  # [rows, columns of the last pass, hidden]
    routing: Routing | None = None  # if not None, each pass appends to it
    trace: "list[Context] | None" = None  # if not None, each pass keeps its `states`, and appends its result
    states: tuple[Tensor, ...] = ()  # each layer's output, like `hidden`
    direct: DirectBackbone | None = None  # the sampler's packed layers, in place of the model's modules

    @classmethod
    def empty(cls, lm: PreTrainedModel, rows: int, routing: Routing | None = None, traced: bool = False) -> "Context":
        real = torch.zeros(rows, 0, dtype=torch.bool, device=lm.device)
        return cls(lm, real, routing=routing, trace=[] if traced else None)

    def read(self, embeddings: Tensor, real: Tensor | None = None) -> "Context":
        """Run the backbone on `embeddings` [rows, columns, hidden]. Rows may be padded on either side."""
        real = self.real.new_ones(embeddings.shape[:2]) if real is None else real
        layout = ContextLayout(self.layers, torch.cat([self.real, real], dim=1), real.shape[1])
        positions = (layout.real.cumsum(1) - 1).clamp(min=0)[:, -real.shape[1] :]
        if self.direct:
            hidden = self.direct.from_embeddings(embeddings, positions, layout)  # type: ignore[arg-type]
            return Context(self.lm, layout.real, layout.layers, hidden.view(embeddings.shape), direct=self.direct)
        options = {} if self.routing is None else {"output_router_logits": True}
        options |= {} if self.trace is None else {"output_hidden_states": True}
        output = run_backbone(self.lm, positions, layout, inputs_embeds=embeddings, **options)
        if self.routing is not None:
            self.routing.append((real, output.router_logits))
        context = Context(self.lm, layout.real, layout.layers, output.last_hidden_state, self.routing, self.trace)
        if self.trace is not None:
            context.states = output.hidden_states[1:]
            self.trace.append(context)
        return context

    def read_tokens(self, ids: Tensor, real: Tensor | None = None) -> "Context":
        return self.read(self.lm.get_input_embeddings()(ids), real)

    def select(self, rows: Tensor) -> "Context":
        layers = {layer: (key[rows], value[rows]) for layer, (key, value) in self.layers.items()}
        return Context(self.lm, self.real[rows], layers, self.hidden[rows], direct=self.direct)


class ContextLayout:
    """The attention of one pass, whose queries are the last columns of the context."""

    def __init__(self, before: dict[int, tuple[Tensor, Tensor]], real: Tensor, queries: int) -> None:
        self.before, self.real, self.queries = before, real, queries
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        # Rotary embeddings may have promoted the queries and keys to fp32 under autocast.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if layer in self.before:
            key, value = (torch.cat(pair, dim=2) for pair in zip(self.before[layer], (key, value), strict=True))
        self.layers.setdefault(layer, (key, value))  # a recomputation must not replace what later passes hold
        rows, heads, queries, size = query.shape
        # Grouped-query heads are folded into the query dimension, so that no key is copied.
        if (kind := (window, heads // key.shape[1])) not in self._masks:
            self._masks[kind] = self._visible(window).repeat(1, 1, kind[1], 1)
        mask = self._masks[kind]
        query = query.reshape(rows, key.shape[1], -1, size)
        output = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
        return output.reshape(rows, heads, queries, size).transpose(1, 2)

    def _visible(self, window: int | None) -> Tensor:
        """[rows, 1, queries, columns]. Padding attends to itself, because a fully masked softmax is NaN."""
        columns = torch.arange(self.real.shape[1], device=self.real.device)
        back = columns[-self.queries :, None] - columns
        reached = (back >= 0) if window is None else (back >= 0) & (back < window)
        return (reached & self.real[:, None, None]) | (back == 0)
