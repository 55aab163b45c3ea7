"""`push_to_hub` in a stage and in a pipeline: checked before any training, and done once all else is saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from morph_trl.errors import MorphError
from morph_trl.evaluation.results import Evaluation
from morph_trl.modeling.loading import saved_record
from morph_trl.modeling.record import write_record
from morph_trl.shipping.card import evaluated, logged
from morph_trl.shipping.hub import Repository, push
from morph_trl.trainers.publishing import kept_step

if TYPE_CHECKING:
    from morph_trl.pipeline.options import Stage
    from morph_trl.pipeline.spec import Step

_KEYS = {"hub_model_id": "name", "hub_private_repo": "private", "hub_revision": "revision", "hub_token": "token"}


def open_repository(stage: "Stage") -> None:
    """Before the weights are loaded."""
    if stage.args.push_to_hub and stage.args.should_save:
        Repository.of(stage.args).open()


def publish_stage(stage: "Stage") -> None:
    args = stage.args
    if args.push_to_hub and args.should_save:
        push(Path(args.output_dir), Repository.of(args), trust_remote_code=args.trust_remote_code)


def measured_in_training(trainer: Any, last: Evaluation | None) -> list[dict[str, Any]]:
    """For the record, from which a card is written. A figure with an interval takes the place of the logged one."""
    rows = evaluated(last, "held-out prompts") if last else []
    exact = {row["metric"] for row in rows}
    others = logged(trainer.state.log_history, kept_step(trainer))
    return rows + [row for row in others if not (row["metric"] in exact and row["on"].startswith("held-out"))]


def take_repository(shared: dict[str, Any], overrides: dict[str, Any], folder: Path) -> Repository | None:
    """Where a pipeline's last model goes. Its keys are taken out of both layers, so that no stage pushes or reruns."""
    given = shared | overrides
    if not isinstance(wanted := given.get("push_to_hub", False), bool):
        raise MorphError(f"`push_to_hub` takes true or false, not {wanted!r}. The repository goes in `hub_model_id`.")
    if not wanted:
        return None
    if given.get("hub_strategy", "end") != "end" or given.get("hub_always_push"):
        raise MorphError("A pipeline publishes once, at its end. For checkpoints, put `push_to_hub` in one stage.")
    if not isinstance(given.get("hub_private_repo"), bool | None):
        raise MorphError(f"`hub_private_repo` takes true or false, not {given['hub_private_repo']!r}.")
    for key in ("push_to_hub", "hub_strategy", *_KEYS):
        shared.pop(key, None)
        overrides.pop(key, None)
    options = {name: given[key] for key, name in _KEYS.items() if given.get(key) is not None}
    options = {name: value if name == "private" else str(value) for name, value in options.items()}
    return Repository(**{"name": folder.absolute().name} | options)


def share_repository(repository: Repository, steps: Sequence["Step"]) -> None:
    """A stage that publishes by itself keeps the pipeline's token and privacy."""
    if not any(step.makes_model for step in steps):
        raise MorphError("`push_to_hub` has no effect: no stage of this pipeline makes a model.")
    for step in (step for step in steps if step.settings.get("push_to_hub")):
        step.settings = {key: getattr(repository, name) for key, name in _KEYS.items()} | step.settings


def note_evaluations(folder: Path, steps: Sequence["Step"], evaluations: dict[str, Any]) -> None:
    """Add to the last model's record the evaluations of it and of the models that it comes from."""
    makers = {step.name: step for step in steps if step.makes_model}
    if not makers:
        return
    line: list[str | None] = [last := list(makers)[-1]]
    while line[-1] in makers:
        line.append(makers[str(line[-1])].source)
    rows = []
    for step in (step for step in steps if step.name in evaluations and step.source in line):
        model = "this model" if step.source == last else f"after {step.source}" if step.source in makers else "start"
        on = f"test prompts of {str(step.settings['task']).rpartition(':')[2]}"
        rows += evaluated(evaluations[step.name].evaluation, on, model)
    record = saved_record(folder / last)
    own = [row for row in record.get("measured", ()) if "test prompts" not in row["on"]]
    write_record(folder / last, record | {"measured": rows + own})
