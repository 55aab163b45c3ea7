"""Running a pipeline: its stages in order, each starting from the previous model or from one that it names."""

import gc
import time
from collections import defaultdict
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import release_memory
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from morph_trl.checkpointing.disk import disk_full_advice
from morph_trl.checkpointing.folder import locked
from morph_trl.checkpointing.identity import shown_settings
from morph_trl.checkpointing.signals import stop_signals
from morph_trl.checkpointing.store import last_checkpoint
from morph_trl.evaluation import compare
from morph_trl.evaluation.files import json_lines, write_output
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.ranks import across_ranks
from morph_trl.evaluation.results import conclusion
from morph_trl.fastpath.allocator import return_freed_memory
from morph_trl.methods import METHODS
from morph_trl.models.distributed import join_processes
from morph_trl.models.hardware import peak_memory, use_all_cores
from morph_trl.models.loading import load_model
from morph_trl.models.record import versions
from morph_trl.pipeline import ledger
from morph_trl.pipeline.checks import check_pipeline
from morph_trl.pipeline.eval_stage import evaluate_step
from morph_trl.pipeline.publishing import close_pipeline, open_repositories, publish_step
from morph_trl.pipeline.report import StageRecord, write_report
from morph_trl.pipeline.rounds import ROUNDS, RoundScores
from morph_trl.pipeline.run_directory import EVALUATION, WEIGHTS, check_output_dir
from morph_trl.pipeline.spec import LOADING, START, Pipeline, Step
from morph_trl.pipeline.stage import train
from morph_trl.pipeline.titles import step_titles
from morph_trl.stage.hooks import StageKind
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger, warnings_only, with_interval
from morph_trl.utils.ranks import run_on_main_process
from morph_trl.utils.types import Json, JsonDict

MINED = "mined.jsonl"
_PRODUCTS = {"eval": (EVALUATION,), "mine": (MINED,)}


def run_pipeline(pipeline: Pipeline) -> JsonDict:
    """Run the stages that are not finished, write the report, and return the results by stage."""
    start = time.perf_counter()
    use_all_cores()
    processes = join_processes()
    check_output_dir(pipeline.folder)
    with disk_full_advice(pipeline.folder), locked(pipeline.folder, processes.is_main_process):
        with stop_signals(exits=True), warnings_only():  # each stage logs its data summary when it runs
            check_pipeline(pipeline)
        run_on_main_process(lambda: open_repositories(pipeline))
        run_on_main_process(lambda: ledger.claim(pipeline.folder))
        return _run_steps(pipeline, processes, start)


def _run_steps(pipeline: Pipeline, processes: PartialState, start: float) -> JsonDict:
    models, mined, records, stages = {START: pipeline.model}, None, [], []
    evaluations: dict[str, StageRecord] = {}  # on test prompts
    titles, rounds = step_titles(pipeline.steps), defaultdict[str, RoundScores](RoundScores)
    for step in pipeline.steps:
        folder, trains = pipeline.folder / step.name, step.kind in METHODS
        model, scores = models.get(step.source or ""), rounds[step.round.block] if step.round else None
        if scores and trains and mined and not mined.stat().st_size:
            scores.stopped = "nothing was mined"
        if scores and scores.stopped:
            mined = None
            continue
        if step.kind == ROUNDS:
            done, skipped = _end_rounds(pipeline, step, rounds[step.name]), True  # it computes nothing
            models[step.name] = models[str(step.source)]
        else:
            with stop_signals(exits=True), disk_full_advice(folder):
                done, skipped = _run_step(step, titles[step.name], model, folder, mined if trains else None)
        if step.makes_model:
            models.setdefault(step.name, str(folder))
            mined = None if trains else mined
        elif step.kind == "mine":
            mined = folder / MINED
        elif step.feature_kind:
            picture = step.feature_kind.files.get("picture")
            done.picture = picture and str(folder / picture)
        elif done.evaluation is not None:
            name, entry = next(iter(done.evaluation.metrics.items()), ("judged rows", None))
            logger.info(f"{name}: {with_interval(entry) if entry else 'none'} on {done.evaluation.prompts} prompts")
        maker, done.name = step.name if step.makes_model else step.source, titles[step.name]
        stage: JsonDict = {"name": step.name, "title": done.name, "kind": step.kind, "model": maker}
        stage |= {"skipped": skipped, "facts": done.facts}
        if step.kind == "eval" and done.evaluation and scores and step.round:
            scores.add(str(step.source), done.evaluation, step.round.patience)
            stage["validation"] = done.evaluation.to_json()
        elif step.kind == "eval" and done.evaluation:
            stage |= done.evaluation.to_json() | _compared(done, step.against, evaluations)
            evaluations[step.name] = done
        records.append(done)
        stages.append(stage)

    report, flags = pipeline.folder / "report.html", []
    if processes.is_main_process:
        settings = {"model_name_or_path": pipeline.model, "output_dir": str(pipeline.folder)}
        flags = write_report(report, pipeline.title, records, settings, versions())
    run_on_main_process(lambda: close_pipeline(pipeline, evaluations))
    return {
        "stages": stages,
        "conclusion": _conclusion(list(evaluations.values())),
        "flags": flags,
        "warnings": [f"{record.name}: {warning}" for record in records for warning in record.warnings],
        "model": list(models.values())[-1],
        "report": str(report),
        "seconds": round(time.perf_counter() - start, 1),
        "peak_memory_gb": round(peak_memory(processes.device) / 1e9, 2),
    }


