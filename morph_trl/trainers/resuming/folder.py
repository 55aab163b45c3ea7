"""An output folder: one run at a time, and files that appear and go whole."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from morph_trl.errors import MorphError

# The underscore keeps these out of what `push_to_hub` uploads.
LOCK, DRAFTS = "_lock", "_saving"
T = TypeVar("T")


def in_step(action: Callable[[], T], acts: bool = True) -> T:
    """Run `action` on the ranks that `acts`, and wait. All get the first rank's result, or any rank's `MorphError`."""
    result: Any = None
    failure = None
    try:
        result = action() if acts else None
    except MorphError as error:
        failure = error
    outcomes = gather_object([(result, failure and str(failure))])
    if message := next((message for _, message in outcomes if message), None):
        raise failure or MorphError(message)
    return outcomes[0][0]


def contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != LOCK] if folder.is_dir() else []


@contextmanager
def locked(folder: Path, holds: bool) -> Iterator[None]:
    """Keep other runs out of `folder`. The rank that `holds` takes the lock, and the system frees it if that dies."""
    lock = FileLock(os.path.realpath(folder / LOCK), blocking=False, is_singleton=True)
    made = [path for path in (folder, *folder.parents) if not path.exists()]

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise MorphError(
                f"Another run is using {folder} now. Nothing was changed. "
                "Wait for it to end, or choose another `--output_dir`."
            ) from None
        except OSError as error:
            raise MorphError(f"Cannot write in {folder}: {error.strerror}.") from error

    in_step(acquire, holds)
    try:
        yield
    finally:
        if holds:
            with suppress(OSError):  # a folder that has been written in stays
                if lock.lock_counter == 1:
                    (folder / LOCK).unlink()
                for path in made:
                    path.rmdir()
            lock.release()


def clear_drafts(folder: Path) -> None:
    shutil.rmtree(folder / DRAFTS, ignore_errors=True)


def discard(path: Path) -> None:
    """Deleting a folder takes many steps, so it loses its name first, in one."""
    aside = path.parent / DRAFTS / f"old-{path.name}"
    aside.parent.mkdir(exist_ok=True)
    shutil.rmtree(path.rename(aside), ignore_errors=True)


def flush(draft: Path) -> None:
    """Have the files on the disk before a rename declares them whole: the machine may go away, too."""
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def move_in(draft: Path, folder: Path, last: tuple[str, ...]) -> None:
    """Move what `draft` holds into `folder`. The files that make it open as a model go `last`, in that order."""
    flush(draft)
    for path in sorted(draft.iterdir(), key=lambda path: last.index(path.name) if path.name in last else -1):
        if (folder / path.name).is_dir():
            discard(folder / path.name)
        path.replace(folder / path.name)
    clear_drafts(folder)
