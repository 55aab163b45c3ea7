"""`eval` and `mine` on saved models. Options and data are validated before any weights load."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType
from typing import TYPE_CHECKING, Any

from datasets import Dataset

from morph_trl.data.attachment_checks import with_files_checked
from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.data.holdout import Holdout
from morph_trl.data.read import checked_dataset, read_source
from morph_trl.evaluation.completions import Decoding, limit_rows, with_template, with_trained_defaults
from morph_trl.evaluation.files import check_output, json_lines, write_output
from morph_trl.evaluation.hooks import EvaluationFeature, FeatureOptions, check_rows, evaluation_features, feature_names
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.references import References
from morph_trl.evaluation.results import Evaluation, compare, conclusion
from morph_trl.evaluation.running import evaluate
from morph_trl.feature import FUNCTIONS
from morph_trl.models import loading
from morph_trl.models.saved import base_of, fingerprint, saved_components, saved_record, saved_template
from morph_trl.tasks import get_task
from morph_trl.tasks.base import Task
from morph_trl.tasks.questions import QuestionTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Model, Tokenizer

if TYPE_CHECKING:
    from morph_trl.pipeline.spec import Step
    from morph_trl.stage.hooks import ModelInfo

Evaluator = Callable[["Model", "Tokenizer"], Evaluation]
_DECODING = ("samples", "temperature", "max_new_tokens", "batch_size", "seed")
_OPTION_TYPES: dict[str, type | UnionType] = {
    **dict.fromkeys(("limit", "samples", "max_new_tokens", "batch_size", "seed"), int),
    **dict.fromkeys(("temperature", "min_gap"), int | float),
    "keep_unfinished": bool,
}


@dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """One model or two, and the command's flags. `reading` holds options of `read_source`."""

    models: list[str]
    task: str | None
    task_options: JsonDict
    data: str | list[str] | None
    split: str | None
    reading: JsonDict
    template: str | None
    held_out: bool
    skip_base: bool
    limit: int | None
    samples: int
    temperature: float | None
    max_new_tokens: int | None
    batch_size: int
    seed: int
    verifier: str | None
    ablations: list[str] | None
    tools: list[str] | None
    max_tool_calls: int | None
    dtype: str | None
    load_in_4bit: bool | None
    trust_remote_code: bool
    output: str | None

    @property
    def options(self) -> FeatureOptions:
        return FeatureOptions(self.verifier, self.ablations, self.tools, self.max_tool_calls)

    def features(self, **signs: Any) -> list[EvaluationFeature]:
        """The features that the flags, the models and `signs`, which are arguments of `feature_names`, switch on."""
        return evaluation_features(feature_names(self.options, paths=self.models, **signs), self.options)

    def decoding(self, task: Task) -> Decoding:
        return Decoding.of(task, self.samples, self.temperature, self.max_new_tokens, self.batch_size, self.seed)

    def tokenizer(self, name: str) -> Tokenizer:
        return loading.load_tokenizer(name, trust_remote_code=self.trust_remote_code)


def evaluate_saved(request: EvalRequest) -> JsonDict:
    """The last model's metrics, and their paired difference from the first's."""
    names, options = request.models, request.task_options
    if request.output:
        check_output(request.output, [*names, request.verifier, options.get("data"), options.get("test_data")])
    tokenizers = list(map(request.tokenizer, names))
    for feature in request.features():
        feature.check(names)
    names, evaluator = _on_task(request, tokenizers) if request.task else _on_references(request, tokenizers[-1])

    *others, last = (_evaluate_one(name, evaluator, request) for name in names)
    result, rows = {"model": names[-1], **last.to_json()}, last.rows
    if others:
        (first,) = others
        difference = compare(first, last)
        result["baseline"] = {"model": names[0], **first.to_json()}
        result |= {"difference": difference, "conclusion": conclusion(difference, *names)}
        kept = ("completion", "score", "finished", "metrics")
        rows = [row | {"baseline": {key: old[key] for key in kept}} for old, row in zip(first.rows, rows, strict=True)]
    if request.output:
        write_output(request.output, json_lines(rows))
    return result


def _on_task(request: EvalRequest, tokenizers: list[Tokenizer]) -> tuple[list[str], Evaluator]:
    names, task = request.models, get_task(str(request.task), **request.task_options)
    decoding = request.decoding(task)
    if request.held_out and (not isinstance(task, QuestionTask) or task.instruction):
        raise MorphError(f"--held_out finds questions by their words, and the {task.name} task adds words of its own.")
    rows = task.rows("test")
    rows = limit_rows(_held_out(rows, request.verifier or names[-1]) if request.held_out else rows, request.limit)
    for name, tokenizer in zip(names, tokenizers, strict=True):
        check_rows(saved_components(name), rows)
        for feature in request.features(tokenizer=tokenizer, task=task, rows=rows):
            feature.prepare_rows(with_template(tokenizer, task.template), task, rows)
    settings = vars(decoding) | {
        name: getattr(request, name) for name in ("verifier", "ablations", "tools", "max_tool_calls")
    }

    def evaluator(model: Model, tokenizer: Tokenizer) -> Evaluation:
        return evaluate(model, with_trained_defaults(tokenizer, tokenizers[-1]), task, rows, **settings)

    return names, evaluator


