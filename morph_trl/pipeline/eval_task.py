"""Which task grades an evaluation of saved models: the one that is named, or the one that the model remembers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from morph_trl.data.job import NO_JOB, TABLE_TASKS, Job, job_of
from morph_trl.models.saved import saved_record
from morph_trl.tasks import Task, get_task
from morph_trl.tasks.registry import task_of_job, task_of_run
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Row, Tokenizer

if TYPE_CHECKING:
    from morph_trl.pipeline.evaluate import EvalRequest


def choose_task(request: EvalRequest, trained: Tokenizer) -> Task | None:
    """None if the rows' own answers or `reward_funcs` grade. `trained` is the last model's tokenizer."""
    job = NO_JOB if request.ignore_job or request.reward_funcs else job_of(trained)
    record, name = saved_record(request.models[-1]), request.task or job.task
    reading = {key: value for key, value in request.reading.items() if value}
    flags = {"split": request.split, "template": request.template, "reward_funcs": request.reward_funcs}
    if name in TABLE_TASKS:
        _refuse(flags | {"held_out": request.held_out}, f"with the {name} task")
        _refuse({"max_new_tokens": name == "classification" and request.max_new_tokens}, "on a classifier")
        return _table_task(name, request.task_options | reading, trained, record, remembered=job.task == name)
    flags |= {"dataset_config" if key == "config" else key: value for key, value in reading.items()}
    if name:
        return get_task(name, **request.task_options)
    options = {key: value for key, value in request.task_options.items() if key != "test_data" or not request.data}
    if request.data:
        _refuse({"task_options": options, "verifier": request.verifier}, "without --task")
        return None
    if request.ignore_job or (task := task_of_run(record)) is None:
        raise MorphError("Say what to evaluate on: --task NAME, --data FILE, or both.")
    _refuse(flags | {"task_options": options}, "without --data")
    logger.info(f"Evaluating on the test rows of {task.name}, the task that the model was trained on.")
    return task


def _refuse(flags: JsonDict, when: str) -> None:
    if flag := next(filter(flags.get, flags), None):
        raise MorphError(f"--{flag} has no effect {when}. Leave it out.")


def _table_task(name: str, options: JsonDict, trained: Tokenizer, record: JsonDict, remembered: bool) -> Task:
    if not remembered:
        return get_task(name, **options)
    if not options.keys().isdisjoint({"data", "test_data"}):
        return with_training(task_of_job(job_of(trained), **options), job_of(trained), record)
    _refuse({"task_options": options}, "without --data")  # they could move the split
    if (training := _training_task(job_of(trained), record)) is None:
        raise MorphError("Say what to evaluate on, with --data FILE.")
    logger.info("Evaluating on the rows that were held out of training. --data names others.")
    return training


def _training_task(job: Job, record: JsonDict) -> TableTask | None:
    if not job.task or record.get("settings", {}).get("task") != job.task:
        return None
    task = task_of_run(record, **job.options, trained_columns=job.columns)
    if not (isinstance(task, TableTask) and task.data):
        return None
    if most := record["settings"].get("max_rows"):
        task.drawn = most, record["resolved_settings"]["seed"]
    return task


def with_training(task: Task, job: Job, record: JsonDict) -> Task:
    """Tell a classification or extraction task which rows the model of `job` and `record` was trained on."""
    if isinstance(task, TableTask) and task.name == job.task:
        task.training = _training_task(job, record)
    return task


def warn_of_seen_rows(task: Task, rows: list[Row]) -> None:
    """A score on rows that the model was trained on says little about new ones."""
    if isinstance(task, TableTask) and task.training and (seen := task.count_seen(rows)):
        tell = logger.warning if seen > len(rows) / 20 else logger.info
        tell(
            f"{seen:,} of the {len(rows):,} test texts are in the training data too. They are evaluated like the rest."
        )
