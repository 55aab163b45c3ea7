"""Components outside the fast path: on a padded or packed batch, with or without Transformers' KV cache."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import DynamicCache, DynamicLayer, PreTrainedModel
from transformers.utils import ModelOutput

from morph_trl.data.masks import IGNORE
from morph_trl.features.components.active import ActiveComponents, examples_at
from morph_trl.features.components.base import Examples
from morph_trl.features.components.marks import SLOT, VERDICT
from morph_trl.models.architectures import position_limit
from morph_trl.models.layouts import attend_some
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Kwargs

# The kinds of column. The caller does not see the last two: inserted positions, and the padding that evens them out.
_PADDING, _TOKEN, _ADDED, _FILLER = range(4)
_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # derived from `position_ids`


class PaddedBatch:
    """Turns a call's ids into cells. If components insert positions, widens the batch and shrinks the output back."""

    def __init__(self, lm: PreTrainedModel, active: ActiveComponents, ids: Tensor | None, kwargs: Kwargs) -> None:
        mask = kwargs.get("attention_mask")
        cache = _cache(lm, kwargs)
        if ids is None or not (mask is None or isinstance(mask, Tensor) and mask.ndim == 2):
            raise MorphError("A model with components takes `input_ids`, and an attention mask of [rows, columns].")
        depth, (rows, width) = lm.config.num_hidden_layers, ids.shape
        past_cells, past_kinds = _past(cache, depth, rows)
        seen = int((past_kinds[0] <= _TOKEN).sum())
        if mask is not None and mask.shape[1] != seen + width:
            raise MorphError(
                f"The attention mask has {mask.shape[1]} columns for {seen} cached and {width} new tokens. "
                "With a scratchpad, `generate` cannot continue from the cache of an earlier call."
            )
        tokens = _with_prompt_marks(ids, active.controls.prompt_marks, seen).cpu().numpy()
        real = np.ones(tokens.shape, bool) if mask is None else mask[:, seen:].cpu().numpy() != 0
        passed = kwargs.get("position_ids")
        positions = np.broadcast_to(seen + np.arange(width) if passed is None else passed.cpu().numpy(), tokens.shape)
        packed = mask is None and cache is None  # Transformers' own test for a packed batch

        # For each example: its row, its columns, its cells, and for each column the cell that predicts the next.
        self._examples = []
        repeats = np.ones(tokens.shape, np.int64)
        for row in range(rows):
            earlier = past_cells[row, np.isin(past_kinds[row], (_TOKEN, _ADDED))]
            restarts = np.flatnonzero(np.diff(positions[row]) != 1) + 1 if packed else np.zeros(0, np.int64)
            for columns in np.split(np.flatnonzero(real[row]), restarts):
                if len(columns):
                    own, last = active.cells(tokens[row, columns], int(earlier[-1]) if len(earlier) else None)
                    repeats[row, columns] = np.diff(last, prepend=-1)
                    self._examples.append((row, columns, own, last))

        # A cache grows to the right, so there the filler goes on the left.
        lengths = repeats.sum(1, keepdims=True)
        self._width = new_width = int(lengths.max())
        self._last = repeats.cumsum(1) - 1 + (0 if cache is None else new_width - lengths)
        cells, kinds, groups = (np.full((rows, new_width), value, np.int64) for value in (0, _FILLER, 0))
        position_ids = (np.arange(new_width) - lengths).clip(min=0)  # filler on the right counts as a new example
        for array, values in ((cells, tokens), (kinds, _PADDING), (position_ids, positions)):
            np.put_along_axis(array, self._last, values, axis=1)
        self._places = []
        for number, (row, columns, own, last) in enumerate(self._examples, 1):
            counts, added = repeats[row, columns], (SLOT.get(own) > 0) & (len(own) > len(columns))
            place = np.repeat(self._last[row, columns] - last, counts) + np.arange(len(own))
            cells[row, place], kinds[row, place] = own, np.where(added, _ADDED, _TOKEN)
            shifts = added.cumsum() + (past_kinds[row] == _ADDED).sum()
            position_ids[row, place] = np.repeat(positions[row, columns], counts) + shifts
            groups[row, place] = number
            self._places.append(row * new_width + place)
        if (limit := position_limit(lm.config)) and position_ids.max() >= limit:
            raise MorphError(
                f"A row needs {position_ids.max() + 1} positions, any scratchpad included; the model has {limit}."
            )

        self.cells = torch.from_numpy(cells).to(ids.device)
        history = torch.from_numpy(np.concatenate([past_kinds, kinds], axis=1)).to(ids.device)
        visible = (history == _TOKEN) | (history == _ADDED)
        if cache is not None:
            _append(cache, depth, self.cells[:, None, :, None], history[:, None, -new_width:, None])
        self.layout = PaddedLayout(torch.from_numpy(groups).to(ids.device) if packed else visible, cache, depth)
        self.kwargs = {key: value for key, value in kwargs.items() if new_width == width or key not in _LENGTHS}
        self.kwargs |= {"position_ids": torch.from_numpy(position_ids).to(ids.device), "cache": cache}
        self.kwargs["attention_mask"] = None if packed else visible.long()
        self._widened = new_width > width

    def examples(self, labels: Tensor | None) -> Examples | None:
        """Return the examples with a label or a verdict. The padding of a packed row has neither."""
        scored = None if labels is None else pad(labels[:, 1:] != IGNORE, (0, 1)).cpu().numpy()
        places = [
            place
            for place, (row, columns, cells, _) in zip(self._places, self._examples, strict=True)
            if scored is None or scored[row, columns].any() or VERDICT.get(cells).any()
        ]
        return examples_at(places, self.cells) if places else None

    def shrink_flat(self, values: Tensor) -> Tensor:
        """Select the caller's columns from `values` [batch * tokens, ...]."""
        if not self._widened:
            return values
        flat = self._last + np.arange(len(self._last))[:, None] * self._width
        return values.index_select(0, torch.from_numpy(flat.ravel()).to(values.device))

    def shrink(self, output: ModelOutput) -> ModelOutput:
        def columns(states: Tensor) -> Tensor:
            return self.shrink_flat(states.flatten(0, 1)).unflatten(0, self._last.shape)

        if self._widened:
            output["last_hidden_state"] = columns(output["last_hidden_state"])
            for key, narrow in (("hidden_states", columns), ("router_logits", self.shrink_flat)):
                if output.get(key):
                    output[key] = tuple(map(narrow, output[key]))
        return output


