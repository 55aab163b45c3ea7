"""Grade a file of existing completions, for `morph-trl score`."""

import json
from pathlib import Path

from morph_trl.data.formats.files import read_records
from morph_trl.data.patterns import cell_text
from morph_trl.evaluation.grading import grade, source_columns, summarise
from morph_trl.evaluation.results import Evaluation
from morph_trl.rewards.completions import text_of
from morph_trl.tasks.base import Task
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")


def score_file(path: str | Path, task: Task, column: str = "completion", encoding: str | None = None) -> Evaluation:
    """Grade `column` of every record. Records with the same prompt and gold answer are samples of that prompt."""
    column = "_".join(column.lower().split())  # the reader normalizes column names in this way
    sources, columns, completions = [], [], []
    ids: dict[object, int] = {}
    for file, line, record in read_records(path, encoding, names=[column]):
        try:
            completions.append(_completion(record, column))
            columns.append(task.from_record({name: value for name, value in record.items() if name != column}))
        except MorphError as error:
            raise MorphError(f"{file}, line {line}: {error}") from error
        prompt = next((record[name] for name in PROMPT_COLUMNS if record.get(name)), None)
        gold = [columns[-1].get(name) for name in ("answer", "words", "reference")]
        key = json.dumps([prompt, record.get("input"), gold], default=str) if prompt else (file, line)
        own = {name: value for name, value in record.items() if not name == column == "completion"}
        sources.append({**source_columns(own), "prompt": prompt, "prompt_id": ids.setdefault(key, len(ids))})
    if not sources:
        raise MorphError(f"{path} has no rows to score.")
    if empty := sum(not completion.strip() for completion in completions):
        logger.warning(f"{empty:,} of {len(sources):,} completions are empty. They are graded like any other.")

    finished = [flag if isinstance(flag := row.get("finished"), bool) else None for row in columns]
    known = finished if any(flag is not None for flag in finished) else None
    graded = grade(task, columns, completions, known, votes=len(ids) < len(sources))
    # A `finished` that this task does not read stays as the file has it.
    rows = [
        source | row | ({} if known else {"finished": source.get("finished")})
        for source, row in zip(sources, graded, strict=True)
    ]
    evaluation = summarise(task, rows, {"column": column}, columns)
    if evaluation.unjudged == evaluation.n:
        raise MorphError(f"The {task.name} task could judge no row of {path}. Check its gold answers, and --task.")
    if len(ids) < len(rows) and "pass@1" not in evaluation.metrics:
        logger.info("No pass@k or majority vote: they need at least two judged samples of every prompt.")
    return evaluation


def _completion(record: Row, column: str) -> str:
    if column not in record:
        raise MorphError(f"There is no column {column!r}, only {', '.join(map(repr, record))}. Name one with --column.")
    value = record[column]
    return (
        str(value)
        if isinstance(value, int | float)
        else cell_text(value)
        if isinstance(value, dict)
        else text_of(value)
    )
