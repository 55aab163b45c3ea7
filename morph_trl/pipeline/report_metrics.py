"""The report's sections on evaluations and reward hacking. A run with no evaluation and no reward has none."""

import json
from textwrap import fill

from morph_trl.evaluation.baselines import baseline_lines
from morph_trl.evaluation.results import Evaluation, ablation_rows, compare, conclusion, table_cell, table_title
from morph_trl.pipeline.hacking import Named, flags_in_evaluations, flags_in_history, measured_symptoms, with_baselines
from morph_trl.pipeline.plots import BLUE, History, new_axes, svg_uri
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import JsonDict

_LABEL_WIDTH = 16  # characters that fit under a point of the chart
SAMPLES = 6


def metric_sections(
    evaluations: list[Named], histories: list[tuple[str, History]], against: dict[str, str]
) -> JsonDict:
    """The template's variables for these sections. `against` names a stage's baseline, if not the previous stage."""
    groups = _by_prompts(evaluations)
    flags = [flag for group in groups for flag in flags_in_evaluations(group, against)]
    return {
        "flags": flags + [flag for name, history in histories for flag in flags_in_history(name, history)],
        "measured": measured_symptoms(groups, [history for _, history in histories]),
        "results": [_results(group, against) for group in groups],
        "ablated": [(name, e.latents, ablation_rows(e.latents)) for group in groups for name, e in group if e.latents],
        "with_interval": with_interval,
    }


def _by_prompts(evaluated: list[Named]) -> list[list[Named]]:
    """Only evaluations on the same prompts can be paired; each such set gets a table of its own."""
    groups: dict[str, list[Named]] = {}
    for name, evaluation in evaluated:
        prompts = json.dumps({row["prompt_id"]: row["prompt"] for row in evaluation.rows}, sort_keys=True)
        groups.setdefault(prompts, []).append((name, evaluation))
    return list(groups.values())


def _results(group: list[Named], against: dict[str, str]) -> JsonDict:
    (first_name, first), (last_name, last) = group[0], group[-1]
    steps: list[JsonDict] = [{}, *(compare(old, new) for (_, old), (_, new) in with_baselines(group, against))]
    overall = compare(first, last) if len(group) > 1 else None
    ends = [group[0], group[-1]] if len(group) > 1 else group
    return {
        "metrics": list(dict.fromkeys(name for _, evaluation in group for name in evaluation.metrics)),
        "stages": [(name, evaluation, step) for (name, evaluation), step in zip(group, steps, strict=True)],
        "overall": overall,
        "against": {name: against[name] for name, _ in group if against.get(name) in dict(group)},
        "conclusion": None if overall is None else conclusion(overall, first_name, last_name),
        "chart": _headline_chart(group),
        "baselines": baseline_lines(last.baselines),
        "tables": {
            table_title(name): [list(rows[0]), *([*map(table_cell, row.values())] for row in rows)]
            for name, rows in last.tables.items()
            if rows
        },
        "sampled": [name for name, _ in ends],
        "samples": list(zip(*(_samples(evaluation) for _, evaluation in ends), strict=True)),
    }


def _samples(evaluation: Evaluation) -> list[JsonDict]:
    """The first completion of each of the first prompts: chosen by position, so that none is cherry-picked."""
    firsts = {row["prompt_id"]: row for row in reversed(evaluation.rows)}
    return [firsts[index] for index in sorted(firsts)[:SAMPLES]]


def _headline_chart(group: list[Named]) -> str | None:
    headline = next(iter(group[-1][1].metrics), "")
    points = [(name, evaluation.metrics[headline]) for name, evaluation in group if headline in evaluation.metrics]
    if len(points) < 2:
        return None
    axes = new_axes(f"{headline}, with 95% intervals", width=max(4.5, 1.1 * len(points)))
    for place, (_, entry) in enumerate(points):
        if entry["low"] is not None:
            axes.vlines(place, entry["low"], entry["high"], color=BLUE)
    axes.plot([entry["value"] for _, entry in points], "o:", color=BLUE)
    axes.set_xticks(range(len(points)), [fill(name, _LABEL_WIDTH) for name, _ in points], parse_math=False)
    axes.margins(x=0.15)
    return svg_uri(axes)
