"""What a task's answers score with no model at all, beside a model's evaluation."""

from dataclasses import replace
from functools import partial

from morph_trl.evaluation.grading import grade, grader_columns, source_columns, summarise
from morph_trl.evaluation.ranks import shard_and_gather
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.tasks.base import Task
from morph_trl.utils.logging import with_interval, without_warnings
from morph_trl.utils.types import JsonDict, Row

_MODELS_OWN = ("confidence", "log_odds", "tool_turns", "document_parts")  # columns that came with a model's sample
_TITLES = {"constant": "one constant answer", "tfidf": "TF-IDF with a linear SVM", "copy": "copying the source"}


def with_baselines(task: Task, evaluation: Evaluation) -> Evaluation:
    """`evaluation` with the headline metric of each of the task's baselines, and the model's paired gain over it."""
    firsts = {row["prompt_id"]: row for row in reversed(evaluation.rows) if row["finished"] is not None}
    ids, headline = sorted(firsts), next(iter(evaluation.metrics), "")
    rows = [{key: cell for key, cell in grader_columns(firsts[i]).items() if key not in _MODELS_OWN} for i in ids]
    found = {}
    for name, completions in (task.baseline_answers(rows) if rows else {}).items():
        with without_warnings():  # they would repeat those of the model's own rows
            graded = zip(
                ids, rows, shard_and_gather(partial(_grade, task), [*zip(rows, completions, strict=True)]), strict=True
            )
            own = summarise(task, [source_columns(row) | {"prompt_id": i} | more for i, row, more in graded], {})
        if difference := compare(own, evaluation).get(headline):
            answer = {"answer": completions[0]} if len(set(completions)) == 1 else {}
            found[name] = answer | {"metrics": own.metrics, "metric": headline, "difference": difference}
    return replace(evaluation, baselines=found)


def _grade(task: Task, answered: list[tuple[Row, str]]) -> list[Row]:
    return grade(task, [row for row, _ in answered], [text for _, text in answered], [True] * len(answered))


def baseline_lines(baselines: JsonDict) -> list[str]:
    """A sentence for each entry of an `Evaluation.baselines`."""
    lines = []
    for name, entry in baselines.items():
        title = f"always answering {entry['answer']!r:.60}" if "answer" in entry else _TITLES.get(name, name)
        score = f"{entry['metric']} {with_interval(entry['metrics'][entry['metric']])}"
        exact = entry["metrics"].get("exact_match") if entry["metric"] != "exact_match" else None
        score += f" and exact_match {exact['value']:.3f}" if exact else ""
        lines.append(f"With no model, {title} gets {score}. The model is {entry['difference']['verdict']}.")
    return lines
