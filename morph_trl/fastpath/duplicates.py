"""Decoding rows that are identical so far, as a GRPO group's mostly are, go through the weights once.

Each keeps its own slot in the KV cache and draws its own token, so it can part from the others at any step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from morph_trl.fastpath.requests import Request
from morph_trl.models.layouts import Layout

_MAX_DISTINCT_SHARE = 0.8  # above this, copying in every layer costs more than the smaller products save


@dataclass(frozen=True)
class Duplicates:
    """Which rows of a batch are equal."""

    distinct: Tensor  # [distinct]: one row of each set of equal ones
    inverse: Tensor  # [rows]: each row's place in `distinct`

    @classmethod
    def among(cls, rows: Sequence[Request]) -> "Duplicates | None":
        """None if too few rows repeat another."""
        firsts: dict[tuple[bytes, tuple[int, ...]], int] = {}
        first = [firsts.setdefault((row.inputs.tobytes(), tuple(row.completion)), i) for i, row in enumerate(rows)]
        if len(firsts) > _MAX_DISTINCT_SHARE * len(rows):
            return None
        return cls(*torch.tensor(first).unique(return_inverse=True))


@dataclass(frozen=True)
class DistinctRows:
    """The `Layout` of a step over the distinct rows, from that of the step over all rows."""

    step: Layout
    rows: Duplicates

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
        query, key, value = (x.index_select(0, self.rows.inverse) for x in (query, key, value))
        active = None if active is None else active[self.rows.inverse]
        output = self.step.attend(layer, query, key, value, scale, dropout, window, active)
        return output.index_select(0, self.rows.distinct)

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        return [found[self.rows.distinct] for found in self.step.earlier(slot, x[self.rows.inverse], count)]
