"""`eval` and `mine` on saved models. Options and data are validated before any weights load."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from datasets import Dataset

from morph_trl.data.attachment_checks import with_files_checked
from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.holdout import Holdout
from morph_trl.data.job import NO_JOB, job_of
from morph_trl.data.patterns import adapted_pattern
from morph_trl.data.read import checked_dataset, read_source
from morph_trl.data.templates import template_name
from morph_trl.evaluation.baselines import with_baselines
from morph_trl.evaluation.benchmark import Benchmark
from morph_trl.evaluation.completions import Decoding, with_template, with_trained_defaults
from morph_trl.evaluation.drift import Drift
from morph_trl.evaluation.files import check_output, json_lines, write_output
from morph_trl.evaluation.hooks import EvaluationFeature, FeatureOptions, check_rows, evaluation_features, feature_names
from morph_trl.evaluation.judge import Ask, open_judge
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.ranks import broadcast_from_main
from morph_trl.evaluation.references import References
from morph_trl.evaluation.results import Evaluation, compare, conclusion, share_risen
from morph_trl.evaluation.rewarded import Rewarded
from morph_trl.evaluation.running import evaluate
from morph_trl.evaluation.selection import limit_rows
from morph_trl.evaluation.win_rate import DEFAULT_RUBRIC, win_rate
from morph_trl.fastpath.beams import check_beams
from morph_trl.models import loading
from morph_trl.models.saved import base_of, fingerprint, saved_components, saved_record, saved_template, start_of
from morph_trl.pipeline.eval_task import choose_task, warn_of_seen_rows
from morph_trl.stage.recipes import columns_in
from morph_trl.tasks.base import Task
from morph_trl.tasks.questions import QuestionTask
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Model, Row, Tokenizer


@dataclass(frozen=True)
class Evaluator:
    """Evaluates any model on one set of rows, which `task` grades, or else a benchmark."""

    task: Task | None
    run: Callable[[Model, Tokenizer], Evaluation]
    rows: list[Row] = field(default_factory=list)  # each has a `prompt`; a benchmark has none


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """One model or two, and the command's flags. `reading` holds options of `read_source`."""

    models: list[str]
    task: str | None = None
    benchmark: str | None = None
    task_options: JsonDict = field(default_factory=dict)
    data: str | list[str] | None = None
    split: str | None = None
    reading: JsonDict = field(default_factory=dict)
    template: str | None = None
    held_out: bool = False
    skip_base: bool = False
    skip_drift: bool = False
    ignore_job: bool = False
    reward_funcs: list[str] | None = None
    metric: str | None = None
    limit: int | None = None
    sample: int | None = None
    samples: int = 1
    temperature: float | None = None
    num_beams: int = 1
    max_new_tokens: int | None = None
    batch_size: int = 64
    seed: int = 0
    verifier: str | None = None
    ablations: list[str] | None = None
    tools: list[str] | None = None
    max_tool_calls: int | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None
    trust_remote_code: bool = False
    output: str | None = None
    judge_model: str | None = None
    judge_url: str | None = None
    judge_rubric: str | None = None

    @property
    def options(self) -> FeatureOptions:
        return FeatureOptions(self.verifier, self.ablations, self.tools, self.max_tool_calls)

    def features(self, **signs: Any) -> list[EvaluationFeature]:
        """The features that the flags, the models and `signs`, which are arguments of `feature_names`, switch on."""
        return evaluation_features(feature_names(self.options, paths=self.models, **signs), self.options)

    def decoding(self, task: Task) -> Decoding:
        return Decoding.of(
            task, self.samples, self.temperature, self.max_new_tokens, self.batch_size, self.seed, self.num_beams
        )

    def select(self, rows: Dataset, trained: str) -> list[Row]:
        """The `rows` to evaluate on. `trained` is the model whose `held_out` questions count."""
        return limit_rows(_held_out(rows, trained) if self.held_out else rows, self.limit, self.sample, self.seed)

    def tokenizer(self, name: str) -> Tokenizer:
        return loading.load_tokenizer(name, trust_remote_code=self.trust_remote_code)


