"""Reduce graded rows to per-prompt sums for each metric, the input of intervals and paired comparisons."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from zlib import crc32

import numpy as np

from morph_trl.evaluation.intervals import Statistic, bootstrap, jackknife, pass_at, ratio
from morph_trl.rewards.completions import strip_reasoning
from morph_trl.rewards.overlap import METRICS, counts, score_of
from morph_trl.utils.types import Row

COUNTS = "sacrebleu"  # the column with a row's n-gram statistics for each corpus metric
VERIFIER = "verifier_score"  # the column with a verifier's probability that the completion is correct


@dataclass
class Measure:
    """One metric, as a function of sums over prompts.

    Args:
        parts: For each prompt id, the terms that it adds to the sums.
        top: The metric lies in [0, `top`]. None if it is unbounded.
        statistic: Maps the sums to the metric.
        resampled: Whether its interval comes from the bootstrap, and not from the jackknife.
        paired: Whether it is a difference between two rates on the same prompts.
    """

    parts: dict[int, np.ndarray]
    top: float | None
    statistic: Statistic = ratio
    resampled: bool = False
    paired: bool = False

    def over(self, prompt_ids: Iterable[int]) -> tuple[float, np.ndarray]:
        """The metric on these prompts, and its pseudo-values; if it is `resampled`, its bootstrap values."""
        method = bootstrap if self.resampled else jackknife
        return method(np.array([self.parts[index] for index in prompt_ids]), self.statistic)


@dataclass
class SetMeasure(Measure):
    """A task's metric of the whole set, which is known only on all of its prompts.

    Args:
        parts: A checksum of each prompt's completions, which tells where two evaluations differ.
        values: The metric, and then its bootstrap values.
    """

    resampled: bool = True
    values: Sequence[float] = ()

    def over(self, prompt_ids: Iterable[int]) -> tuple[float, np.ndarray]:
        return self.values[0], np.array(self.values[1:])


def measures(
    rows: list[Row], labelled: Sequence[Row] = (), set_metrics: Mapping[str, Sequence[float]] | None = None
) -> dict[str, Measure]:
    """Every metric that at least one row could be judged on: the task's first, then those of the whole set."""
    found = _by_language([row for row in rows if row.get(COUNTS)])
    for name in dict.fromkeys(name for row in rows for name in row["metrics"] if name not in found):
        judged = [row for row in rows if row["metrics"].get(name) is not None]
        if name == "loss" and all("loss_tokens" in row for row in judged):
            terms = [(row["metrics"]["loss"] * row["loss_tokens"], row["loss_tokens"]) for row in judged]
            found[name] = Measure(_sum_by_prompt(judged, terms), None)
        elif name == "chrf" and all("reference" in row for row in judged):
            found[name] = _corpus_chrf(judged)
        else:
            values = [row["metrics"][name] for row in judged]
            top = 1.0 if all(0 <= value <= 1 for value in values) else None
            found[name] = Measure(_sum_by_prompt(judged, [(value, 1) for value in values]), top)
    if set_metrics:
        checksums = _sum_by_prompt(rows, [[crc32(row["completion"].encode(errors="replace"))] for row in rows])
        whole = {name: SetMeasure(checksums, None, values=values) for name, values in set_metrics.items()}
        found = dict(list(found.items())[:1]) | whole | found | whole
    found |= _across_samples(rows) | _by_verifier(labelled or rows)
    return {name: measure for name, measure in found.items() if measure.parts}


def _sum_by_prompt(rows: list[Row], terms: Sequence[Sequence[float] | np.ndarray]) -> dict[int, np.ndarray]:
    parts: dict[int, np.ndarray] = {}
    for row, term in zip(rows, terms, strict=True):
        parts[row["prompt_id"]] = parts.get(row["prompt_id"], 0) + np.array(term, dtype=float)
    return parts


def _corpus_chrf(rows: list[Row]) -> Measure:
    texts, references = [strip_reasoning(row["completion"]) for row in rows], [row["reference"] for row in rows]
    return Measure(_sum_by_prompt(rows, counts("chrf", "en", texts, references)), 100.0, partial(score_of, "chrf"))


