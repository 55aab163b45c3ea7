"""Checking every stage of a pipeline before the first one runs: settings, data, templates and rewards.

No weights are loaded. Each stage predicts the `ModelInfo` of its result, against which the later stages are checked.
"""

import copy
from dataclasses import replace
from pathlib import Path

from morph_trl.evaluation.journal import FORMATS
from morph_trl.export.merge import check_dtype
from morph_trl.methods import METHODS
from morph_trl.models.base_digest import check_base
from morph_trl.models.saved import adapter_base
from morph_trl.pipeline.eval_stage import check_evaluation_options
from morph_trl.pipeline.inputs import gather_inputs
from morph_trl.pipeline.policy import check_model, starting_model
from morph_trl.pipeline.rounds import ROUNDS
from morph_trl.pipeline.spec import START, Pipeline, Step, flatten
from morph_trl.pipeline.validation import check_options
from morph_trl.stage.hooks import ModelInfo, stage_features
from morph_trl.utils.errors import MorphError
from morph_trl.utils.paths import OTHER_MODELS, PATH_OPTIONS


def check_pipeline(pipeline: Pipeline) -> None:
    _check_inputs_are_kept(pipeline)
    models, first = {}, pipeline.steps[0].settings
    if pipeline.model:
        revision = first.get("model_revision")
        models[START] = ModelInfo.of(pipeline.model, revision, bool(first.get("trust_remote_code")))
        check_base(pipeline.model, adapter_base(pipeline.model, revision))
    mined = None
    for step in pipeline.steps:
        if step.kind == ROUNDS:
            models[step.name] = models[str(step.source)]
            continue
        try:
            check_evaluation_options(step, models, pipeline.folder)
            if step.kind in METHODS:
                models[step.name] = _check_training(step, models, mined, pipeline.folder)
                mined = None
                continue
            check_dtype(step.settings.get("dtype"))
            if step.feature_kind:
                models[step.name] = step.feature_kind.check(models[str(step.source)], **step.options())
            elif step.kind == "mine":
                mined = step.settings.get("format", "dpo")
            elif step.against:
                _check_same_prompts(step, next(other for other in pipeline.steps if other.name == step.against))
        except MorphError as error:
            raise MorphError(f"Stage {step.name}: {error}") from error


def _check_inputs_are_kept(pipeline: Pipeline) -> None:
    """Refuse an input inside a stage's folder, which would be moved away or overwritten before it is read."""
    base = pipeline.model and adapter_base(pipeline.model)
    inputs = [("The starting model", pipeline.model, 0), ("The starting adapter's base", base, 0)]
    for index, step in enumerate(pipeline.steps):  # an earlier stage's output is a valid input
        values = [*map(step.settings.get, PATH_OPTIONS), *map(step.settings["task_options"].get, PATH_OPTIONS)]
        inputs += [(f"An input of stage {step.name}", path, index) for path in flatten(values)]
    for what, path, index in inputs:
        for step in pipeline.steps[index:] if isinstance(path, str) else ():
            if Path(str(path)).resolve().is_relative_to((pipeline.folder / step.name).resolve()):
                raise MorphError(
                    f"{what}, {path}, lies in this pipeline's `output_dir`, where stage {step.name} would replace it. "
                    "Nothing was changed. Choose another `--output_dir`, or copy it elsewhere first."
                )


def _check_training(step: Step, models: dict[str, ModelInfo], mined: str | None, folder: Path) -> ModelInfo:
    """Returns the predicted result. `mined` is the format of the rows that a `mine` stage will write for this one."""
    model = models.get(step.source or "")
    source = (model.path or str(folder / str(step.source))) if model else None
    stage = step.stage(source, folder / step.name)
    others = {option: Path(str(stage.given.get(option))) for option in OTHER_MODELS}
    earlier = {folder / name: made.tokenizer for name, made in models.items()}
    stage.pending = {option: earlier[path] for option, path in others.items() if path in earlier}
    with starting_model(stage):
        model = model or replace(ModelInfo.of(stage.model.model_name_or_path), path=None)
        model = replace(model, tokenizer=copy.deepcopy(model.tokenizer))  # the stage may change its template
        check_model(stage, replace(model, predicted=model.predicted or bool(stage.data.verifier)))
        if mined is None:
            inputs = gather_inputs(stage, model.tokenizer, model.components, config=model.config)
            model = replace(model, components=inputs.components)
        else:
            other_type = METHODS[FORMATS[mined]].dataset_type is not stage.method.dataset_type
            other_type &= not (stage.method.labelled and mined != "sft")
            if other_type or stage.data.dataset_name or stage.data.pretrain:
                raise MorphError(
                    f"The `mine` before it writes rows for a {FORMATS[mined]} stage with no data of its own."
                )
            check_options(stage)
        for feature in stage_features(stage, also=model.features):
            model = feature.predict(model, mined)
    if mined == "labelled" and stage.method.supervised and "verifier" not in model.components:
        raise MorphError(
            "The `mine` before it labels answers for a verifier, and this stage trains none. Give it "
            "`components: verifier`, and a `start_from` that is not an adapter without one."
        )
    return replace(model, is_adapter=model.is_adapter or stage.model.use_peft, predicted=True)


def _check_same_prompts(step: Step, baseline: Step) -> None:
    ours, theirs = (
        side.task().rows("test")["prompt"] if side.has_task else [side.settings["data"]] for side in (step, baseline)
    )
    if any(one != other for one, other in zip(ours, theirs, strict=False)):
        raise MorphError(
            f"{baseline.name} has other prompts, so `against` cannot pair them. Give both the same task or data."
        )
