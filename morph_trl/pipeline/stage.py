"""One training stage. `train` is the main path: check, read the data, build the trainer, train, save."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback

from morph_trl.checkpointing.disk import disk_full_advice
from morph_trl.checkpointing.folder import locked
from morph_trl.checkpointing.health import ResumeRefused
from morph_trl.checkpointing.identity import DATA, RunIdentity, as_json, shown_settings
from morph_trl.checkpointing.signals import stop_signals
from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.export.trainer import measured_in_training
from morph_trl.feature import FUNCTIONS
from morph_trl.models.common import REFERENCE
from morph_trl.models.hardware import peak_memory, use_all_cores
from morph_trl.models.quantization import four_bit_record
from morph_trl.models.record import versions
from morph_trl.models.saved import absolute_name, adapter_base, base_of, base_revision, saved_record
from morph_trl.pipeline.dropout import add_dropout
from morph_trl.pipeline.inputs import gather_inputs, limit_held_out
from morph_trl.pipeline.job import close_job, label_history, table_task
from morph_trl.pipeline.policy import check_model, load_policy, starting_model
from morph_trl.pipeline.progress import Progress
from morph_trl.pipeline.report import StageRecord, write_report
from morph_trl.pipeline.rewards import load_rewards
from morph_trl.pipeline.run_directory import (
    START_MODEL,
    RunDirectory,
    check_output_dir,
    input_digests,
    requested_settings,
    resolved_settings,
)
from morph_trl.pipeline.validation import generates_in_training
from morph_trl.stage.hooks import Inputs, ModelInfo
from morph_trl.stage.options import Stage
from morph_trl.trainers.base import MorphTrainer
from morph_trl.utils.digests import digest_files
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import task_sources
from morph_trl.utils.ranks import run_on_main_process
from morph_trl.utils.types import Json, JsonDict

if TYPE_CHECKING:
    from morph_trl.evaluation import EvaluationCallback

OnBuilt = Callable[[MorphTrainer, "EvaluationCallback | None"], None]


def run_stage(stage: Stage, on_built: OnBuilt | None = None) -> None:
    """Run a training command: lock `output_dir`, train or resume, write the report, and push if asked.

    Args:
        stage: The parsed flags and YAML.
        on_built: As in `train`.
    """
    use_all_cores()
    args, folder, writes = stage.args, Path(stage.args.output_dir), stage.args.should_save
    check_output_dir(folder)
    directory = RunDirectory(folder, args.resume_from_checkpoint)
    with stop_signals(exits=True), disk_full_advice(folder), locked(folder, writes):
        args.resume_from_checkpoint = run_on_main_process(lambda: directory.open(requested_settings(stage)), writes)
        try:
            record = train(stage, directory=directory, on_built=on_built)
        except ResumeRefused:
            run_on_main_process(directory.undo_begin, writes)
            raise
        run_on_main_process(lambda: _report(stage, directory, record), writes)
        if args.push_to_hub:
            from morph_trl.export.hub import Repository, push

            run_on_main_process(lambda: push(folder, Repository.of(args), None, args.trust_remote_code), writes)


def train(
    stage: Stage, mined: str | None = None, directory: RunDirectory | None = None, on_built: OnBuilt | None = None
) -> StageRecord:
    """Train one stage and save the model in its `output_dir`.

    Args:
        stage: The parsed flags and YAML.
        mined: A file from an earlier `mine` stage, which replaces the stage's data.
        directory: A training command's run directory. If it holds this run, finished, nothing is trained.
        on_built: Gets the trainer and its evaluation's callback, before the first step.

    Returns:
        The log history, the last evaluation and the totals, for the report.
    """
    args, start, settings = stage.args, time.perf_counter(), requested_settings(stage)
    with starting_model(stage) as sizes:
        inputs = checked_inputs(stage, mined)
        if args.push_to_hub:
            from morph_trl.export.hub import Repository

            run_on_main_process(Repository.of(args).open, args.should_save)
        identity = RunIdentity(settings, run_on_main_process(lambda: input_digests(stage, inputs), args.should_save))
        if directory and (finished := run_on_main_process(lambda: directory.begin(identity), args.should_save)):
            return finished

        # Load the weights and build the trainer.
        limit_held_out(stage, inputs)
        progress = Progress(stage.method.name.upper(), bar=not args.disable_tqdm)
        trainer = build_trainer(stage, inputs, progress)
        trainer.checkpoints.recipe = identity
        evaluation = add_evaluation(trainer, stage, inputs)

        if on_built:
            on_built(trainer, evaluation)
        history = None if mined else label_history(trainer, stage)

        # Train.
        with closing(progress):
            metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics
        if keeps_best := trainer.state.best_model_checkpoint and args.load_best_model_at_end:
            best = f"{args.metric_for_best_model} {trainer.state.best_metric:.4g}"
            logger.info(f"Keeping the best checkpoint, {Path(trainer.state.best_model_checkpoint).name}: {best}.")
        if evaluation and (keeps_best or args.resume_from_checkpoint and evaluation.last is None):
            trainer.evaluate()  # so that the report shows the model that is saved
        last, suspects = close_job(trainer, stage, inputs, evaluation, history)
        for feature in inputs.features:
            feature.report(last.metrics if last else {})

        # Save.
        facts = sizes | _facts(trainer, metrics, seconds=time.perf_counter() - start)
        results: JsonDict = {"data_fingerprint": identity.digests[DATA], "results": facts}
        if base_of(source := stage.model.model_name_or_path):
            results["continued"] = {"model": absolute_name(source), "fingerprint": identity.digests[START_MODEL]}
        results["measured"] = measured_in_training(trainer, last)
        if REFERENCE in getattr(trainer.model, "peft_config", {}):
            trainer.model.delete_adapter(REFERENCE)
        trainer.checkpoints.save_final(lambda: _provenance(trainer, stage, inputs) | results)
        if suspects and args.should_save:
            from morph_trl.pipeline.mislabelled import save_suspects

            save_suspects(suspects, Path(args.output_dir), last)
    name, shown = (
        stage.method.name,
        shown_settings(stage.defaults | stage.given) | {"learning_rate": args.learning_rate},
    )
    warnings = [*inputs.warnings, *trainer.warnings, *filter(None, [trainer.checkpoints.problem])]
    return StageRecord(name, name, trainer.state.log_history, last, facts, shown, warnings=warnings)


def checked_inputs(stage: Stage, mined: str | None = None) -> Inputs:
    """Everything that can fail without the weights."""
    model = ModelInfo.of(stage.model.model_name_or_path, stage.model.model_revision, stage.args.trust_remote_code)
    check_model(stage, model)
    inputs = gather_inputs(stage, model.tokenizer, model.components, mined, model.config)
    logger.info(inputs.report)
    return inputs


def build_trainer(stage: Stage, inputs: Inputs, progress: Progress) -> MorphTrainer:
    if stage.args.hub_token:  # or the trainer would save it in training_args.bin
        os.environ["HF_TOKEN"], stage.args.hub_token = stage.args.hub_token, None
    for feature in inputs.features:
        feature.before_loading(inputs)
    rewards = load_rewards(stage, inputs.rewards, inputs.features)
    model, peft_config = load_policy(stage, inputs.tokenizer)
    for feature in inputs.features:
        feature.after_loading(model)
    rows = inputs.train
    if stage.data.replay:
        from morph_trl.pipeline.replay import with_replay

        rows = with_replay(stage, inputs, model)
    trainer = stage.method.trainer_class(
        model=model,
        args=stage.args,
        train_dataset=rows,
        eval_dataset=inputs.held_out,
        processing_class=inputs.tokenizer,
        peft_config=peft_config,
        callbacks=[progress],
        _run=inputs.run,
        **{"reward_funcs": rewards} if rewards else {},
        **{"tools": inputs.tools} if inputs.tools else {},
    )
    if stage.model.muon:
        from morph_trl.pipeline.muon import Muon

        trainer.optimizer = Muon(trainer.model, stage.args)
    if stage.model.dropout:
        add_dropout(trainer.model, stage.model.dropout)
    if stage.model.balance_each_layer:
        if not trainer.fast_path:
            raise MorphError("`balance_each_layer` needs the fast path, which this run does not take.")
        trainer.fast_path.lm.balances_each_layer = True
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    for feature in inputs.features:
        feature.setup_trainer(trainer, inputs)
    return trainer


def add_evaluation(trainer: MorphTrainer, stage: Stage, inputs: Inputs) -> "EvaluationCallback | None":
    """Generate for the held-out rows in training, and grade with the task or else against their answers."""
    if (
        not (stage.data.eval_fraction or stage.data.eval_data)
        or stage.data.pretrain
        or not generates_in_training(stage)
    ):
        return None
    from morph_trl.evaluation import EvaluationCallback

    def prompt_key(row: JsonDict) -> str:
        return repr([row["prompt"], *map(row.get, ATTACHMENTS)])

    held_out: Dataset = inputs.held_out
    rows, task = held_out, stage.task
    if task is not None and not (table_task(stage) and "reference" in rows.column_names):
        # Pairs and mined rows lack the grader's columns, so use the task's rows that have the same prompts.
        known = (
            {prompt_key(row): row for row in task.rows("test" if stage.data.eval_data else "train")}
            if stage.rows_from_task
            else {}
        )
        found = [known.get(key) for key in dict.fromkeys(map(prompt_key, rows))]
        rows, task = (found, task) if all(found) else (rows, None)
    if task is None and {"completion", "chosen", "messages"}.isdisjoint(held_out.column_names):
        return None  # no reference answers; the trainer still reports its own loss and rewards
    callback = EvaluationCallback(trainer, task, rows, seed=stage.args.seed, template=stage.args.template)
    callback.with_loss = stage.method.needs_bad_answers  # which gives the preference
    trainer.add_callback(callback)
    return callback


def _facts(trainer: MorphTrainer, metrics: dict[str, float], seconds: float) -> JsonDict:
    facts = {"steps": trainer.state.global_step, "seconds": round(seconds, 1)}
    facts |= {name: round(metrics[name], 4) for name in ("train_loss", "tokens", "tokens_per_second")}
    facts["peak_memory_gb"] = round(peak_memory(trainer.args.device) / 1e9, 4)  # a closing evaluation counts too
    if trainer.args.resume_from_checkpoint:  # time and tokens count from that step
        facts["resumed_at_step"] = trainer.checkpoints.resumed_at_step
    if signal := getattr(trainer, "signal", None):
        facts["check"] = signal.summary()
    if trainer.checkpoints.problem:
        facts["suspect"] = True
    return facts


def _provenance(trainer: MorphTrainer, stage: Stage, inputs: Inputs) -> JsonDict:
    """The part of `morph_run.json` that says how the model was made."""
    config, source, from_scratch = trainer.model.config, stage.model.model_name_or_path, stage.model.architecture
    skills = set(saved_record(source).get("announced_skills", ()))
    if isinstance(inputs.train, Dataset) and "skill_token" in inputs.train.column_names:
        skills.update(resolve_name(FUNCTIONS["announced_skills"])(inputs.train))
    return {
        "method": stage.method.name,
        "started_from": None if from_scratch else source,
        "base_model": None if from_scratch else base_of(source) or config.name_or_path,
        "base_revision": base_revision(source) if adapter_base(source) else stage.model.model_revision,
        "four_bit": four_bit_record(getattr(config, "quantization_config", None)),
        "template": inputs.template,
        "trainable_parameters": trainer.parameter_counts(),
        "announced_skills": sorted(skills),
        "holdout": inputs.holdout and asdict(inputs.holdout),
        "task_options": as_json(_with_absolute_data(stage.task_options)) if stage.data.task else None,
        "task_data": digest_files(task_sources(stage.task_options)) if stage.data.task else None,
        "settings": shown_settings(stage.given),
        "resolved_settings": resolved_settings(stage),
    }


def _with_absolute_data(options: JsonDict) -> JsonDict:
    """A task's options, from which `eval` can read its data again in any working directory."""
    absolute = {name: os.path.abspath(name) for name in task_sources(options) if os.path.exists(name)}

    def resolved(value: Json) -> Json:
        return list(map(resolved, value)) if isinstance(value, list) else absolute.get(str(value), value)

    return options | {key: resolved(options[key]) for key in ("data", "test_data") if key in options}


def _report(stage: Stage, directory: RunDirectory, record: StageRecord) -> None:
    """Mark the run as finished, write report.html, and log the closing lines."""
    folder, report = directory.folder, directory.folder / "report.html"
    with disk_full_advice(folder):
        directory.finish(record)
        flags = write_report(report, f"morph-trl {stage.method.name}", [record], {}, versions())
    for warning in (*flags, *record.warnings):
        logger.warning(warning)
    if record.facts.get("suspect"):
        logger.warning(f"Do not rely on the model in {folder}. The report is {report}.")
    else:
        logger.info(f"Saved to {folder}. The report is {report}.")
