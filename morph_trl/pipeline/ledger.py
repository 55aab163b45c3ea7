"""A pipeline's record of each stage, so that a second call skips what is unchanged and sets aside what is stale."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path

from morph_trl.checkpointing.folder import contents
from morph_trl.checkpointing.identity import as_json, changed_settings, same_value, shown_settings
from morph_trl.data.attachment_checks import digest_attached
from morph_trl.models.base_digest import save_digest, saved_digest, weights_digest
from morph_trl.models.record import RECORD, read_record, versions, write_record
from morph_trl.models.saved import fingerprint
from morph_trl.pipeline.report import StageRecord
from morph_trl.pipeline.run_directory import digest_code, load_result, save_result
from morph_trl.pipeline.spec import Step, flatten
from morph_trl.stage.recipes import columns_in
from morph_trl.utils.digests import digest, digest_files
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import write_file
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import OTHER_MODELS, expand_paths
from morph_trl.utils.types import JsonDict

MARKER, STAGE = "_pipeline.json", "_stage.json"
_ADAPTER_CONFIG = "adapter_config.json"


def claim(folder: Path) -> None:
    """Mark `folder` as a pipeline's `output_dir`, unless it holds something else."""
    if (folder / MARKER).is_file():
        read_record(folder / MARKER)  # refuses a later release's format
        return
    if any(path.name != f"_{MARKER}" for path in contents(folder)):  # that is the marker's own draft
        raise MorphError(f"{folder} already holds something else. Nothing was changed. Choose another `--output_dir`.")
    write_record(folder, {}, MARKER)


def step_digests(step: Step, model: str | None, mined: Path | None) -> dict[str, str]:
    """A digest of each input that decides the step's result. The keys are stored on disk, so they must not change."""
    settings = shown_settings(step.settings)
    sources = map(settings.get, ("dataset_name", "eval_data", "data", "chat_template_path"))
    paths = flatten([*sources, *settings["task_options"].values(), mined])
    model = model or settings.get("tokenizer")
    optional = {name: settings.get(key) and fingerprint(settings[key]) for key, name in OTHER_MODELS.items()}
    optional["judge"] = (judge := settings.get("judge_model")) and not settings.get("judge_url") and fingerprint(judge)
    optional["held-out data"] = (held_out := settings.get("held_out_data")) and digest_files([held_out])
    optional["prompts"] = step.round and digest(f"{step.round.number} {step.round.validation}")
    optional["starting adapter's base"] = model and saved_digest(model)  # a redone adapter may have equal weights
    if settings.get("task") != "translation" and not settings.get("dataset_streaming"):  # those never load all rows
        reading = {"columns": columns_in(settings | {"dataset_text_field": None}), "encoding": settings.get("encoding")}
        optional["attached files"] = digest_attached(paths, **reading)
    return {name: value for name, value in optional.items() if value} | {
        "settings": digest(json.dumps([step.kind, settings], sort_keys=True, default=str)),
        "starting model": fingerprint(model) if model else "",
        "data": digest_files(paths),
        "task or reward code": digest_code(flatten(map(settings.get, ("task", "reward_funcs", "tools")))),
    }


def begin(
    folder: Path, inputs: dict[str, str], products: tuple[str, ...], resumes: bool, settings: JsonDict | None = None
) -> bool:
    """Prepare a step's folder, and return whether the step is finished already.

    What the folder holds stays if it was made from the same inputs and is finished or resumable. Otherwise it moves to
    `replaced/`.

    Args:
        inputs: The step's digests.
        products: Globs, one of which matches a file of a finished step.
        resumes: Whether an unfinished step can continue.
        settings: The step's settings, so that the log can name those that changed.
    """
    saved = read_record(folder / STAGE) if (folder / STAGE).is_file() else {"inputs": {}}
    before, settings = saved.get("settings"), settings and as_json(settings)
    differences = changed_settings(before, settings, before.keys() | settings.keys()) if before and settings else []
    changed = [name for name in inputs if saved["inputs"].get(name) != inputs[name]]
    if "settings" in changed and before and same_value(expand_paths(before), settings):
        changed.remove("settings")  # an earlier release parsed the same YAML into other types
    if not changed and finished(folder, products):
        return True
    # An unfinished step may change how often it saves or logs, as it may have to after a full disk.
    incidental = changed == ["settings"] and before and settings and not differences and "result" not in saved
    if folder.exists() and (not resumes or changed and not incidental):
        aside = _set_aside(folder)
        reason = f"its {' and '.join(changed)} changed" if changed and saved["inputs"] else "it is incomplete"
        details = f" ({'; '.join(differences)})" if differences else ""
        logger.info(f"Redoing {folder.name}: {reason}{details}. The earlier result is in {aside}.")
    folder.mkdir(exist_ok=True)
    write_record(folder, {"inputs": inputs, "settings": settings, "versions": versions()}, STAGE)
    return False


def finish(folder: Path, inputs: dict[str, str], record: StageRecord) -> None:
    save_result(folder / STAGE, record, inputs=inputs)


def finished(folder: Path, products: tuple[str, ...]) -> StageRecord | None:
    return load_result(folder / STAGE, products)


def _set_aside(folder: Path) -> Path:
    """Move a step's folder into `replaced/`, and point the adapters there at the weights that they were trained on.

    An adapter that is still in its step's folder is not touched: it stays valid if its base is redone to equal weights.
    """
    replaced = folder.parent / "replaced"
    for adapter, base in _adapters(folder.parent):  # those of earlier releases have no digest of their base yet
        if base == folder.resolve() and not saved_digest(adapter):
            save_digest(adapter, weights_digest(base))
    aside = next(path for n in count(1) if not (path := replaced / f"{folder.name}.{n}").exists())
    replaced.mkdir(exist_ok=True)
    folder.rename(aside)
    for adapter, base in _adapters(replaced):
        if base.parent == folder.parent.resolve() and (expected := saved_digest(adapter)):
            candidates = [base, *sorted(replaced.resolve().glob(f"{base.name}.*"))]
            if (match := next((path for path in candidates if weights_digest(path) == expected), base)) != base:
                _set_key(adapter / RECORD, "base_model", str(match))
                _set_key(adapter / _ADAPTER_CONFIG, "base_model_name_or_path", str(match))
    return aside


def _adapters(folder: Path) -> list[tuple[Path, Path]]:
    """Each adapter under `folder`, checkpoints included, with its base. Damaged ones are skipped."""
    found = []
    for file in folder.rglob(_ADAPTER_CONFIG):
        with suppress(ValueError, KeyError, TypeError):
            found.append((file.parent, Path(json.loads(file.read_bytes())["base_model_name_or_path"]).resolve()))
    return found


def _set_key(file: Path, key: str, value: str) -> None:
    if file.is_file():
        write_file(file, json.dumps(json.loads(file.read_bytes()) | {key: value}, indent=2).encode())