class PaddedLayout:
    """A `Layout` in which a token attends to the earlier tokens of its row that have the same entry in `groups`."""

    def __init__(self, groups: Tensor, cache: DynamicCache | None, depth: int) -> None:
        self.groups, self.cache, self.depth = groups.long(), cache, depth  # [batch, cached + new tokens]
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def _columns(self) -> Tensor:
        return torch.arange(self.groups.shape[1], device=self.groups.device)

    def _with_past(self, slot: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.cache is None or slot < self.depth:  # the model's own layers have updated the cache already
            return key, value
        if slot not in self._kept:
            self._kept[slot] = _append(self.cache, slot, key, value)
        return self._kept[slot]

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
        key, value = self._with_past(layer, key, value)
        query, key = query.to(value.dtype), key.to(value.dtype)
        size = key.shape[2]  # a sliding window's cache has dropped its oldest columns
        groups, columns, first = self.groups[:, -size:], self._columns[:size], size - query.shape[2]

        def visible(rows: int | slice, queries: Tensor, keys: int) -> Tensor:
            distance = (queries + first)[:, None] - columns[:keys]
            near = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            return near & (groups[rows, queries + first][..., None] == groups[rows, None, :keys])

        if active is None:
            mask = visible(slice(None), columns[: query.shape[2]], size)[:, None]
            return scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(1, 2)
        outputs = [
            attend_some(q, k, v, some, partial(visible, row), scale, dropout)
            for row, (q, k, v, some) in enumerate(zip(query, key, value, active, strict=True))
        ]
        return torch.stack(outputs)

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        history, width = self._with_past(slot, x[:, None], x[:, None, :, :1])[0][:, 0], x.shape[1]
        found = []
        for distance in range(1, count + 1):
            same = pad(self.groups, (distance, 0), value=-1)[:, :-distance] == self.groups
            found.append(pad(history, (0, 0, distance, 0))[:, :-distance][:, -width:] * same[:, -width:, None])
        return found


def _cache(lm: PreTrainedModel, kwargs: Kwargs) -> DynamicCache | None:
    """Return the call's KV cache. It is created here rather than by the backbone, because components append to it."""
    cache, use_cache = kwargs.get("cache"), kwargs.get("use_cache")
    if cache is None:
        recomputes = lm.training and lm.is_activation_checkpointing
        use_cache = (lm.config.use_cache if use_cache is None else use_cache) and not recomputes
        return DynamicCache(config=lm.config) if use_cache else None
    if type(cache) is not DynamicCache or cache.offloading:
        raise MorphError("A model with components needs the default cache. Pass `cache_implementation='dynamic'`.")
    return cache


def _past(cache: DynamicCache | None, slot: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cached cells and the kind of each column, both [batch, cached tokens]."""
    if cache is not None and cache.get_seq_length(slot):
        layer = cache.layers[slot]
        return layer.keys[:, 0, :, 0].cpu().numpy(), layer.values[:, 0, :, 0].cpu().numpy()
    if cache is not None and cache.get_seq_length():
        raise MorphError("This cache was filled without the components, so they cannot continue from it.")
    return np.zeros((rows, 0), np.int64), np.zeros((rows, 0), np.int64)


def _append(cache: DynamicCache, slot: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Cache a component's state as an extra layer, so that beam search reorders it with the others."""
    cache.layers.extend(DynamicLayer() for _ in range(len(cache.layers), slot + 1))
    return cache.update(key, value, slot)


def _with_prompt_marks(ids: Tensor, marks: Tensor | None, seen: int) -> Tensor:
    if marks is None or seen >= marks.shape[1]:
        return ids.long()
    marks = marks[:, seen : seen + ids.shape[1]].repeat_interleave(len(ids) // len(marks), dim=0)  # one per beam
    return ids | pad(marks.to(ids.device), (0, ids.shape[1] - marks.shape[1]))
