"""The progress file from which `predict` continues: a line of settings, then a line for each finished chunk.

It holds only the predictions. The output is written anew from it and the input, and it is deleted at the end.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import TracebackType

from filelock import FileLock, Timeout

from morph_trl.evaluation.files import json_lines
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import write_file
from morph_trl.utils.types import JsonDict, Row

FORMAT, VERSION = "morph-trl predict", 1


class PredictionLog:
    """A context in which no other command writes `output`.

    Attributes:
        resumes: Whether an interrupted run had begun this output.
        rows: How many predictions it had made.
    """

    def __init__(self, output: Path, settings: JsonDict) -> None:
        self.output, self.path = output, Path(f"{output}.progress")
        self.header = {"format": FORMAT, "version": VERSION, "settings": json.loads(json_lines([settings]))}
        self.resumes, self.rows, self._chunks = False, 0, 0
        self._lock = FileLock(f"{output}.lock")

    def __enter__(self) -> "PredictionLog":
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise MorphError(f"Another command is writing {self.output} now. Choose another --output.") from None
        try:
            if self.path.exists():
                self._read()
        except BaseException:
            self._unlock()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.path.unlink(missing_ok=True)
        self._unlock()

    def _unlock(self) -> None:
        with suppress(OSError):
            os.unlink(self._lock.lock_file)
        self._lock.release()

    def _read(self) -> None:
        """Count the finished chunks, and drop one that an interruption has cut off."""
        with self.path.open("r+b") as file:
            try:
                header = json.loads(file.readline())
                end = file.tell()
                for line in (line for line in file if line.endswith(b"\n")):
                    self.rows, self._chunks = self.rows + len(json.loads(line)["rows"]), self._chunks + 1
                    end += len(line)
                self._check(header)
            except MorphError:
                raise
            except (ValueError, KeyError, TypeError):
                raise MorphError(f"{self.path} is damaged. Delete it to start again.") from None
            file.truncate(end)
        self.resumes = True

    def _check(self, header: JsonDict) -> None:
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            raise MorphError(f"{self.path} is not a version {VERSION} record of predictions. Choose another --output.")
        saved, wanted = header["settings"], self.header["settings"]
        if self.rows and (changed := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]):
            raise MorphError(
                f"{self.output} was begun with another {' and '.join(changed)}. Restore that to continue, or delete "
                f"{self.path} to start again."
            )

    def chunks(self) -> Iterator[list[Row]]:
        """The chunks of the interrupted run."""
        if self._chunks:
            with self.path.open("rb") as file:
                yield from (json.loads(line)["rows"] for line in islice(file, 1, 1 + self._chunks))

    def begin(self) -> None:
        """Call before the output is opened."""
        if not self.rows:
            write_file(self.path, json_lines([self.header]))

    def add(self, rows: list[Row]) -> None:
        with self.path.open("ab") as file:
            file.write(json_lines([{"rows": rows}]))
            file.flush()
            os.fsync(file.fileno())
