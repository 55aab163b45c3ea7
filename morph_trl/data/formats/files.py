"""Finding data files and reading them as raw records with file and line. Nothing here interprets the columns."""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from morph_trl.data.formats.json_values import CHATML
from morph_trl.data.formats.lines import DataFile, FormatWarning, RawRows, UnreadableFile, guess_encoding
from morph_trl.data.names import KNOWN, canonical
from morph_trl.data.problems import BrokenRow, Problem, quote
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict

# By suffix, the module of this package whose `read(file)` parses it.
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_lines"),
    **dict.fromkeys((".csv", ".tsv"), "tables"),
    ".txt": "plain_text",
    ".parquet": "arrow",
    ".xlsx": "excel",
}
_BINARY = (".parquet", ".xlsx")
_FORMATS = f"{', '.join(FORMATS)}; all but the last two may end in .gz"


class Record(NamedTuple):
    """One raw row. For Parquet and the Hub, `line` is the row's number, from 1."""

    file: str
    line: int
    data: JsonDict


def read_records(
    path: str | os.PathLike[str], encoding: str | None = None, names: Iterable[str] = ()
) -> Iterator[Record]:
    """The records of a file or folder, with lower-case column names. A broken one raises MorphError.

    `str` of a JSON number gives it as written. `names` are expected columns, which help to find a table's header.
    """
    names = tuple(names)
    for file in data_files(path):
        for record in valid_records(file_records(file, encoding_of(file, encoding), names)):
            keys = (canonical(key) for key in record.data)
            lowered = (key if key in KNOWN else "_".join(key.lower().split()) for key in keys)
            data = dict(zip(lowered, record.data.values(), strict=True))
            if len(data) < len(record.data):
                raise MorphError(f"{record.file}, line {record.line}: two columns differ only in case or spaces.")
            yield record._replace(data=data)


def format_of(path: Path) -> str | None:
    """The suffix that names a file's format, or None if it is not supported."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS and not (suffix in _BINARY and name.endswith(".gz")) else None


def data_files(source: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the data files directly in a folder, in name order."""
    path = Path(source).expanduser()
    if not path.exists():
        raise MorphError(f"There is no file or folder {str(path)!r}.")
    if not path.is_dir():
        if not path.is_file() or format_of(path) is None:
            raise MorphError(f"{path} is not a data file that can be read. Save it as one of: {_FORMATS}.")
        return [path]
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "~$")))
    except OSError as error:
        raise MorphError(f"Cannot read {path}: {error.strerror}.") from None
    notes = ("readme", "license", "licence")
    files = [entry for entry in entries if format_of(entry) and entry.is_file() and entry.stem.lower() not in notes]
    if not files:
        raise MorphError(f"The folder {path} has no data files ({_FORMATS}). Subfolders are not read.")
    if others := sorted(entry.name for entry in set(entries) - set(files)):
        logger.info("Not read as data in %s (%d): %s", path, len(others), ", ".join(map(quote, others[:10])))
    return files


def encoding_of(path: Path, encoding: str | None) -> str | None:
    """The encoding to read a file with; None for Parquet and Excel. JSON is Unicode by its standard."""
    if format_of(path) in _BINARY:
        return None
    try:
        return encoding or guess_encoding(path, unicode_only="json" in str(format_of(path)))
    except (OSError, EOFError, zlib.error) as error:
        raise MorphError(f"Cannot read {path}: {error}.") from None


def file_records(
    path: Path, encoding: str | None, names: Iterable[str] = (), media: Collection[str] = ()
) -> Iterator[Record | Problem]:
    """Every row of one file, as a Record or a Problem. The arguments are the fields of `DataFile`."""
    reader = import_module(f"{__package__}.{FORMATS[str(format_of(path))]}")
    return as_records(str(path), reader.read(DataFile(path, encoding, tuple(names), media)))


def valid_records(records: Iterable[Record | Problem], skip_broken: bool = False) -> Iterator[Record]:
    """Yield the records, log the warnings, and raise MorphError at the first error that is not skipped."""
    skipped, first = 0, None
    for record in records:
        if isinstance(record, Record):
            yield record
        elif skip_broken and record.kind == "broken":
            skipped, first = skipped + 1, first or record
        elif record.error:
            raise MorphError(f"{record}.")
        else:
            logger.warning("%s", record)
    if skipped:
        logger.warning(f"Skipped {skipped:,} broken rows. The first: {first}.")


def as_records(file: str, rows: RawRows) -> Iterator[Record | Problem]:
    """Turn what a format's reader yields into records and problems."""
    line = 0
    try:
        for line, value in rows:
            if isinstance(value, dict):
                yield Record(file, line, value)
            elif isinstance(value, BrokenRow):
                yield Problem(file, line, "broken", str(value), True)
            elif isinstance(value, FormatWarning):
                yield Problem(file, line or None, "title", str(value), False)
            elif isinstance(value, str) and value.lstrip().startswith(CHATML):
                yield Record(file, line, {"text": value})
            elif isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
                yield Record(file, line, {"messages": value})
            else:
                yield Problem(file, line, "broken", f"expected a JSON object or ChatML, found {quote(value)}", True)
    except UnreadableFile as error:
        yield Problem(file, error.line, "unreadable", str(error), True)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        yield Problem(file, line + 1, "unreadable", str(UnreadableFile(line + 1, str(error))), True)
