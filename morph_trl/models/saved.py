"""What the files of a saved model or adapter say, in a folder or on the Hub. Nothing here loads weights."""

import json
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from morph_trl.feature import FEATURES, Components, detect
from morph_trl.methods import METHODS
from morph_trl.models.hooks import FEATURE_FILES, Source, features_named
from morph_trl.models.record import RECORD, read_record
from morph_trl.utils.digests import digest, digest_files
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict


def find_file(path: Source, name: str, revision: str | None = None) -> Path | None:
    """The file `name` of a model, downloaded if it is on the Hub. None if there is no such file."""
    if Path(path).is_dir():
        return Path(path, name) if Path(path, name).is_file() else None
    try:
        return Path(cached_file(str(path), name, revision=revision))
    except (OSError, ValueError):
        return None


def absolute_name(path: str) -> str:
    """A name that finds the model from any working directory: a folder's absolute path, or else the Hub id."""
    return str(Path(path).resolve()) if Path(path).is_dir() else path


def adapter_config(path: Source, revision: str | None = None) -> JsonDict:
    """The content of adapter_config.json, or {} if `path` is not an adapter."""
    file = find_file(path, "adapter_config.json", revision)
    return json.loads(file.read_bytes()) if file else {}


def adapter_base(path: Source, revision: str | None = None) -> str | None:
    """The base model of the adapter at `path`, or None if `path` is not an adapter."""
    return adapter_config(path, revision).get("base_model_name_or_path")


def base_config(source: Source, revision: str | None = None, trust_remote_code: bool = False) -> PreTrainedConfig:
    """The Transformers config of the model at `source` or, for an adapter, of its base."""
    if base := adapter_base(source, revision):
        source, revision = base, base_revision(source)
    return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)


def saved_record(path: Source) -> JsonDict:
    """The record of the run that made the model at `path`, or {} if it has none."""
    file = find_file(path, RECORD)
    return read_record(file) if file else {}


def base_of(path: Source) -> str | None:
    """The pretrained model that `path` descends from, if known."""
    return adapter_base(path) or saved_record(path).get("base_model")


def start_of(path: Source) -> str | None:
    """The fine-tuned model that training continued to make `path`, if that is still as it was."""
    if not (start := saved_record(path).get("continued")):
        return None
    if fingerprint(start["model"]) == start["fingerprint"]:
        return start["model"]
    logger.warning(f"{path} was trained from {start['model']}, which has changed or is gone. Using its base.")
    return None


def base_revision(path: Source) -> str | None:
    """The revision of the base that the adapter at `path` was trained on, if one was pinned."""
    return saved_record(path).get("base_revision")


def saved_template(path: Source) -> str | None:
    """The template that the model at `path` was last trained with: "none" for raw strings, None if unknown."""
    return saved_record(path).get("template")


def saved_components(path: Source, revision: str | None = None) -> Components:
    """The component configs of the adapter at `path`, by name. Any other model has none."""
    adapter = adapter_config(path, revision)
    features = features_named(detect(options=adapter))
    return {name: config for feature in features for name, config in feature.read_components(adapter).items()}


def saved_features(path: Source, revision: str | None = None) -> set[str]:
    """The names of the features that the model at `path`, or its base, was saved with."""
    adapter, record = adapter_config(path, revision), saved_record(path)
    base, pinned = adapter.get("base_model_name_or_path"), record.get("base_revision")
    names = detect(
        options=adapter,
        components=adapter.get("components") or (),
        has_file=lambda name: find_file(path, name, revision) or (base and find_file(base, name, pinned)),
    )
    # A feature that the record shows counts even if its file is missing, so that it can report that.
    settings = record.get("settings", {})
    names += [name for name, entry in FEATURES.items() if any(map(settings.get, entry.settings))]
    method = METHODS.get(record.get("method", ""))
    return {*names, *([method.feature] if method and method.feature else [])}


def fingerprint(path: Source, revision: str | None = None) -> str:
    """A digest that changes with the weights, the configs or the chat template at `path`."""
    if Path(path).is_dir():
        patterns = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.jinja", *FEATURE_FILES)
        return digest_files(sorted({file for name in patterns for file in Path(path).glob(name)}), with_names=True)
    # The Hub's cache keeps each commit's files in a folder named after it.
    config = find_file(path, "adapter_config.json", revision) or find_file(path, "config.json", revision)
    return digest(f"{path}@{config.parent.name if config else ''}")
