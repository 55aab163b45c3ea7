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

TEXT_NAMES = {
    *("text", "sentence", "utterance", "message", "review", "body", "content", "comment", "tweet", "document"),
    *("description", "question", "query", "prompt", "input", "title", "subject", "premise", "hypothesis"),
}
_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uuid|url)|unnamed: ?\d+|column_1)|.*[a-z]I[dD]")
_ROW_NUMBER = re.compile(r"(?i)_?(id|idx|index|uuid)|unnamed: ?\d+|column_1")
# NumPy writes a list with no commas, where Python would join the strings. The group is what follows an item.
_ITEM = re.compile(r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++)(\s++(?=['"\w.+-]))?""")
_SAMPLE = 5000  # rows, spread over the file


@dataclass(frozen=True)
class Column:
    """A sample of one column's cells that are not empty."""

    name: str
    cells: list[Json]
    filled: float  # the share of the rows that have a cell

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
    def numbers_rows(self) -> bool:
        """Unlike `invoice_id`, which may be a field to extract."""
        return self.is_id and bool(_ROW_NUMBER.fullmatch(self.name.strip()))

    @property
    def name_is_text(self) -> bool:
        """As when a file has no header, and its first row is taken for one."""
        return len(self.name.split()) > 3 or len(self.name) > 30 or self.name.endswith((*".!?。！？",))

    @property
    def holds_objects(self) -> bool:
        return 2 * sum(text.startswith(("{", "```")) for text in self.texts) > len(self.texts)

    @property
    def holds_text(self) -> bool:
        """Words that seldom repeat, and no ids, dates or JSON."""
        wordy = sum(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in self.cells)
        varies = 2 * self.distinct > len(self.cells) or self.length > 40
        return 2 * wordy > len(self.cells) and varies and self.filled > 0.2 and not (self.is_id or self.holds_objects)


def survey(records: Sequence[Row]) -> list[Column]:
    sample = records[:: -(-len(records) // _SAMPLE) or 1]
    names = dict.fromkeys(name for record in records for name in record)
    found = {name: [record[name] for record in sample if not is_empty(record.get(name))] for name in names}
    return [Column(name, cells, len(cells) / len(sample)) for name, cells in found.items()]


def check_header(columns: Sequence[Column], source: str) -> None:
    """Refuse a table whose first row is data: a name is a sentence, and any other is one of its own column's values."""
    names = [column.name for column in columns]
    repeats = len(columns) == 1 or any(column.name in column.texts for column in columns)
    is_read_as_pairs = names == ["prompt", "chosen", "rejected"] and source.lower().endswith((".tsv", ".tsv.gz"))
    if is_read_as_pairs or repeats and any(column.name_is_text for column in columns):
        first = [column.texts[0] for column in columns if column.texts] if is_read_as_pairs else names
        raise MorphError(
            f"{source} seems to have no header: it begins with {', '.join(map(quote, first))}. Add a first line with "
            "the columns' names, such as `text` and `label`. If that is the header, name the text with --columns."
        )


def is_empty(cell: Json) -> bool:
    return cell is None or isinstance(cell, str) and not cell.strip()


def ask(what: str, key: str, source: str, candidates: Sequence[Column], columns: Sequence[Column]) -> MorphError:
    """The error for a column that cannot be told. `key` is its entry in `columns`."""
    if not columns:
        return MorphError(f"{source} has no column left that could hold {what}.")
    names = [column.name for column in candidates or columns]
    cause = "it could be" if candidates else "its columns are"
    example = json.dumps(names[0] if key == "text" else names[-1], ensure_ascii=False)
    several = ""
    if key == "text" and len(candidates) > 1:
        several = f" To use several, give a pattern: --prompt_pattern '{{{names[0]}}}\\n{{{names[1]}}}'."
    return MorphError(
        f"Which column of {source} holds {what}? {cause.capitalize()} {', '.join(map(quote, names[:20]))}. "
        f"Name it, as in --columns '{{{key}: {example}}}'.{several}"
    )


def find_text(columns: Sequence[Column], source: str, by_content: bool = True) -> str:
    """The only column, the one called `text`, the only one with such a name, or the only one that holds text."""
    named = [column for column in columns if fold(column.name) in TEXT_NAMES and column.cells]
    wordy = [column for column in columns if column.holds_text]
    longest = max((column.length for column in wordy), default=0)
    wordy = [column for column in wordy if 3 * column.length > longest]
    exact = [column for column in named if fold(column.name) == "text"]
    by_name, unnamed = named if all(column in named for column in wordy) else (), wordy if by_content else ()
    for found in (columns, exact, by_name, () if named else unnamed):
        if len(found) == 1:
            return found[0].name
    raise ask("the text", "text", source, [column for column in columns if column in (*named, *wordy)], columns)


def structured(cell: Json) -> Json:
    """A cell that holds a list or an object as text, parsed. pandas writes those as Python or NumPy would."""
    if not isinstance(cell, str):
        return cell
    text = re.sub(r"\A```(?:json)?|```\Z", "", cell.strip()).strip()
    try:
        return parse_json(text)
    except BrokenRow as broken:
        try:
            literal = _ITEM.sub(lambda found: found[0] + "," * (found[1] is not None), text)
            return parse_json(json.dumps(ast.literal_eval(literal)))  # which parses, and runs nothing
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise broken from None
