"""Reading, splitting, checking and summarizing a training stage's data, before any weights load."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from accelerate import PartialState
from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments

from morph_trl.data.attachment_checks import with_files_checked, with_rows_checked
from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.chat import edit_template, set_default_system, split_default_system
from morph_trl.data.holdout import Holdout, sample_indices
from morph_trl.data.prepare import prepare
from morph_trl.data.read import checked_dataset, read_source, read_stream
from morph_trl.data.settings import Settings, default_method
from morph_trl.data.summary import Locate, Summary
from morph_trl.data.templates import add_tokens, apply_template, first_rows, is_named, template_name, wraps_prompts
from morph_trl.data.unpaired import unpaired
from morph_trl.data.unused import find_unused, reward_columns
from morph_trl.feature import Components, Rows, RunSetup
from morph_trl.models.loading import load_tokenizer
from morph_trl.models.saved import base_of, saved_components, saved_template
from morph_trl.pipeline.job import inherit_job, set_up_job
from morph_trl.pipeline.rewards import configure_rewards, load_rewards
from morph_trl.pipeline.validation import check_options
from morph_trl.stage.hooks import Inputs, feature_names, stage_features
from morph_trl.stage.options import Stage
from morph_trl.trainers.config import check_prompt_count, data_settings
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import is_local
from morph_trl.utils.types import Kwargs

if TYPE_CHECKING:
    from morph_trl.tasks import Task

TEXT_COLUMNS = ("text", "messages", "prompt", "completion", "chosen")


def gather_inputs(
    stage: Stage,
    tokenizer: PreTrainedTokenizerBase,
    inherited: Components,
    mined: str | None = None,
    config: PreTrainedConfig | None = None,
) -> Inputs:
    """Read the rows, build the `RunSetup`, and account for every row. Sets the chat template on `tokenizer`.

    Args:
        inherited: The starting adapter's components.
        mined: A file that replaces the stage's data.
        config: The starting model's config.
    """
    check_options(stage)
    _choose_template(stage, tokenizer)
    inherit_job(stage, tokenizer)
    with PartialState().local_main_process_first():  # the other ranks then find the caches filled
        rows, locate, notes = read_training_rows(stage, mined)
        if locate is None and shows_attachments(stage):
            rows = with_rows_checked(rows, stage.data.skip_broken)
        components = dict(inherited or stage.components)
        inputs = Inputs(rows, tokenizer, components=components, inherited=inherited, notes=notes)
        indices = _hold_out_and_sample(stage, inputs)
        from_files = locate is not None or stage.data.dataset_streaming
        as_read = inputs.train if from_files else None  # before features drop any column
        set_up_job(stage, inputs, config or PreTrainedConfig(), bool(mined))
        inputs.features = stage_features(stage, inputs)
        for feature in inputs.features:
            feature.transform(inputs)
        inputs.notes += _apply_system_prompt(stage, inputs.train, tokenizer)
        settings = inputs.settings = _set_up_run(stage, inputs, config or PreTrainedConfig())
        if stage.method.paired and isinstance(inputs.train, Dataset):
            from morph_trl.pipeline.pair_sample import sample_pairs

            sample = sample_pairs(stage, inputs.train, inputs.held_out, tokenizer, settings, inputs.notes)
            if len(sample) < len(inputs.train):
                inputs.train, indices = inputs.train.select(sample), sample if indices is None else indices[sample]
        where = (lambda index: locate(int(indices[index]))) if locate and indices is not None else locate
        method = stage.method
        _, summary = prepare(inputs.train, tokenizer, method, settings, locate=where, eval_dataset=inputs.held_out)
        if inputs.held_out is not None:
            prepare(inputs.held_out, tokenizer, method, settings)
    if (eos := getattr(stage.args, "eos_token", None)) is not None and eos not in tokenizer.get_vocab():
        special = " ".join(tokenizer.all_special_tokens[:20])
        raise MorphError(
            f"`eos_token` {eos!r} is not one token of this model's vocabulary. Its special tokens: {special}"
        )
    inputs.template, inputs.summary = summary.template, summary.short()
    if stage.data.replay:
        from morph_trl.pipeline.replay import check_replay

        check_replay(stage, inputs)
    for feature in inputs.features:
        feature.complete(inputs)
    if stage.method.uses_rewards:
        configure_rewards(stage, inputs)
    if stage.method.generates and stage.task is not None and "max_completion_length" not in stage.given:
        stage.args.max_completion_length = stage.task.max_new_tokens * (2 if inputs.tools else 1)  # for tool results
    if stage.method.generates and not summary.sampled:
        check_prompt_count(summary.kept, stage.args)
    _report_unused(stage, inputs, as_read, settings, summary)
    return inputs


def _set_up_run(stage: Stage, inputs: Inputs, config: PreTrainedConfig) -> Settings:
    """Build the `RunSetup` that the trainer will be given. Returns the settings under which its rows are tokenized."""
    inputs.run = run = RunSetup(stage.method, stage.args, config, inputs.train, inputs.datasets[1:])
    run.components, run.new_adapter = inputs.components, not inputs.inherited
    run.data_settings, run.reported = {"skip_broken": stage.data.skip_broken}, True
    run.add_features(feature_names(stage, inputs))
    inputs.components = run.components
    inputs.notes += run.notes
    return replace(data_settings(stage.args), **run.data_settings)


def _report_unused(stage: Stage, inputs: Inputs, rows: "Rows | None", settings: Settings, summary: Summary) -> None:
    """Name the columns and keys of the user's `rows`, or of a task's file, that nothing reads."""
    task, method = stage.task, stage.method
    declares_columns = hasattr(task, "gold_columns")  # any other task may read any column
    if rows is None and declares_columns and (source := getattr(task, "data", None)):
        reading = read_source(source)
        rows, method = reading.dataset, default_method(reading.kind)
    if rows is None:
        return
    rewards = load_rewards(stage, [name for name in inputs.rewards if name not in ("verifier", "task")])
    read = reward_columns(rewards, rows.column_names).union(*(own.columns_read(inputs) for own in inputs.features))
    if "task" in inputs.rewards or declares_columns:
        read.update(getattr(task, "gold_columns", rows.column_names))
    unused = find_unused(rows, inputs.tokenizer, method, settings, read, summary.unused)
    inputs.notes += [unused.note()] if unused.names else []
    inputs.warnings += unused.warnings
    for warning in unused.warnings:
        logger.warning(warning)


def shows_attachments(stage: Stage) -> bool:
    """Whether the stage opens the files that its rows attach. With `--components none` they need not exist."""
    source = stage.model.model_name_or_path  # a new architecture has none yet
    components = source and saved_components(source, stage.model.model_revision) or stage.components
    reads = any(config.learns_from in ATTACHMENTS for config in components.values())
    return reads or (stage.method.supervised and not stage.method.feature and not stage.declines_components)


def _choose_template(stage: Stage, tokenizer: PreTrainedTokenizerBase) -> None:
    task, args, source = stage.task, stage.args, stage.model.model_name_or_path
    if getattr(args, "chat_template_path", None) or getattr(args, "eos_token", None):
        _apply_sft_overrides(args, tokenizer)
    trained_before = tokenizer.chat_template and (base_of(source) or saved_template(source) not in (None, "none"))
    chosen = "template" in stage.given or args.template != "auto" or getattr(args, "chat_template_path", None)
    if task is not None and not chosen and not trained_before:
        args.template = task.template
        add_tokens(tokenizer, task.special_tokens)
    elif trained_before and is_named(args.template) and args.template not in ("model", template_name(tokenizer)):
        logger.warning(f"{source} was trained with the template {template_name(tokenizer)!r}, not {args.template!r}.")


def _apply_system_prompt(stage: Stage, train: Rows, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Put `system_prompt` in the template, where evaluation, `chat` and later stages find it. Returns notes."""
    text, inherited = stage.data.system_prompt, split_default_system(tokenizer.chat_template)[0]
    if inherited is not None and text is None:
        return [f"rows with no system message get the starting model's: {inherited!r}. `system_prompt ''` removes it"]
    if inherited is not None and not text:
        edit_template(tokenizer, lambda template: split_default_system(template)[1])
        return [f"the starting model's system message is removed: {inherited!r}"]
    if not text or not (rows := first_rows(train)):
        return []
    template, had_one = stage.args.template, bool(tokenizer.chat_template)
    turns = any(isinstance(row.get(column), list) for row in rows for column in TEXT_COLUMNS)
    if template == "translation" or not (turns or "prompt" in rows[0] and wraps_prompts(rows, tokenizer, template)):
        return ["`system_prompt` is not used: these rows are trained as they are written, with no system turn"]
    added = tokenizer.convert_ids_to_tokens(apply_template(tokenizer, template, True, rows))
    set_default_system(tokenizer, text)
    notes = {
        "the model has no chat template, so ChatML is used and saved with it": not had_one and not is_named(template),
        f"added to the vocabulary: {' '.join(added)}": added,
        f"rows with no system message get {text!r}": True,
    }
    return [note for note, applies in notes.items() if applies]


