"""Splitting off evaluation rows by prompt, so that two answers to one prompt never land on different sides."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from morph_trl.data.batches import iter_rows
from morph_trl.data.examples import question_digest, row_hash
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row


@dataclass(frozen=True)
class Holdout:
    """The prompts whose seeded hash is `below` a bound. These fields identify them again in any file."""

    seed: int
    below: int
    attached: bool = False  # whether attachments are part of the hash; False in older run records

    @classmethod
    def of(cls, rows: Iterable[Row], fraction: float, seed: int) -> "Holdout":
        return cls.split(rows, fraction, seed)[0]

    @classmethod
    def split(cls, rows: Iterable[Row], fraction: float, seed: int) -> tuple["Holdout", np.ndarray]:
        """The holdout of about `fraction` of the prompts, and the boolean mask of its rows."""
        hashes = _hashes(rows, seed, True)
        distinct = np.unique(hashes)
        count = max(1, round(len(distinct) * fraction))
        if count >= len(distinct):
            raise MorphError(f"`eval_fraction` holds out all {len(distinct)} prompts. Lower it, or add data.")
        return cls(seed, int(distinct[count]), True), hashes < distinct[count]

    def holds(self, rows: Iterable[Row]) -> np.ndarray:
        """The boolean mask of the `rows` that are held out."""
        return _hashes(rows, self.seed, self.attached) < self.below


def _hashes(rows: Iterable[Row], seed: int, attached: bool) -> np.ndarray:
    digests = (question_digest(row, "text", attached) for row in iter_rows(rows))
    return np.fromiter((row_hash((seed, digest)) for digest in digests), np.int64)


def sample_indices(indices: np.ndarray | int, count: int, seed: int) -> np.ndarray:
    """A seeded, sorted sample of `count` from `indices`, or from `range(indices)`."""
    return np.sort(np.random.default_rng(seed).choice(indices, count, replace=False))
