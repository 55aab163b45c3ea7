"""Look up a task by name: a built-in one, or a user's own as `module:name`."""

import inspect
from typing import TYPE_CHECKING, Any, cast

from morph_trl import feature
from morph_trl.data.job import Job
from morph_trl.tasks.base import Task
from morph_trl.utils.digests import digest_files
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.imports import import_object
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import task_sources
from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    from morph_trl.tasks.table import TableTask

TASKS = feature.TASKS | {
    "arithmetic": "morph_trl.tasks.arithmetic:Arithmetic",
    "classification": "morph_trl.tasks.classification:Classification",
    "constraints": "morph_trl.tasks.constraints:Constraints",
    "extraction": "morph_trl.tasks.extraction:Extraction",
    "gsm8k": "morph_trl.tasks.gsm8k:GSM8K",
    "math": "morph_trl.tasks.math:Math",
    "stories": "morph_trl.tasks.stories:Stories",
    "translation": "morph_trl.tasks.translation:Translation",
}


def task_of_job(job: Job, **options: Any) -> "TableTask":
    """The classification or extraction task that a model remembers. `options` add to its own."""
    return cast("TableTask", get_task(str(job.task), **job.options | {"trained_columns": job.columns} | options))


def task_of_run(record: JsonDict, **changes: Any) -> Task | None:
    """The built-in task that a run trained on, with its data. A task of the user's own is code, and is not run."""
    settings = record.get("settings") or {}
    if settings.get("task") not in TASKS or not isinstance(options := record.get("task_options"), dict):
        return None
    if digest_files(task_sources(options)) != record.get("task_data"):
        logger.info("The data that the model was trained on has changed, or is gone.")
        return None
    return get_task(settings["task"], **options | changes)


def get_task(name: str, /, **options: Any) -> Task:
    """Create a task. Its data is read on first use.

    Args:
        name: A built-in task such as "gsm8k", or `module:name` of a `Task` subclass.
        **options: The task's options, passed to its constructor.

    Raises:
        MorphError: If the task or an option is unknown, or an option's value is invalid.
    """
    if ":" not in str(name) and name not in TASKS:
        raise MorphError(f"{unknown('task', name, TASKS)} Name one of your own as module:name.")
    cls = import_object(TASKS.get(name, name), "task")
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise MorphError(f"The task {name!r} must be a subclass of morph_trl.tasks.Task; it is {cls!r:.60}.")
    if inspect.isabstract(cls):
        raise MorphError(f"The task {name!r} must define {' and '.join(sorted(cls.__abstractmethods__))}.")

    signature = inspect.signature(cls)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        # The CLI passes these to every task, so drop those that are at their defaults and that it does not take.
        for option, default in {"data": None, "test_data": None, "seed": 0}.items():
            if option not in signature.parameters and options.get(option, default) == default:
                options.pop(option, None)
        for option in options:
            if option not in signature.parameters:
                raise unknown(f"{name} option", option, signature.parameters)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise MorphError(f"The task {name!r} is {error}. Give it as a task option.") from error

    task = cls(**options)
    if task.name == Task.name:
        task.name = name.rpartition(":")[2]
    return task
