"""Parquet files and Hub datasets, whose rows come from Arrow."""

from collections.abc import Collection, Iterable, Iterator

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from morph_trl.data.attachments import without_decoding
from morph_trl.data.formats.json_values import check_depth
from morph_trl.data.formats.lines import MAX_ROW, TOO_LONG, DataFile, RawRows
from morph_trl.data.names import fold
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.feature import Rows
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict


def read(file: DataFile) -> RawRows:
    try:
        with pq.ParquetFile(file.path, pre_buffer=False, buffer_size=1 << 20) as parquet:
            batches = parquet.iter_batches(256, columns=_text_columns(str(file.path), parquet.schema_arrow, file.media))
            yield from arrow_rows((row for batch in batches for row in batch.to_pylist()), file.media)
    except (pa.ArrowException, OSError) as error:
        raise MorphError(f"Cannot read {file.path} as Parquet: {error}") from None


class ParquetRows:
    """The rows of Parquet files in their own types, where `read` gives JSON values. Ask for them in order.

    Attributes:
        types: Each column's Arrow type.
    """

    def __init__(self, files: list[str], schema: pa.Schema) -> None:
        self.types = dict(zip(schema.names, schema.types, strict=True))
        self._rows = ((file, *numbered) for file in files for numbered in enumerate(self._scalars(file), 1))

    @classmethod
    def of(cls, files: list[str]) -> "ParquetRows | None":
        """None unless the files have one schema."""
        first, *others = map(pq.read_schema, files)
        return cls(files, first) if all(map(first.equals, others)) else None

    def _scalars(self, file: str) -> Iterator[JsonDict]:
        with pq.ParquetFile(file) as parquet:
            for batch in parquet.iter_batches(256):
                yield from (dict(zip(self.types, cells, strict=True)) for cells in zip(*batch.columns, strict=True))

    def row(self, file: str, number: int) -> JsonDict:
        return next(row for *place, row in self._rows if place == [file, number])


def load_hub(name: str, config: str | None, split: str, streaming: bool, media: set[str]) -> Rows:
    """Load a Hub dataset without its binary columns, except those in `media`."""
    try:
        dataset = datasets.load_dataset(name, config, split=split, streaming=streaming)
    except Exception as error:  # The library raises many types here, from the network's to ValueError.
        raise MorphError(
            f"{name!r} is no file or folder here, and could not be loaded from the Hub: {error}"
        ) from error
    if dataset.features is None:
        return dataset
    return without_decoding(dataset.select_columns(_text_columns(name, dataset.features.arrow_schema, media)))


def _text_columns(source: str, schema: pa.Schema, media: Collection[str] = ()) -> list[str]:
    """The columns to read: those that hold no bytes, and those whose folded names are in `media`."""
    binary = [field.name for field in schema if "binary" in str(field.type) and fold(field.name) not in media]
    if binary:
        logger.warning("%s: left out the columns that hold bytes, not text: %s", source, ", ".join(map(quote, binary)))
        for name in [name for name in binary if media and fold(name) in ("image", "video")]:
            logger.warning("To show the model %s, give `columns` as '{%ss: %s}'.", quote(name), fold(name), fold(name))
    return [name for name in schema.names if name not in binary]


def arrow_rows(rows: Iterable[JsonDict], media: Collection[str] = ()) -> RawRows:
    """Arrow rows as JSON values, under the same limits as the rows of a text file."""
    for number, row in enumerate(rows, 1):
        try:
            check_depth(row)
            sizes: list[int] = []
            plain = {key: value if fold(key) in media else _plain(value, sizes) for key, value in row.items()}
            yield number, plain if sum(sizes) <= MAX_ROW else BrokenRow(TOO_LONG)
        except BrokenRow as broken:
            yield number, broken


def _plain(value: Json, sizes: list[int]) -> Json:
    if isinstance(value, dict):
        # Arrow fills in the keys of all other objects in a column as nulls.
        return {str(key): _plain(item, sizes) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item, sizes) for item in value]
    if isinstance(value, bytes):
        raise BrokenRow("a column holds bytes, not text")
    if value is None or isinstance(value, int | float):
        sizes.append(1)
        return value if value == value else None
    sizes.append(len(text := str(value)))
    return text
