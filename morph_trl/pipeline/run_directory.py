"""A training command's `output_dir`, and the run identity that decides whether to start, resume, skip or refuse."""

import inspect
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from datasets import Dataset

from morph_trl.checkpointing import store
from morph_trl.checkpointing.folder import contents
from morph_trl.checkpointing.identity import DATA, RunIdentity, as_json, digest_rows
from morph_trl.models.record import RECORD, read_record, write_record
from morph_trl.models.saved import fingerprint
from morph_trl.pipeline.report import StageRecord
from morph_trl.stage.hooks import Inputs
from morph_trl.stage.options import Stage
from morph_trl.utils.digests import digest_files
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import LOCK, is_transient
from morph_trl.utils.imports import import_object
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import OTHER_MODELS, is_local, source_list
from morph_trl.utils.types import JsonDict

RUN, EVALUATION = "_run.json", "_evaluation.json"  # `push_to_hub` skips names that start with an underscore
WEIGHTS = ("*.safetensors",)
START_MODEL = "the starting model"  # a key of `input_digests`
_INPUT_PATHS = ("model_name_or_path", "dataset_name", "eval_data", "chat_template_path", *OTHER_MODELS)


class RunDirectory:
    """The `output_dir` of one training command. Only the rank that holds its lock calls these methods.

    Args:
        folder: The `output_dir`.
        resume: The user's `resume_from_checkpoint`. Without it, a run resumes only if its identity is unchanged. With
            it, the run resumes regardless, and the trainer logs what changed.
    """

    def __init__(self, folder: Path, resume: str | bool | None) -> None:
        self.folder, self.resume = folder, resume
        self.named = str(Path(resume).resolve()) if isinstance(resume, str) else None
        self.previous: JsonDict = {}  # `_run.json` as this command found it
        self.checkpoint: str | None = None
        self.repeated = False  # whether the previous command had the same settings and named the same checkpoint

    def open(self, settings: JsonDict) -> str | None:
        """Make the checks that need no data, and return the checkpoint to resume from, if any."""
        folder, now = self.folder, RunIdentity(settings)
        self.previous = previous = read_record(folder / RUN) if (folder / RUN).is_file() else {}
        self.repeated = bool(previous) and previous["named"] == self.named and not self._changes(now)
        self.checkpoint = last = store.last_checkpoint(folder)
        # When a command that names a checkpoint is repeated, its first run may have saved later ones.
        if self.named and not (self.repeated and last and store.serial_of(last) > previous["serial"]):
            self.checkpoint = str(self.resume)
            store.check_named(self.checkpoint)
        if self.resume and not self.checkpoint and not self.repeated:
            raise MorphError(f"There is no checkpoint to resume from in {folder}.")
        resumes_here = self.resume and self.checkpoint and Path(self.checkpoint).resolve().parent == folder.resolve()
        same_run = previous and (not self.named or self.repeated or not self._has_work())
        if not resumes_here and not same_run and any(path.name != f"_{RUN}" for path in contents(folder)):
            what = "another run" if self._has_work() else "other files"
            resumable = ", or continue it with `--resume_from_checkpoint true`" if last and not self.resume else ""
            raise MorphError(
                f"{folder} already holds {what}. Nothing was changed. Choose another `--output_dir`{resumable}."
            )
        self._refuse_changes(now)
        return self.checkpoint

    def begin(self, identity: RunIdentity) -> StageRecord | None:
        """Record that the run has started. If the folder holds the same run, finished, return its result instead."""
        changes, asked_to_resume = self._changes(identity), self.resume and self.checkpoint
        unchanged = self.previous and not changes and not asked_to_resume and (self.folder / RECORD).is_file()
        if unchanged and (result := load_result(self.folder / RUN, WEIGHTS)):
            logger.info(f"{self.folder} holds this run, finished. There is nothing left to train.")
            return result
        self._refuse_changes(identity)
        if self.previous and not self.checkpoint:
            differences = "".join(f"; {change}" for change in changes)
            logger.info(f"The earlier run in {self.folder} left no checkpoint, so this starts over{differences}.")
        latest = max(map(store.serial_of, store.checkpoints(self.folder)), default=0)
        serial = self.previous["serial"] if self.repeated else latest
        write_record(self.folder, {"inputs": identity.to_json(), "named": self.named, "serial": serial}, RUN)
        return None

    def undo_begin(self) -> None:
        """Restore `_run.json`, after the trainer has refused to resume."""
        if self.previous:
            write_record(self.folder, self.previous, RUN)
        else:
            (self.folder / RUN).unlink()

    def finish(self, result: StageRecord) -> None:
        """Store the result, and delete the temporary files of any run that was killed here."""
        save_result(self.folder / RUN, result)
        for path in self.folder.iterdir():
            if is_transient(path) and path.is_file() and path.name != LOCK:
                path.unlink()

    def _changes(self, now: RunIdentity) -> list[str]:
        return now.changes_since(RunIdentity.from_json(self.previous.get("inputs", {})))

    def _has_work(self) -> bool:
        return bool(store.checkpoints(self.folder)) or (self.folder / RECORD).exists()

    def _refuse_changes(self, now: RunIdentity) -> None:
        if self.resume and self.checkpoint or not self._has_work():
            return
        # Prefer the checkpoint's identity: a later command with other settings may have begun and saved nothing.
        before = self.checkpoint and store.manifest_of(self.checkpoint).get("origin") or self.previous["inputs"]
        if differences := now.changes_since(RunIdentity.from_json(before)):
            anyway = ", or go on in spite of that with `--resume_from_checkpoint true`" if self.checkpoint else ""
            raise MorphError(
                f"{self.folder} already holds another run: {'; '.join(differences)}. Nothing was changed. "
                f"Undo the difference, or choose another `--output_dir`{anyway}."
            )


