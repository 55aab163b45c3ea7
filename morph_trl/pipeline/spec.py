"""Parsing a pipeline's YAML into a list of steps."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter, signature
from itertools import product
from pathlib import Path
from pkgutil import resolve_name

from morph_trl.data.job import NO_JOB, TABLE_TASKS, Job
from morph_trl.data.settings import check_template_name
from morph_trl.evaluation import evaluate
from morph_trl.evaluation.mining import Miner
from morph_trl.feature import STAGE_KINDS
from morph_trl.methods import METHODS
from morph_trl.pipeline.publishing import share_hub_settings, take_hub_settings
from morph_trl.pipeline.rounds import MINED_FORMAT, ROUNDS, Round, take_round_options
from morph_trl.stage.hooks import StageKind
from morph_trl.stage.options import SFT_ONLY, Stage, table_options
from morph_trl.stage.parsing import check_not_blank, option_names, parse_stage
from morph_trl.stage.recipes import current_names, find_code_beside, find_recipe, read_mapping, read_recipe
from morph_trl.tasks import Task, get_task
from morph_trl.tasks.registry import task_of_job
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.paths import OTHER_MODELS, expand_paths
from morph_trl.utils.types import Json, JsonDict, Kwargs

LOADING = ("dtype", "load_in_4bit", "trust_remote_code", "model_revision")
_TASK = ("task", "task_options", "template")
# An `eval` stage has these only as its own keys: at the top level they are meant for other kinds of stage.
_EVAL_OWN = ("data", "reward_funcs")
EVAL_READING = ("dataset_config", "columns", "prompt_pattern", "encoding", "skip_broken")
_GENERATING: dict[str, Callable] = {"eval": evaluate, "mine": Miner}
# The pipeline sets these for each stage.
_CHAINED = ("model_name_or_path", "output_dir", "resume_from_checkpoint")
# These describe a model from scratch, so at the top level they go only to the stages that start one.
_NEW_MODEL = ("architecture", "architecture_config", "tokenizer")
MAX_STAGES = 100
START = "start"  # the name by which stages refer to the pipeline's `model_name_or_path`


@dataclass
class Step:
    """One entry of a pipeline's `stages`.

    Args:
        name: Its number and label, as in "2-sft". Also the name of its folder.
        kind: A key of `METHODS` or `STAGE_KINDS`, "eval", "mine" or "rounds".
        source: The step whose model it starts from. None if it starts from scratch.
        against: The `eval` step that it is compared with.
        round: Its place in a `rounds` block, if it is in one.
    """

    name: str
    kind: str
    settings: JsonDict
    source: str | None = START
    against: str | None = None
    round: Round | None = None

    @property
    def label(self) -> str:
        return self.name.partition("-")[2]

    @property
    def feature_kind(self) -> StageKind | None:
        return resolve_name(STAGE_KINDS[self.kind]) if self.kind in STAGE_KINDS else None

    @property
    def makes_model(self) -> bool:
        return not self.feature_kind.files if self.feature_kind else self.kind in (*METHODS, ROUNDS)

    @property
    def has_task(self) -> bool:
        """False for an `eval` stage that grades against the answers in its `data`, or by its `reward_funcs`."""
        return self.kind != "eval" or bool(self.round or self.settings.get("task") or not self.settings.get("data"))

    def task(self, job: Job = NO_JOB) -> Task:
        """`job` is that of the model which the step runs. Its labels or schema apply, if it is for the same task."""
        if not self.settings.get("task"):
            or_data = ", or `data` with answers" * (self.kind == "eval" and not self.round)
            raise MorphError(f"A stage of the kind {self.kind} needs a `task`{or_data}.")
        name = self.settings["task"]
        options = self.settings.get("task_options", {}) | table_options(name, self.settings)
        if name in TABLE_TASKS and (data := self.settings.get("dataset_name")):
            options = {"data": data} | options
        if held_out := self.settings.get("eval_data"):  # which training took for the task's test split
            options = {"test_data": held_out} | options
        task = task_of_job(job, **options) if job.task == name else get_task(name, **options)
        # A base model has no chat template, and must be evaluated in the one that it will be trained in.
        task.template = self.settings.get("template") or task.template
        check_template_name(task.template)
        return task

    def options(self) -> Kwargs:
        """The keyword arguments of the function behind a step that does not train."""
        options = {key: value for key, value in self.settings.items() if key not in _TASK}
        if self.feature_kind:  # its own `data` replaces the task
            return options | {"task": None if options.get("data") else self.task()}
        others = (*LOADING, *_EVAL_OWN, *EVAL_READING, "system_prompt", "dataset_name", "eval_data")
        return {key: value for key, value in options.items() if key not in others}

    def stage(self, model: str | None, folder: Path, resume: str | None = None) -> Stage:
        """Parse a training step, once its starting model is known."""
        stage = parse_stage(self.kind, self.settings | {"model_name_or_path": model, "output_dir": str(folder)})
        stage.args.resume_from_checkpoint = resume
        return stage


@dataclass
class Pipeline:
    title: str
    model: str | None
    folder: Path
    steps: list[Step]
    hub: JsonDict = field(default_factory=dict)  # the Hub options for pushing the last model


def flatten(values: Iterable[Json]) -> list[Json]:
    """The items of options that each take one value or a list."""
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _option_names(kind: str) -> set[str]:
    if kind in METHODS:
        return option_names(kind) - set(_CHAINED) | {"env"}
    others = () if kind in STAGE_KINDS else (*LOADING, "system_prompt") if kind == "eval" else LOADING
    return _parameters(kind).keys() - {"model_id", "reading"} | {*_TASK, *others}


def _unused(step: Step) -> set[str]:
    return _unused_fields(step.kind, step.settings) if step.kind in METHODS else set()


def _unused_fields(kind: str, settings: JsonDict) -> set[str]:
    return {*METHODS[kind].config_class.unused_fields(settings), *(SFT_ONLY if kind != "sft" else ())}


def _parameters(kind: str) -> dict[str, Parameter]:
    """The options of the function behind a stage that does not train."""
    parameters = signature(_GENERATING.get(kind) or resolve_name(STAGE_KINDS[kind]).run).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY}


def read_pipeline(recipe: str, overrides: JsonDict) -> Pipeline:
    """Top-level keys are defaults for every stage that has such an option, and `overrides` win over a stage's own."""
    path = find_recipe(recipe)
    shared, overrides = expand_paths(read_recipe(path)), expand_paths(overrides)
    entries = shared.pop("stages", None)
    if not isinstance(entries, list) or not entries:
        raise MorphError(
            f"{path} needs a list of `stages`. One stage's YAML goes to `morph-trl sft|dpo|grpo --config`."
        )
    if len(entries) > MAX_STAGES:
        raise MorphError(f"{path} has {len(entries):,} stages, over the limit of {MAX_STAGES}.")
    title = path.parent.name if path.stem == "pipeline" else path.stem
    own = {key: overrides.pop(key, shared.pop(key, None)) for key in ("model_name_or_path", "output_dir")}
    if key := next((key for key, value in own.items() if not isinstance(value, str | None)), None):
        raise MorphError(f"`{key}` takes one piece of text, not {own[key]!r:.80}.")
    hub = take_hub_settings(shared, overrides)
    steps: list[Step] = []
    for number, entry in enumerate(entries, 1):
        named = [step for step in steps if not step.round]
        read = partial(_read_step, number, path, shared, overrides)
        is_block = entry == ROUNDS or isinstance(entry, dict) and list(entry) == [ROUNDS]
        steps += _read_rounds(number, read, named, entry) if is_block else [read(named, entry)]
    model = str(own["model_name_or_path"]) if own["model_name_or_path"] else None
    if not model and any(step.source == START for step in steps):
        raise MorphError(f"{path} needs a `model_name_or_path` to start from, or an `architecture` to train first.")
    if model and all(step.source != START for step in steps):
        raise MorphError(f"{path} starts from an `architecture`, so `model_name_or_path` would have no effect.")
    if all(step.source for step in steps) and (key := next((k for k in _NEW_MODEL if k in shared | overrides), None)):
        raise MorphError(f"`{key}` has no effect: no stage starts from an `architecture`.")
    known = set().union(*(_option_names(step.kind) - _unused(step) for step in steps if step.kind != ROUNDS), own)
    known.update(EVAL_READING if not all(step.has_task for step in steps) else ())
    for key in (*shared, *overrides):
        if key not in known:
            raise unknown("option", key, known)
    folder = Path(str(own["output_dir"] or f"output/{title}"))
    for (index, step), option in product(enumerate(steps), OTHER_MODELS):  # an earlier stage, or else a saved model
        makers = [s.name for s in steps[:index] if s.makes_model and not s.round and s.kind != ROUNDS]
        if (other := step.settings.get(option)) == START and model:
            if step.settings.get("model_revision"):
                raise MorphError(
                    f"`{option}: start` cannot follow `model_revision`. Download that, and give its folder."
                )
            step.settings[option] = model
        elif any(other in (name, name.partition("-")[2]) for name in makers):
            step.settings[option] = str(folder / _find_stage(index + 1, "model", other, makers))
    share_hub_settings(hub, steps)
    return Pipeline(title, model, folder, steps, hub)


