"""A model's job in a training stage: the task's defaults before it, and calibration and a verdict after it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from morph_trl.data.chat import special_token_escaper
from morph_trl.data.job import NO_JOB, TABLE_TASKS, Job, job_of, set_job
from morph_trl.data.masks import encode
from morph_trl.data.templates import apply_template
from morph_trl.pipeline.validation import generates_in_training
from morph_trl.stage.hooks import Inputs, stage_features
from morph_trl.stage.options import Stage
from morph_trl.stage.recipes import read_columns
from morph_trl.trainers.base import MorphTrainer
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, printable, with_interval
from morph_trl.utils.ranks import is_sharded
from morph_trl.utils.types import Row

if TYPE_CHECKING:
    from morph_trl.evaluation.callback import EvaluationCallback
    from morph_trl.evaluation.results import Evaluation
    from morph_trl.pipeline.mislabelled import LabelHistory
    from morph_trl.tasks.table import TableTask

TEST_ROWS = 2000  # the most that the closing evaluation takes
_LONGEST_ANSWERS, _SPARE_TOKENS = 100, 16


def table_task(stage: Stage) -> "TableTask | None":
    """The stage's task, if that is classification or extraction."""
    return stage.task if stage.data.task in TABLE_TASKS and not stage.data.pretrain else None  # type: ignore[return-value]


def inherit_job(stage: Stage, tokenizer: PreTrainedTokenizerBase) -> None:
    """Before its rows are read, give the task the pattern and the labels or schema that the stage carries on."""
    if (task := table_task(stage)) and (job := _given_job(stage) or job_of(tokenizer)).task == task.name:
        task.trained_columns, task.inherited = job.columns, job.options
    if task and stage.data.max_rows:
        task.drawn = stage.data.max_rows, stage.args.seed


def _given_job(stage: Stage) -> Job | None:
    return next(filter(None, (feature.job() for feature in stage_features(stage))), None)


def set_up_job(stage: Stage, inputs: Inputs, config: PreTrainedConfig, mined: bool) -> None:
    """Put the stage's job on the tokenizer, in place of the starting model's, and apply its task's defaults."""
    before, task = job_of(inputs.tokenizer), stage.task
    if task and stage.rows_from_task and not mined:
        if stage.method.supervised and isinstance(inputs.train, Dataset):
            stage.apply_defaults(task.sft_defaults(len(inputs.train), config.get_text_config()))
            shown = ", ".join(f"{name} {value:g}" for name, value in stage.defaults.items())
            inputs.notes += [f"the task's defaults: {shown}"] if shown else []
        if table := table_task(stage):
            _fit_rows(stage, table, inputs)
    if mined or task and not stage.rows_from_task:  # pairs or samples, which the starting model's job has made
        job = replace(before, calibration=None)
    elif task:
        job = NO_JOB if stage.data.pretrain else task.remembered_job() or NO_JOB
    else:
        job = _given_job(stage) or Job(columns=read_columns(stage.data.columns) or {})
    if (before.task or before.pattern) and (before.task, before.pattern) != (job.task, job.pattern):
        inputs.notes.append(f"the starting model's job is replaced: {before.task or 'the prompt'} {before.pattern!r}")
    set_job(inputs.tokenizer, job)


