"""The order of prompts under dynamic sampling, which passes over those whose groups have been flat.

A prompt that was always or never solved will likely be so again. As in GRESO (Zheng et al., 2025), it is skipped with a
probability that grows with its streak of flat groups, and never reaches 1: the model changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

DRAW_PROBABILITY = (1.0, 1 / 4, 1 / 16)  # by the number of flat groups in a row


@dataclass(frozen=True)
class PromptHistory:
    """Immutable, and a function of the seed and of rewards that all ranks see: so it resumes exactly on each.

    Args:
        streaks: For each row of the dataset, how many of its latest groups were flat.
        position: How many prompts have been drawn or skipped, over all passes through the dataset.
    """

    streaks: np.ndarray
    position: int = 0

    @classmethod
    def empty(cls, rows: int) -> "PromptHistory":
        return cls(np.zeros(rows, dtype=np.uint8))

    def draw(self, count: int, seed: int, shuffle: bool) -> tuple[list[int], "PromptHistory"]:
        """The next `count` row indices, and the history after them."""
        indices: list[int] = []
        position = self.position
        while len(indices) < count:
            number, place = divmod(position, len(self.streaks))
            order, lots = _pass(len(self.streaks), seed, number, shuffle)
            if lots[place] < DRAW_PROBABILITY[self.streaks[order[place]]]:
                indices.append(int(order[place]))
            position += 1
        return indices, replace(self, position=position)

    def record(self, indices: Sequence[int], flat: Sequence[bool]) -> "PromptHistory":
        streaks = self.streaks.copy()
        for index, is_flat in zip(indices, flat, strict=True):
            streaks[index] = min(streaks[index] + 1, len(DRAW_PROBABILITY) - 1) if is_flat else 0
        return replace(self, streaks=streaks)


@lru_cache(maxsize=1)
def _pass(rows: int, seed: int, number: int, shuffle: bool) -> tuple[np.ndarray, np.ndarray]:
    """The order of one pass through the dataset, and a uniform random number for each place in it."""
    rng = np.random.default_rng([seed, number])
    return rng.permutation(rows) if shuffle else np.arange(rows), rng.random(rows)
