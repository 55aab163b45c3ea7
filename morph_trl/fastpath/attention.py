"""Attention over a plan: each row's own tokens attend to its path, so the cost is the sum of the squared lengths."""

from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from morph_trl.fastpath.plan import Plan, TokenRow, plan_passes
from morph_trl.models.layouts import attend_some
from morph_trl.utils.logging import logger

# Short neighbours share one masked call, up to this many queries: a call costs more than their masked-out scores.
_MERGED_QUERIES = 96
# From this length a causal kernel, which skips the upper triangle and needs no mask, beats a masked one.
_LONG = 512
# The kernel behind `torch.nn.attention.varlen`, whose Python wrapper takes longer than the kernel does.
_flash_attention = torch.ops.aten._flash_attention_forward.default


@dataclass
class _Block:
    """Consecutive rows of a plan that share one attention call. Its queries are the last of its keys."""

    prefix: np.ndarray
    queries: int = 0
    paths: list[tuple[np.ndarray, int]] = field(default_factory=list)  # each row's path, and its count of own tokens

    @cached_property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.prefix, *(path[-own:] for path, own in self.paths)])

    def visible(self, window: int | None) -> np.ndarray | None:
        """[queries, keys], or None where plain causal attention over the keys gives the same."""
        windowed = window is not None and any(len(path) > window for path, _ in self.paths)
        causal_is_faster = len(self.prefix) == 0 or self.queries >= max(_LONG, len(self.prefix))
        if len(self.paths) == 1 and causal_is_faster and not windowed:
            return None
        mask, start = np.zeros((self.queries, len(self.keys)), dtype=bool), 0
        for path, own in self.paths:
            seen = np.tri(own, len(path), len(path) - own, dtype=bool)
            if window is not None:
                seen &= ~np.tri(own, len(path), len(path) - own - window, dtype=bool)
            mask[start : start + own, np.searchsorted(self.keys, path)] = seen
            start += own
        return mask


