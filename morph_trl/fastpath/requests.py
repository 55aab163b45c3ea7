"""The order in which prompts enter the batch, and which of them share a stored prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from morph_trl.fastpath.kv_cache import Prefix
from morph_trl.fastpath.plan import common_length

# Attention over a shared prefix is a second call. It pays once it saves reading this many tokens in a step.
_SHARE_FROM_TOKENS = 512


@dataclass
class Request:
    """A prompt, as the backbone's inputs, and what has been generated for it."""

    index: int
    inputs: np.ndarray
    prefix: Prefix | None = None
    completion: list[int] = field(default_factory=list)


def queue_up(prompts: Sequence[np.ndarray], batch_size: int, share: bool) -> list[Request]:
    """Rows that share a prefix stay together. Otherwise short prompts go first: equal lengths waste the least cache."""
    requests = sorted((Request(*numbered) for numbered in enumerate(prompts)), key=lambda row: row.inputs.tolist())
    queues: list[list[Request]] = []
    for number, (rows, length) in enumerate(_groups(requests)):
        if share and (min(len(rows), batch_size) - 1) * length >= _SHARE_FROM_TOKENS:
            for row in rows:
                row.prefix = Prefix(number, length)
            queues.append(sorted(rows, key=lambda row: len(row.inputs)))
        else:
            queues += [[row] for row in rows]
    return [row for rows in sorted(queues, key=lambda rows: len(rows[-1].inputs)) for row in rows]


def _groups(requests: list[Request]) -> list[tuple[list[Request], int]]:
    """Runs of sorted rows, each with the length of its prefix. A row joins a run if no fewer tokens are saved then.

    Every row keeps its last token to itself, so that it never attends to an empty slot.
    """
    groups: list[tuple[list[Request], int]] = []
    for row, following in zip(requests, [*requests[1:], None], strict=True):
        own = row.inputs[:-1]
        if groups:
            rows, length = groups[-1]
            shared = common_length(rows[0].inputs[:length], own)
            better = len(rows) == 1 and following and common_length(following.inputs, own) > 2 * shared
            if len(rows) * shared >= max((len(rows) - 1) * length, 1) and not better:
                rows.append(row)
                groups[-1] = rows, shared
                continue
        groups.append(([row], len(own)))
    return groups
