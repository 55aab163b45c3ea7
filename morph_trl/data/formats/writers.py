"""Writing rows as JSON Lines, CSV, TSV, Parquet or xlsx, a batch at a time. A cell never becomes a formula."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from morph_trl.data.patterns import cell_text
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, Row

Write = Callable[[list[Row]], None]
MAX_CELL, MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 32_767, 1_048_575, 16_384  # Excel's, below a header
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?%?|-")
_PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]")  # which a spreadsheet shows alike
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")


class TableShape:
    """The columns of the rows seen so far, in order, with the types of their cells.

    Attributes:
        arrow_types: For Parquet, the columns whose type is known already.
        all_text: Whether the rows come from a table whose reader gives numbers as text.
    """

    def __init__(self) -> None:
        self.types: dict[str, set[type]] = {}
        self.arrow_types: dict[str, object] = {}
        self.rows, self.longest, self.all_text = 0, 0, False

    def add(self, row: Row) -> None:
        self.rows += 1
        for name, cell in row.items():
            self.types.setdefault(name, set()).update([] if cell is None else [_kind(cell)])
            self.longest = max(self.longest, len(cell_text(cell)))


def _kind(cell: Json) -> type:
    """`object` for a number that neither a 64-bit integer nor a finite float holds."""
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        return float if isinstance(cell, float) and math.isfinite(cell) else int if abs(cell) < 2**63 else object
    return type(cell)


def check_format(path: Path, shape: TableShape | None = None) -> None:
    """Refuse a file name with no known format, and rows that its format cannot hold."""
    if path.suffix.lower() not in _WRITERS:
        raise MorphError(f"Cannot tell the format of {path}. End its name in one of: {', '.join(_WRITERS)}.")
    if shape and path.suffix.lower() == ".xlsx":
        limits = {"rows": (shape.rows, MAX_SHEET_ROWS), "columns": (len(shape.types), MAX_SHEET_COLUMNS)}
        for what, (count, most) in (limits | {"characters in a cell": (shape.longest, MAX_CELL)}).items():
            if count > most:
                raise MorphError(f"Excel holds {most:,} {what}, and the data has {count:,}. Write CSV or Parquet.")


def open_writer(path: Path, shape: TableShape) -> AbstractContextManager[Write]:
    """A text file grows with each batch. Parquet and xlsx appear when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return _WRITERS[path.suffix.lower()](path, shape)


@contextmanager
def _json_lines(path: Path, shape: TableShape) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:

        def write(rows: list[Row]) -> None:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            file.flush()

        yield write


@contextmanager
def _delimited(delimiter: str, path: Path, shape: TableShape) -> Iterator[Write]:
    """CSV has no types, so text that a spreadsheet would run gets an apostrophe before it."""
    guarded = 0

    def guard(cell: Json) -> str:
        nonlocal guarded
        runs = bool(_FORMULA.match(text := cell_text(cell))) and not _NUMBER.fullmatch(text)
        guarded += runs
        return "'" * runs + text

    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file, delimiter=delimiter)

        def write(rows: list[Row]) -> None:
            table.writerows([guard(row.get(name)) for name in shape.types] for row in rows)
            file.flush()

        table.writerow(map(guard, shape.types))
        yield write
    if guarded:
        logger.info(
            f"{guarded:,} cells of {path} would be formulas in a spreadsheet, and have an apostrophe before them. "
            "The other formats keep them as they are."
        )


@contextmanager
def _drafted(path: Path) -> Iterator[Path]:
    draft = path.with_name(f"{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _parquet(path: Path, shape: TableShape) -> Iterator[Write]:
    """A column of mixed types, lists or objects becomes text, with JSON for the last two."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow_type(kinds: set[type]) -> pa.DataType:
        options = (({bool}, pa.bool_()), ({int}, pa.int64()), ({int, float}, pa.float64()))
        return next((found for allowed, found in options if kinds and kinds <= allowed), pa.string())

    schema = pa.schema({name: shape.arrow_types.get(name) or arrow_type(kinds) for name, kinds in shape.types.items()})
    texts = {field.name for field in schema if field.type == pa.string()} - {*shape.arrow_types}

    def typed(row: Row) -> Row:
        return {name: cell_text(cell) if name in texts and cell is not None else cell for name, cell in row.items()}

    with _drafted(path) as draft, pq.ParquetWriter(draft, schema) as file:
        yield lambda rows: file.write_table(pa.Table.from_pylist(list(map(typed, rows)), schema))


@contextmanager
def _excel(path: Path, shape: TableShape) -> Iterator[Write]:
    from openpyxl import Workbook
    from openpyxl.cell import Cell, WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def typed(value: Json) -> Cell | Json:
        if shape.all_text and isinstance(value, str) and _PLAIN_NUMBER.fullmatch(value) and len(value) < 16:
            return json.loads(value)
        if value is None or _kind(value) in (bool, float) or _kind(value) is int and abs(value) < 10**15:
            return value
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value)))
        cell.data_type = "s"  # openpyxl takes text that begins with `=` for a formula, and `#N/A` for an error
        return cell

    def write(rows: list[Row]) -> None:
        for row in rows:
            sheet.append([typed(row.get(name)) for name in shape.types])

    sheet.append(list(map(typed, shape.types)))
    with _drafted(path) as draft:
        try:
            yield write
        finally:  # saving also deletes openpyxl's temporary file
            workbook.save(draft)


_WRITERS: dict[str, Callable[[Path, TableShape], AbstractContextManager[Write]]] = {
    ".jsonl": _json_lines,
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
    ".parquet": _parquet,
    ".xlsx": _excel,
}


def write_rows(path: Path, rows: list[Row]) -> None:
    shape = TableShape()
    for row in rows:
        shape.add(row)
    with open_writer(path, shape) as write:
        write(rows)
