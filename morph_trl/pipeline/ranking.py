"""Several runs on the same prompts, ranked: which settings differ, what each cost, and which are within noise."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from matplotlib.figure import Figure

from morph_trl.checkpointing.identity import changed_settings
from morph_trl.evaluation.results import Evaluation, compare, lower_is_better, table_cell
from morph_trl.pipeline.pages import write_page
from morph_trl.pipeline.plots import BLUE, ORANGE, new_axes, svg_uri
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import Json, JsonDict

_COST = ("steps", "seconds", "tokens", "peak_memory_gb")


@dataclass
class Entry:
    """One run. `facts` are the `results` of its record."""

    name: str
    evaluation: Evaluation
    settings: JsonDict = field(default_factory=dict)
    facts: JsonDict = field(default_factory=dict)


def headline(evaluations: list[Evaluation], metric: str | None) -> str:
    """`metric`, or else the first that all of them have."""
    shared = [name for name in evaluations[0].metrics if all(name in other.metrics for other in evaluations)]
    if metric and metric not in shared:
        raise unknown("metric", metric, shared)
    if not shared:
        raise MorphError("The runs have no metric in common. Evaluate them alike, with --data or --task.")
    return metric or shared[0]


def score(evaluation: Evaluation, metric: str) -> float:
    """Higher is better."""
    return evaluation.metrics[metric]["value"] * (-1 if lower_is_better(metric) else 1)


def rank(entries: list[Entry], metric: str | None) -> JsonDict:
    """The best first, each with its paired difference from the best. A tie goes to the earlier one."""
    name = headline([entry.evaluation for entry in entries], metric)
    best, *_ = ordered = sorted(entries, key=lambda entry: -score(entry.evaluation, name))
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    # An option that only one method has is no difference between two runs of the other.
    differing = [
        key
        for key in keys
        if any(
            changed_settings({key: a.settings[key]}, b.settings) for a in entries for b in entries if key in a.settings
        )
    ]
    runs = []
    for entry in ordered:
        difference = None if entry is best else compare(best.evaluation, entry.evaluation)[name]
        runs.append(
            {
                "run": entry.name,
                "metrics": entry.evaluation.metrics,
                "difference": difference,
                "within_noise": difference is None or difference["direction"] == "unclear",
                "settings": {key: entry.settings.get(key) for key in differing},
                "cost": _cost(entry.facts),
            }
        )
    return {"metric": name, "prompts": best.evaluation.prompts, "best": best.name, "runs": runs}


def _cost(facts: JsonDict) -> JsonDict:
    """A resumed run has counted its time and tokens only since then."""
    unknown_keys = ("seconds", "tokens") if "resumed_at_step" in facts else ()
    return {key: None if key in unknown_keys else facts.get(key) for key in _COST}


def ranking_table(result: JsonDict) -> list[list[str]]:
    """The headings, and then a row for each run."""
    first, name = result["runs"][0], result["metric"]
    rows = [["run", name, "against the best", "within noise", *first["settings"], *first["cost"]]]
    for run in result["runs"]:
        gap = with_interval(run["difference"], "+") if run["difference"] else "best"
        figures = [with_interval(run["metrics"][name]), gap, "yes" if run["within_noise"] else "no"]
        rows.append([run["run"], *figures, *map(_cell, [*run["settings"].values(), *run["cost"].values()])])
    return rows


def _cell(value: Json) -> str:
    return f"{value:.4g}" if isinstance(value, float) and abs(value) < 1000 else table_cell(value)[:80]


def verdict(result: JsonDict) -> str:
    close = [run for run in result["runs"] if run["within_noise"]]
    lead = f"{result['best']} has the best {result['metric']} on {result['prompts']:,} prompts"
    if len(close) == 1:
        return f"{lead}{', by more than noise' * (len(result['runs']) > 1)}."
    timed = [run for run in close if run["cost"]["seconds"] is not None]
    quickest = min(timed, key=lambda run: run["cost"]["seconds"])["run"] if len(timed) == len(close) else None
    others = f"{len(close) - 1} other{' is' if len(close) == 2 else 's are'}"
    return f"{lead}, but {others} within noise of it." + (
        f" Of them all, {quickest} trained fastest." if quickest else ""
    )


def write_ranking(path: Path, title: str, result: JsonDict, notes: list[str]) -> None:
    """One HTML page that needs no other file."""
    runs, name = result["runs"][::-1], result["metric"]
    axes = new_axes(f"{name}, with 95% intervals", width=7)
    figure = cast(Figure, axes.figure)
    figure.set_figheight(height := 0.9 + 0.3 * len(runs))
    axes.set_position((0.4, 0.35 / height, 0.57, 1 - 0.7 / height))
    for place, run in enumerate(runs):
        entry, colour = run["metrics"][name], BLUE if run["within_noise"] else ORANGE
        if entry["low"] is not None:
            axes.hlines(place, entry["low"], entry["high"], color=colour)
        axes.plot(entry["value"], place, "o", color=colour)
    axes.set_yticks(range(len(runs)), [run["run"][-40:] for run in runs], parse_math=False)
    axes.set_ylim(-0.6, len(runs) - 0.4)
    names = dict.fromkeys(metric for run in runs for metric in run["metrics"])
    cells = ([with_interval(run["metrics"][x]) if x in run["metrics"] else "" for x in names] for run in result["runs"])
    metrics = [["run", *names], *([run["run"], *own] for run, own in zip(result["runs"], cells, strict=True))]
    tables: JsonDict = {"ranking": ranking_table(result), "metrics": metrics}
    write_page(path, "ranking.html", title=title, verdict=verdict(result), chart=svg_uri(axes), notes=notes, **tables)