def _fit_rows(stage: Stage, task: "TableTask", inputs: Inputs) -> None:
    """Give the rows the texts that the model will get at inference. A schema that cannot be enforced fails here."""
    from morph_trl.evaluation.answers import answerer_for, fit_texts

    tokenizer = inputs.tokenizer
    if not tokenizer.chat_template:  # its tokens are special, too
        apply_template(tokenizer, stage.args.template, conversational=True)
        inputs.notes.append("the model has no chat template, so one is set and saved with it")
    answerer, escape = answerer_for(tokenizer, task), special_token_escaper(tokenizer)
    if (length := getattr(stage.args, "max_length", None)) and "max_input_tokens" not in stage.task_options:
        # Truncating a row at `max_length` would cut off its answer, so the text gives way.
        answers = encode(tokenizer, sorted({*inputs.train["reference"]}, key=len)[-_LONGEST_ANSWERS:])
        around = len(answerer.prompt({"prompt": [{"role": "user", "content": stage.data.system_prompt or "."}]}))
        room = max(length - around - max(map(len, answers)) - _SPARE_TOKENS, length // 4, 2)
        task.max_input_tokens = min(task.max_input_tokens or room, room)

    def fitted(rows: Dataset) -> Dataset:
        columns = rows.to_dict()
        texts = fit_texts(tokenizer, [turns[0]["content"] for turns in columns["prompt"]], task.max_input_tokens)
        columns["prompt"] = [[{"role": "user", "content": text}] for text in texts]
        columns["completion"] = [[turn | {"content": escape(turn["content"])}] for (turn,) in columns["completion"]]
        return Dataset.from_dict(columns)

    inputs.map(fitted)


def evaluate_job(
    trainer: MorphTrainer, stage: Stage, sample: int = TEST_ROWS, rows: list[Row] | None = None
) -> "Evaluation | None":
    """Evaluate a classifier or an extractor on `rows`, or its test split, and calibrate a confidence on them."""
    from morph_trl.evaluation.answers import calibrated, fit_calibration
    from morph_trl.evaluation.grading import summarise
    from morph_trl.evaluation.ranks import across_ranks
    from morph_trl.evaluation.running import evaluate

    task, tokenizer = table_task(stage), trainer.processing_class
    if task is None or not stage.rows_from_task and not job_of(tokenizer).task:
        return None
    if not len(rows := task.rows("test") if rows is None else rows):
        trainer.warnings.append("No rows were held out, so the model is not evaluated and no confidence is calibrated.")
        return None
    model = trainer.accelerator.unwrap_model(trainer.model)
    with across_ranks(trainer.accelerator), trainer.accelerator.autocast():
        result = evaluate(model, tokenizer, task, rows, sample=sample, ablations="none")
    if "log_odds" not in result.rows[0]:
        return result
    calibration = fit_calibration(*zip(*((row["log_odds"], row["score"]) for row in result.rows), strict=True))
    set_job(tokenizer, replace(job_of(tokenizer), calibration=calibration))
    graded = [row | {"confidence": calibrated(row["log_odds"], calibration)} for row in result.rows]
    return summarise(task, graded, result.settings)


def label_history(trainer: MorphTrainer, stage: Stage) -> "LabelHistory | None":
    """Start to record how well a classifier fits each row's label, if it is trained on those."""
    classifies, method = table_task(stage) and stage.data.task == "classification", stage.method
    if not classifies or not method.supervised or method.uses_teacher or is_sharded(trainer):
        return None
    from morph_trl.pipeline.mislabelled import LabelHistory

    return LabelHistory(trainer)


def close_job(
    trainer: MorphTrainer,
    stage: Stage,
    inputs: Inputs,
    evaluation: "EvaluationCallback | None",
    history: "LabelHistory | None",
) -> "tuple[Evaluation | None, list[Row]]":
    """After training: the evaluation that the run is saved with, and the rows that are likely mislabelled."""
    last, suspects = evaluation.last if evaluation else None, []
    try:
        if evaluation and evaluation.spares_test_split:
            last = evaluation.task is stage.task and evaluate_job(trainer, stage, rows=evaluation.rows) or last
        elif table_task(stage) and generates_in_training(stage):
            last = _conclude_job(trainer, stage) or last
        suspects = history.suspects(stage.task, inputs) if history else []  # type: ignore[arg-type]
    except MorphError as error:  # the model must still be saved
        trainer.warnings.append(f"The closing evaluation failed, so no confidence may be calibrated: {error}")
    return last, suspects


def _conclude_job(trainer: MorphTrainer, stage: Stage) -> "Evaluation | None":
    """`evaluate_job`, with the task's baselines, and the result in the log."""
    from morph_trl.evaluation.baselines import baseline_lines, with_baselines

    if (result := evaluate_job(trainer, stage)) is None or stage.task is None:
        return None
    result = with_baselines(stage.task, result)
    scores = ", ".join(f"{name} {with_interval(entry)}" for name, entry in list(result.metrics.items())[:2])
    logger.info(printable("\n".join([f"On {result.n:,} held-out rows: {scores}.", *baseline_lines(result.baselines)])))
    return result
