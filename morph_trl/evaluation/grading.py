"""Grade completions with a task. Nothing here needs a model, or imports torch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from morph_trl.evaluation.intervals import bootstrap_rows
from morph_trl.evaluation.measures import COUNTS, VERIFIER
from morph_trl.evaluation.results import Evaluation
from morph_trl.evaluation.translation import add_counts
from morph_trl.rewards.completions import strip_reasoning
from morph_trl.tasks.base import Task
from morph_trl.tasks.translation import Translation
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Row

T = TypeVar("T")
_GRADED = ("completion", "score", "solved", "vote", "metrics", "prompt_id", COUNTS, VERIFIER)


def grade(
    task: Task, columns: list[Row], completions: list[str], finished: Sequence[bool | None] | None, votes: bool = False
) -> list[Row]:
    """One graded row for each completion. `columns` holds what the task's grader reads, a dict for each.

    The grader gets each completion without its reasoning, unless the task sets `grades_reasoning`.
    """
    texts = _graded_texts(task, completions)
    kwargs = _by_column(columns)
    if finished is not None:
        kwargs["finished"] = list(finished)

    def checked(what: str, values: Sequence[T]) -> list[T]:
        if len(values) != len(completions):
            raise MorphError(
                f"Task {task.name!r} gave {len(values)} values of {what} for {len(completions)} completions. "
                "It must give one each, and None where it cannot judge."
            )
        return list(values)

    scores = [_finite_or_none(score) for score in checked("reward", task.reward(texts, **kwargs))]
    metrics = {name: checked(name, values) for name, values in task.metrics(texts, **kwargs).items()}
    if getattr(task.correct, "__func__", None) is Task.correct:  # which would run the grader once more
        solved = [None if value is None else value >= 1 for value in next(iter(metrics.values()))]
    else:
        solved = checked("correct", task.correct(texts, **kwargs))
    if finished is not None:
        metrics.setdefault("finished", list(finished))
    metrics.setdefault("reward", scores)
    answers = task.vote(texts) if votes else None
    return [
        {
            "completion": completion,
            "score": scores[index],
            "finished": None if finished is None else finished[index],
            "solved": None if solved[index] is None else bool(solved[index]),
            **({} if answers is None else {"vote": answers[index]}),
            "metrics": {name: _finite_or_none(values[index]) for name, values in metrics.items()},
        }
        for index, completion in enumerate(completions)
    ]


def _graded_texts(task: Task, completions: list[str]) -> list[str]:
    return completions if getattr(task, "grades_reasoning", False) else list(map(strip_reasoning, completions))


def _by_column(rows: list[Row]) -> JsonDict:
    names = dict.fromkeys(name for row in rows for name in row if name != "completion")
    columns = {name: [row.get(name) for row in rows] for name in names}
    return columns | ({"prompts": columns["prompt"]} if "prompt" in columns else {})  # TRL's name for it


def grader_columns(graded: Row) -> Row:
    """The reverse of `source_columns`: what a graded row holds of its dataset row."""
    own = {f"source_{name}": name for name in _GRADED} | (
        {} if "source_completion" in graded else {"gold": "completion"}
    )
    return {own.get(name, name): value for name, value in graded.items() if name not in (*_GRADED, "finished")}


def source_columns(row: Row) -> Row:
    """A dataset row, with any column renamed that would collide with one of a graded row."""
    kept = {}
    for name, value in row.items():
        if name in _GRADED:
            name = "gold" if name == "completion" and "gold" not in row else f"source_{name}"
            while name in row:
                name = f"source_{name}"
        kept[name] = value
    return kept


def summarise(task: Task, rows: list[Row], settings: JsonDict, columns: list[Row] | None = None) -> Evaluation:
    """Build the `Evaluation` of graded rows, and warn of those that have no answer or no grade.

    `columns` are as in `grade`, if the rows do not hold them.
    """
    settings = {"task": task.name, **({"metric": task.headline_metric} if task.headline_metric else {}), **settings}
    if isinstance(task, Translation):
        settings |= {"target_language": task.target, "signatures": add_counts(rows, task.target)}
    warn_of_missing_answers(rows)
    texts = _graded_texts(task, [row["completion"] for row in rows])
    kwargs = _by_column(columns or list(map(grader_columns, rows))) | {"finished": [row["finished"] for row in rows]}
    whole = bootstrap_rows(partial(_set_metrics, task, texts, kwargs), [row["prompt_id"] for row in rows])
    evaluation = Evaluation(rows, settings, set_metrics=whole, tables=task.result_tables(texts, **kwargs))
    if evaluation.unjudged:
        logger.warning(
            f"{evaluation.unjudged:,} of {evaluation.n:,} rows could not be judged and are left out of the metrics. "
            "Check their gold answers."
        )
    return evaluation


def _set_metrics(task: Task, texts: list[str], columns: JsonDict, rows: list[int]) -> dict[str, float]:
    def taken(values: list[T]) -> list[T]:
        return list(map(values.__getitem__, rows))

    return task.whole_set_metrics(taken(texts), **{name: taken(values) for name, values in columns.items()})


def warn_of_missing_answers(rows: list[Row]) -> None:
    """Explain scores that are low because the model was still reasoning when its completion ended."""
    if count := sum(bool(row["completion"].strip()) and not strip_reasoning(row["completion"]) for row in rows):
        logger.warning(
            f"{count:,} of {len(rows):,} completions hold reasoning and no answer, and are graded as empty. Raise "
            "max_new_tokens, or turn reasoning off in the rows' `chat_template_kwargs`."
        )


def _finite_or_none(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)
