"""`read_dataset`: a file, a folder or a Hub dataset as one of TRL's dataset types."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import datasets
import numpy as np
from datasets import Dataset, DatasetInfo, Features, IterableDataset, List
from datasets.features.features import FeatureType
from datasets.table import MemoryMappedTable

from morph_trl.data.attachments import ATTACHMENTS, with_absolute_paths
from morph_trl.data.cache import convert_cached
from morph_trl.data.layouts.schema import ExactJson
from morph_trl.data.problems import Problem
from morph_trl.data.settings import kind_of
from morph_trl.data.sources import GUESSED_ENCODING, DataSource
from morph_trl.data.unpaired import unpaired
from morph_trl.data.unused import log_unused_in_reading
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import Sources
from morph_trl.utils.types import Kwargs

_SHOWN = 5


@dataclass
class ReadResult:
    """The valid rows of a source, and the problems with the others.

    `rows` counts valid and broken rows. `counts` has the number of problems by kind, and `problems` the first of each:
    "broken" for a row, "unreadable" for a file that cannot be parsed to its end, and "title" for a `FormatWarning`.
    """

    source: str
    dataset: Dataset
    kind: str | None
    shapes: list[str]
    encodings: dict[str, str]
    rows: int
    problems: list[Problem]
    counts: Counter[str]
    _files: list[str] = field(repr=False)
    _places: np.ndarray = field(repr=False)  # [rows, 2]: the file's index and the line

    def locate(self, index: int) -> tuple[str, int]:
        """The file and line of a row of `dataset`."""
        file, line = self._places[index]
        return self._files[file], int(line)

    def unpaired(self) -> "ReadResult":
        """With each pair as two labelled rows."""
        if self.kind != "preference":
            return self
        doubled = {"dataset": unpaired(self.dataset), "_places": self._places.repeat(2, 0)}
        return replace(self, kind="unpaired", rows=self.rows + len(self.dataset), **doubled)

    def check(self) -> None:
        """Raise MorphError, listing the first causes, if there is an error or there are no rows."""
        errors = [problem for problem in self.problems if problem.error]
        if not errors and len(self.dataset):
            return
        if not errors:
            raise MorphError(f"{self.source} has no rows.")
        errors.sort(key=lambda problem: problem.kind != "unreadable")
        total = self.counts["broken"] + self.counts["unreadable"]
        lines = [f"{self.source}: {total:,} of {self.rows:,} rows {'is' if total == 1 else 'are'} broken."]
        lines += [f"  {problem}" for problem in errors[:_SHOWN]]
        if total > _SHOWN:
            lines.append(f"  and {total - _SHOWN:,} more")
        if len(self.dataset) and not self.counts["unreadable"]:
            lines.append("Fix them, or set `skip_broken` to leave them out.")
        raise MorphError("\n".join(lines))


def read_source(
    source: Sources,
    *,
    config: str | None = None,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
) -> ReadResult:
    """Like `read_dataset`, but return the problems instead of raising. `skip_broken` makes broken rows warnings."""
    data_source = DataSource(source, config, split, columns, encoding)
    folder = convert_cached(data_source)
    saved = json.loads((folder / "reading.json").read_text(encoding="utf-8"))
    table = MemoryMappedTable.from_file(str(folder / "rows.arrow"))
    features = Features({name: _exact(type_) for name, type_ in Features.from_arrow_schema(table.schema).items()})
    dataset = Dataset(table, info=DatasetInfo(saved["lineage"], features=features), fingerprint=folder.name)
    problems = [Problem(**problem | {"file": data_source.files[problem["file"]]}) for problem in saved["problems"]]
    if skip_broken and len(dataset):  # with no valid row, the errors stand
        for problem in problems:
            problem.error &= problem.kind != "broken"
    counts = Counter(saved["counts"])
    rows = len(dataset) + counts["broken"] + counts["unreadable"]
    places = np.memmap(folder / "places.bin", np.int64, "r").reshape(-1, 2) if len(dataset) else np.empty((0, 2), int)
    if data_source.hub is None:
        dataset = _resolve_paths(dataset, data_source.files, places)
    kind = kind_of(dataset.column_names)
    found = (saved["shapes"], data_source.encodings, rows, problems, counts)
    return ReadResult(data_source.name, dataset, kind, *found, data_source.files, places)


def _resolve_paths(dataset: Dataset, files: list[str], places: np.ndarray) -> Dataset:
    """Make attachment paths absolute. This follows the cache, which copies of a file in other folders share."""
    for column in [name for name in ATTACHMENTS if name in dataset.column_names]:
        feature, order = dataset.features[column], dataset.column_names
        written = dataset[column][:]
        found = [
            with_absolute_paths(column, value, files[file]) for value, (file, _) in zip(written, places, strict=True)
        ]
        if found != written:
            if isinstance(feature, datasets.Json):  # the cells are of several types
                found = [None if cell is None else json.dumps(cell) for cell in found]
            dataset = dataset.remove_columns(column).add_column(column, found, feature=feature).select_columns(order)
    return dataset


def _exact(feature: FeatureType) -> FeatureType:
    if isinstance(feature, List):
        return List(_exact(feature.feature))
    return ExactJson() if isinstance(feature, datasets.Json) else feature


def read_dataset(
    source: Sources,
    *,
    config: str | None = None,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
    streaming: bool = False,
) -> Dataset | IterableDataset:
    """Read a file, a folder or a Hub dataset as one of TRL's dataset types, keeping its other columns.

    Args:
        source: A JSON Lines, JSON, CSV, TSV or text file, gzipped or not; a Parquet or Excel file; a folder of such
            files; a list of files and folders; or a Hub id.
        config: The configuration of a Hub dataset.
        split: The split of a Hub dataset. In a folder, file names tell the splits apart.
        columns: Our column names mapped to the source's, as in `{"prompt": "en", "completion": "vi"}`. A value
            may be a pattern, as in `{"prompt": "Translate: {en}"}`.
        encoding: The encoding of text files. By default it is detected.
        skip_broken: Drop broken rows and log their count, instead of raising `MorphError`.
        streaming: Return an `IterableDataset` that reads as it is iterated.
    """
    options: Kwargs = {"config": config, "split": split, "columns": columns, "encoding": encoding}
    if streaming:
        dataset = read_stream(source, skip_broken=skip_broken, **options)
    else:
        dataset = checked_dataset(read_source(source, skip_broken=skip_broken, **options), encoding)
    log_unused_in_reading(dataset)
    return dataset


def read_stream(
    source: Sources,
    *,
    config: str | None,
    split: str,
    columns: Mapping[str, str] | None,
    encoding: str | None,
    skip_broken: bool,
) -> IterableDataset:
    """`read_dataset` with `streaming`, for a caller that reports the unused columns itself."""
    from morph_trl.data.stream import stream

    data_source = DataSource(source, config, split, columns, encoding, streaming=True)
    _warn_of_guesses(data_source.encodings, encoding)
    return stream(data_source, skip_broken)


def checked_dataset(reading: ReadResult, encoding: str | None) -> Dataset:
    """The valid rows. Raises MorphError for an error in `reading`, and logs its warnings."""
    reading.check()
    _warn_of_guesses(reading.encodings, encoding)
    if skipped := reading.counts["broken"]:
        logger.warning("Skipped %d of %d rows of %s as broken.", skipped, reading.rows, reading.source)
    for problem in reading.problems[:_SHOWN]:
        logger.warning("%s", problem)
    return reading.dataset


def _warn_of_guesses(encodings: dict[str, str], given: str | None) -> None:
    for file, encoding in encodings.items():
        if not given and not encoding.startswith("utf"):
            logger.warning(GUESSED_ENCODING, file, encoding)
