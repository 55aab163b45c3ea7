"""Atomic writes of files and folders, and the lock that keeps two commands out of one folder."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from morph_trl.utils.errors import MorphError

LOCK = "_lock"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFT = "_morph_trl_draft-"


def write_file(path: Path, content: bytes, draft_name: str | None = None) -> None:
    """Replace `path` atomically: after a crash it holds the old content or the new. Creates missing folders.

    The content goes to a temporary file, the draft, which is then renamed. A caller that is the only writer may fix
    `draft_name`, so that the next write overwrites a draft that a killed process left behind.
    """
    path = path.resolve()  # write through a symlink, as `open` would
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name or _DRAFT + os.urandom(8).hex())
    try:
        with name_in_disk_full_error(path), draft.open("wb" if draft_name else "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # a file that is replaced keeps its permissions
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def write_folder(folder: Path, last: Sequence[str] = (), wait: bool = False) -> Iterator[Path]:
    """Lock `folder` and yield an empty draft, whose files move into `folder` if the block ends without an error.

    `last` is as in `move_files`. Drafts that killed processes left behind are deleted.
    Files of the same name are replaced: a caller that must not overwrite checks inside the block, under the lock.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder, wait=wait), name_in_disk_full_error(folder):
        for stale in folder.glob(f"{_DRAFT}*/"):
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder, ignore_cleanup_errors=True) as name:
            yield (draft := Path(name))
            move_files(draft, folder, last)


def move_files(draft: Path, folder: Path, last: Sequence[str] = ()) -> None:
    """Flush what `draft` holds and move it into `folder`. On an error, the files that were new there move back.

    The names in `last` mark the folder as complete, so they move last, in that order.
    """
    sync(draft)
    files = sorted(draft.iterdir(), key=lambda file: last.index(file.name) if file.name in last else -1)
    new = [file for file in files if not (folder / file.name).exists()]
    try:
        for file in files:
            file.replace(folder / file.name)
    except BaseException:
        for file in (file for file in new if not file.exists()):
            (folder / file.name).replace(file)
        raise


@contextmanager
def lock_folder(folder: Path, wait: bool = False, reentrant: bool = False) -> Iterator[None]:
    """Keep other commands out of `folder`. The OS releases the lock if the process dies.

    A folder that was created for the lock is removed again if it stays empty.
    """
    lock = FileLock(os.path.realpath(folder / LOCK), is_singleton=reentrant)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait)
    except Timeout:
        raise MorphError(
            f"Another run is using {folder} now. Nothing was changed. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise MorphError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1:
                (folder / LOCK).unlink()
            for path in created:
                path.rmdir()
        lock.release()


def is_transient(path: Path) -> bool:
    """Whether `path` is a lock or a draft of this module, rather than content of its folder."""
    return path.name == LOCK or path.name.startswith(_DRAFT)


def sync(folder: Path) -> None:
    """Flush the files under `folder` to disk, so that a rename cannot outlive their content in a power cut."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def os_error_number(error: BaseException | None) -> int | None:
    """The errno of `error` or of its cause. Safetensors and tokenizers give it only in their message."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            return int(found[1])
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def name_in_disk_full_error(path: Path) -> Iterator[None]:
    """Report a full disk as an `OSError` that names `path`, and not its draft."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MorphError) or (number := os_error_number(error)) is None or number not in NO_SPACE:
            raise
        raise OSError(number, os.strerror(number), str(path)) from error
