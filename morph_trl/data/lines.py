"""A text file, plain or gzipped, as numbered lines of bounded size."""

import gzip
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from morph_trl.data.problems import BrokenRow
from morph_trl.errors import MorphError

MAX_ROW = 4_000_000  # characters
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_ROW:,} characters"
_SAMPLE = 1 << 22
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_SPREADSHEETS = ["cp1252", "cp1251", "cp932", "gb18030", "cp949", "cp950"]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Unreadable(Exception):
    """The file cannot be followed past `line`, so the rows after it cannot even be counted."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{cause}; the file cannot be read past this point")
        self.line = line


class Title(str):
    """A line above a table's header."""


# What a format's reader yields: the line on which a row starts, and its value, a BrokenRow or a Title.
Rows = Iterator[tuple[int, Any]]


def _binary(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def guess_encoding(path: Path, unicode_only: bool) -> str:
    """The encoding of the start of a file. Bytes that do not fit it later make their row a broken one."""
    with _binary(path) as stream:
        # End on a whole line, and so on a whole character: in UTF-16 a zero byte follows the line feed.
        sample = stream.read(_SAMPLE) + stream.readline(4 * MAX_ROW)
        sample += b"\0" if stream.read(1) == b"\0" else b""
    candidates = _UNICODE if unicode_only else _UNICODE + _SPREADSHEETS
    matches = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    # The library ranks by how tidy the text looks, which can put a code page above valid UTF-8 with emoji.
    match = max(matches, key=lambda match: "utf_8" in match.could_be_from_charset, default=None)
    return "utf-8" if match is None else match.encoding.replace("_", "-")


def open_text(path: Path, encoding: str) -> TextIO:
    """Open with every line ending read as "\\n". A byte that does not decode stays in its row, for `check_text`."""
    try:
        "".encode(encoding)
    except LookupError:
        raise MorphError(f"Unknown encoding {encoding!r}. Use a name such as 'utf-8' or 'cp1252'.") from None
    return io.TextIOWrapper(_binary(path), encoding=encoding, errors="surrogateescape")


def numbered(stream: TextIO) -> Iterator[tuple[int, str]]:
    """Lines with their endings. One past the limit is cut just beyond it, where `check_text` refuses it."""
    number = 0
    while line := stream.readline(MAX_ROW + 2):
        number += 1
        piece, pieces = line, 1
        while len(piece) == MAX_ROW + 2 and piece[-1] != "\n":
            piece, pieces = stream.readline(MAX_ROW + 2), pieces + 1
            if pieces > 16:  # A small gzip file can hold a line of many gigabytes.
                raise Unreadable(number, TOO_LONG)
        yield number, line.removeprefix("\ufeff")


def check_text(text: str) -> str:
    """`text` without its line ending. Raises BrokenRow if it is too long or is not text."""
    text = text.removesuffix("\n")
    if len(text) > MAX_ROW:
        raise BrokenRow(TOO_LONG)
    if "\0" in text or (not text.isascii() and _NOT_TEXT.search(text)):
        raise BrokenRow("the row has bytes that are not text in this encoding; save as UTF-8, or set `encoding`")
    return text
