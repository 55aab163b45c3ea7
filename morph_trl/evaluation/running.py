"""Generate on a task's held-out prompts and grade the completions."""

from dataclasses import asdict
from typing import Any

from morph_trl.evaluation.completions import Decoding, complete, first_rows, with_template
from morph_trl.evaluation.grading import grade, source_columns, summarise
from morph_trl.evaluation.measures import Row
from morph_trl.evaluation.results import Evaluation


def evaluate(
    model: Any,
    tokenizer: Any,
    task: Any,
    rows: Any = None,
    *,
    limit: int | None = None,
    samples: int = 1,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 64,
    seed: int = 0,
) -> Evaluation:
    """Evaluate on `rows`, by default the task's test split. One sample is greedy; several use temperature 1."""
    decoding = Decoding.of(task, samples, temperature, max_new_tokens, batch_size, seed)
    chosen = first_rows(task.rows("test") if rows is None else rows, limit)
    graded = generate_and_grade(model, with_template(tokenizer, task.template), task, chosen, decoding, "Evaluating")
    return summarise(graded, {"task": task.name, **asdict(decoding)})


def generate_and_grade(
    model: Any, tokenizer: Any, task: Any, rows: list[Row], decoding: Decoding, progress: str | None = None
) -> list[Row]:
    """A graded row for each sample of each of `rows`. A row's own `completion` is kept as `gold`."""
    completions, finished = complete(model, tokenizer, rows, decoding, progress)
    ids = [index for index in range(len(rows)) for _ in range(decoding.samples)]
    graded = grade(task, [rows[index] for index in ids], completions, finished, votes=decoding.samples > 1)
    sources = [source_columns(row) for row in rows]
    return [{**sources[index], "prompt_id": index, **row} for index, row in zip(ids, graded, strict=True)]
