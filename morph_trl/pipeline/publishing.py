"""`push_to_hub` in a pipeline: checked before any training, and done once all else is saved."""

from pathlib import Path
from typing import TYPE_CHECKING

from morph_trl.export.card import evaluated
from morph_trl.export.hub import Repository, push
from morph_trl.models.record import write_record
from morph_trl.models.saved import saved_record
from morph_trl.pipeline.rounds import ROUNDS
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs

if TYPE_CHECKING:
    from morph_trl.pipeline.report import StageRecord
    from morph_trl.pipeline.spec import Pipeline, Step

_KEYS = {"hub_model_id": "name", "hub_private_repo": "private", "hub_revision": "revision", "hub_token": "token"}
_TESTED = "test prompts of"


def take_hub_settings(shared: JsonDict, overrides: JsonDict) -> JsonDict:
    """Under `push_to_hub`, take the Hub's keys out of both layers, so that no stage pushes or is redone for them."""
    given = shared | overrides
    for key in ("push_to_hub", "hub_private_repo"):
        if not isinstance(given.get(key), bool | None):
            raise MorphError(f"`{key}` takes true or false, not {given[key]!r}. The repository goes in `hub_model_id`.")
    if not given.get("push_to_hub"):
        return {}
    for key in ("push_to_hub", *_KEYS):
        shared.pop(key, None)
        overrides.pop(key, None)
    return {key: given[key] for key in ("push_to_hub", *_KEYS) if given.get(key) is not None}


def share_hub_settings(hub: JsonDict, steps: list["Step"]) -> None:
    """A stage that publishes by itself, as one with a `hub_strategy` for checkpoints does, keeps the pipeline's."""
    if hub and not _published(steps):
        raise MorphError("`push_to_hub` has no effect: no stage of this pipeline makes a model to publish.")
    for step in steps:
        if step.settings.get("push_to_hub", step.settings.get("hub_strategy", "end") != "end"):
            step.settings = hub | step.settings


def open_repositories(pipeline: "Pipeline") -> None:
    """Fail on a bad name or token before the first stage."""
    own = [(step.settings, pipeline.folder / step.name) for step in pipeline.steps]
    for settings, folder in [*own, (pipeline.hub, pipeline.folder)]:
        if settings.get("push_to_hub"):
            _repository(settings, folder).open()


def publish_step(step: "Step", folder: Path) -> None:
    if step.settings.get("push_to_hub"):
        _push(step, folder, _repository(step.settings, folder))


def close_pipeline(pipeline: "Pipeline", evaluations: dict[str, "StageRecord"]) -> None:
    """Add the evaluations of the last model and of its ancestors to its run record, and publish it if asked."""
    if not (last := _published(pipeline.steps)):
        if pipeline.hub:
            logger.warning("Nothing is pushed: no round beat the starting model.")
        return
    makers = {step.name: step for step in pipeline.steps if step.makes_model}
    lineage: list[str | None] = [last.name]
    while lineage[-1] in makers:
        lineage.append(makers[str(lineage[-1])].source)
    rows = []
    for step in (step for step in pipeline.steps if step.name in evaluations and step.source in lineage):
        model = (
            "this model" if step.source == last.name else f"after {step.source}" if step.source in makers else "start"
        )
        if evaluation := evaluations[step.name].evaluation:
            rows += evaluated(evaluation, f"{_TESTED} {_test_name(step)}", model)
    folder = pipeline.folder / last.name
    record = saved_record(folder)
    measured = rows + [row for row in record.get("measured", ()) if _TESTED not in row["on"]]
    if measured != record.get("measured", []):
        write_record(folder, record | {"measured": measured})
    if pipeline.hub:
        _push(last, folder, _repository(pipeline.hub, pipeline.folder))


def _published(steps: list["Step"]) -> "Step | None":
    """The last stage that makes a model, and does not opt out. Rounds stand for the model that they kept."""
    makers = {step.name: step for step in steps if step.makes_model}
    last = next((s for s in reversed(makers.values()) if not s.round and s.settings.get("push_to_hub", True)), None)
    while last and last.kind == ROUNDS:
        last = makers.get(str(last.source))
    return last


def _repository(settings: JsonDict, folder: Path) -> Repository:
    given = {name: value for key, name in _KEYS.items() if (value := settings.get(key)) is not None}
    options: Kwargs = {name: value if name == "private" else str(value) for name, value in given.items()}
    return Repository(options.pop("name", folder.absolute().name), **options)


def _push(step: "Step", folder: Path, repository: Repository) -> None:
    push(folder, repository, trust_remote_code=bool(step.settings.get("trust_remote_code")))


def _test_name(step: "Step") -> str:
    """Without a module's or a folder's name, since the card may be published."""
    return str(step.settings["task"]).rpartition(":")[2] if step.has_task else Path(step.settings["data"]).name
