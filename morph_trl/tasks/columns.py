"""Finding a table's text column and target columns, by their names and then by what they hold."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from morph_trl.data.formats.json_values import parse_json
from morph_trl.data.names import fold
from morph_trl.data.patterns import cell_text
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, Row

_TEXT_NAMES = {
    *("text", "sentence", "utterance", "message", "review", "body", "content", "comment", "tweet", "document"),
    *("description", "question", "query", "prompt", "input", "title", "subject", "premise", "hypothesis"),
}
_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uuid|url)|unnamed: ?\d+|column_1)|.*[a-z]I[dD]")
_SAMPLE = 5000  # rows, spread over the file


@dataclass(frozen=True)
class Column:
    """A sample of one column's cells that are not empty."""

    name: str
    cells: list[Json]

    @cached_property
    def texts(self) -> list[str]:
        return [cell_text(cell).strip() for cell in self.cells]

    @cached_property
    def distinct(self) -> int:
        return len(set(self.texts))

    @cached_property
    def length(self) -> float:
        return sum(map(len, self.texts)) / max(len(self.texts), 1)

    @property
    def is_id(self) -> bool:
        return bool(_ID.fullmatch(self.name.strip())) and 2 * self.distinct > len(self.cells)

    @property
    def holds_objects(self) -> bool:
        return 2 * sum(text.startswith(("{", "```")) for text in self.texts) > len(self.texts)

    @property
    def holds_text(self) -> bool:
        """Words that seldom repeat, and no ids, dates or JSON."""
        wordy = sum(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in self.cells)
        varies = 2 * self.distinct > len(self.cells) or self.length > 40
        return 2 * wordy > len(self.cells) and varies and not (self.is_id or self.holds_objects)


def survey(records: Sequence[Row]) -> list[Column]:
    sample = records[:: -(-len(records) // _SAMPLE) or 1]
    names = dict.fromkeys(name for record in sample for name in record)
    return [Column(name, [record[name] for record in sample if not is_empty(record.get(name))]) for name in names]


def is_empty(cell: Json) -> bool:
    return cell is None or isinstance(cell, str) and not cell.strip()


def ask(what: str, key: str, source: str, candidates: Sequence[Column], columns: Sequence[Column]) -> MorphError:
    """The error for a column that cannot be told. `key` is its entry in `columns`."""
    names = [column.name for column in candidates or columns]
    cause = "it could be" if candidates else "its columns are"
    example = json.dumps(names[0] if key == "text" else names[-1], ensure_ascii=False) if names else "NAME"
    several = ""
    if key == "text" and len(candidates) > 1:
        several = f" To use several, give a pattern: --prompt_pattern '{{{names[0]}}}\\n{{{names[1]}}}'."
    return MorphError(
        f"Which column of {source} holds {what}? {cause.capitalize()} {', '.join(map(quote, names[:20]))}. "
        f"Name it, as in --columns '{{{key}: {example}}}'.{several}"
    )


def find_text(columns: Sequence[Column], source: str) -> str:
    """The only column, the one called `text`, the only one with such a name, or the only one that holds text."""
    named = [column for column in columns if fold(column.name) in _TEXT_NAMES and column.cells]
    wordy = [column for column in columns if column.holds_text]
    longest = max((column.length for column in wordy), default=0)
    wordy = [column for column in wordy if 3 * column.length > longest]
    exact = [column for column in named if fold(column.name) == "text"]
    for found in (columns, exact, named if all(column in named for column in wordy) else (), () if named else wordy):
        if len(found) == 1:
            return found[0].name
    raise ask("the text", "text", source, [column for column in columns if column in (*named, *wordy)], columns)


def structured(cell: Json) -> Json:
    """A cell that holds a list or an object as text, parsed. pandas writes those as Python literals."""
    if not isinstance(cell, str):
        return cell
    text = re.sub(r"\A```(?:json)?|```\Z", "", cell.strip()).strip()
    try:
        return parse_json(text)
    except BrokenRow as broken:
        try:
            return parse_json(json.dumps(ast.literal_eval(text)))  # which parses, and runs nothing
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise broken from None