def _by_language(rows: list[Row]) -> dict[str, Measure]:
    """Corpus BLEU and chrF over all translated rows, and then over those of each source language."""
    groups = defaultdict(list, {"": rows} if rows else {})
    for row in rows:
        label = unicodedata.normalize("NFKC", str(row.get("language") or "")).lower()
        if language := "_".join(re.findall(r"[\w-]+", label)):
            groups[f"_{language}"].append(row)
    return {
        name + suffix: Measure(
            _sum_by_prompt(group, [row[COUNTS][name] for row in group]), 100.0, partial(score_of, name), resampled=True
        )
        for suffix, group in groups.items()
        for name in METRICS
    }


def _across_samples(rows: list[Row]) -> dict[str, Measure]:
    """pass@k and the majority vote, when every prompt has several judged samples."""
    groups = defaultdict(list)
    for row in rows:
        if row.get("solved") is not None:
            groups[row["prompt_id"]].append(row)
    fewest = min(map(len, groups.values()), default=0)
    if fewest < 2:
        return {}
    values = {
        f"pass@{k}": [pass_at(k, len(group), sum(row["solved"] for row in group)) for group in groups.values()]
        for k in sorted({2**power for power in range(fewest.bit_length())} | {fewest})
    }
    if any("vote" in row for row in rows):
        values["majority_vote"] = [_majority(group) for group in groups.values()]
    return {
        name: Measure({index: np.array([value, 1.0]) for index, value in zip(groups, column, strict=True)}, 1.0)
        for name, column in values.items()
    }


def _by_verifier(rows: Sequence[Row]) -> dict[str, Measure]:
    """Best-of-n accuracy under a verifier, the accuracy of a random sample, their difference, and the AUC."""
    judged = [row for row in rows if row.get("solved") is not None and row.get(VERIFIER) is not None]
    groups = defaultdict(list)
    for row in judged:
        groups[row["prompt_id"]].append(row)
    one, best = {}, {}
    for index, group in groups.items():
        if len(group) > 1:
            highest = max(row[VERIFIER] for row in group)
            one[index] = np.mean([row["solved"] for row in group])
            best[index] = np.mean([row["solved"] for row in group if row[VERIFIER] == highest])  # over a tie
    return {
        "one_sample": Measure({index: np.array([one[index], 1]) for index in one}, 1.0),
        "best_of_n": Measure({index: np.array([best[index], 1]) for index in one}, 1.0),
        "best_of_n_gain": Measure({index: np.array([best[index] - one[index], 1]) for index in one}, None, paired=True),
        "verifier_auc": _auc(judged),
    }


def _auc(rows: list[Row]) -> Measure:
    """ROC AUC: the probability that a correct answer scores above a wrong one. A tie counts half.

    It is linearized into a sum over rows (DeLong et al. 1988), with each prompt as one cluster (Obuchowski 1997).
    """
    scores, right = np.array([row[VERIFIER] for row in rows]), np.array([row["solved"] for row in rows], bool)
    if any(len({row["prompt_id"] for row in rows if row["solved"] == side}) < 2 for side in (True, False)):
        return Measure({}, 1.0)

    def above(others: np.ndarray) -> np.ndarray:
        ranked = np.sort(others)
        return (ranked.searchsorted(scores, "left") + ranked.searchsorted(scores, "right")) / (2 * len(ranked))

    won = np.where(right, above(scores[~right]), 1 - above(scores[right]))
    auc = float(won[right].mean())
    terms = np.stack([(won - auc) * right, right, (won - auc) * ~right, ~right], axis=1)
    return Measure(_sum_by_prompt(rows, list(terms)), 1.0, partial(_linearized_auc, auc))


def _linearized_auc(auc: float, sums: np.ndarray) -> float:
    return auc + sums[0] / max(sums[1], 1) + sums[2] / max(sums[3], 1)


def _majority(group: list[Row]) -> float:
    """Whether the most common answer is correct. A tie scores the mean over the tied answers."""
    votes = Counter(row["vote"] for row in group if row["vote"] is not None)
    if not votes:
        return 0.0
    most = max(votes.values())
    return float(np.mean([row["solved"] for row in group if votes[row["vote"]] == most]))