def _held_out(rows: Dataset, name: str) -> Dataset:
    if not (holdout := saved_record(name).get("holdout")):
        raise MorphError(f"--held_out needs a model that was trained with `eval_fraction`, and {name} records none.")
    held = rows.select(Holdout(**holdout).holds(rows).nonzero()[0])
    logger.info(f"{len(held):,} of the {len(rows):,} rows have a question that was held out from {name}.")
    return held


def _on_references(request: EvalRequest, trained: Tokenizer) -> tuple[list[str], Evaluator]:
    names, features = request.models, request.features()
    components = list(map(saved_components, names))
    reading = {"split": request.split or ("train" if request.held_out else "test"), **request.reading}
    opened = [column for own in components for feature in features for column in feature.attachment_columns(own)]
    dataset = checked_dataset(
        with_files_checked(read_source(str(request.data), **reading), reading["skip_broken"], opened),
        reading["encoding"],
    )
    for column in sorted(set(ATTACHMENTS).intersection(opened) - {*dataset.column_names}):
        hint = f" To show it `{column[:-1]}`, give --columns '{{{column}: {column[:-1]}}}'."
        logger.warning(
            f"The model reads `{column}`, and no row has that.{hint * (column[:-1] in dataset.column_names)}"
        )
    template = request.template or "auto"
    if not request.template and saved_template(names[-1]) == "none":
        template = "none"
        logger.info(f"{names[-1]} was trained on raw strings, so plain prompts stay raw. --template changes that.")
    for feature in features:
        dataset = feature.prepare_dataset(dataset, saved_record(names[-1]))
    rows = _held_out(dataset, names[-1]) if request.held_out else dataset
    references = References(rows, trained, template, request.limit, request.options)
    for own in components:
        for feature in features:
            feature.check_rows(own, references.examples)
    decoding = request.decoding(references)
    if len(names) == 1 and not request.skip_base:
        if base := base_of(names[0]):
            names = [base, *names]
        else:
            logger.info(f"{names[0]} names no model that it was trained from. To compare, give that model first.")
    for name in names[:-1]:
        if not request.tokenizer(name).get_vocab().items() <= trained.get_vocab().items():
            logger.warning("The two models have different tokenizers, so their losses per token do not compare.")
    return names, lambda model, tokenizer: references.evaluate(model, tokenizer, decoding, ablations=request.ablations)


def _evaluate_one(name: str, evaluator: Evaluator, request: EvalRequest) -> Evaluation:
    # The previous model has reference cycles, so only a collection frees it.
    gc.collect()
    logger.info(f"Evaluating {name}")
    model, tokenizer = loading.load_model(
        name, dtype=request.dtype, load_in_4bit=request.load_in_4bit, trust_remote_code=request.trust_remote_code
    )
    for feature in request.features():
        feature.setup_model(model, request.models)
    return evaluator(model, tokenizer)


def mine_saved(
    path: str,
    task: Task,
    output: str,
    *,
    dtype: str | None,
    load_in_4bit: bool | None,
    trust_remote_code: bool,
    dry_run: bool = False,
    **settings: Any,
) -> JsonDict:
    """Mine with the saved model at `path`, which is not loaded if the job is complete. `settings` are `Miner`'s."""
    loading.load_tokenizer(path, trust_remote_code=trust_remote_code)  # raises if there is no model
    precision = [f"{key}={value}" for key, value in (("dtype", dtype), ("load_in_4bit", load_in_4bit)) if value]
    miner = Miner(task, output, model_id=" ".join([fingerprint(path), *precision]), **settings)
    check_rows(saved_components(path), (row for batch in miner.batches for row in batch))
    model = tokenizer = None
    if dry_run or not miner.complete:
        model, tokenizer = loading.load_model(
            path, dtype=dtype, load_in_4bit=load_in_4bit, trust_remote_code=trust_remote_code
        )
    signal = {"signal": asdict(miner.check(model, tokenizer))} if dry_run or not miner.journal.batches else {}
    return {"output": output, **({} if dry_run else miner.run(model, tokenizer)), **signal}


def check_evaluation_options(step: Step, models: Mapping[str, ModelInfo], folder: Path) -> None:
    """Before a pipeline runs, validate any stage's `verifier`, and the options of an `eval` or `mine` stage.

    Args:
        step: The stage.
        models: By name, the starting model and those that earlier stages will save.
        folder: The pipeline's output folder.
    """
    if verifier := str(step.settings.get("verifier") or ""):
        check_judge = resolve_name(FUNCTIONS["check_judge"])
        if name := next((name for name in models if (folder / name).resolve() == Path(verifier).resolve()), None):
            check_judge(f"The model of {name}", components=models[name].components)
        else:
            check_judge(verifier)
    if step.kind not in ("eval", "mine"):
        return
    task, options, mining = step.task(), step.options(), step.kind == "mine"
    for key, value in options.items():
        if value is not None and not isinstance(value, _OPTION_TYPES.get(key, object)):
            raise MorphError(f"`{key}` cannot be {value!r}.")
    if components := models[str(step.source)].components:
        check_rows(components, task.rows("train" if mining else "test"))
    if step.round:
        step.round.validation_rows(task)
    if mining:
        Miner(task, folder / "_unwritten.jsonl", model_id="", **options)
        return
    limit_rows(task.rows("test"), options.get("limit"))
    own = FeatureOptions(**{key: options.get(key) for key in ("ablations", "tools", "max_tool_calls")})
    evaluation_features(feature_names(own), own)  # their constructors validate the options
    defaults = signature(evaluate).parameters
    Decoding.of(task, **{key: options.get(key, defaults[key].default) for key in _DECODING})