def _read_rounds(number: int, read: Callable[[list[Step], Json], Step], earlier: list[Step], entry: Json) -> list[Step]:
    """The steps of a `rounds` block. `read` parses one stage, after the given ones."""
    block = dict(read_mapping(f"stage {number}", entry[ROUNDS] if isinstance(entry, dict) else None))
    first = read(earlier, {"eval": {"name": block.pop("name", ROUNDS), "start_from": block.pop("start_from", None)}})
    try:
        method, repeat, validation, patience = take_round_options(block)
        own = {kind: read_mapping(kind, block.get(kind)) for kind in ("mine", method, "eval")}
        for key in ("name", "start_from", "against", "data", "architecture", "push_to_hub", "hub_strategy"):
            if any(key in settings for settings in own.values()):
                raise MorphError(f"`{key}` cannot be set for the stages inside `rounds`.")
    except MorphError as error:
        raise MorphError(f"Stage {number} (rounds): {error}") from error
    own["mine"] = {"format": MINED_FORMAT[method]} | own["mine"]
    steps, source = [], first.source
    for count, kind in [(0, "eval"), *product(range(1, repeat + 1), own)]:
        settings = read([*earlier, Step(first.name, ROUNDS, {})], {kind: own[kind]}).settings
        if kind == "mine" and type(seed := settings.get("seed", 0)) is int:
            settings["seed"] = (seed + count - 1) % 2**32
        place = Round(first.name, count, validation, patience)
        steps.append(Step(f"{first.name}-{count}-{kind}", kind, settings, source, round=place))
        source = steps[-1].name if kind == method else source
    return [*steps, Step(first.name, ROUNDS, {"task_options": {}}, source)]


