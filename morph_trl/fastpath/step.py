"""Attention in a decoding step. With equal sizes and no shared prefix, every step runs the same operations."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from morph_trl.fastpath.kv_cache import KeyValueCache


class Step:
    """The `Layout` of a pass that appends `tokens` tokens to each row of `cache`.

    Args:
        lengths: [rows], on the device: how many tokens each row's own slot holds.
        columns: How many of the cache's columns to read.
        shortest: A lower bound of `lengths`, which lets a sliding window skip columns.

    Attributes:
        positions: [rows, tokens]
    """

    def __init__(self, cache: KeyValueCache, lengths: Tensor, tokens: int, columns: int, shortest: int = 0) -> None:
        self.cache, self.columns, self.shortest = cache, columns, shortest
        self.positions = self.written = lengths[:, None] + torch.arange(tokens, device=lengths.device)
        self.shared = _SharedPrefixes(cache, self.written) if any(cache.prefixes) else None
        if self.shared:
            self.positions = self.shared.positions
        self._by_kind: dict[tuple, tuple[int, Tensor, Tensor | None]] = {}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        dropout: float,
        window: int | None,
        active: Tensor | None = None,
    ) -> Tensor:
        store, (rows, heads, tokens, size), key_heads = self.cache.own.layers[layer], query.shape, key.shape[1]
        if (kind := (window, query.shape, key_heads, store.dtype)) not in self._by_kind:
            first = 0 if window is None else max(0, self.shortest + 1 - window)
            causal = _mask(self.written, self.written + 1, first, self.columns, window, heads // key_heads, store.dtype)
            sees_all = tokens == 1 and self.shortest + 1 == self.columns
            self._by_kind[kind] = first, self.written[:, None, :, None].expand(key.shape), None if sees_all else causal
        first, index, mask = self._by_kind[kind]
        keys, values = store[:, :rows, :, : self.columns].unbind()
        if query.dtype != store.dtype:  # rotary embeddings have promoted them under autocast
            query, key = query.to(store.dtype), key.to(store.dtype)
        keys.scatter_(2, index, key)
        values.scatter_(2, index, value)
        if first:
            keys, values = keys[:, :, first:], values[:, :, first:]
        # Grouped-query heads are folded into the query dimension, so that the cache is read once.
        query = query.reshape(rows, key_heads, -1, size)
        if self.shared:
            output = self.shared.attend(
                layer, query, *_attend_and_weigh(query, keys, values, mask, scale), scale, window
            )
        elif active is None:
            output = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        else:
            output = torch.zeros_like(query)
            if len(some := active[:, 0].nonzero()[:, 0]):
                mask = None if mask is None else mask[some]
                found = scaled_dot_product_attention(query[some], keys[some], values[some], mask, scale=scale)
                output[some] = found.to(output.dtype)
        return output.reshape(rows, heads, tokens, size).transpose(1, 2)

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        store = self.cache.own.layers[slot][0, : len(x), 0]  # [rows, columns, size]
        index = self.written[:, :, None].expand(x.shape)
        store.scatter_(1, index, x.to(store.dtype))
        return [store.gather(1, (index - i).clamp(min=0)).masked_fill(index < i, 0) for i in range(1, count + 1)]


class _SharedPrefixes:
    """Attention over the stored prefixes, as in Hydragen (Juravsky et al., 2024).

    The queries of all rows that share a prefix go through one call, which reads it once. Each row then averages that
    result with the one over its own tokens, weighted by the two softmax denominators.
    """

    def __init__(self, cache: KeyValueCache, written: Tensor) -> None:
        self.store = cache.shared
        slots = tuple(cache.shared_slots[prefix] if prefix else None for prefix in cache.prefixes)
        lengths = tuple(prefix.length if prefix else 0 for prefix in cache.prefixes)
        self.members, (self.slots, self.places, self.lengths) = _membership(slots, lengths, written.device)
        self.columns, self.positions = max(lengths), written + self.lengths[:, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, own: Tensor, own_weight: Tensor, scale: float, window: int | None
    ) -> Tensor:
        (prefixes, width), (_, heads, queries, size) = self.members.shape, query.shape
        if window not in self._masks:
            group = queries // self.positions.shape[1]
            mask = _mask(self.positions, self.lengths[:, None], 0, self.columns, window, group, query.dtype)
            self._masks[window] = mask[self.members].view(prefixes, 1, width * queries, self.columns)
        keys, values = self.store.layers[layer][:, :prefixes, :, : self.columns].unbind()
        grouped = query[self.members].transpose(1, 2).reshape(prefixes, heads, width * queries, size)
        found = _attend_and_weigh(grouped, keys, values, self._masks[window], scale)
        shared, weight = (x.unflatten(2, (width, queries))[self.slots, :, self.places] for x in found)
        # A row without a prefix has been given another row's result, which must get no weight.
        share = (weight - own_weight).sigmoid_().mul_(self.lengths[:, None, None] > 0)
        return own.lerp(shared, share.unsqueeze(3).to(own.dtype))


@lru_cache(maxsize=1)  # a copy to the device waits for it, so there is one only when the rows change
def _membership(slots: tuple[int | None, ...], lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each prefix's rows [prefixes, width]; and each row's prefix, place among those and prefix length [3, rows]."""
    members: list[list[int]] = [[] for _ in range(max(slot or 0 for slot in slots) + 1)]
    places = []
    for row, slot in enumerate(slots):
        places.append(0 if slot is None else len(members[slot]))
        if slot is not None:
            members[slot].append(row)
    width = max(map(len, members))
    return (
        torch.tensor([rows + [0] * (width - len(rows)) for rows in members], device=device),
        torch.tensor([[slot or 0 for slot in slots], places, lengths], device=device),
    )


def _mask(
    positions: Tensor, ends: Tensor, first: int, columns: int, window: int | None, group: int, dtype: torch.dtype
) -> Tensor:
    """Additive, [rows, 1, group * tokens, columns - first]: the columns before `ends` and within the window.

    It is finite, so that a query which sees no column gets a weight of zero and not NaN.
    """
    index = torch.arange(first, columns, device=positions.device)
    hidden = (index >= ends[:, :, None]).expand(*positions.shape, -1)
    if window is not None:
        hidden = hidden | (index <= positions[:, :, None] - window)
    return (hidden.to(dtype) * (torch.finfo(dtype).min / 2)).repeat(1, group, 1).unsqueeze(1)


def _attend_and_weigh(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention's output, and the logarithm of its softmax denominator [batch, heads, queries] in fp32."""
    if query.is_cpu:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return attend(query, keys, values, attn_mask=mask, scale=scale)
    return attend_by_matmul(query, keys, values, mask, scale)


def attend_by_matmul(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """`_attend_and_weigh` for any device. The scores are small, since there are few queries."""
    scores = ((query * scale) @ keys.mT).float()
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
