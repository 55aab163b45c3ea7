"""CSV and TSV files. Every cell stays a string, exactly as written."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from morph_trl.data.formats.lines import (
    MAX_ROW,
    TOO_LONG,
    DataFile,
    FormatWarning,
    RawRows,
    UnreadableFile,
    check_text,
    numbered,
)
from morph_trl.data.names import KNOWN, canonical, fold, known_columns
from morph_trl.data.problems import BrokenRow, quote

Lines = Iterator[tuple[int, str]]
CSV, TSV = ",;\t|", "\t,;"  # the candidate delimiters, most likely first
_HEAD = 20  # The header is looked for in this many lines that are not blank.
_PAIR = ("prompt", "chosen", "rejected")
_FIRST_COLUMNS = {"text", "messages", "conversations", "prompt", "question", "problem", "instruction"}
_NAME = re.compile(r"[^\W\d][\w.-]{0,40}(?<!\.)(?: [\w-]{1,20})?")  # a word or two
# A cell that a spreadsheet has quoted: it holds doubled quotes, or goes on past a tab or the end of the line.
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)++"|"(?:[^"]|"")*+')


def read(file: DataFile) -> RawRows:
    with file.open() as stream:
        is_tsv = file.path.name.lower().endswith((".tsv", ".tsv.gz"))
        yield from table_rows(numbered(stream), TSV if is_tsv else CSV, file.names)


def table_rows(lines: Lines, delimiters: str, names: Iterable[str]) -> RawRows:
    """Rows as dicts, split at one of the `delimiters`. `names` are expected columns, which help to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW))
    head: list[tuple[int, str]] = []
    filled = 0
    for entry in lines:
        if entry[1].strip() or head:
            head.append(entry)
        filled += bool(entry[1].strip())
        if filled == _HEAD or len(head) == 10 * _HEAD:
            break
    if not head:
        return
    found = _find_header([line[:10_000] for _, line in head], delimiters, known_columns(names))
    if found is None:
        yield from _pairs(chain(head, lines))
        return
    index, delimiter = found
    for number, line in islice(head, index):
        if line.strip(f" \n{delimiter}") and not line.lower().startswith("sep="):
            yield number, FormatWarning(f"{quote(line.strip())} stands above the header and is not read as a row")
    header, body = head[index][1], chain(head[index + 1 :], lines)
    try:
        check_text(header)
    except BrokenRow as broken:
        raise UnreadableFile(head[index][0], str(broken)) from None
    columns = [canonical(cell) for cell in _cells(header, delimiter)]
    as_typed = delimiter == "\t" and not header.startswith('"')
    if as_typed and columns in (list(_PAIR), ["question", *_PAIR[1:]]):
        yield from _pairs(entry for entry in body if entry[1].strip() != header.strip())
    else:
        yield from _table(body, header, delimiter, as_typed)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(lines: list[str], delimiters: str, known: set[str]) -> tuple[int, str] | None:
    """The index of the header and the delimiter; None for a TSV file that has no header."""
    tsv = delimiters == TSV
    tables = {
        delimiter: [[cell.strip() for cell in _cells(line, delimiter) if cell.strip()] for line in lines]
        for delimiter in delimiters
    }
    for needed in (2, 1):
        for index in range(len(lines)):
            for delimiter, table in sorted(tables.items(), key=lambda item: -len(item[1][index])):
                cells = table[index]
                hits = [cell for cell in cells if fold(cell) in known]
                widest_above = max(map(len, table[:index]), default=0)
                if len(hits) < needed or widest_above > (max(len(cells) - 1, 2) if needed == 2 else 1):
                    continue
                if tsv and needed == 1 and not _is_tsv_header(hits[0], cells, tables["\t"][:index]):
                    continue
                return index, delimiter
    if tsv and (len(lines) == 1 or any(line.count("\t") >= 2 for line in lines)) and not _has_header(tables["\t"]):
        return None
    # No known name: take the delimiter that splits most lines alike, and the first such line as the header.
    widths = {d: Counter(len(row) for row in table if len(row) > 1).most_common(1) for d, table in tables.items()}
    delimiter = max(widths, key=lambda d: widths[d][0][::-1] if widths[d] else (0, 0))
    width, count = widths[delimiter][0] if widths[delimiter] else (0, 0)
    if 3 * count < sum(map(bool, tables[delimiter])) and len(tables[delimiter][0]) < width:  # one column of prose
        return 0, delimiters[0]
    return next(index for index, row in enumerate(tables[delimiter]) if len(row) >= width), delimiter