def _read_step(
    number: int, path: Path, shared: JsonDict, overrides: JsonDict, earlier: list[Step], entry: Json
) -> Step:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1:
        raise MorphError(f"Stage {number} must be a kind with its settings indented under it, as in `- sft:`.")
    ((kind, own),) = entry.items()
    if kind not in (kinds := (*METHODS, *_GENERATING, *STAGE_KINDS)):
        raise MorphError(f"Stage {number}: {unknown('stage', kind, (*kinds, ROUNDS))}")
    own, keys = expand_paths(read_mapping(f"stage {number}", own)), _option_names(kind)
    label = str(own.pop("name", None) or kind)
    if not re.fullmatch(r"\w[\w.-]{0,59}", label):
        raise MorphError(f"Stage {number}: the name {label!r} must be a few letters, digits or dashes.")
    start_from, against = own.pop("start_from", None), own.pop("against", None) if kind == "eval" else None
    included, files = {}, [path]
    if config := own.pop("config", None):
        beside = path.parent / str(config)
        files.append(beside if beside.is_file() else find_recipe(str(config)))
        included = expand_paths({key: value for key, value in read_recipe(files[-1]).items() if key not in _CHAINED})
    sources = {key: own.pop(key) for key in _EVAL_OWN if key in own} if kind == "eval" else {}
    has_task = (included | shared | own | overrides).get("task")
    keys |= set(EVAL_READING if sources and not has_task else ())
    keys |= {"eval_data"} if kind in _GENERATING and has_task else set()
    keys |= {*EVAL_READING, "dataset_name"} if kind in _GENERATING and has_task in TABLE_TASKS else set()
    for key in (*included, *own):
        if key in _CHAINED:
            raise MorphError(f"Stage {number} ({kind}): the pipeline sets `{key}` for each stage. Remove it there.")
        if key not in keys:
            raise MorphError(f"Stage {number} ({kind}): {unknown('option', key, keys)}")
    makers = [step.name for step in earlier if step.makes_model]
    if makers and not (included | own).get("architecture"):
        shared, overrides = ({k: v for k, v in layer.items() if k not in _NEW_MODEL} for layer in (shared, overrides))
    if kind in METHODS:
        shared, overrides = (
            _for_method(kind, layer, own, included | shared | overrides) for layer in (shared, overrides)
        )
    settings = _merge([included, shared, own, overrides], keys)
    if sources.get("reward_funcs") and (has_task or not sources.get("data")):
        raise MorphError(f"Stage {number}: `reward_funcs` grade the prompts in `data`, with no task (`task: null`).")
    if has_task and "data" in sources:
        settings["task_options"] |= {"test_data": sources.pop("data")}
    settings |= sources
    for file in files:
        find_code_beside(file, settings)
    for key, parameter in ({} if kind in METHODS else _parameters(kind)).items():
        check_not_blank(key, settings.get(key, ...), may_be_null=parameter.default is None)
    step = Step(f"{number}-{label}", kind, settings, makers[-1] if makers else START)
    if settings.get("architecture"):
        if start_from:
            raise MorphError(f"Stage {number} has both `architecture` and `start_from`. Remove one.")
        step.source = None
    elif start_from:
        step.source = _find_stage(number, "model", start_from, [START, *makers])
    if (
        kind in STAGE_KINDS
        and settings.get("data")
        and (own.keys() & set(_TASK) or not isinstance(settings["data"], str))
    ):
        raise MorphError(f"Stage {number}: `data` is one source, read with no task. A task's goes in `task_options`.")
    if kind in STAGE_KINDS and step.source == START and (shared | overrides).get("model_revision"):
        raise MorphError(f"Stage {number} cannot pick a `model_revision`. Download that revision, and give its folder.")
    if against:
        step.against = _find_stage(number, "evaluation", against, [s.name for s in earlier if s.kind == "eval"])
    return step