def _apply_sft_overrides(args: TrainingArguments, tokenizer: PreTrainedTokenizerBase) -> None:
    """Apply `eos_token` and `chat_template_path` now, for the data checks. TRL does so after loading the weights."""
    if args.eos_token in tokenizer.get_vocab():
        tokenizer.eos_token = args.eos_token
    if (path := args.chat_template_path) and path.endswith((".jinja", ".j2")):
        try:
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        except OSError as error:
            raise MorphError(f"Cannot read `chat_template_path`: {error}") from error
    elif path:
        tokenizer.chat_template = load_tokenizer(path).chat_template


def read_training_rows(stage: Stage, mined: str | None = None) -> tuple[Rows, Locate | None, list[str]]:
    """The rows, a function from a row's index to its file and line, and notes for the user."""
    data, task = stage.data, stage.task
    if task is not None and data.pretrain:
        return Dataset.from_dict({"text": task.documents("train")}), None, []
    if task is not None and not mined and stage.rows_from_task:
        return _task_rows(stage, task, "train"), None, []
    if not (source := mined or data.dataset_name):
        raise MorphError("Name the data, with `dataset_name` or `task`.")
    options = _reading_options(stage, data.dataset_train_split)
    if data.dataset_streaming:
        return _for_method(stage, read_stream(source, **options)), None, []
    reading = read_source(source, **options)
    if shows_attachments(stage):
        reading = with_files_checked(reading, data.skip_broken)
    reading.check()
    reading = reading.unpaired() if stage.method.labelled else reading
    notes = [f"{file} was read as {name}" for file, name in reading.encodings.items() if not name.startswith("utf")]
    if skipped := reading.counts["broken"]:
        notes.append(f"skipped while reading: {skipped:,} broken of {reading.rows:,} rows")
    return reading.dataset, reading.locate, notes + [str(problem) for problem in reading.problems[:3]]


