"""The package's log: plain lines on standard error, from the main process only."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from morph_trl.utils.ranks import is_main_process
from morph_trl.utils.types import JsonDict

# Control characters other than newline and tab, and Unicode's bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # An application that has set up logging gets the record by propagation.
        if not logging.getLogger().handlers and is_main_process():
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            print(f"{level}{self.format(record)}", file=sys.stderr)


logger = logging.getLogger("morph_trl")
logger.setLevel(logging.INFO)
logger.addHandler(_Stderr())


def warnings_only() -> AbstractContextManager[None]:
    """Silence the package's info messages inside the block."""
    return _from_level(logging.WARNING)


def without_warnings() -> AbstractContextManager[None]:
    """Silence its warnings too, for work that would repeat them."""
    return _from_level(logging.ERROR)


@contextmanager
def _from_level(lowest: int) -> Iterator[None]:
    level = logger.level
    logger.setLevel(max(level, lowest))
    try:
        yield
    finally:
        logger.setLevel(level)


def printable(text: str) -> str:
    """Escape terminal control characters, as in `\\x1b`. Works per character, so it is safe on streamed chunks."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def with_interval(entry: JsonDict, sign: str = "") -> str:
    """`0.410 (0.368 to 0.454)`; `sign="+"` is for differences."""
    value, low, high = (entry[key] for key in ("value", "low", "high"))
    return f"{value:{sign}.3f}" + ("" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})")