def _run_step(step: Step, title: str, model: str | None, folder: Path, mined: Path | None) -> tuple[StageRecord, bool]:
    """Returns the step's record, and whether it was skipped as finished. Only the main process keeps the ledger."""
    kind = step.feature_kind
    # Only one product has to exist, so take the file that a feature's stage writes last.
    products = tuple(kind.files.values())[-1:] if kind and kind.files else _PRODUCTS.get(step.kind, WEIGHTS)
    inputs = run_on_main_process(lambda: ledger.step_digests(step, model, mined))
    resumes, settings = not (kind and step.makes_model), step.settings | {"kind": step.kind}
    skipped = run_on_main_process(lambda: ledger.begin(folder, inputs, products, resumes, settings))
    heading = f"evaluation {title}" if step.kind == "eval" and title.startswith(("after", "at the")) else title
    logger.info(f"\n== {heading} [{step.name}]" + (": finished already, with the same inputs" if skipped else ""))
    if not skipped:
        unset_hf_deepspeed_config()  # or the last stage's ZeRO-3 config would shard every model as it loads
        if step.kind in METHODS:
            record = _train(step, model, folder, mined, run_on_main_process(lambda: last_checkpoint(folder)))
        elif kind:
            record = run_on_main_process(lambda: _run_feature(kind, step, str(model), folder))
        else:
            record = _generate(step, str(model), folder, inputs)
        run_on_main_process(lambda: ledger.finish(folder, inputs, record))
        gc.collect()  # a trainer and its model refer to each other
        release_memory()
        return_freed_memory()
    done = run_on_main_process(lambda: ledger.finished(folder, products))
    assert done is not None
    run_on_main_process(lambda: publish_step(step, folder))
    return done, skipped


def _train(step: Step, model: str | None, folder: Path, mined: Path | None, checkpoint: str | None) -> StageRecord:
    if mined is not None and not mined.stat().st_size:
        raise MorphError(f"Stage {step.name} has no rows: nothing was mined. Raise `samples`, or lower `min_gap`.")
    return train(step.stage(model, folder, checkpoint), str(mined) if mined else None)


@across_ranks()
def _generate(step: Step, source: str, folder: Path, inputs: dict[str, str]) -> StageRecord:
    start = time.perf_counter()
    loading = {key.removeprefix("model_"): step.settings[key] for key in LOADING if key in step.settings}
    model, tokenizer = load_model(source, **loading)
    record = StageRecord(step.name, step.kind, settings=shown_settings(step.settings))
    if step.kind == "mine":
        task = step.task()
        rows = step.round and step.round.mining_rows(task, step.settings.get("limit"))
        miner = Miner(task, folder / MINED, rows, model_id=inputs["starting model"], **step.options())
        check = {} if miner.journal.batches else {"check": miner.check(model, tokenizer).summary()}
        record.facts, record.warnings = {**miner.run(model, tokenizer), **check}, miner.warnings
        logger.info(f"Mined {record.facts['written']:,} rows from {record.facts['prompts']:,} prompts.")
    else:
        record.evaluation = evaluate_step(step, source, model, tokenizer)
        write_output(folder / "rows.jsonl", json_lines(record.evaluation.rows))
    record.facts["seconds"] = round(time.perf_counter() - start, 1)
    return record


def _run_feature(kind: StageKind, step: Step, source: str, folder: Path) -> StageRecord:
    start = time.perf_counter()
    facts = kind.run(source, folder, **step.options())
    facts["seconds"] = round(time.perf_counter() - start, 1)
    return StageRecord(step.name, step.kind, facts=facts, settings=shown_settings(step.settings))


def _end_rounds(pipeline: Pipeline, step: Step, scores: RoundScores) -> StageRecord:
    """Point the block's last step, and the steps that start from it, at the model that is kept."""
    step.source = scores.best
    for later in pipeline.steps:
        later.source = scores.best if later.source == step.name else later.source
    logger.info(f"\n{scores.summary()}")
    warnings = [] if scores.best_round else ["No round raised the validation reward, so the starting model is kept."]
    return StageRecord(step.name, step.kind, facts=scores.facts(), warnings=warnings)


def _compared(record: StageRecord, against: str | None, earlier: dict[str, StageRecord]) -> JsonDict:
    """The paired difference from the evaluation `against`, or else from the last one with the same prompts."""
    baseline = earlier[against] if against else next(iter(_same_prompts(record, list(earlier.values()))[::-1]), None)
    if baseline is None:
        return {}
    assert record.evaluation and baseline.evaluation
    difference = compare(baseline.evaluation, record.evaluation)
    if against:  # for the report
        record.against, record.facts["conclusion"] = baseline.name, conclusion(difference, baseline.name, record.name)
    return {"difference": difference, "baseline": baseline.name}


def _conclusion(evaluations: list[StageRecord]) -> str | None:
    """Compare the last evaluation with the first one that has the same prompts."""
    for first in _same_prompts(evaluations[-1], evaluations[:-1]) if evaluations else ():
        assert first.evaluation and evaluations[-1].evaluation
        return conclusion(compare(first.evaluation, evaluations[-1].evaluation), first.name, evaluations[-1].name)
    return None


def _same_prompts(record: StageRecord, others: list[StageRecord]) -> list[StageRecord]:
    def prompts(side: StageRecord) -> list[Json]:
        return [row["prompt"] for row in side.evaluation.rows] if side.evaluation else []

    return [other for other in others if prompts(other) == prompts(record)]
