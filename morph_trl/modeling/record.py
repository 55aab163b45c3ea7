"""`morph_run.json`: how the model in a folder was made."""

import json
from pathlib import Path
from typing import Any

from morph_trl.errors import MorphError

RECORD = "morph_run.json"
FORMAT_VERSION = 1


def write_record(folder: Path, record: dict[str, Any], name: str = RECORD) -> None:
    """Write whole or not at all: a record marks its folder as finished."""
    draft = folder / f"_{name}"
    draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, default=str), encoding="utf-8")
    draft.replace(folder / name)


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise MorphError(f"{path} is damaged: it should be a JSON object with a `format_version`.") from error
    if version != FORMAT_VERSION:
        raise MorphError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade morph-trl.")
    return record
