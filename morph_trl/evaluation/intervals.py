"""95% intervals in which the prompt, not the completion, is the independent unit.

A metric is a function of sums over rows: a mean, a loss per token, a corpus chrF. The jackknife turns it into one
pseudo-value per prompt, and their spread gives the interval. For a mean with one row per prompt, the pseudo-values
are the rows' values. A translation's corpus scores use the bootstrap instead, as that field does (Koehn 2004).
"""

import warnings
from collections.abc import Callable
from math import comb, isfinite, nan, sqrt

import numpy as np
from scipy.special import ndtri, stdtrit

from morph_trl.utils.types import JsonDict

Z = float(ndtri(0.975))
RESAMPLES = 1000
Statistic = Callable[[np.ndarray], float]


def ratio(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


def jackknife(parts: np.ndarray, statistic: Statistic) -> tuple[float, np.ndarray]:
    """The statistic of the column sums of `parts` [prompts, terms], and its pseudo-values [prompts]."""
    n, total = len(parts), parts.sum(0)
    value = statistic(total)
    if n == 1:
        return value, np.array([value])
    return value, n * value - (n - 1) * np.array([statistic(total - part) for part in parts])


def interval(value: float, pseudo: np.ndarray, top: float | None) -> JsonDict:
    """Wilson's interval for a metric that lies between 0 and `top`; Student's for one with no bounds."""
    n = len(pseudo)
    if top is None:
        return _t_interval(value, pseudo)
    p = min(max(value / top, 0.0), 1.0)
    # Values between the bounds vary less than Bernoulli trials, so the effective sample size exceeds n. Two
    # pseudo-observations keep a few prompts that happen to agree from looking certain. Binary values give trials = n.
    bernoulli = p * (1 - p)
    trials = bernoulli * n * (n + 2) / (n * np.var(pseudo / top) + 2 * bernoulli) if bernoulli > 1e-12 else n
    centre = (p + Z**2 / (2 * trials)) / (1 + Z**2 / trials)
    half = Z * sqrt(bernoulli / trials + Z**2 / (4 * trials**2)) / (1 + Z**2 / trials)
    return _entry(value, max(centre - half, 0.0) * top, min(centre + half, 1.0) * top)


def paired_interval(value: float, differences: np.ndarray, top: float | None) -> JsonDict:
    """The interval of a difference between two models on the same prompts.

    For a bounded metric, two pseudo-observations are added: a win and a loss as large as the largest difference.
    Without them, two wins and no loss would give an interval of zero width.
    """
    n = len(differences)
    if top is None:
        return _t_interval(value, differences)
    if n == 1:
        return _entry(value, -top, top)
    largest = np.abs(differences).max()
    step = largest if largest > 1e-9 else top
    padded = np.append(differences - differences.mean() + value, [step, -step])
    half = stdtrit(n - 1, 0.975) * padded.std() / sqrt(n + 2)
    return _entry(value, max(padded.mean() - half, -top), min(padded.mean() + half, top))


def bootstrap(parts: np.ndarray, statistic: Statistic) -> tuple[float, np.ndarray]:
    """The statistic of the column sums of `parts` [prompts, terms], and of each resample of the prompts [RESAMPLES].

    The resamples depend only on the number of prompts, so those of two models on the same prompts are paired.
    """
    n, rng = len(parts), np.random.default_rng(12345)
    sums = (np.bincount(rng.integers(n, size=n), minlength=n) @ parts for _ in range(RESAMPLES))
    return statistic(parts.sum(0)), np.array([statistic(total) for total in sums])


def bootstrap_rows(metrics: Callable[[list[int]], dict[str, float]], prompt_ids: list[int]) -> dict[str, list[float]]:
    """Each metric on all rows, and then on each resample of their prompts. `metrics` takes the rows' indices.

    A resample on which a metric is undefined, as AUC is on one class, gives NaN. The resamples are paired as above.
    """
    found = {name: [float(value)] for name, value in metrics(list(range(len(prompt_ids)))).items() if isfinite(value)}
    distinct, prompt_of_row = np.unique(prompt_ids, return_inverse=True)
    n, rng = len(distinct), np.random.default_rng(12345)
    for _ in range(RESAMPLES if found else 0):
        repeats = np.bincount(rng.integers(n, size=n), minlength=n)[prompt_of_row]
        try:
            with warnings.catch_warnings(action="ignore"):
                values = metrics(np.repeat(np.arange(len(repeats)), repeats).tolist())
        except (ValueError, ArithmeticError):
            values = {}
        for name, column in found.items():
            column.append(float(values.get(name, nan)))
    return found


def percentile_interval(value: float, resampled: np.ndarray, prompts: int) -> JsonDict:
    """The middle 95% of a bootstrap's values."""
    if prompts == 1 or not len(defined := resampled[np.isfinite(resampled)]):
        return {"value": float(value), "low": None, "high": None}
    low, high = np.percentile(defined, [2.5, 97.5])
    return _entry(value, low, high)


def paired_percentile_interval(value: float, resampled: np.ndarray, prompts: int, differing: int) -> JsonDict:
    """The percentile interval of a difference between two models that differ on `differing` prompts.

    Five wins and no loss happen by chance more often than one time in twenty, and yet no resample of them shows a
    loss. So with fewer than six, the interval includes zero.
    """
    entry = percentile_interval(value, resampled, prompts)
    if entry["low"] is None or differing >= 6:
        return entry
    return _entry(value, min(entry["low"], 0.0), max(entry["high"], 0.0))


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased pass@k: the probability that k samples, drawn without replacement, include a correct one."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def _t_interval(value: float, pseudo: np.ndarray) -> JsonDict:
    n = len(pseudo)
    if n == 1:
        return {"value": value, "low": None, "high": None}
    half = stdtrit(n - 1, 0.975) * pseudo.std(ddof=1) / sqrt(n)
    return _entry(value, value - half, value + half)


def _entry(value: float, low: float, high: float) -> JsonDict:
    return {"value": float(value), "low": float(min(low, value)), "high": float(max(high, value))}