def _task_rows(stage: Stage, task: "Task", split: str) -> Rows:
    return _for_method(stage, task.pairs(split)) if stage.method.needs_bad_answers else task.rows(split)


def _for_method(stage: Stage, rows: Rows) -> Rows:
    return unpaired(rows) if stage.method.labelled else rows


def _reading_options(stage: Stage, split: str) -> Kwargs:
    data = stage.data
    options = {"config": data.dataset_config, "columns": data.columns, "encoding": data.encoding}
    return options | {"split": split, "skip_broken": data.skip_broken}


def _hold_out_and_sample(stage: Stage, inputs: Inputs) -> np.ndarray | None:
    """Split `inputs.train`. Returns the indices of the rows that stay in it, or None if all do."""
    data, args, rows = stage.data, stage.args, inputs.train
    if stage.task and stage.rows_from_task and args.eval_strategy != "no" and not data.eval_fraction:
        inputs.held_out = _task_rows(stage, stage.task, "test")
    elif args.eval_strategy != "no" and not data.eval_fraction:
        source, options = data.eval_data or data.dataset_name or "", _reading_options(stage, data.dataset_test_split)
        options["config"] = None if is_local(source) else options["config"]
        reading = read_source(source, **options)
        reading = with_files_checked(reading, data.skip_broken) if shows_attachments(stage) else reading
        inputs.held_out = _for_method(stage, checked_dataset(reading, data.encoding))
    if not isinstance(rows, Dataset):
        return None
    indices = np.arange(len(rows))
    if data.eval_fraction:
        inputs.holdout, held = Holdout.split(rows, data.eval_fraction, args.seed)
        inputs.held_out, indices = rows.select(indices[held]), indices[~held]
        inputs.notes.append(f"held out for evaluation: {len(inputs.held_out):,} rows")
    if data.max_rows and data.max_rows < len(indices) and not stage.method.paired:  # pairs are sampled once filtered
        inputs.notes.append(f"a sample of {data.max_rows:,} of {len(indices):,} rows: `max_rows`")
        indices = sample_indices(indices, data.max_rows, args.seed)
    if len(indices) == len(rows):
        return None
    inputs.train = rows.select(indices)
    return indices


def limit_held_out(stage: Stage, inputs: Inputs) -> None:
    """With `max_rows`, evaluate on `eval_fraction` of that many rows. The run's identity covers all held-out ones."""
    data, rows = stage.data, inputs.held_out
    if not (data.eval_fraction and data.max_rows and isinstance(rows, Dataset)):
        return
    wanted = max(round(data.max_rows * data.eval_fraction / (1 - data.eval_fraction)), 1)
    if wanted < len(rows):
        with suppress(MorphError):  # too few distinct prompts to leave one out
            inputs.held_out = rows.select(Holdout.split(rows, wanted / len(rows), stage.args.seed)[1].nonzero()[0])
            logger.info(f"Evaluating on {len(inputs.held_out):,} of the {len(rows):,} held-out rows: `max_rows`.")