def evaluate_saved(request: EvalRequest) -> JsonDict:
    """The last model's metrics, and their paired difference from the first's."""
    names, options = request.models, request.task_options
    if request.output:
        check_output(request.output, [*names, request.verifier, options.get("data"), options.get("test_data")])
    evaluator, names = prepare_evaluation(request)
    judge = _open_judge(request, len(names))
    drift = _drift_between(request, *names) if len(names) == 2 and not request.skip_drift else None
    others = [_evaluate_one(name, evaluator, request, drift.record if drift else None) for name in names[:-1]]
    last = _evaluate_one(names[-1], evaluator, request, drift.measure if drift else None)
    last = with_baselines(evaluator.task, last) if evaluator.task else last
    result, rows = {"model": names[-1], **last.to_json()}, last.rows
    if others:
        (first,) = others
        difference = compare(first, last)
        result["baseline"] = {"model": names[0], **first.to_json()}
        result |= {"difference": difference, "conclusion": conclusion(difference, *names)}
        if drift and drift.result:
            result["drift"] = drift.result
        if risen := share_risen(first, last, "margin") if isinstance(evaluator.task, References) else None:
            result["margin_rose"] = risen
        kept = ("completion", "score", "finished", "metrics")
        rows = [row | {"baseline": {key: old[key] for key in kept}} for old, row in zip(first.rows, rows, strict=True)]
    if request.output:
        write_output(request.output, json_lines(rows))
    if judge:
        gc.collect()  # the last model makes room for a local judge
        rubric = request.judge_rubric or DEFAULT_RUBRIC
        result["win_rate"] = broadcast_from_main(lambda: win_rate(judge, rubric, others[0], last))
    return result


def evaluate_each(request: EvalRequest) -> list[Evaluation]:
    """Any number of models on the same rows. The last one's job decides how those are read."""
    evaluator, names = prepare_evaluation(request)
    return [_evaluate_one(name, evaluator, request) for name in names]


def prepare_evaluation(request: EvalRequest) -> tuple[Evaluator, list[str]]:
    """Also returns the models, with any baseline."""
    tokenizers = list(map(request.tokenizer, request.models))
    if request.benchmark:
        return _on_benchmark(request, request.benchmark), _with_baseline(request, tokenizers[-1], warns=False)
    check_beams(request.num_beams, any(map(saved_components, request.models)))
    for feature in request.features():
        feature.check(request.models)
    task = choose_task(request, tokenizers[-1])
    evaluator = _on_task(request, task, tokenizers) if task else evaluator_without_task(request, tokenizers[-1])
    jobs = [job_of(tokenizer) for tokenizer in tokenizers]
    for name, job in zip(request.models, jobs, strict=True):
        if job.pattern and job.pattern != jobs[-1].pattern:
            logger.warning(
                f"{name} was trained on the prompt {job.pattern!r}, and is asked as {request.models[-1]} is."
            )
    adds_base = not request.task or isinstance(task, TableTask) or request.judge_model
    return evaluator, _with_baseline(request, tokenizers[-1], warns=task is None) if adds_base else request.models


