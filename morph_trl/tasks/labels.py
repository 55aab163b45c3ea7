"""Reading labels from cells: one a row, a list, a separated string, or a yes-or-no column for each label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from morph_trl.data.names import fold
from morph_trl.data.patterns import cell_text
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.tasks.columns import Column, ask, structured
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, Row

# Each group wins over the later ones. A model learns a label's words sooner than its number.
_LABEL_NAMES = (
    {"labeltext", "labelname"},
    {"label", "labels"},
    {"category", "categories", "class", "classes", "intent", "sentiment", "topic", "topics", "tag", "tags", "target"},
    {"completion", "answer", "output", "response", "y"},
)
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n", ""), False)
# The share of the parts that must recur. A comma is common inside one label.
SEPARATORS = dict.fromkeys("|;；", 0.5) | dict.fromkeys(",，、", 0.6)


def label_key(label: Json) -> str:
    """What spellings of one label have in common. pandas writes the label 1 as 1.0 once a cell is empty."""
    text = unicodedata.normalize("NFC", cell_text(label)).replace("_", " ").casefold()
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(text.split())) or text


def find_label_columns(columns: Sequence[Column], source: str, has_text: bool) -> list[str]:
    """The one column with a label's name or with values that repeat, or several yes-or-no columns.

    Unless `has_text`, the text is among `columns` too.
    """
    filled = [column for column in columns if column.cells]
    longest = max(() if has_text else filled, key=lambda column: column.length * column.filled, default=None)
    others = [column for column in filled if column is not longest and not column.is_id]
    flags = [column for column in others if all(label_key(text) in _FLAGS for text in set(column.texts))]
    repeating = [x for x in others if x in flags or x.filled > 0.2 and 1 < x.distinct <= len(x.cells) / 2]
    for names in _LABEL_NAMES:
        if named := [column for column in filled if fold(column.name) in names]:
            if len(named) > 1:
                raise ask("the labels", "label", source, named, columns)
            if names in _LABEL_NAMES[2:] and (rivals := [quote(x.name) for x in repeating if x is not named[0]]):
                logger.warning(
                    f"{quote(named[0].name)} is taken for the labels, but {' or '.join(rivals[:5])} could be them too. "
                    "Choose with --columns '{label: NAME}'."
                )
            return [named[0].name]
    if len(flags) > 1 and flags == repeating:
        return [column.name for column in flags]
    for found in (repeating, others):
        if len(found) == 1:
            return [found[0].name]
    raise ask("the labels", "label", source, repeating, columns)


def as_list(cell: Json) -> list[Json] | None:
    """The items of a cell that is a list, or a list written as text."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(BrokenRow):
            cell = structured(cell)
    return cell if isinstance(cell, list) else None


def find_separator(cells: Iterable[Json], known: Collection[Json] | None = None) -> str | None:
    """The character between several labels: its parts are `known` labels, or also stand in other combinations."""
    distinct = {cell for cell in cells if isinstance(cell, str) and as_list(cell) is None}
    if known is not None:
        keys = {*map(label_key, known)}
        others = [cell for cell in distinct if label_key(cell) not in keys]
        return next((x for x in SEPARATORS if any({*map(label_key, cell.split(x))} <= keys for cell in others)), None)
    for separator, needed in SEPARATORS.items():
        parts = {cell: {label_key(part) for part in cell.split(separator)} for cell in distinct}
        uses = Counter(part for found in parts.values() for part in found)
        recurs = [uses[part] > 1 for found in parts.values() if len(found) > 1 for part in found]
        # Cells that always have the same number of parts are paths, such as `billing|refund`.
        if len({*map(len, parts.values())}) > 1 and sum(recurs) >= needed * len(recurs):
            return separator
    return None


def labels_in(target: Row, separator: str | None) -> list[Json]:
    """The labels in one row's target cells, as they are written."""
    if len(target) > 1:
        if other := next((name for name, cell in target.items() if label_key(cell) not in _FLAGS), None):
            raise BrokenRow(f"with a column for each label, {quote(other)} must be 0 or 1, not {quote(target[other])}")
        return [name for name, cell in target.items() if _FLAGS[label_key(cell)]]
    (cell,) = target.values()
    if (items := as_list(cell)) is None:
        items = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    if nested := next((item for item in items if isinstance(item, list | dict)), None):
        raise BrokenRow(f"a label is a word or a number, not {quote(nested)}; for JSON objects, use --task extraction")
    items = [" ".join(item.split()) if isinstance(item, str) else item for item in items]
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in items if x is not None and x != ""]
