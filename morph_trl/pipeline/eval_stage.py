"""A pipeline's `eval` and `mine` stages: the check of their options, and an evaluation on a task or on `data`."""

from collections.abc import Mapping
from dataclasses import replace
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from types import UnionType

from morph_trl.data.job import job_of
from morph_trl.data.templates import is_named
from morph_trl.evaluation.baselines import with_baselines
from morph_trl.evaluation.completions import Decoding, with_default_system, with_template
from morph_trl.evaluation.hooks import FeatureOptions, check_rows, evaluation_features, feature_names
from morph_trl.evaluation.mining import Miner
from morph_trl.evaluation.prompting import Ungraded
from morph_trl.evaluation.results import Evaluation
from morph_trl.evaluation.running import evaluate
from morph_trl.evaluation.selection import limit_rows
from morph_trl.fastpath.beams import check_beams
from morph_trl.feature import FUNCTIONS
from morph_trl.models.saved import saved_record
from morph_trl.pipeline.eval_task import warn_of_seen_rows, with_training
from morph_trl.pipeline.evaluate import EvalRequest, evaluator_without_task, read_rows
from morph_trl.pipeline.spec import EVAL_READING, Step, flatten
from morph_trl.rewards.registry import get_reward
from morph_trl.stage.hooks import ModelInfo
from morph_trl.stage.recipes import columns_in
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Model, Tokenizer

_DECODING = ("samples", "temperature", "max_new_tokens", "batch_size", "seed", "num_beams")
_OPTION_TYPES: dict[str, type | UnionType] = {
    **dict.fromkeys(("limit", "sample", "samples", "max_new_tokens", "batch_size", "seed", "num_beams"), int),
    **dict.fromkeys(("temperature", "min_gap"), int | float),
    **dict.fromkeys(("metric", "data", "system_prompt"), str),
    "keep_unfinished": bool,
}


def evaluate_step(step: Step, source: str, model: Model, tokenizer: Tokenizer) -> Evaluation:
    job = job_of(tokenizer)
    if not step.has_task and job.task and not step.settings.get("reward_funcs"):  # the model's own task grades
        step = replace(
            step, settings=step.settings | {"task": job.task, "task_options": {"test_data": step.settings["data"]}}
        )
    if step.has_task:
        task = with_training(step.task(job), job, saved_record(source))
        rows, prompted = step.round and step.round.validation_rows(task), _prompted(step, tokenizer, task.template)
        evaluation = evaluate(model, prompted, task, rows, **step.options())
        if step.round:
            return evaluation
        warn_of_seen_rows(task, evaluation.rows)
        return with_baselines(task, evaluation)
    request = _request(step, [source])
    for feature in request.features():
        feature.check([source])
        feature.setup_model(model, [source])
    prompted = _prompted(step, tokenizer, request.template)
    stays_raw = not tokenizer.chat_template and not is_named(request.template)  # as in training on plain prompts
    evaluator = evaluator_without_task(request, tokenizer if stays_raw else prompted)
    assert evaluator.task is not None
    return with_baselines(evaluator.task, evaluator.run(model, prompted))


def _prompted(step: Step, tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    """A starting model gets the pipeline's `system_prompt`, which the trained models have in their templates."""
    system = step.settings.get("system_prompt")
    return with_default_system(with_template(tokenizer, template), system) if system else tokenizer


def _request(step: Step, models: list[str]) -> EvalRequest:
    """The flags of `morph-trl eval` that a stage with `data` and no task stands for."""
    reading = {name.removeprefix("dataset_"): step.settings.get(name) for name in EVAL_READING if "pattern" not in name}
    reading["columns"] = columns_in(step.settings)
    return EvalRequest(
        models=models,
        data=step.settings["data"],
        reading=reading,
        template=step.settings.get("template"),
        reward_funcs=flatten([step.settings.get("reward_funcs") or []]),
        **step.options(),
    )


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
    options, mining = step.options(), step.kind == "mine"
    for key, value in step.settings.items():
        if value is not None and not isinstance(value, _OPTION_TYPES.get(key, object)):
            raise MorphError(f"`{key}` cannot be {value!r}.")
    check_beams(options.get("num_beams", 1), models[str(step.source)].components)
    if not step.has_task:
        if verifier:
            raise MorphError("`verifier` has no effect without a `task`. Leave it out.")
        if step.settings.get("task_options"):
            raise MorphError("`task_options` has no effect without a `task`. Leave it out.")
        request = _request(step, [])
        request.decoding(Ungraded())  # validates them
        limit_rows(read_rows(request), request.limit, request.sample)
        list(map(get_reward, request.reward_funcs or ()))
        return
    task = step.task()
    if components := models[str(step.source)].components:
        check_rows(components, task.rows("train" if mining else "test"))
    if step.round:
        step.round.validation_rows(task)
    if mining:
        Miner(task, folder / "_unwritten.jsonl", model_id="", **options)
        return
    limit_rows(task.rows("test"), options.get("limit"), options.get("sample"))
    own = FeatureOptions(**{key: options.get(key) for key in ("ablations", "tools", "max_tool_calls")})
    evaluation_features(feature_names(own), own)  # their constructors validate the options
    defaults = signature(evaluate).parameters
    Decoding.of(task, **{key: options.get(key, defaults[key].default) for key in _DECODING})
