"""Content digests of attachments, and derived files in the cache of `datasets`."""

import os
import stat
from functools import lru_cache
from pathlib import Path

import datasets

from morph_trl.data.attachments import is_url
from morph_trl.data.problems import BrokenRow
from morph_trl.utils.digests import digest, digest_file
from morph_trl.utils.errors import MorphError
from morph_trl.utils.files import write_file


def cache_file(suffix: str, *inputs: bytes, folder: str = "documents") -> Path:
    """The cache path for a file derived from `inputs`."""
    name = digest(b"".join(bytes.fromhex(digest(value)) for value in inputs))[:32]
    return Path(datasets.config.HF_DATASETS_CACHE, "morph_trl", folder, name + suffix)


def write_cache_file(file: Path, content: bytes) -> None:
    """Write atomically, since another process may be reading."""
    try:
        write_file(file, content)
    except OSError as error:
        raise MorphError(f"Cannot write to {file.parent}: {error}. Set HF_DATASETS_CACHE elsewhere.") from None


def content_digest(path: str, max_bytes: int) -> str:
    """The SHA-256 of a file, memoized while the file is unchanged. BrokenRow says why it cannot be read."""
    if is_url(path):
        raise BrokenRow("is a URL, which is not fetched; download it")
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise BrokenRow("is not a file")
        if not status.st_size:
            raise BrokenRow("is empty")
        if status.st_size > max_bytes:
            raise BrokenRow(f"has {status.st_size:,} bytes, above the limit of {max_bytes:,}; make it smaller")
        return _file_digest(os.path.abspath(path), status.st_ino, status.st_size, status.st_ctime_ns)
    except FileNotFoundError:
        raise BrokenRow("does not exist") from None
    except (OSError, ValueError) as error:
        raise BrokenRow(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


@lru_cache(maxsize=1 << 18)
def _file_digest(path: str, *status: int) -> str:
    return digest_file(path)