def _drift_between(request: EvalRequest, base: str, trained: str) -> Drift | None:
    first, last = map(request.tokenizer, (base, trained))
    reasons = {
        "the first model has no chat template": not first.chat_template,
        "the models have different templates": template_name(first) != template_name(last),
        "the models have different vocabularies": not first.get_vocab().items() <= last.get_vocab().items(),
        "components, latents or tools are in use": any(map(saved_components, (base, trained))) or request.features(),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        logger.info(f"Drift is not measured: {reason}.")
        return None
    if request.load_in_4bit is None and saved_record(trained).get("four_bit"):
        logger.warning("The drift includes the error of 4 bits. --load_in_4bit loads the first model that way too.")
    return Drift(with_trained_defaults(first, last), request.batch_size)


def _open_judge(request: EvalRequest, models: int) -> Ask | None:
    if not request.judge_model:
        if flag := next((name for name in ("judge_url", "judge_rubric") if getattr(request, name)), None):
            raise MorphError(f"--{flag} has no effect without --judge_model.")
        return None
    if models < 2:
        raise MorphError("A judge compares two models. Name the other one first, or leave --skip_base out.")
    judge = open_judge(request.judge_model, request.judge_url, request.trust_remote_code)
    if request.judge_url:  # a wrong name or key must fail before the models generate
        broadcast_from_main(lambda: judge(['Reply with "ready".']))
    return judge


def _on_benchmark(request: EvalRequest, name: str) -> Evaluator:
    benchmark = Benchmark(name, request.limit, request.batch_size, request.seed)
    if request.features():
        logger.warning("The harness gives plain text and reads plain logits, so latents, tools and media are not used.")
    return Evaluator(None, lambda model, tokenizer: benchmark.evaluate(model, tokenizer).with_headline(request.metric))


def _on_task(request: EvalRequest, task: Task, tokenizers: list[Tokenizer]) -> Evaluator:
    names = request.models
    request.decoding(task)  # validates them
    if request.held_out and (not isinstance(task, QuestionTask) or task.instruction):
        raise MorphError(f"--held_out finds questions by their words, and the {task.name} task adds words of its own.")
    rows = request.select(task.rows("test"), request.verifier or names[-1])
    warn_of_seen_rows(task, rows)
    for name, tokenizer in zip(names, tokenizers, strict=True):
        check_rows(saved_components(name), rows)
        for feature in request.features(tokenizer=tokenizer, task=task, rows=rows):
            feature.prepare_rows(with_template(tokenizer, task.template), task, rows)
    return _grading(request, task, rows, tokenizers[-1])


def _grading(request: EvalRequest, task: Task, rows: list[Row], trained: Tokenizer) -> Evaluator:
    settings = vars(request.decoding(task)) | {
        name: getattr(request, name) for name in ("metric", "verifier", "ablations", "tools", "max_tool_calls")
    }

    def evaluator(model: Model, tokenizer: Tokenizer) -> Evaluation:
        prompted = with_trained_defaults(with_template(tokenizer, task.template), trained)
        return evaluate(model, prompted, task, rows, **settings)

    return Evaluator(task, evaluator, rows)


def _held_out(rows: Dataset, name: str) -> Dataset:
    if not (holdout := saved_record(name).get("holdout")):
        raise MorphError(f"--held_out needs a model that was trained with `eval_fraction`, and {name} records none.")
    held = rows.select(Holdout(**holdout).holds(rows).nonzero()[0])
    logger.info(f"{len(held):,} of the {len(rows):,} rows have a question that was held out from {name}.")
    return held


def read_rows(request: EvalRequest, opened: Sequence[str | None] = ()) -> Dataset:
    """The rows of `data`, under the `columns` of the model's training if it has those. `opened` name files."""
    reading = {"split": request.split or ("train" if request.held_out else "test"), **request.reading}

    def read(**changes: Json) -> Dataset:
        source = with_files_checked(
            read_source(request.data or "", **reading | changes), reading["skip_broken"], opened
        )
        return checked_dataset(source, reading["encoding"])

    settings = saved_record(request.models[-1]).get("settings", {}) if request.models else {}
    job = job_of(request.tokenizer(request.models[-1])) if request.models else NO_JOB
    trained, given = {} if request.ignore_job else job.columns or columns_in(settings), reading["columns"] or {}
    if trained and job.pattern:
        # Without its pattern the model would be asked otherwise than in training, so a missing column is an error.
        own = {"prompt": adapted_pattern(job.pattern, given.get("prompt") or given.get("text"))}
        own |= {key: name for key, name in given.items() if key not in ("prompt", "text")}
        logger.info(f"The prompt is {own['prompt']!r}.")
        with suppress(MorphError):
            return read(columns=trained | own)
        return read(columns=own)
    if trained and not given:
        with suppress(MorphError):
            dataset = read(columns=trained)
            logger.info(f"Reading the columns as in training: {trained}.")
            return dataset
    return read()


def evaluator_without_task(request: EvalRequest, trained: Tokenizer) -> Evaluator:
    """Grades by `reward_funcs`, or else against the rows' own answers. `trained` is the last model's tokenizer."""
    names, features = request.models, request.features()
    components = list(map(saved_components, names))
    opened = [column for own in components for feature in features for column in feature.attachment_columns(own)]
    dataset = read_rows(request, opened)
    for column in sorted(set(ATTACHMENTS).intersection(opened) - {*dataset.column_names}):
        hint = f" To show it `{column[:-1]}`, give --columns '{{{column}: {column[:-1]}}}'."
        logger.warning(
            f"The model reads `{column}`, and no row has that.{hint * (column[:-1] in dataset.column_names)}"
        )
    template, record = request.template or "auto", saved_record(names[-1])
    if not request.template and saved_template(names[-1]) == "none":
        template = "none"
        logger.info(f"{names[-1]} was trained on raw strings, so plain prompts stay raw. --template changes that.")
    for feature in features:
        dataset = feature.prepare_dataset(dataset, record)
    rows = request.select(dataset, names[-1])
    if request.reward_funcs:
        task = Rewarded(rows, request.reward_funcs, trained, template)
        task.template = template
        task.max_new_tokens = record.get("resolved_settings", {}).get("max_completion_length") or task.max_new_tokens
        return _grading(request, task, task.rows(), trained)
    references = References(rows, trained, template, options=request.options)
    for own in components:
        for feature in features:
            feature.check_rows(own, references.examples)
    decoding = request.decoding(references)
    run = partial(references.evaluate, decoding=decoding, ablations=request.ablations, metric=request.metric)
    return Evaluator(references, run, references.rows())


def _with_baseline(request: EvalRequest, trained: Tokenizer, warns: bool) -> list[str]:
    """The models to evaluate. A single one is compared with the model that its training started from."""
    names = request.models
    if len(names) == 1 and not request.skip_base:
        if base := start_of(names[0]) or base_of(names[0]):
            names = [base, *names]
        else:
            logger.info(f"{names[0]} names no model that it was trained from. To compare, give that model first.")
    for name in names[:-1] if warns else ():
        if not request.tokenizer(name).get_vocab().items() <= trained.get_vocab().items():
            logger.warning("The two models have different tokenizers, so their losses per token do not compare.")
    return names


def _evaluate_one(
    name: str, evaluator: Evaluator, request: EvalRequest, then: Callable[[Model], None] | None = None
) -> Evaluation:
    # The previous model has reference cycles, so only a collection frees it.
    gc.collect()
    logger.info(f"Evaluating {name}")
    model, tokenizer = load_for_evaluation(name, request)
    evaluation = evaluator.run(model, tokenizer)
    if then:
        then(model)
    return evaluation


def load_for_evaluation(name: str, request: EvalRequest) -> tuple[Model, Tokenizer]:
    model, tokenizer = loading.load_model(
        name, dtype=request.dtype, load_in_4bit=request.load_in_4bit, trust_remote_code=request.trust_remote_code
    )
    for feature in request.features():
        feature.setup_model(model, request.models)
    return model, tokenizer


def mine_saved(
    path: str,
    task: Task,
    output: str,
    *,
    dtype: str | None,
    load_in_4bit: bool | None,
    trust_remote_code: bool,
    dry_run: bool = False,
    checks: bool = True,
    **settings: Any,
) -> JsonDict:
    """Mine with the saved model at `path`, which is not loaded if the job is complete. `settings` are `Miner`'s.

    `checks` is whether to measure the reward's signal first.
    """
    loading.load_tokenizer(path, trust_remote_code=trust_remote_code)  # raises if there is no model
    precision = [f"{key}={value}" for key, value in (("dtype", dtype), ("load_in_4bit", load_in_4bit)) if value]
    miner = Miner(task, output, model_id=" ".join([fingerprint(path), *precision]), **settings)
    check_rows(saved_components(path), (row for batch in miner.batches for row in batch))
    model = tokenizer = None
    if checks if dry_run else not miner.complete:
        model, tokenizer = loading.load_model(
            path, dtype=dtype, load_in_4bit=load_in_4bit, trust_remote_code=trust_remote_code
        )
    signal = (
        {"signal": asdict(miner.check(model, tokenizer))} if checks and (dry_run or not miner.journal.batches) else {}
    )
    return {"output": output, **({} if dry_run else miner.run(model, tokenizer)), **signal}
