"""A pipeline's YAML as a list of steps, checked whole before the first one runs."""

import re
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

from morph_trl.data.templates import check_name
from morph_trl.errors import MorphError, unknown
from morph_trl.evaluation import evaluate
from morph_trl.evaluation.completions import Decoding, first_rows
from morph_trl.evaluation.mining import Miner
from morph_trl.modeling.loading import adapter_base, load_tokenizer
from morph_trl.pipeline.inputs import check_options, gather_inputs
from morph_trl.pipeline.options import TRAINERS, Stage, option_names, parse_stage
from morph_trl.pipeline.policy import check_policy
from morph_trl.pipeline.recipes import current_names, find_recipe, read_mapping, read_recipe
from morph_trl.tasks import Task, get_task

LOADING = ("dtype", "load_in_4bit", "trust_remote_code", "model_revision")
_TASK = ("task", "task_options", "template")
_GENERATING = {"eval": evaluate, "mine": Miner}
KINDS = (*TRAINERS, *_GENERATING)
# The pipeline sets these for each stage.
_CHAINED = ("model_name_or_path", "output_dir", "resume_from_checkpoint")
_NUMBERS = {"limit": int, "samples": int, "max_new_tokens": int, "batch_size": int, "seed": int}
_TYPES: dict[str, Any] = _NUMBERS | {"temperature": int | float, "min_gap": int | float, "keep_unfinished": bool}


@dataclass
class Step:
    name: str
    kind: str
    settings: dict[str, Any]

    def task(self) -> Task:
        if not self.settings.get("task"):
            raise MorphError(f"A stage of the kind {self.kind} needs a `task`.")
        task = get_task(self.settings["task"], **self.settings.get("task_options", {}))
        # A base model has no template, and must be measured in the one that it is about to be trained in.
        task.template = self.settings.get("template") or task.template
        check_name(task.template)
        return task

    def options(self) -> dict[str, Any]:
        """What an `eval` or `mine` step passes to its function."""
        return {key: value for key, value in self.settings.items() if key not in (*_TASK, *LOADING)}

    def stage(self, model: str, folder: Path, resume: str | None = None) -> Stage:
        chained = {"model_name_or_path": model, "output_dir": str(folder)}
        stage = parse_stage(self.kind, self.settings | chained)
        stage.args.resume_from_checkpoint = resume
        return stage


@dataclass
class Pipeline:
    title: str
    model: str
    folder: Path
    steps: list[Step]


def keys_of(kind: str) -> set[str]:
    if kind in TRAINERS:
        return option_names(kind) - set(_CHAINED) | {"env"}
    parameters = signature(_GENERATING[kind]).parameters.values()  # type: ignore[arg-type]
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"model_id"} | {*_TASK, *LOADING}


def read_pipeline(recipe: str, overrides: dict[str, Any]) -> Pipeline:
    """A key beside `stages` is a default, and an override a setting, of every stage that has such a key."""
    path = find_recipe(recipe)
    shared, overrides = read_recipe(path), dict(overrides)
    entries = shared.pop("stages", None)
    if not isinstance(entries, list) or not entries:
        raise MorphError(
            f"{path} needs a list of `stages`. One stage's YAML goes to `morph-trl sft|dpo|grpo --config`."
        )
    title = path.parent.name if path.stem == "pipeline" else path.stem
    own = {key: overrides.pop(key, shared.pop(key, None)) for key in ("model_name_or_path", "output_dir")}
    if not own["model_name_or_path"]:
        raise MorphError(f"{path} needs a `model_name_or_path` to start from.")
    steps = [_step(number, entry, path, shared, overrides) for number, entry in enumerate(entries, 1)]
    known = set().union(*(keys_of(step.kind) for step in steps), own)
    for key in (*shared, *overrides):
        if key not in known:
            raise unknown("option", key, known)
    return Pipeline(title, str(own["model_name_or_path"]), Path(str(own["output_dir"] or f"output/{title}")), steps)


def _step(number: int, entry: Any, path: Path, shared: dict[str, Any], overrides: dict[str, Any]) -> Step:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1:
        raise MorphError(f"Stage {number} must be a kind with its settings indented under it, as in `- sft:`.")
    ((kind, own),) = entry.items()
    if kind not in KINDS:
        raise MorphError(f"Stage {number}: {unknown('stage', kind, KINDS)}")
    own, keys = dict(read_mapping(f"stage {number}", own)), keys_of(kind)
    label = str(own.pop("name", kind))
    if not re.fullmatch(r"\w[\w.-]{0,59}", label):
        raise MorphError(f"Stage {number}: the name {label!r} must be a few letters, digits or dashes.")
    included = {}
    if config := own.pop("config", None):
        beside = path.parent / str(config)
        included = read_recipe(beside if beside.is_file() else find_recipe(str(config)))
        included = {key: value for key, value in included.items() if key not in _CHAINED}
    for key in (*included, *own):
        if key in _CHAINED:
            raise MorphError(f"Stage {number} ({kind}): the pipeline sets `{key}` for each stage. Remove it there.")
        if key not in keys:
            raise MorphError(f"Stage {number} ({kind}): {unknown('option', key, keys)}")
    settings: dict[str, Any] = {}
    for layer in (included, shared, own, overrides):
        layer = {key: value for key, value in current_names(layer).items() if key in keys}
        task_options = settings.get("task_options", {}) if layer.get("task") in (None, settings.get("task")) else {}
        settings |= layer | {"task_options": task_options | read_mapping("task_options", layer.get("task_options"))}
    return Step(f"{number}-{label}", kind, settings)


def check_pipeline(pipeline: Pipeline) -> None:
    """Find every mistake that can be found without weights: in settings, data, templates and rewards."""
    first = pipeline.steps[0].settings
    revision = first.get("model_revision")
    tokenizer = load_tokenizer(
        pipeline.model, trust_remote_code=bool(first.get("trust_remote_code")), revision=revision
    )
    adapted, mined = adapter_base(pipeline.model, revision) is not None, None
    for step in pipeline.steps:
        try:
            if step.kind in TRAINERS:
                stage = step.stage(pipeline.model, pipeline.folder / step.name)
                check_policy(stage, adapted)
                if mined is None:
                    gather_inputs(stage, tokenizer)
                elif mined != step.kind or stage.data.dataset_name:
                    raise MorphError(f"The `mine` before it writes rows for a {mined} stage with no data of its own.")
                else:
                    check_options(stage)
                adapted, mined = adapted or stage.model.use_peft, None
            else:
                _check_generating(step, pipeline.folder)
                mined = step.settings.get("format", "dpo") if step.kind == "mine" else mined
        except MorphError as error:
            raise MorphError(f"Stage {step.name}: {error}") from error


def _check_generating(step: Step, folder: Path) -> None:
    task, options = step.task(), step.options()
    for key, value in options.items():
        if key in _TYPES and value is not None and not isinstance(value, _TYPES[key]):
            raise MorphError(f"`{key}` cannot be {value!r}.")
    if step.settings.get("dtype") not in (None, "auto", "float32", "bfloat16", "float16"):
        raise unknown("dtype", step.settings["dtype"], ("auto", "float32", "bfloat16", "float16"))
    if step.kind == "mine":
        Miner(task, folder / "_unwritten.jsonl", model_id="", **options)
    else:
        first_rows(task.rows("test"), options.pop("limit", None))
        defaults: dict[str, Any] = {
            "samples": 1,
            "temperature": None,
            "max_new_tokens": None,
            "batch_size": 64,
            "seed": 0,
        }
        Decoding.of(task, **defaults | options)
