"""A run's identity: its settings and digests of its inputs, and the comparison of two identities."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.utils.digests import digest_files
from morph_trl.utils.paths import expand_paths
from morph_trl.utils.types import Json, JsonDict

DATA = "the data"  # the key of the dataset among a recipe's digests
_SECRET = ("hub_token", "env")
# Prefixes of the settings that have no effect on the weights.
_INCIDENTAL = (
    *("output_dir", "resume_from_checkpoint", "local_rank", "run_name", "project", "report_to", "trackio_"),
    *("save_", "logging_", "log_", "disable_tqdm", "num_completions_to_print", "push_to_hub", "hub_", "ddp_timeout"),
    *("dataset_num_proc", "dataloader_num_workers", "dataloader_p", "skip_memory_metrics", "torch_empty_cache_steps"),
    "check_prompts",
)


@dataclass(frozen=True)
class RunIdentity:
    """What decides a run's result. Checkpoints, run directories and pipeline stages each store one.

    Args:
        settings: Options by name, as `as_json` returns them.
        digests: Digests of the run's inputs. The keys are stored on disk and shown to the user: "the data".
    """

    settings: JsonDict = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, record: JsonDict, digests_key: str = "digests") -> "RunIdentity":
        """Read the identity in a stored record. Missing parts are empty, and so match anything."""
        return cls(record.get("settings") or {}, record.get(digests_key) or {})

    def to_json(self, digests_key: str = "digests") -> JsonDict:
        return {"settings": self.settings, digests_key: self.digests}

    def changed_digests(self, before: "RunIdentity") -> list[str]:
        """The keys of the digests that both have and that differ."""
        return [name for name, value in before.digests.items() if self.digests.get(name, value) != value]

    def changes_since(self, before: "RunIdentity") -> list[str]:
        """A phrase for each setting and input that both have and that differs."""
        inputs = [f"{name} changed" for name in self.changed_digests(before)]
        return changed_settings(before.settings, self.settings) + inputs


def shown_settings(settings: JsonDict) -> JsonDict:
    """`settings` without secrets, safe to store and publish."""
    return {key: value for key, value in settings.items() if key not in _SECRET}


def as_json(settings: JsonDict) -> JsonDict:
    """`shown_settings` after a round trip through JSON, so that they compare equal to stored ones."""

    def plain(value: object) -> Json:
        if isinstance(value, set | frozenset):
            return sorted(value, key=str)
        if isinstance(value, Enum):
            return value.value
        return type(value).__name__ if " at 0x" in str(value) else str(value)

    return json.loads(json.dumps(shown_settings(settings), default=plain, skipkeys=True))


def changed_settings(before: JsonDict, now: JsonDict, names: Iterable[str] | None = None) -> list[str]:
    """Describe each change that affects the weights. `names` defaults to the shared keys: a release may add one."""

    def shown(value: Json) -> str:
        text = json.dumps(value)
        return "unset" if value is None else text if len(text) <= 80 else f"{text[:77]}..."

    before = expand_paths(before)
    return [
        f"`{name}` was {shown(before.get(name))} and is {shown(now.get(name))}"
        for name in sorted(before.keys() & now.keys() if names is None else names)
        if not name.startswith(_INCIDENTAL) and not same_value(before.get(name), now.get(name))
    ]


def same_value(before: Json, now: Json) -> bool:
    """Equality that allows for earlier releases, which stored a YAML's `2e-4` as text and `2024` as a number."""
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(same_value(before[key], now[key]) for key in before)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(same_value, before, now))
    if {type(before), type(now)} in ({str, int}, {str, float}):
        with suppress(ValueError):
            return float(before) == float(now)
    return json.dumps(before) == json.dumps(now)


def digest_rows(*datasets: Dataset) -> str:
    """A digest of the rows in order, independent of their storage. An attached file counts by its content."""
    digest, files = hashlib.sha256(), {}

    def feed(values: pa.Array, attached: bool) -> None:
        if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
            feed(pc.list_value_length(values), False)
            feed(values.flatten(), attached)
        elif pa.types.is_integer(values.type) and not values.null_count:  # token ids, by the million
            digest.update(values.to_numpy().astype("<i8").tobytes())
        else:
            cells = values.to_pylist()
            for cell in cells if attached else ():
                if isinstance(cell, str) and cell not in files and os.path.isabs(cell) and os.path.exists(cell):
                    files[cell] = digest_files([cell])
            digest.update(ascii([files.get(c, c) if attached and isinstance(c, str) else c for c in cells]).encode())

    for dataset in datasets:
        for table in dataset.with_format("arrow").iter(batch_size=1000):
            for name in sorted(table.column_names):
                digest.update(ascii(name).encode())
                feed(table[name].combine_chunks(), name in ATTACHMENTS)
    return digest.hexdigest()
