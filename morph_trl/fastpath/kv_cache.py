"""The sampler's KV cache, and the layout of the pass that fills it with prompts.

Each running row has a slot, filled from the left. Rows with a long prefix in common store only what follows it, and
the prefix has a slot in a second store. `step.Step` attends over both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from morph_trl.fastpath.attention import TreeLayout
from morph_trl.fastpath.plan import TokenRow, common_length, plan_passes

SPARE_COLUMNS = 64
Places: TypeAlias = list[tuple[int, np.ndarray]]  # slots, each with the flat indices of the tokens to store in it


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of the rows of one `group`."""

    group: int
    length: int


@dataclass(frozen=True)
class Context:
    """A sequence that need not be computed again: its tokens, and each layer's [2, heads, tokens, head size]."""

    tokens: np.ndarray
    layers: dict[int, Tensor]


class Store:
    """Keys and values, as [2, slots, heads, columns, head size] for each layer.

    Unused places hold zeros or old values, never a stray NaN: a masked column is still multiplied, by zero.
    """

    def __init__(self) -> None:
        self.slots = self.columns = 0
        self.version = 0  # how often the tensors have moved
        self.layers: dict[int, Tensor] = {}

    def layer(self, index: int, like: Tensor) -> Tensor:
        if index not in self.layers:
            self.layers[index] = like.new_zeros(2, self.slots, like.shape[1], self.columns, like.shape[3])
        return self.layers[index]

    def resize(self, slots: int, columns: int) -> None:
        """A layer at a time, so that only one is ever held twice."""
        kept = (slice(None), slice(min(slots, self.slots)), slice(None), slice(min(columns, self.columns)))
        self.slots, self.columns, self.version = slots, columns, self.version + 1
        for index, old in self.layers.items():
            self.layers[index] = old.new_zeros(2, slots, old.shape[2], columns, old.shape[4])
            self.layers[index][kept] = old[kept]


