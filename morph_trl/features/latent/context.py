"""A KV cache that gradients flow through, also under activation checkpointing.

Transformers' caches change in place, and a checkpointed layer runs again after later passes have changed them. Here
each pass reads the cache of the pass before it and writes only its own, so recomputing it gives the same result.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from morph_trl.fastpath.direct import DirectBackbone
from morph_trl.fastpath.matmul import compute_dtype
from morph_trl.features.latent.compact import Compact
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
    direct: DirectBackbone | None = None  # layers that run in place of the model's modules
    compacts: bool = False  # whether `read_tokens` leaves out padding, and computes a shared prefix once

    @classmethod
    def empty(cls, lm: PreTrainedModel, rows: int, routing: Routing | None = None, traced: bool = False) -> "Context":
        real = torch.zeros(rows, 0, dtype=torch.bool, device=lm.device)
        return cls(lm, real, routing=routing, trace=[] if traced else None)

    def read(self, embeddings: Tensor, real: Tensor | None = None, compact: Compact | None = None) -> "Context":
        """Run the backbone on `embeddings` [rows, columns, hidden]. Rows may be padded on either side."""
        real = self.real.new_ones(embeddings.shape[:2]) if real is None else real
        layout = ContextLayout(self.layers, torch.cat([self.real, real], dim=1), real.shape[1], compact)
        positions = (layout.real.cumsum(1) - 1).clamp(min=0)[:, -real.shape[1] :]
        if compact:
            embeddings, positions = compact.gather(embeddings), compact.gather(positions)
        states = self._run(embeddings, positions, layout, real)
        states = [compact.spread(x) for x in states] if compact else states
        context = replace(self, real=layout.real, layers=layout.layers, hidden=states[-1])
        if self.trace is not None:
            context.states = tuple(states)
            self.trace.append(context)
        return context

    def _run(self, embeddings: Tensor, positions: Tensor, layout: "ContextLayout", real: Tensor) -> list[Tensor]:
        """The last hidden state, after the other layers' outputs if they are traced. Each is like `embeddings`."""
        traced = self.trace is not None
        if self.direct:
            states: list[Tensor] = []
            last = self.direct.from_embeddings(embeddings, positions, layout, outputs=states if traced else None)  # type: ignore[arg-type]
            return [x.view(embeddings.shape) for x in (*states[:-1], last)]
        options = {} if self.routing is None else {"output_router_logits": True}
        options |= {"output_hidden_states": True} if traced else {}
        output = run_backbone(self.lm, positions, layout, inputs_embeds=embeddings, **options)
        if self.routing is not None:
            self.routing.append((real, output.router_logits))
        return list(output.hidden_states[1:]) if traced else [output.last_hidden_state]

    def read_tokens(self, ids: Tensor, real: Tensor | None = None) -> "Context":
        embeddings = self.lm.get_input_embeddings()(ids)
        if real is None or not self.compacts:
            return self.read(embeddings, real)
        return self.read(embeddings, real, Compact.of(ids, real, not self.layers, compute_dtype(embeddings)))

    def select(self, rows: Tensor) -> "Context":
        layers = {layer: (key[rows], value[rows]) for layer, (key, value) in self.layers.items()}
        return Context(self.lm, self.real[rows], layers, self.hidden[rows], direct=self.direct)


class ContextLayout:
    """The attention of one pass, whose queries are the last columns of the context."""

    def __init__(
        self, before: dict[int, tuple[Tensor, Tensor]], real: Tensor, queries: int, compact: Compact | None = None
    ) -> None:
        self.before, self.real, self.queries, self.compact = before, real, queries, compact
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        # Rotary embeddings may have promoted the queries and keys to fp32 under autocast.
        # The CPU kernel's backward pass is slower in 16 bits.
        dtype = torch.float32 if value.is_cpu else value.dtype
        parts = [x.to(dtype) for x in (query, key, value)]
        if self.compact:
            parts = [self.compact.spread(x.transpose(1, 2)).transpose(1, 2) for x in parts]
        with torch.autocast("cpu", enabled=False):
            output = self._attend(layer, parts[0], parts[1], parts[2], scale, dropout, window).to(value.dtype)
        return self.compact.gather(output) if self.compact else output

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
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
