"""The `export` command and stage: merge or convert to GGUF, and measure the change in loss."""

from pathlib import Path

from datasets import Dataset

from morph_trl.data.holdout import Holdout
from morph_trl.data.read import read_dataset
from morph_trl.data.tool_template import add_tool_support
from morph_trl.export.gguf import Converter
from morph_trl.export.loss import LossCheck
from morph_trl.export.merge import PROBE, Saved, check_folder, load_merged, write_model
from morph_trl.models.hooks import tool_names
from morph_trl.models.saved import saved_record
from morph_trl.stage.recipes import columns_in, read_mapping
from morph_trl.tasks.registry import TASKS, get_task, task_of_run
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs

LIMIT = 64


def export(
    source: str,
    output: Path,
    *,
    converter: Converter | None = None,
    drop_components: bool = False,
    data: str | None = None,
    reading: Kwargs | None = None,
    limit: int | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> JsonDict:
    """Write `source` as a Transformers folder, or through `converter` as GGUF, and return facts about the result.

    The loss before and after is measured on `data`, which `read_dataset` reads with the options `reading`. Where
    components are dropped, it is measured in any case.
    """
    (converter.check_output if converter else check_folder)(output)
    saved = Saved.at(source, dtype, trust_remote_code)
    saved.check_mergeable(drop_components)
    if drop_components and not saved.components:
        logger.warning(f"{source} has no components, so none are dropped.")
    if data and saved.base is None:
        raise MorphError(f"`--data` measures what merging changes, and {source} is no adapter. Leave it out.")
    if limit is not None and not (data or saved.components):
        raise MorphError("`--limit` counts the rows that the loss is measured on. Give them with `--data`.")
    if limit is not None and limit < 1:
        raise MorphError(f"`--limit` must be at least 1, not {limit}.")
    check = None
    if data or saved.components:
        rows, name = (read_dataset(data, **reading or {}), data) if data else _default_rows(source)
        check = LossCheck.of(saved, rows, name, limit or LIMIT)
    model, facts = load_merged(saved, check.measure if check else None)
    if check:
        check.measure(model)
        facts |= check.facts()
    if tool_names(saved.tokenizer) and saved.tokenizer.chat_template and add_tool_support(saved.tokenizer):
        logger.info("The chat template knew no tools. The exported one writes them as text, as training did.")
    if converter:
        facts = converter.write(model, saved, output, facts)
    else:
        facts = write_model(model, saved, output, "export", facts)
    return facts | ({"dropped_components": list(saved.components)} if saved.components else {})


def _default_rows(source: str) -> tuple[Dataset, str]:
    """The rows to measure the loss on, and their description. Only a local run record may name files to read."""
    try:
        if Path(source).is_dir() and (found := _rows_of_the_run(saved_record(source))):
            return found
    except MorphError as error:
        logger.warning(f"The run's data cannot be read again: {str(error).splitlines()[0]}")
    logger.warning("The loss is measured on a short built-in text, which says little. Give your rows with `--data`.")
    return Dataset.from_dict({"text": PROBE.split("\n", 2)}), "a built-in text"


def _rows_of_the_run(record: JsonDict) -> tuple[Dataset, str] | None:
    """Its held-out rows if it had some, else its training rows. A task of the user's own is code, and is not run."""
    settings = record.get("settings") or {}
    task, name = settings.get("task"), settings.get("dataset_name")
    if recorded := task_of_run(record):
        return recorded.rows("test") or recorded.rows("train"), f"the test split of the task {task}"
    if task in TASKS:
        options = read_mapping("task_options", settings.get("task_options"))
        own = {"data": name} if name and record["method"] != "dpo" else {}
        return get_task(task, **options | own).rows("test"), f"the test split of the task {task}"
    if task or not name or settings.get("dataset_streaming"):
        return None
    rows: Dataset = read_dataset(
        name,
        config=settings.get("dataset_config"),
        split=settings.get("dataset_train_split", "train"),
        columns=columns_in(settings),
        encoding=settings.get("encoding"),
        skip_broken=bool(settings.get("skip_broken")),
    )
    if holdout := record.get("holdout"):
        return rows.select(Holdout(**holdout).holds(rows).nonzero()[0]), f"{name} that were held out"
    return rows, f"{name}, which it was trained on"