def _has_header(table: list[list[str]]) -> bool:
    """Whether the first row with several cells holds column names, known or not, and no data."""
    first, *body = [row for row in table if len(row) > 1] or [[]]
    if not body or not all(map(_NAME.fullmatch, first)) or len(set(first)) < len(first):
        return False
    if any(row[0] == first[0] and row != first for row in body):  # a speaker or a label
        return False
    is_code = all(re.fullmatch(r"[a-z][a-z\d_.-]*", cell) for cell in first) or "id" in map(fold, first)
    return is_code or 2 * sum(not all(map(_NAME.fullmatch, row)) for row in body) > len(body)


def delimiters_in_text(lines: list[str], names: Iterable[str]) -> str | None:
    """The delimiters to try if a `.txt` file starts with a table header, as Excel's exports do; else None."""
    known = known_columns(names)
    for delimiter in TSV + "|":
        rows = [[cell.strip() for cell in _cells(line, delimiter)] for line in lines]
        start = next((index for index, row in enumerate(rows[:5]) if sum(map(bool, row)) > 1), None)
        if start is None:
            continue
        header, body = list(filter(None, rows[start])), rows[start + 1 :]
        # Records, not lines: a quoted cell may hold line breaks.
        widths = [len(row) for row in csv.reader(lines[start + 1 :], delimiter=delimiter)]
        regular = 2 * widths.count(len(rows[start])) > len(widths)
        hits = sum(fold(cell) in known for cell in header)
        if all(map(_NAME.fullmatch, header)) and hits > 1 and (regular or hits == len(header)):
            return TSV if delimiter == "\t" else CSV
        if delimiter == "\t" and regular and rows[start][0] and _has_header([header, *body]):
            return TSV
    return None


def _is_tsv_header(hit: str, cells: list[str], above: list[list[str]]) -> bool:
    """Whether a line with one known name is a header, and not a preference pair that happens to contain that word."""
    named = canonical(hit) in _FIRST_COLUMNS or canonical(hit) not in KNOWN
    return named and all(re.fullmatch(r"[A-Za-z_]\w*", cell) for cell in cells) and all(len(row) < 2 for row in above)


def _pairs(lines: Lines) -> RawRows:
    """Lines of the form `question<TAB>chosen<TAB>rejected`, with no quoting."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            cells = check_text(line).split("\t", 2)
            if len(cells) < 3:
                raise BrokenRow(f"expected question, chosen and rejected between two tabs; found {len(cells) - 1}")
            yield number, dict(zip(_PAIR, cells, strict=True))
        except BrokenRow as broken:
            yield number, broken


def _table(lines: Lines, header: str, delimiter: str, as_typed: bool) -> RawRows:
    """The rows under `header`. With `as_typed`, quotes are literal unless a spreadsheet evidently added them."""
    typed = [cell.strip() for cell in _cells(header, delimiter)]
    spaced = delimiter != "\t" and header.count(f"{delimiter} ") == len(typed) - 1 > 0
    repeated = [name for name, count in Counter(map(canonical, filter(None, typed))).items() if count > 1]
    for number, line in lines:
        try:
            text = check_text(line)
            cells = text.split(delimiter)
            if spaced or ('"' in text and (not as_typed or any(map(_QUOTED.fullmatch, cells)))):
                cells = _quoted_cells(number, line, lines, delimiter, spaced)
            is_blank = not "".join(cells).strip() and (text, len(typed)) != ('""', 1)  # that is an empty cell
            if cells == typed or text == header.rstrip("\n") or is_blank:
                continue
            if repeated:
                raise BrokenRow(f"the header names the column {quote(repeated[0])} twice")
            if "".join(cells[len(typed) :]).strip():
                raise BrokenRow(
                    f"{len(cells)} cells, but the header has {len(typed)}; "
                    f"put double quotes around a cell that holds {delimiter!r}"
                )
            named = enumerate(zip(typed, cells, strict=False), 1)
            yield number, {name or f"column_{i}": cell for i, (name, cell) in named if name or cell}
        except BrokenRow as broken:
            yield number, broken


def _quoted_cells(number: int, first: str, rest: Lines, delimiter: str, spaced: bool) -> list[str]:
    """The cells of the row that starts with `first`, consuming lines from `rest` while a quote is open."""
    last = number

    def row_lines() -> Iterator[str]:
        nonlocal last
        size = len(first)
        yield first
        for at, line in rest:
            last, size = at, size + len(line)
            if size > MAX_ROW:
                raise BrokenRow(f"{TOO_LONG}, or a quote is never closed (lines {number} to {last})")
            yield line

    try:
        cells = next(csv.reader(row_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True), [])
    except csv.Error:
        span = f" (lines {number} to {last})" if last > number else ""
        raise BrokenRow(
            f'a quoted cell is not closed where it ends{span}; inside a quoted cell, write a quote as ""'
        ) from None
    check_text("".join(cells))
    return cells
