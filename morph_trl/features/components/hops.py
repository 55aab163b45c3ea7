"""The reasoner's loop: each token attends to fixed keys and values again and again, until it halts."""

from collections.abc import Callable

import torch
from torch import Tensor

from morph_trl.features.components.base import ForwardPass

LOOKBACK = 3  # a key mixes in this many previous tokens, so that in "a is b" a query for a finds b


def iterate(
    start: Tensor,
    attend: Callable[[Tensor, Tensor | None], Tensor],
    query: Callable[[Tensor], Tensor],
    update: Callable[[Tensor, Tensor], Tensor],
    iterations: int,
    state: ForwardPass,
) -> Tensor:
    """Return the last state of each token.

    Args:
        start: The first states [batch, tokens, width].
        attend: From queries of that shape, and a mask of those to compute or None for all, what each finds.
        query: From the states [active tokens, width], their queries.
        update: From those states and what they found, the next states.
        iterations: The most, unless `state` overrides it.
        state: The pass, whose `depth_module` halts tokens early.
    """
    shape, halting = start.shape[:2], state.parts.get("depth_module")
    current = result = start.flatten(0, 1)  # [batch * tokens, width]
    alive = current.new_ones(len(current), 1)  # the weight of each token's next update; zero once it has halted
    weights = []
    for iteration in range(state.iterations or iterations):
        active = alive[:, 0] > 0
        rows = active.nonzero()[:, 0]
        if not len(rows):
            break
        weights.append(alive)
        old = current[rows]
        queries = torch.zeros_like(current).index_copy(0, rows, query(old)).view(start.shape)
        found = attend(queries, active.view(shape) if iteration and len(rows) < len(current) else None)
        new = update(old, found.reshape(current.shape)[rows].float())
        result = result.index_add(0, rows, alive[rows] * (new - old))
        current = current.index_copy(0, rows, new)
        if halting is not None:
            alive = alive.index_copy(0, rows, (alive[rows] - halting(new)).relu())
    state.record("reasoner", torch.cat(weights, dim=1).view(*shape, -1))  # [batch, tokens, iterations]
    return result.view(start.shape)
