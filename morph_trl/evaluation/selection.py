"""Choosing the rows to generate for: a seeded sample, or the first ones, with a warning if those are lopsided."""

from collections import Counter

import numpy as np

from morph_trl.rewards.completions import text_of
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import EvalRows, Json, Row

_COMPARED_ROWS = 1000  # of the first rows, and of the others
_PERMUTATIONS = 200
_MARGIN = 1.5  # over the most uneven of the random splits


def limit_rows(rows: EvalRows, limit: int | None, sample: int | None = None, seed: int = 0) -> list[Row]:
    """The first `limit` rows of a dataset, or a seeded `sample` of them in their order, which `limit` caps."""
    for name, count in (("limit", limit), ("sample", sample)):
        if count is not None and count < 1:
            raise MorphError(f"{name} must be at least 1, not {count}.")
    if not len(rows):
        raise MorphError("There are no rows to generate for. Check the data.")
    count = min(limit or len(rows), sample or len(rows))
    if count >= len(rows):
        return list(rows)
    if sample:
        logger.info(f"Using a sample of {count:,} of {len(rows):,} rows.")
        return [rows[index] for index in np.sort(np.random.default_rng(seed).permutation(len(rows))[:count]).tolist()]
    logger.info(f"Using the first {count:,} of {len(rows):,} rows.")
    first = [rows[index] for index in range(count)]
    others = [rows[index] for index in _spread(count, len(rows))]
    if difference := lopsided([first[index] for index in _spread(0, count)], others):
        logger.warning(
            f"The first {count:,} rows are not typical: {difference}. The data seems to be sorted. "
            f"Use `sample` in place of `limit`, as in --sample {count}."
        )
    return first


def _spread(start: int, end: int) -> list[int]:
    if end - start <= _COMPARED_ROWS:
        return list(range(start, end))
    return (start + np.random.default_rng(0).choice(end - start, _COMPARED_ROWS, replace=False)).tolist()


def lopsided(first: list[Row], others: list[Row]) -> str | None:
    """How a column with few distinct values differs between the two, by a permutation test. None if none does."""
    for name in first[0]:
        values = [_category(row.get(name)) for row in (*first, *others)]
        kinds, codes = np.unique(values, return_inverse=True)
        if not 1 < len(kinds) <= len(values) / 3:  # two translations of each sentence are not categories
            continue
        rng = np.random.default_rng(0)
        by_chance = max(_chi_square(rng.permutation(codes), len(first)) for _ in range(_PERMUTATIONS))
        if _chi_square(codes, len(first)) > _MARGIN * by_chance:
            shares = [Counter(side) for side in (values[: len(first)], values[len(first) :])]
            value = max(shares[0], key=lambda one: shares[0][one] / len(first) - shares[1][one] / len(others))
            own, rest = shares[0][value] / len(first), shares[1][value] / len(others)
            return f"`{name}` is {value!r:.60} in {own:.0%} of them, and in {rest:.0%} of the others"
    return None


def _category(value: Json) -> str:
    """A conversation counts as its last message."""
    is_conversation = isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]
    return (text_of([{"content": value[-1].get("content")}]) if is_conversation else str(value))[:200]


def _chi_square(codes: np.ndarray, count: int) -> float:
    """Pearson's statistic for the first `count` codes, against their share of all."""
    totals = np.bincount(codes)
    expected = totals * count / len(codes)
    return float(((np.bincount(codes[:count], minlength=len(totals)) - expected) ** 2 / expected).sum())
