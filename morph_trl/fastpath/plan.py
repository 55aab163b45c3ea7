"""Row plans: which tokens of a batch are computed, and where each row finds its own.

Rows are sorted, so that each shares its longest possible prefix with the row before it. A row then contributes only
the tokens after that prefix to one flat sequence, and its *path* lists the flat index of every token it has. Padding
never enters, and a prompt, a system message or any other common prefix enters once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

# Rows whose shared prefixes differ by less than this are equally good places to end a pass.
_CUT_SLACK = 16


@dataclass(frozen=True)
class TokenRow:
    """The token ids of one example, and the position id of the first."""

    tokens: np.ndarray
    first_position: int = 0


@dataclass(frozen=True)
class Plan:
    """The flattened tokens of one forward pass."""

    tokens: np.ndarray  # [computed]
    positions: np.ndarray  # [computed]
    members: list[int]  # the rows in this pass, as indices into the planned rows
    paths: list[np.ndarray]  # for each member, the flat index of each of its tokens
    shared: list[int]  # for each member, how many of its leading tokens an earlier member contributed

    def padded(self, count: int) -> "Plan":
        """With one more row of `count` tokens, which is no member and which no other row sees."""
        if not count:
            return self
        tokens, positions = (np.pad(x, (0, count), "edge") for x in (self.tokens, self.positions))
        path = np.arange(len(self.tokens), len(tokens))
        return Plan(tokens, positions, self.members, [*self.paths, path], [*self.shared, 0])


def plan_passes(rows: Sequence[TokenRow], budget: int, count_shared: bool = False) -> list[Plan]:
    """Plan non-empty `rows` in passes of at most `budget` tokens; a longer row gets a pass of its own.

    With `count_shared`, a shared prefix counts toward the budget once for each row that has it.
    """
    order = sorted(range(len(rows)), key=lambda i: (rows[i].first_position, rows[i].tokens.tolist()))
    shared = [0, *(_common(rows[a], rows[b]) for a, b in pairwise(order))]
    free = [0] * len(shared) if count_shared else shared
    plans, start = [], 0
    while start < len(order):
        end, size = start + 1, len(rows[order[start]].tokens)
        while end < len(order) and (own := len(rows[order[end]].tokens) - free[end]) <= max(budget - size, 0):
            end, size = end + 1, size + own
        if end < len(order):
            # A cut computes the prefix that spans it twice, so cut between groups and not inside one.
            cheapest = min(shared[start + 1 : end + 1])
            end = max(cut for cut in range(start + 1, end + 1) if shared[cut] < cheapest + _CUT_SLACK)
        plans.append(_flatten(rows, order[start:end], [0, *shared[start + 1 : end]]))
        start = end
    return plans


def _common(a: TokenRow, b: TokenRow) -> int:
    return common_length(a.tokens, b.tokens) if a.first_position == b.first_position else 0


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    """How many tokens `a` and `b` begin with alike."""
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def _flatten(rows: Sequence[TokenRow], members: list[int], shared: list[int]) -> Plan:
    tokens, positions, paths = [], [], []
    path, size = np.empty(0, dtype=np.int64), 0
    for member, prefix in zip(members, shared, strict=True):
        row = rows[member]
        own = len(row.tokens) - prefix
        tokens.append(row.tokens[prefix:])
        positions.append(np.arange(own) + row.first_position + prefix)
        path = np.concatenate([path[:prefix], np.arange(size, size + own)])
        paths.append(path)
        size += own
    return Plan(np.concatenate(tokens), np.concatenate(positions), members, paths, shared)