class TreeLayout:
    """The `Layout` of one plan, whose rows form a prefix tree."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.device, self.plan = device, plan  # hooks on the model read from the plan which tokens are shared
        rows = [(path, len(path) - prefix) for path, prefix in zip(plan.paths, plan.shared, strict=True)]
        self.rows = [(path, own) for path, own in rows if own]
        self.blocks: list[_Block] = []
        for path, own in (piece for row in self.rows for piece in (_pieces(*row) if device.type == "cpu" else [row])):
            if not self.blocks or self.blocks[-1].queries + own > _MERGED_QUERIES:
                self.blocks.append(_Block(prefix=path[:-own]))
            self.blocks[-1].paths.append((path, own))
            self.blocks[-1].queries += own
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor | None]] = {}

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
        # Rotary embeddings may have promoted the queries and keys to fp32 under autocast.
        query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if active is not None:
            return self._active_only(query, key, value, active[0], scale, dropout, window).unsqueeze(0)
        if query.is_cuda and not dropout and varlen_works(query.device, query.dtype, query.shape[-1]):
            return self._variable_length(query, key, value, scale, window).unsqueeze(0)
        if not query.is_cpu or value.dtype == torch.float32:
            return self._blockwise(query, key, value, scale, dropout, window).unsqueeze(0)
        with torch.autocast("cpu", enabled=False):  # the CPU kernel's backward pass is slower in 16 bits
            output = self._blockwise(query.float(), key.float(), value.float(), scale, dropout, window)
        return output.to(value.dtype).unsqueeze(0)

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        parents = np.zeros(x.shape[1] + 1, np.int64)  # counted from 1; 0 is the zeros before every row
        for path, _ in self.rows:
            parents[path[1:] + 1] = path[:-1] + 1
        padded, places, found = pad(x, (0, 0, 1, 0)), np.arange(1, len(parents)), []
        for _ in range(count):
            places = parents[places]
            found.append(padded.index_select(1, torch.from_numpy(places).to(self.device)))
        return found

    def _active_only(
        self, query: Tensor, key: Tensor, value: Tensor, some: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """`_blockwise`, for only the queries that are set in `some`."""
        own, sizes = [block.queries for block in self.blocks], [len(block.keys) for block in self.blocks]
        keys, values = (x.index_select(0, self._block_keys).transpose(0, 1).split(sizes, dim=1) for x in (key, value))
        parts = zip(query.transpose(0, 1).split(own, dim=1), keys, values, some.split(own), strict=True)
        outputs = [
            attend_some(*part, partial(_rows_of, mask, size - count), scale, dropout)
            for part, mask, size, count in zip(parts, self._masks_for(window, query.dtype), sizes, own, strict=True)
        ]
        return torch.cat(outputs)

    def _blockwise(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """[tokens, heads, head size] in and out."""
        if len(self._block_keys) != len(key):
            key, value = key.index_select(0, self._block_keys), value.index_select(0, self._block_keys)
        if self.device.type != "cpu":  # only the CPU kernel takes grouped heads together with a mask
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        sizes = [len(block.keys) for block in self.blocks]
        queries = query.split([block.queries for block in self.blocks])
        outputs = []
        masks = self._masks_for(window, query.dtype)
        for q, k, v, mask in zip(queries, key.split(sizes), value.split(sizes), masks, strict=True):
            # A causal kernel lines the first query up with the first key, so dummy queries stand for the prefix.
            dummies = len(k) - len(q) if mask is None else 0
            q = pad(q, (0, 0, 0, 0, dummies, 0)) if dummies else q
            q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))  # [1, heads, tokens, head size]
            out = scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
            out = out.transpose(1, 2).squeeze(0)
            outputs.append(out[dummies:] if dummies else out)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _block_keys(self) -> Tensor:
        return torch.from_numpy(np.concatenate([block.keys for block in self.blocks])).to(self.device)

    def _masks_for(self, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        # Additive and cached: from a boolean mask, every layer would build and save an additive copy of its own.
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [
                None if seen is None else torch.where(torch.from_numpy(seen), 0.0, -torch.inf).to(self.device, dtype)
                for seen in (block.visible(window) for block in self.blocks)
            ]
        return self._masks[window, dtype]

    def _variable_length(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """One flash-attention call for all rows. Its causal mask lines the last query up with the last key."""
        keys, bounds = self._row_keys
        if len(keys) != len(key):
            both = torch.cat([key, value], 1)
            both = both.float() if both.requires_grad else both  # a shared token's gradient is a sum over many rows
            key, value = both.index_select(0, keys).to(value.dtype).chunk(2, 1)
        longest = max(own for _, own in self.rows), max(len(path) for path, _ in self.rows)
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scale}
        return _flash_attention(query, key, value, *bounds, *longest, **options, **reach)[0]

    @cached_property
    def _row_keys(self) -> tuple[Tensor, list[Tensor]]:
        keys = np.concatenate([path for path, _ in self.rows])
        bounds = np.cumsum([(0, 0), *((own, len(path)) for path, own in self.rows)], axis=0).T  # [2, rows + 1]
        return torch.from_numpy(keys).to(self.device), [
            torch.tensor(row, dtype=torch.int32, device=self.device) for row in bounds.tolist()
        ]


def _pieces(path: np.ndarray, own: int) -> list[tuple[np.ndarray, int]]:
    """A row as several, each continuing the last. The CPU kernel skips masked keys only in blocks of `_LONG`."""
    count = 1 if len(path) >= _LONG else -(-own // _MERGED_QUERIES)
    ends = [len(path) - own + own * piece // count for piece in range(count + 1)]
    return [(path[:end], end - start) for start, end in pairwise(ends)]


def _rows_of(mask: Tensor | None, prefix: int, queries: Tensor, keys: int) -> Tensor:
    """Some queries' rows of a block's mask, which is None for a causal one."""
    if mask is None:
        return torch.arange(keys, device=queries.device) <= queries[:, None] + prefix
    return mask[queries, :keys]


@cache
def varlen_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether flash attention runs on this card, build and precision, and agrees with the blockwise result."""
    rows = [TokenRow(np.array([1, 2, 3, 4, 5, 6])), TokenRow(np.array([1, 2, 3, 7, 8]))]
    layout = TreeLayout(plan_passes(rows, budget=8)[0], device)
    noise = torch.randn(8, 8, head_size, generator=torch.Generator().manual_seed(0))
    query, key, value = noise.to(device, dtype).split([4, 2, 2], 1)
    scale = head_size**-0.5
    try:
        for window in (None, 3):
            expected = layout._blockwise(query, key, value, scale, 0.0, window)
            torch.testing.assert_close(
                layout._variable_length(query, key, value, scale, window), expected, atol=0.03, rtol=0.03
            )
    except (RuntimeError, AssertionError, TypeError) as error:
        logger.info(f"Attention runs row by row: the variable-length kernel does not work here ({str(error)[:120]!r}).")
        return False
    return True
