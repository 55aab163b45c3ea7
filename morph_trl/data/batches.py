"""Reading a dataset's rows a batch at a time, which is several times faster than iterating over it."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from morph_trl.utils.types import Json, Row

if TYPE_CHECKING:
    from datasets import Dataset

Batch: TypeAlias = dict[str, list[Json]]
_READ_AT_ONCE = 64


def rows_of(batch: Batch) -> list[Row]:
    columns = list(batch.keys())
    return [dict(zip(columns, values, strict=True)) for values in zip(*(batch[c] for c in columns), strict=True)]


def is_unformatted(rows: object) -> TypeGuard["Dataset"]:
    """Whether `rows` is a `Dataset` whose batches hold the same Python values as its rows."""
    from datasets import Dataset

    return isinstance(rows, Dataset) and rows.format["type"] is None


def iter_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """`iter(rows)`, in batches if they are an unformatted `Dataset`."""
    if is_unformatted(rows):
        return (row for batch in rows.iter(_READ_AT_ONCE) for row in rows_of(batch))
    return iter(rows)
