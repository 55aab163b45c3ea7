"""Precision, recall and F1 by label or field, and how well a confidence tells right answers from wrong ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from morph_trl.utils.types import Row

_COVERAGES = (0.5, 0.8, 0.9, 0.95, 1.0)
_BINS = 10


@dataclass
class Counts:
    right: int = 0
    predicted: int = 0
    gold: int = 0

    @property
    def f1(self) -> float:
        """1 where there was nothing to find, and nothing was found."""
        return 2 * self.right / (self.predicted + self.gold) if self.predicted + self.gold else 1.0


def summed(parts: Iterable[tuple[str, int, int, int]]) -> dict[str, Counts]:
    """The totals of each key, from its numbers of right, predicted and gold items."""
    counts: dict[str, Counts] = defaultdict(Counts)
    for key, right, predicted, gold in parts:
        own = counts[key]
        own.right, own.predicted, own.gold = own.right + right, own.predicted + predicted, own.gold + gold
    return counts


def macro_f1(counts: dict[str, Counts]) -> float:
    """The mean over the labels that occur or are predicted, as in scikit-learn."""
    return sum(own.f1 for own in counts.values()) / len(counts) if counts else 1.0


def micro_f1(counts: dict[str, Counts]) -> float:
    return Counts(*(sum(getattr(own, name) for own in counts.values()) for name in ("right", "predicted", "gold"))).f1


def score_table(heading: str, counts: dict[str, Counts]) -> list[Row]:
    """A row for each key, the lowest F1 first."""
    return [
        {
            heading: key,
            "precision": own.right / own.predicted if own.predicted else None,
            "recall": own.right / own.gold if own.gold else None,
            "f1": own.f1,
            "support": own.gold,
        }
        for key, own in sorted(counts.items(), key=lambda item: (item[1].f1, item[0]))
    ]


def coverage_table(confidence: Sequence[float], right: Sequence[float | None]) -> list[Row]:
    """The accuracy of the most confident share of the predictions, and the confidence from which they are kept."""
    order = np.argsort(-np.array(confidence), kind="stable")
    kept = {share: order[: max(round(share * len(order)), 1)] for share in _COVERAGES}
    return [
        {"kept": share, "min_confidence": confidence[rows[-1]], "accuracy": float(np.array(right)[rows].mean())}
        for share, rows in kept.items()
    ]


def calibration_error(confidence: Sequence[float], right: Sequence[float | None]) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, over ten bins of equal width."""
    values = np.array(confidence)
    gaps = np.bincount(np.minimum(values * _BINS, _BINS - 1).astype(int), values - np.array(right))
    return float(np.abs(gaps).sum() / len(values))
