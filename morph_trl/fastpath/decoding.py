"""Continuous batching: a waiting prompt takes the place of a finished row."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from morph_trl.fastpath import drafts
from morph_trl.fastpath.direct import Backbone
from morph_trl.fastpath.duplicates import DistinctRows, Duplicates
from morph_trl.fastpath.graphs import StepGraph
from morph_trl.fastpath.kv_cache import SPARE_COLUMNS, Context, KeyValueCache, Prefill
from morph_trl.fastpath.plan import common_length
from morph_trl.fastpath.requests import Request
from morph_trl.fastpath.sampling import Sampling, non_finite_error
from morph_trl.fastpath.scoring import INFERENCE_BUDGET
from morph_trl.fastpath.step import Step
from morph_trl.models.common import head_logits
from morph_trl.models.hooks import ForwardHooks

_REFILL_SHARE = 8  # prompts are let in once one slot in this many is free, so that they share a pass
# A new shape of step costs a capture, and idle rows and columns cost a GPU little.
_GRAPH_ROWS, _GRAPH_SPARE_COLUMNS = 32, 256


def steps_per_read(device: torch.device) -> int:
    """Reading tokens waits for the device. A row that stops between two reads runs on, and the excess is dropped."""
    return 1 if device.type == "cpu" else 8


class Batch:
    """The running rows of one call of the sampler.

    Args:
        looks_up: Whether to verify drafts from `drafts.look_up` while few rows are running.
        graph: Gives steps static shapes, and replays them.
        context: A sequence that the first prompts may begin with.

    Attributes:
        context: After `run`, the last row to finish, if it has no shared prefix.
    """

    def __init__(
        self,
        lm: PreTrainedModel,
        hooks: ForwardHooks,
        backbone: Backbone,
        sampling: Sampling,
        looks_up: bool = False,
        graph: StepGraph | None = None,
        context: Context | None = None,
    ) -> None:
        self.lm, self.hooks, self.backbone, self.sampling, self.device = lm, hooks, backbone, sampling, lm.device
        self.looks_up, self.graph, self.context = looks_up, graph, context
        spare = _GRAPH_SPARE_COLUMNS if graph else SPARE_COLUMNS
        self.cache, self.stops = KeyValueCache(sampling.max_new_tokens, self.device, spare), set(sampling.stop_ids)
        self.rows: list[Request] = []
        self._inputs: list[int] = []  # each row's latest input, from which a feature builds its next one
        self._graph_of: tuple[int, ...] = ()

    def run(
        self, requests: Sequence[Request], capacity: Callable[[int], int]
    ) -> Iterator[tuple[Request, list[int], bool]]:
        """Yield each row's new tokens as they come, and whether it has finished.

        Args:
            requests: A deque is consumed in place, so the caller may append to it between tokens.
            capacity: How many rows may run at once, from the length of their longest prompt.
        """
        waiting, longest = requests if isinstance(requests, deque) else deque(requests), 0
        while waiting or self.rows:
            slots = capacity(max(longest, len(waiting[0].inputs))) if waiting else 0
            if waiting and slots - len(self.rows) >= min(max(1, slots // _REFILL_SHARE), len(waiting)):
                while entering := self._take(waiting, capacity, longest):
                    longest = max(longest, *(len(row.inputs) for row in entering))
                    drawn = self._prefill(
                        entering, min(capacity(longest), len(self.rows) + len(entering) + len(waiting)), bool(waiting)
                    )
                    yield from self._record(drawn)
            else:
                yield from self._record(self._verify_drafts() or self._decode())

    def _take(self, waiting: deque[Request], capacity: Callable[[int], int], longest: int) -> list[Request]:
        """The prompts of the next pass. The rest of a group that has begun gets its own, which has it as context."""
        entering: list[Request] = []
        tokens, previous = 0, self.context.tokens if self.context else np.empty(0)
        while waiting:
            row, longest = waiting[0], max(longest, len(waiting[0].inputs))
            tokens += len(row.inputs) - common_length(previous, row.inputs)
            ends_group = entering and entering[0].prefix in self.cache.shared_slots and row.prefix != entering[0].prefix
            if (
                len(self.rows) + len(entering) >= capacity(longest)
                or (entering and tokens > INFERENCE_BUDGET)
                or ends_group
            ):
                break
            entering.append(waiting.popleft())
            previous = row.inputs
        return entering

    def _prefill(self, entering: list[Request], slots: int, more_wait: bool) -> list[list[int]]:
        self.cache.add([(len(row.inputs), row.prefix) for row in entering], slots)
        layout = Prefill(
            self.cache, [row.inputs for row in entering], self.context, more_wait and self.hooks.is_stateless
        )
        duplicates = self._duplicates(entering)
        ends = layout.ends[duplicates.distinct] if duplicates else layout.ends
        hidden = self.backbone(layout.tokens, layout.positions, layout, ends)
        self.context, running = layout.last, len(self.rows)
        self.rows += entering
        self._inputs += [int(row.inputs[-1]) for row in entering]
        return [[] for _ in range(running)] + self._draw(hidden, duplicates)[:, None].tolist()

    def _duplicates(self, rows: list[Request]) -> Duplicates | None:
        """Only a CPU takes longer for more rows. A feature may keep a state for each row."""
        return (
            Duplicates.among(rows) if self.device.type == "cpu" and self.hooks.is_stateless and not self.graph else None
        )

    def _draw(self, hidden: Tensor, duplicates: Duplicates | None = None) -> Tensor:
        logits = head_logits(self.lm, hidden)
        return self.sampling.next_tokens(logits, duplicates.inverse if duplicates else slice(None))

    def _room(self) -> int:
        """How many more tokens every row may get."""
        return self.sampling.max_new_tokens - max(len(row.completion) for row in self.rows)

    def _verify_drafts(self) -> list[list[int]] | None:
        """One pass over each row's latest token and its draft. None if no row has a draft."""
        limit = min(drafts.STEP_TOKENS // len(self.rows), self._room()) - 1
        if not self.looks_up or limit < 1:
            return None
        guesses = [drafts.look_up(np.concatenate([row.inputs, row.completion]), limit) for row in self.rows]
        if (width := 1 + max(map(len, guesses))) == 1:
            return None
        self.cache.reserve(width)
        tokens = [
            [row.completion[-1], *guess, *[0] * width][:width] for row, guess in zip(self.rows, guesses, strict=True)
        ]
        lengths = self.cache.lengths
        hidden = self._step(max(lengths) + width, min(lengths), self._tensor(tokens), self._tensor(lengths))
        kept = list(map(drafts.accepted, guesses, self._draw(hidden).view(-1, width).tolist()))
        self.cache.lengths = [length + len(new) for length, new in zip(lengths, kept, strict=True)]
        return kept

    def _decode(self) -> list[list[int]]:
        """One token for each row, or several before the device is read."""
        steps = min(steps_per_read(self.device) if self.hooks.is_stateless else 1, self._room())
        self.cache.reserve(steps)
        held, drawn = self.cache.lengths, []
        tokens, lengths = self._tensor([row.completion[-1] for row in self.rows]), self._tensor(held)
        if not self.hooks.is_stateless:
            tokens = self.hooks.next_inputs(tokens, self._tensor(self._inputs))
            self._inputs = tokens.tolist()
        duplicates = self._duplicates(self.rows) if steps == 1 else None
        for step in range(steps):
            if self.graph and not self.graph.failure:
                hidden = self._static_step(self.graph, tokens[:, None], lengths + step)
            else:
                hidden = self._step(max(held) + step + 1, min(held), tokens[:, None], lengths + step, duplicates)
            drawn.append(self._draw(hidden, duplicates))
            tokens = drawn[-1].clamp(min=0)
        self.cache.lengths = [length + steps for length in held]
        return torch.stack(drawn, 1).tolist()

    def _step(
        self, columns: int, shortest: int, tokens: Tensor, lengths: Tensor, duplicates: Duplicates | None = None
    ) -> Tensor:
        layout = Step(self.cache, lengths, tokens.shape[1], columns, shortest)
        if duplicates is None:
            return self.backbone(tokens, layout.positions, layout, None)
        rows = duplicates.distinct
        return self.backbone(tokens[rows], layout.positions[rows], DistinctRows(layout, duplicates), None)

    def _static_step(self, graph: StepGraph, tokens: Tensor, lengths: Tensor) -> Tensor:
        """A step over all of the cache's columns, with idle rows up to a power of two, so that shapes seldom change."""
        store = self.cache.own
        idle = min(max(1 << (len(tokens) - 1).bit_length(), _GRAPH_ROWS), store.slots) - len(tokens)
        if (shape := (len(tokens) + idle, store.version)) != self._graph_of:
            self._graph_of = shape
            graph.reset()
        step = partial(self._step, store.columns, 0)
        return graph.run(step, pad(tokens, (0, 0, 0, idle)), pad(lengths, (0, idle)))[: len(tokens)]

    def _record(self, drawn: list[list[int]]) -> Iterator[tuple[Request, list[int], bool]]:
        """Append each row's tokens up to its stop token, and drop the rows that have finished."""
        unfinished = []
        for row, tokens in zip(self.rows, drawn, strict=True):
            tokens = tokens[: next((i + 1 for i, token in enumerate(tokens) if token in self.stops), None)]
            if min(tokens, default=0) < 0:
                raise non_finite_error(self.lm, "logits are")
            row.completion += tokens
            unfinished.append(self._runs_on(row))
            if tokens:
                yield row, tokens, not unfinished[-1]
        if not any(unfinished) and self.hooks.is_stateless and not self.context and not self.rows[0].prefix:
            sequence = np.concatenate([self.rows[0].inputs, self.rows[0].completion])[:-1]
            self.context = Context(sequence, {i: x[:, 0, :, : len(sequence)] for i, x in self.cache.own.layers.items()})
        if not all(unfinished):
            kept = self.cache.keep(unfinished)
            self.rows, self._inputs = [self.rows[slot] for slot in kept], [self._inputs[slot] for slot in kept]

    def _runs_on(self, row: Request) -> bool:
        return len(row.completion) < self.sampling.max_new_tokens and row.completion[-1] not in self.stops

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self.device)
