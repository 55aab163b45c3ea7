"""The base class of tasks that read their records from `data` and `test_data`, or from a default source."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from morph_trl.data.attachments import ATTACHMENTS
from morph_trl.rewards.registry import SUPPLIED
from morph_trl.tasks.base import Task, check_sizes, check_split
from morph_trl.utils.digests import digest
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.paths import source_name
from morph_trl.utils.types import Row

if TYPE_CHECKING:
    from datasets import Dataset

# Source columns that a task builds its rows from. The others are copied.
_CONSUMED = {"prompt", "completion", "chosen", "rejected", "messages", "text", "label", "tools"}
# Trainers use these names themselves, so a source column with one is renamed to `source_<name>`.
_RESERVED = SUPPLIED | {"input_ids", "labels", "image", "environment", "chat_template_kwargs"}


class SkipRecord(Exception):
    """Raised to leave a record out. The message is the reason, logged after a count: "3 <reason>"."""


@dataclass(kw_only=True, eq=False)
class SourcedTask(Task):
    """A task that converts records to rows and splits them. No test problem is ever in the training split.

    Args:
        data: A file, several, a folder or a Hub dataset. Without `test_data`, a seeded part of it is held out.
        test_data: The source of the test split.
        train_size: The size of a seeded sample of the training split. All of it by default.
        test_size: Likewise for the test split.
    """

    data: str | list[str] | None = None
    test_data: str | list[str] | None = None
    train_size: int | None = None
    test_size: int | None = None
    seed: int = 0
    _splits: dict[str, list[Row]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_sizes(self.seed, self.train_size, self.test_size)
        for option in ("data", "test_data"):
            source = getattr(self, option)
            names = source if isinstance(source, list) and source else [source]
            if all(name and isinstance(name, str | os.PathLike) for name in names):
                setattr(self, option, list(map(os.fspath, names)) if len(names) > 1 else os.fspath(names[0]))
            elif source is not None:
                raise MorphError(f"The task option `{option}` must name a file, folder or Hub dataset, not {source!r}.")

    @abstractmethod
    def default_records(self, split: str) -> Iterable[Row]:
        """The records of `split` when the user names no source."""

    @abstractmethod
    def row(self, record: Row) -> Row:
        """Convert one record to a row, or raise `SkipRecord`."""

    def identity(self, row: Row) -> str:
        """The text that identifies a row's problem, ignoring case and whitespace."""
        return row["prompt"][-1]["content"]

    def _key(self, row: Row) -> str:
        """The normalized `identity`. The same question about another attachment is another problem."""
        key = " ".join(self.identity(row).lower().split())
        if not any(map(row.get, ATTACHMENTS)):
            return key
        from morph_trl.data.hooks import attached_digests

        return " ".join([key, *attached_digests(row)])

    def held_out(self, available: int) -> int:
        """How many of `available` problems to hold out when `test_size` is not given."""
        return max(1, min(500, available // 10))

    def choose_held_out(self, problems: list[Row], size: int) -> list[Row]:
        """At most `size` of the shuffled `problems`."""
        return problems[:size]

    def rows(self, split: str) -> "Dataset":
        from datasets import Dataset

        return Dataset.from_list([{k: v for k, v in row.items() if k != "rejected"} for row in self._split(split)])

    def pairs(self, split: str) -> "Dataset":
        from datasets import Dataset

        rows = self._split(split)
        pairs = [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["rejected"]}
            | {name: row[name] for name in ("tools", *ATTACHMENTS) if name in row}
            for row in rows
            if row.get("rejected")
        ]
        if not pairs:
            return super().pairs(split)
        if len(pairs) < len(rows):
            logger.warning(f"{self.name}: left out {len(rows) - len(pairs):,} rows that have no rejected answer.")
        return Dataset.from_list(pairs)

    def read(self, source: str | list[str], **options: Any) -> "Dataset":
        from morph_trl.data.read import read_dataset

        return read_dataset(source, **options)

    def _split(self, split: str) -> list[Row]:
        check_split(split)
        if split not in self._splits:
            if self.data and not self.test_data:
                self._splits = self._hold_out(self._convert(self.read(self.data), self.data))
            elif split == "test":
                records = self.read(self.test_data, split="test") if self.test_data else self.default_records("test")
                rows = self._convert(records, self.test_data or "the test split")
                self._splits["test"] = self._sample(rows, "test")
            else:
                records = self.read(self.data) if self.data else self.default_records("train")
                rows = self._convert(records, self.data or "the training split")
                self._splits["train"] = self._sample(self._decontaminate(rows, self._split("test")), "train")
        return self._splits[split]

    def _convert(self, records: Iterable[Row], sources: str | list[str]) -> list[Row]:
        source = source_name(sources)
        rows, extras, skipped = [], [], Counter[str]()
        for record in records:
            try:
                if record.get("label") is False:
                    raise SkipRecord("are labelled as wrong")
                rows.append(self.row(record))
                extras.append({name: value for name, value in record.items() if name not in _CONSUMED})
            except SkipRecord as reason:
                skipped[str(reason)] += 1
            except MorphError as error:
                raise MorphError(f"{source}, row {len(rows) + skipped.total() + 1}: {error}") from error
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        if not rows:
            raise MorphError(f"The {self.name} task has no usable row in {source}: {reasons or 'it is empty'}.")
        if skipped:
            total = len(rows) + skipped.total()
            logger.info(f"{self.name}: kept {len(rows):,} of {total:,} rows of {source}. Left out: {reasons}.")
        self.report(rows, source)
        _copy_extra_columns(extras, rows)
        return rows

    def report(self, rows: list[Row], source: str) -> None:
        """Change the rows converted from `source` in place, or log statistics about them."""

    def _hold_out(self, rows: list[Row]) -> dict[str, list[Row]]:
        problems = {self._key(row): row for row in rows}
        size = self.test_size or self.held_out(len(problems))
        if size >= len(problems):
            raise MorphError(
                f"{source_name(self.data or '')} has {len(problems):,} usable problems: too few to hold out {size:,} "
                "and train on the rest. Lower `test_size`, or name a held-out source as `test_data`."
            )
        test = self.choose_held_out(sorted(problems.values(), key=self._shuffle_key), size)
        size, source = len(test), source_name(self.data or "")
        held = set(map(self._key, test))
        train = [row for row in rows if self._key(row) not in held]
        repeats = len(rows) - len(train) - size
        note = f", and left out {repeats:,} repeats of them" if repeats else ""
        logger.info(f"{self.name}: held out {size:,} of the {len(rows):,} rows of {source} for testing{note}.")
        return {"train": self._sample(train, "train"), "test": test}

    def _decontaminate(self, rows: list[Row], test: list[Row]) -> list[Row]:
        held = set(map(self._key, test))
        kept = [row for row in rows if self._key(row) not in held]
        if not kept:
            raise MorphError("Every training row is a test row too. Give `data` alone to have a part of it held out.")
        if len(kept) < len(rows):
            logger.warning(f"{self.name}: left out {len(rows) - len(kept):,} training rows that are test rows too.")
        return kept

    def _sample(self, rows: list[Row], split: str) -> list[Row]:
        """A seeded sample rather than the first rows, since files are often sorted by subject."""
        size = self.train_size if split == "train" else self.test_size
        if size is None or size == len(rows):
            return rows
        logger.info(f"{self.name}: `{split}_size` is {size:,}; using {min(size, len(rows)):,} of {len(rows):,} rows.")
        return sorted(rows, key=self._shuffle_key)[:size]

    def _shuffle_key(self, row: Row) -> str:
        # A hash of the content, so that the split does not depend on the order of the file.
        return digest(f"{self.seed} {self._key(row)}")


def _copy_extra_columns(extras: list[Row], rows: list[Row]) -> None:
    """Copy attachments to the rows, and every other column that holds only text, only numbers or only booleans."""
    for name in dict.fromkeys(name for extra in extras for name in extra):
        values = [extra.get(name) for extra in extras]
        types = {type(value) for value in values if value is not None}
        if types in ({str}, {bool}) or (name in ATTACHMENTS and types == {list}) or (types and types <= {int, float}):
            for row, value in zip(rows, values, strict=True):
                row.setdefault(f"source_{name}" if name in _RESERVED else name, value)