def _for_method(kind: str, layer: JsonDict, own: JsonDict, others: JsonDict) -> JsonDict:
    """Of the pipeline-wide keys in `layer`, those that are meant for a training stage whose own keys are `own`."""
    config = METHODS[kind].config_class
    if key := next((key for key in config.own_meaning if key in layer and key not in own), None):
        raise MorphError(f"`{key}` means something else to {kind} than to other stages. Set it under each stage.")
    kept_out = (*config.own_meaning, *_unused_fields(kind, others | own))
    return {key: value for key, value in layer.items() if key not in kept_out}


def _find_stage(number: int, what: str, name: Json, earlier: list[str]) -> str:
    """The one stage called `name`, with or without its number."""
    found = [full for full in earlier if name in (full, full.partition("-")[2])]
    if len(found) != 1:
        names = ", ".join(found or earlier) or "none"
        raise MorphError(f"Stage {number}: {name!r} does not name one earlier {what}. Choose among: {names}.")
    return found[0]


def _merge(layers: list[JsonDict], keys: set[str]) -> JsonDict:
    """Later layers win. `task_options` and `architecture_config` are merged key by key."""
    settings: JsonDict = {}
    for layer in layers:
        layer = {key: value for key, value in current_names(layer).items() if key in keys}
        if "architecture_config" in layer:
            sizes = read_mapping("architecture_config", layer["architecture_config"])
            layer["architecture_config"] = settings.get("architecture_config", {}) | sizes
        task_options = settings.get("task_options", {}) if layer.get("task") in (None, settings.get("task")) else {}
        settings |= layer | {"task_options": task_options | read_mapping("task_options", layer.get("task_options"))}
    return settings
