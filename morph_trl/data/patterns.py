"""Prompt patterns, such as `Classify: {text}`. A field names a column, and `{{name}}` is the literal `{name}`.

Any other brace is literal, so a pattern may show an example of JSON. Nothing in a pattern or a cell is evaluated.
"""

import json
import re
from collections.abc import Iterable, Mapping

from morph_trl.data.names import fold
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json

_NAME = r"""[^{}"\n]*[^{}"\s][^{}"\n]*"""
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def pattern_fields(pattern: str) -> list[str]:
    """The distinct columns that `pattern` names."""
    return list(dict.fromkeys(name for _, name in _FIELD.findall(pattern) if name))


def source_names(columns: Iterable[str]) -> list[str]:
    """The columns that the values of a `columns` mapping name: each is a column, or a pattern."""
    return [name for value in columns for name in pattern_fields(value) or [value]]


def adapted_pattern(trained: str, given: str | None) -> str:
    """A model's pattern for other data. `given` is a pattern to use in its place, or the column for its one field."""
    if not given or pattern_fields(given):
        return given or trained
    if len(pattern_fields(trained)) > 1:
        raise MorphError(f"The model's prompt has several fields, {trained!r}. Name their columns in --prompt_pattern.")
    if pattern_fields(f"{{{given}}}") != [given]:
        raise MorphError(f"The column {quote(given)} has a brace or a quote in its name. Rename it.")
    return _FIELD.sub(lambda found: found[0] if found[1] else f"{{{given}}}", trained)


def follows(pattern: str, text: str) -> bool:
    """Whether `text` starts and ends as every filling of `pattern` does."""
    literals = _FIELD.sub(lambda found: found[1] or "\0", pattern).strip().split("\0")
    return text.strip().startswith(literals[0]) and text.strip().endswith(literals[-1])


def cell_text(value: Json) -> str:
    """A cell as text. Numbers stay as they were written."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)


def fill(pattern: str, record: Mapping[str, Json]) -> str:
    """`pattern` with the record's cells, whatever the spelling of their names. An absent cell is empty.

    Raises:
        BrokenRow: If all of the pattern's cells are empty.
    """
    cells = {fold(name): value for name, value in record.items()}
    texts = {name: cell_text(cells.get(fold(name))) for name in pattern_fields(pattern)}
    if not "".join(texts.values()).strip():
        raise BrokenRow(f"there is no text in {' or '.join(map(quote, texts))}")
    return _FIELD.sub(lambda found: found[1] or texts[found[2]], pattern)
