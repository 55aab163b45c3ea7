"""What is wrong with a row, and where the row is."""

from dataclasses import dataclass


@dataclass
class Problem:
    """One finding. `kind` is a word to count by; `error` is false for a warning."""

    file: str | None
    line: int | None
    kind: str
    message: str
    error: bool

    def __str__(self) -> str:
        place = ", ".join(part for part in (self.file, f"line {self.line}" if self.line else None) if part)
        return f"{place}: {self.message}" if place else self.message


class BrokenRow(Exception):
    """Raised with the cause alone, by code that sees one row. The caller knows the file and the line."""


def quote(value: object, limit: int = 40) -> str:
    """A short form of a value for a message, with control characters escaped."""
    shown = repr(value[: limit + 1] if isinstance(value, str) else value)
    return shown if len(shown) <= limit + 2 else shown[:limit] + "..."