class KeyValueCache:
    """The running rows always occupy the first slots. It grows on demand, and not to `max_new_tokens` at once.

    Attributes:
        lengths: For each row, the tokens in its own slot.
        prefixes: For each row, the prefix that comes before those, if it has one.
        shared_slots: The slot of each stored prefix.
    """

    def __init__(self, max_new_tokens: int, device: torch.device, spare_columns: int = SPARE_COLUMNS) -> None:
        self.device, self.own, self.shared, self._spare = device, Store(), Store(), spare_columns
        self.lengths: list[int] = []
        self.prefixes: list[Prefix | None] = []
        self.shared_slots: dict[Prefix, int] = {}
        self._max_new_tokens, self._max_columns, self._slots = max_new_tokens, 0, 0

    def add(self, rows: Sequence[tuple[int, Prefix | None]], slots: int) -> None:
        """Make room for prompts, given as their lengths and prefixes. At most `slots` rows will run beside them."""
        self.lengths += [length - (prefix.length if prefix else 0) for length, prefix in rows]
        self.prefixes += [prefix for _, prefix in rows]
        self._max_columns = max(self._max_columns, max(self.lengths[-len(rows) :]) + self._max_new_tokens - 1)
        self._slots = slots
        self.reserve(0)
        used = dict.fromkeys(filter(None, self.prefixes))
        self.shared_slots = {prefix: slot for prefix, slot in self.shared_slots.items() if prefix in used}
        free = iter(sorted(set(range(len(used))) - set(self.shared_slots.values())))
        self.shared_slots |= {prefix: next(free) for prefix in used if prefix not in self.shared_slots}
        if used:
            size = max(self.shared_slots.values()) + 1, max(prefix.length for prefix in used)
            if size[0] > self.shared.slots or size[1] > self.shared.columns:
                self.shared.resize(*size)

    def reserve(self, tokens: int) -> None:
        """Make room for as many more tokens in every row."""
        needed = max(self.lengths) + tokens
        if needed > self.own.columns or len(self.lengths) > self.own.slots:
            self.own.resize(self._slots, min(needed + max(self._spare, needed // 4), self._max_columns))

    def keep(self, unfinished: list[bool]) -> list[int]:
        """Drop the finished rows, by moving the last rows into their slots. Returns each slot's old slot."""
        count = sum(unfinished)
        holes = [slot for slot in range(count) if not unfinished[slot]]
        movers = [slot for slot in range(count, len(unfinished)) if unfinished[slot]]
        kept = list(range(count))
        for hole, mover in zip(holes, movers, strict=True):
            kept[hole] = mover
        if movers:
            targets, sources = torch.tensor([holes, movers], device=self.device)
            columns = max(self.lengths[mover] for mover in movers)
            for store in self.own.layers.values():
                store[:, targets, :, :columns] = store[:, sources, :, :columns]
        self.lengths, self.prefixes = [self.lengths[slot] for slot in kept], [self.prefixes[slot] for slot in kept]
        return kept


class Prefill(TreeLayout):
    """The layout of one pass over the prompts that were last added to `cache`, which stores their keys and values.

    Args:
        context: Whatever all the prompts begin with of it is taken from there, and not computed.
        remembers: Whether to fill `last`.

    Attributes:
        tokens: [1, computed], with their `positions`.
        ends: For each prompt, the index in `tokens` of its last one.
        last: The last prompt, as the context for the next pass.
    """

    def __init__(
        self, cache: KeyValueCache, prompts: list[np.ndarray], context: Context | None, remembers: bool
    ) -> None:
        # The last token is always computed, for its hidden state.
        known = min(common_length(context.tokens, prompt[:-1]) for prompt in prompts) if context else 0
        rows = [TokenRow(tokens) for tokens in (*prompts, *[prompts[0][:known]] * bool(known))]
        (plan,) = plan_passes(rows, sum(len(row.tokens) for row in rows))
        if known:  # it sorts first, and so has the first flat indices. Its tokens have keys, but no queries
            plan.shared[0] = known
        super().__init__(plan, cache.device)
        self.plan = replace(plan, paths=[path[known:] - known for path in plan.paths])  # as the model's hooks see it
        self.cache, self.known, self.context = cache, known, context.layers if context and known else None
        paths = [path for _, path in sorted(zip(plan.members, plan.paths, strict=True))][: len(prompts)]
        self.tokens, self.positions = (self._tensor(x[known:])[None] for x in (plan.tokens, plan.positions))
        self.ends = self._tensor(np.array([path[-1] - known for path in paths]))
        self.last = Context(prompts[-1], {}) if remembers else None
        self._last_path = self._tensor(paths[-1])
        own: Places = []
        shared: dict[int, np.ndarray] = {}
        for slot, path in enumerate(paths, len(cache.lengths) - len(prompts)):
            prefix = cache.prefixes[slot]
            own.append((slot, path[prefix.length if prefix else 0 :]))
            if prefix and prefix not in cache.prefixes[:slot]:
                shared[cache.shared_slots[prefix]] = path[: prefix.length]
        stores = (cache.own, own), (cache.shared, list(shared.items()))
        self._writes = [(store, *self._indices(places)) for store, places in stores if places]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _indices(self, places: Places) -> tuple[Tensor, Tensor, Tensor]:
        slots = np.concatenate([np.full(len(sources), slot) for slot, sources in places])
        columns = np.concatenate([np.arange(len(sources)) for _, sources in places])
        return self._tensor(slots), self._tensor(columns), self._tensor(np.concatenate([x for _, x in places]))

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
        both = torch.cat([key.to(value.dtype), value])  # [2, heads, tokens, head size]
        if self.context:
            both = torch.cat([self.context[layer][:, :, : self.known], both], 2)
        self._store(layer, both)
        return super().attend(layer, query, both[:1], both[1:], scale, dropout, window, active)

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        self._store(slot, x[:, None].expand(2, -1, -1, -1))
        return super().earlier(slot, x, count)

    def _store(self, layer: int, both: Tensor) -> None:
        for store, slots, columns, sources in self._writes:
            store.layer(layer, like=both)[:, slots, :, columns] = both.permute(2, 0, 1, 3).index_select(0, sources)
        if self.last:
            self.last.layers[layer] = both.index_select(2, self._last_path)
