"""An evaluation's rows and metrics, and the paired comparison of two evaluations."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from morph_trl.evaluation.files import json_lines, write_output
from morph_trl.evaluation.intervals import interval, paired_interval, paired_percentile_interval, percentile_interval
from morph_trl.evaluation.measures import Measure, SetMeasure, measures
from morph_trl.feature import FUNCTIONS
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Row

VERSION = 1
_LOWER_IS_BETTER = ("loss", "repeated_trigrams", "tool_errors", "calibration_error")
_TABLE_TITLES = {
    "classes": "Each class, the weakest first",
    "fields": "Each field, the weakest first",
    "confusions": "The commonest confusions",
    "coverage": "Keeping only the most confident predictions",
    "harness": "As lm-evaluation-harness reports it",
    "likely_mislabelled": "The training rows most likely mislabelled",
}


@dataclass
class Evaluation:
    """Graded completions, and their metrics with 95% intervals.

    Args:
        rows: One for each completion, with `prompt_id`, `prompt`, `completion`, `score`, `finished` and `metrics`.
        settings: The task's name and the decoding settings.
        labelled: Answers that came with a correctness label, each with the score of the model's verifier.
        latents: For a latent model, the results of its ablations.
        set_metrics: Each of the task's metrics of the whole set: its value, and then its bootstrap values.
        tables: The task's breakdowns, such as each class's scores.
        baselines: By name, the `metrics` of a method that needs no model, and the paired `difference` from it.
    """

    rows: list[Row] = field(repr=False)
    settings: JsonDict = field(default_factory=dict)
    labelled: list[Row] = field(default_factory=list, repr=False)
    latents: JsonDict = field(default_factory=dict)
    set_metrics: dict[str, list[float]] = field(default_factory=dict, repr=False)
    tables: dict[str, list[Row]] = field(default_factory=dict, repr=False)
    baselines: JsonDict = field(default_factory=dict, repr=False)

    @property
    def n(self) -> int:
        """The number of completions."""
        return len(self.rows)

    @property
    def prompts(self) -> int:
        """The number of distinct prompts."""
        return len({row["prompt_id"] for row in self.rows})

    @property
    def unjudged(self) -> int:
        """The number of rows that lack the headline metric. They count neither for nor against the model."""
        chosen = self.settings.get("metric")
        return sum(row["metrics"].get(chosen, next(iter(row["metrics"].values()), None)) is None for row in self.rows)

    def with_headline(self, metric: str | None) -> "Evaluation":
        """This evaluation with `metric` first. An unknown name only warns, since the work is done by then."""
        if metric and metric not in self._measures:
            logger.warning(f"{unknown('metric', metric, self._measures)} The headline stays as it is.")
        return replace(self, settings=self.settings | {"metric": metric}) if metric in self._measures else self

    @cached_property
    def _measures(self) -> dict[str, Measure]:
        found = measures(self.rows, self.labelled, self.set_metrics)
        return dict(sorted(found.items(), key=lambda item: item[0] != self.settings.get("metric")))

    @cached_property
    def metrics(self) -> dict[str, JsonDict]:
        """`{name: {"value", "low", "high"}}`, the task's headline first. Corpus scores also have a `signature`."""
        metrics = {}
        for name, measure in self._measures.items():
            value, spread = measure.over(measure.parts)
            if isinstance(measure, SetMeasure):
                metrics[name] = percentile_interval(value, spread, len(measure.parts))
            elif measure.resampled:
                signature = self.settings.get("signatures", {}).get(name.partition("_")[0])
                metrics[name] = percentile_interval(value, spread, len(measure.parts)) | {"signature": signature}
            elif measure.paired:
                metrics[name] = paired_interval(value, spread, 1.0)
            else:
                metrics[name] = interval(value, spread, measure.top)
        return metrics

    def to_json(self) -> JsonDict:
        """The counts, metrics and settings, as `morph-trl eval --json` prints them."""
        counts = {"n": self.n, "prompts": self.prompts, "unjudged": self.unjudged}
        if "max_source_tokens" in self.settings:
            counts["sources_cut"] = len({row["prompt_id"] for row in self.rows if row["source_cut"]})
        if self.labelled:
            counts |= {"labelled": len(self.labelled), "labelled_prompts": len({r["prompt_id"] for r in self.labelled})}
        optional = {"latents": self.latents, "tables": self.tables, "simple_baselines": self.baselines}
        return counts | {"metrics": self.metrics, "settings": self.settings} | {k: v for k, v in optional.items() if v}

    def save(self, path: str | Path) -> None:
        """Write the metrics and every row as one JSON object."""
        rows = {"rows": self.rows} | ({"labelled_rows": self.labelled} if self.labelled else {})
        whole = {"set_metrics": self.set_metrics} if self.set_metrics else {}
        write_output(path, json_lines([{"version": VERSION, **self.to_json(), **rows, **whole}]))

    @classmethod
    def load(cls, path: str | Path) -> "Evaluation":
        """Read a file that `save` wrote."""
        try:
            saved = json.loads(Path(path).read_bytes())
            version, rows, settings = saved["version"], saved["rows"], saved["settings"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MorphError(f"{path} is not a saved evaluation ({error!r}). Evaluate again.") from error
        if version != VERSION:
            raise MorphError(f"{path} has format version {version}, not {VERSION}. Upgrade, or evaluate again.")
        optional = (saved.get(key, {}) for key in ("latents", "set_metrics", "tables", "simple_baselines"))
        return cls(rows, settings, saved.get("labelled_rows", []), *optional)


def compare(before: Evaluation, after: Evaluation) -> dict[str, JsonDict]:
    """The paired difference, `after` minus `before`, of each shared metric, on the prompts that both were judged on.

    Args:
        before: The baseline's evaluation.
        after: An evaluation on the same prompts.

    Returns:
        For each metric: `value`, `low`, `high`, `prompts`, `direction` ("higher", "lower" or "unclear") and `verdict`.
    """
    first, second = ({row["prompt_id"]: row["prompt"] for row in side.rows} for side in (before, after))
    if any(first[index] != second[index] for index in first.keys() & second.keys()):
        raise MorphError("The two evaluations have different prompts. Run both on the same data with the same seed.")
    _check_corpora(before, after)
    old, new = before._measures, after._measures
    differences = {}
    for name in (name for name in new if name in old):
        shared = sorted(old[name].parts.keys() & new[name].parts.keys())
        if not shared or old[name].resampled != new[name].resampled:
            continue
        if any(isinstance(side, SetMeasure) and len(side.parts) > len(shared) for side in (old[name], new[name])):
            continue
        (was, was_spread), (now, now_spread) = old[name].over(shared), new[name].over(shared)
        differing = sum(bool((old[name].parts[index] != new[name].parts[index]).any()) for index in shared)
        if new[name].resampled:
            entry = paired_percentile_interval(now - was, now_spread - was_spread, len(shared), differing)
        else:
            top = old[name].top if old[name].top == new[name].top else None
            entry = paired_interval(now - was, now_spread - was_spread, top)
        entry |= {"prompts": len(shared), "direction": _direction(entry)}
        differences[name] = entry | {"verdict": _verdict(entry) if differing else "the same on every prompt"}
    return differences


def _check_corpora(before: Evaluation, after: Evaluation) -> None:
    """Corpus scores compare only against the same references, with the same tokenization."""
    signatures = [side.settings.get("signatures", {}).get("bleu") for side in (before, after)]
    if not all(signatures):
        return
    if len({signature.partition("|version:")[0] for signature in signatures}) > 1:
        raise MorphError(f"The two BLEU scores are of different kinds: {' and '.join(signatures)}. Use one `target`.")
    first, second = ({row["prompt_id"]: row["reference"] for row in side.rows} for side in (before, after))
    if any(first[index] != second[index] for index in first.keys() & second.keys()):
        raise MorphError("The two evaluations have different references. Run both on the same data, in the same order.")


def conclusion(differences: dict[str, JsonDict], before: str, after: str) -> str:
    """The verdict on the headline metric of a comparison, naming the two models. A reward that differs is named too."""
    before, after = (f"the model {x}" if x.startswith(("after ", "at the start")) else x for x in (before, after))
    if not differences:
        return f"{before} and {after} have no judged prompt in common."
    name, entry = next(iter(differences.items()))
    evidence = f"{name} is {entry['verdict']}; paired on {entry['prompts']:,} prompts"
    reward = differences.get("reward", entry)
    if entry["direction"] == "unclear":
        but = "" if reward["direction"] == "unclear" else f" But the reward is {reward['verdict']}."
        return f"No clear difference between {after} and {before}: {evidence}.{but}"
    if name not in _LOWER_IS_BETTER and reward["direction"] not in (entry["direction"], "unclear"):
        return f"The measures disagree on {after} against {before}: the reward is {reward['verdict']}, but {evidence}."
    better = (entry["direction"] == "higher") != (name in _LOWER_IS_BETTER)
    subject = after[0].upper() + after[1:] if after.startswith(("the model ", "validation ")) else after
    return f"{subject} is {'better' if better else 'worse'} than {before}: {evidence}."


def ablation_rows(report: JsonDict) -> list[tuple[str, JsonDict]]:
    """A label and an entry for each ablation in an `Evaluation.latents`."""
    return resolve_name(FUNCTIONS["ablation_rows"])(report)


def lower_is_better(metric: str) -> bool:
    return metric in _LOWER_IS_BETTER


def share_risen(before: Evaluation, after: Evaluation, metric: str) -> JsonDict | None:
    """The share of the prompts on which a row's `metric` has risen, with its interval. No change counts half."""
    old, new = ({row["prompt_id"]: row["metrics"].get(metric) for row in side.rows} for side in (before, after))
    signs = [np.sign(new[i] - old[i]) for i in old.keys() & new.keys() if old[i] is not None and new[i] is not None]
    return interval(float(np.mean(signs) + 1) / 2, (np.array(signs) + 1) / 2, 1.0) if signs else None


def table_title(name: str) -> str:
    return _TABLE_TITLES.get(name, name)


def table_cell(value: Json) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _direction(entry: JsonDict) -> str:
    if entry["low"] is None or entry["low"] <= 0 <= entry["high"]:
        return "unclear"
    return "higher" if entry["low"] > 0 else "lower"


def _verdict(entry: JsonDict) -> str:
    value = entry["value"]
    change = f"{'higher' if value > 0 else 'lower'} by {abs(value):.3f}" if value else "the same on average"
    if entry["low"] is None:
        return f"{change}, but one prompt cannot tell that from noise"
    noise = "which could be noise" if entry["direction"] == "unclear" else "which is more than noise"
    return f"{change} (95% interval {entry['low']:+.3f} to {entry['high']:+.3f}), {noise}"