def check_output_dir(folder: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise MorphError(f"`output_dir` {folder} is a file, or lies under one.")


def save_result(file: Path, result: StageRecord, **fields: JsonDict) -> None:
    """Add a stage's result and any other `fields` to the record in `file`. Its evaluation is saved beside it."""
    if result.evaluation is not None:
        result.evaluation.save(file.with_name(EVALUATION))
    saved = read_record(file) if file.is_file() else {}
    write_record(file.parent, saved | fields | {"result": asdict(replace(result, evaluation=None))}, file.name)


def load_result(file: Path, products: tuple[str, ...]) -> StageRecord | None:
    """The result in `file`, if the stage finished and a file that matches one of the `products` globs still exists."""
    result = read_record(file).get("result")
    if result is None or not any(found for pattern in products for found in file.parent.glob(pattern)):
        return None
    if file.with_name(EVALUATION).is_file():
        from morph_trl.evaluation import Evaluation

        result["evaluation"] = Evaluation.load(file.with_name(EVALUATION))
    return StageRecord(**result)


def resolved_settings(stage: Stage) -> JsonDict:
    """Every setting, defaults included."""
    components = {name: asdict(config) for name, config in stage.components.items()}
    settings = asdict(stage.data) | asdict(stage.model) | stage.args.to_dict()
    settings |= {"components": components, "num_processes": stage.args.world_size}
    if stage.model.architecture:  # not the temporary folder that holds the new model
        settings["model_name_or_path"] = None
    return as_json(settings)


def requested_settings(stage: Stage) -> JsonDict:
    """The settings in a run's identity. Local paths are left out: `input_digests` covers their content."""
    settings = resolved_settings(stage)
    settings |= {"method": stage.method.name, "learning_rate": stage.given.get("learning_rate")}
    return {key: value for key, value in settings.items() if not (key in _INPUT_PATHS and is_local(value))}


def input_digests(stage: Stage, inputs: Inputs) -> dict[str, str]:
    """The digests in a run's identity. The keys are stored on disk, so they must not change."""
    data, model = stage.data, stage.model
    sources = [*source_list(data.dataset_name), *source_list(data.eval_data)]
    streamed = not all(isinstance(rows, Dataset) for rows in inputs.datasets)
    # A pinned Hub revision is among the settings; the fingerprint would be that of the latest one.
    no_fingerprint = model.architecture or model.model_revision and not os.path.isdir(model.model_name_or_path)
    others = {name: stage.given.get(option) for option, name in OTHER_MODELS.items()}
    return {
        DATA: digest_files(sources) if streamed else digest_rows(*inputs.datasets),
        START_MODEL: "" if no_fingerprint else fingerprint(model.model_name_or_path),
        **{f"the {name}": fingerprint(path) if path else "" for name, path in others.items()},
        "the judge": fingerprint(data.judge_model) if data.judge_model and not data.judge_url else "",
        "the template's file": digest_files([getattr(stage.args, "chat_template_path", None)]),
        "the task's or a reward's code": digest_code([data.task, *(data.reward_funcs or ()), *(data.tools or ())]),
    }


def digest_code(names: Iterable[str | None]) -> str:
    """The digest of the source files behind those of `names` that have the form `module:name`."""
    found = [import_object(name, "object") for name in names if name and ":" in name]
    modules = [inspect.getmodule(one) for own in found for one in (own if isinstance(own, list | tuple) else [own])]
    return digest_files([getattr(module, "__file__", None) for module in modules])
