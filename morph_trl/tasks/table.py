"""The base class of tasks on a user's own table: some columns make the prompt, and others the target."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar

from morph_trl.data.chat import as_messages
from morph_trl.data.formats.files import Record
from morph_trl.data.holdout import sample_indices
from morph_trl.data.job import Job
from morph_trl.data.names import CONVERSATIONS, fold
from morph_trl.data.patterns import adapted_pattern, fill, pattern_fields
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.data.sources import DataSource
from morph_trl.tasks.base import check_count, check_flag, turn
from morph_trl.tasks.columns import TEXT_NAMES, Column, check_header, find_text, is_empty, survey
from morph_trl.tasks.sourced import SkipRecord, SourcedTask
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger, without_warnings
from morph_trl.utils.types import Json, JsonDict, Row

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TEXT_KEYS, _TARGET_KEYS = ("prompt", "text"), ("completion", "label", "target")
_SHOWN = 5
_MAX_LENGTH = 4096
_ROWS_SEEN, _EPOCHS = 4000, (3, 10)


@dataclass(kw_only=True, eq=False)
class TableTask(SourcedTask):
    """A row is a `prompt`, a `completion` to train on, and the `reference` to grade against.

    Args:
        columns: `text`, a column or a pattern, and `label` or `target`, one column or several with commas between.
        max_input_tokens: A longer text loses its middle, in training and afterwards.
        config: The configuration of a Hub dataset.
        encoding: That of text files, in place of the one detected.
        skip_broken: Leave broken rows out, and count them.
        trained_columns: The `columns` of a trained model, which apply where the data has them.
        test_size: How many rows of `data` to hold out. 0 trains on all of them.
    """

    columns: dict[str, str] | None = None
    max_input_tokens: int | None = None
    config: str | None = None
    encoding: str | None = None
    skip_broken: bool = False
    trained_columns: dict[str, str] | None = None
    pattern: str = field(default="", init=False)
    targets: list[str] = field(default_factory=list, init=False)
    places: dict[tuple[str, str], str] = field(default_factory=dict, init=False, repr=False)  # by text and reference
    training: "TableTask | None" = field(default=None, init=False, repr=False)  # a saved model's task, with its `data`
    inherited: JsonDict = field(
        default_factory=dict, init=False, repr=False
    )  # the options of a model that is continued
    drawn: tuple[int, int] | None = field(default=None, init=False, repr=False)  # training's `max_rows` and seed
    reads_training_rows: bool = field(default=False, init=False, repr=False)  # whether the latest source is `data`
    target_noun: ClassVar[str]
    target_key: ClassVar[str]

    def __post_init__(self) -> None:
        self._holds_out = self.test_size != 0
        self.test_size = self.test_size or None
        super().__post_init__()
        check_flag("skip_broken", self.skip_broken)
        if self.max_input_tokens is not None:
            check_count("max_input_tokens", self.max_input_tokens, low=2)
        columns = self.columns or {}
        if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
            raise MorphError(f"`columns` must be a mapping such as '{{text: body, {self.target_key}: topic}}'.")
        if other := next((key for key in columns if key not in (*_TEXT_KEYS, *_TARGET_KEYS)), None):
            raise unknown(f"key of {self.name}'s `columns`", other, ("text", self.target_key))

    @abstractmethod
    def find_targets(self, columns: list[Column], source: str, has_text: bool) -> list[str]:
        """The target columns, or raise the error of `columns.ask`. With `has_text`, `columns` lacks the text's."""

    @abstractmethod
    def learn(self, targets: list[Row], source: str) -> None:
        """Settle the options that were not given, such as the labels, from each row's target cells."""

    @abstractmethod
    def answer(self, target: Row) -> tuple[str, str]:
        """The completion and the reference for one row's target cells. Raises BrokenRow or `SkipRecord`."""

    @abstractmethod
    def remembered(self) -> JsonDict:
        """The options that a trained model keeps."""

    @abstractmethod
    def prediction(self, completion: str) -> Json:
        """A graded completion as `predict` writes it."""

    def remembered_job(self) -> Job:
        self._split("train")
        options = self.remembered() | {"max_input_tokens": self.max_input_tokens}
        return Job(self.name, options, {"prompt": self.pattern, "completion": ", ".join(self.targets)})

    def training_rows(self, held_out: bool = True) -> list[Row]:
        """What the model could learn from, for a baseline to learn from too. Empty if that is not known.

        `held_out` adds the rows that training held out, unless this task's test rows may be among them.
        """
        if self.training is None:
            rows = self._split("train") if self.data else []
            return (
                [rows[i] for i in sample_indices(len(rows), *self.drawn)]
                if self.drawn and self.drawn[0] < len(rows)
                else rows
            )
        try:
            with without_warnings():
                spare = held_out and self.test_data and not (self.training.test_data or self.training.drawn)
                return self.training.training_rows() + (self.training._split("test") if spare else [])
        except MorphError as error:
            logger.info(f"The training data cannot be read again: {str(error).splitlines()[0]}")
            self.training = None
            return []

    def count_seen(self, rows: Sequence[Row]) -> int:
        """How many of `rows` have a text that is among the `training_rows`."""
        known = set(map(self._key, self.training_rows(held_out=False)))
        return sum(self._key(row) in known for row in rows)

    def sft_defaults(self, rows: int, config: "PreTrainedConfig") -> JsonDict:
        """Chosen on SmolLM2-135M, whose width is 576. Wider models get a lower learning rate."""
        epochs = min(max(round(_ROWS_SEEN / rows), _EPOCHS[0]), _EPOCHS[1])
        return {
            "num_train_epochs": float(epochs),
            "per_device_train_batch_size": 32 if rows > _ROWS_SEEN else 16,
            "warmup_steps": 0.06,
            "lora_dropout": 0.0,
            "max_length": min(getattr(config, "max_position_embeddings", _MAX_LENGTH), _MAX_LENGTH),
            "learning_rate": round(2e-3 * min((576 / getattr(config, "hidden_size", 576)) ** 0.5, 1), 5),
        }

    def default_records(self, split: str) -> Iterable[Row]:
        flag = "--dataset_name" if split == "train" else "--data"
        raise MorphError(f"The {self.name} task has no data of its own. Give yours with {flag}.")

    def row(self, record: Row) -> Row:
        if reason := record.get("skipped"):
            raise SkipRecord(reason)
        text, completion, reference = record["prompt"], record["completion"], record["reference"]
        return {"prompt": turn("user", text), "completion": turn("assistant", completion), "reference": reference}

    def _split(self, split: str) -> list[Row]:
        if self.data and not self._splits and not self.test_data and not self._holds_out:
            self._splits = {"train": self._sample(self._convert(self.read(self.data), self.data), "train"), "test": []}
        if self.data and self.test_data and not self.pattern:  # the labels are those of training
            self.read(self.data)
        return super()._split(split)

    def read(self, source: str | list[str], **options: Any) -> list[Row]:
        """The source's rows, each with its prompt and its answer, or with the reason why it is `skipped`."""
        self.reads_training_rows = options.get("split") != "test"
        named = (self.trained_columns or {}) | (self.columns or {})
        reader = DataSource(source, self.config, options.get("split", "train"), named, self.encoding)
        reader.expected += TEXT_NAMES
        records = [record._replace(data=flat(record.data)) for record in reader.records(self.skip_broken)]
        if not records:
            raise MorphError(f"{reader.name} has no rows.")
        first, (pattern, targets) = not self.pattern, self._columns(survey([r.data for r in records]), reader.name)
        _check_each_file(records, pattern, targets)
        cells = [{name: _cell(record.data, name) for name in targets} for record in records]
        if first:
            self.pattern, self.targets = pattern, targets
            self.learn(cells, reader.name)
        rows, broken = [], []
        for record, target in zip(records, cells, strict=True):
            try:
                rows.append(self._row_of(record, pattern, target))
            except SkipRecord as reason:
                rows.append({"skipped": str(reason)})
            except BrokenRow as cause:
                rows.append({"skipped": "are broken"})
                broken.append(f"\n  {record.file}, line {record.line}: {cause}")
        if broken and not self.skip_broken:
            raise MorphError(
                f"{reader.name}: {len(broken):,} of {len(rows):,} rows are broken.{''.join(broken[:_SHOWN])}\n"
                "Fix them, or set `skip_broken` to leave them out."
            )
        leaks = [len(answer) > 2 and answer in row["prompt"] for row in rows if (answer := row.get("reference"))]
        if sum(leaks) > 0.9 * len(leaks):
            logger.warning(f"{self.name}: nearly every prompt has its own answer in it. Is {pattern!r} the right text?")
        return rows

    def _row_of(self, record: Record, pattern: str, target: Row) -> Row:
        try:
            text = fill(pattern, {name: clean(cell) for name, cell in record.data.items()})
        except BrokenRow:
            raise SkipRecord("have no text") from None
        completion, reference = self.answer(target)
        self.places.setdefault((text, reference), f"{record.file}:{record.line}")
        return {"prompt": text, "completion": completion, "reference": reference}

    def _columns(self, columns: list[Column], source: str) -> tuple[str, list[str]]:
        """The pattern and the target columns of one source: as given, or else as in training, or else as found."""
        given, trained = self.columns or {}, self.trained_columns or {}
        if self.pattern:
            trained = {"prompt": self.pattern, "completion": ", ".join(self.targets)}
        if not (text := next((given[key] for key in _TEXT_KEYS if key in given), None)):
            check_header(columns, source)
        if target := next((given[key] for key in _TARGET_KEYS if key in given), None):
            targets = _spelled(_listed(target, columns), columns, source)
        else:
            targets = _listed(trained.get("completion", ""), columns)
            if not _has(columns, targets):
                inputs = {*map(fold, pattern_fields(text or trained.get("prompt", "")) or [text or ""])}
                rest = [column for column in columns if fold(column.name) not in inputs]
                targets = self.find_targets(rest, source, has_text=len(rest) < len(columns))
        others = [column for column in columns if fold(column.name) not in map(fold, targets)]
        pattern = choose_pattern(text, trained.get("prompt"), others, source)
        if (pattern, targets) != (self.pattern, self.targets):
            used = {*map(fold, pattern_fields(pattern))}
            unused = ", ".join(quote(column.name) for column in others if fold(column.name) not in used)
            logger.info(
                f"{self.name}: the prompt is {pattern!r}, and {self.target_noun} in {', '.join(map(quote, targets))}."
                + (f" Not used: {unused}." if unused else "")
            )
        return pattern, targets


def choose_pattern(given: str | None, trained: str | None, columns: Sequence[Column], source: str) -> str:
    """The prompt pattern for a source. `given` is a pattern, or a column to put into the `trained` one."""
    fields = pattern_fields(trained or "")
    if not given and len(fields) < 2 and not _has(columns, fields):
        given = find_text(columns, source, by_content=not trained)
    pattern = adapted_pattern(trained or "{text}", given)
    _spelled(pattern_fields(pattern), columns, source)
    return pattern


def _check_each_file(records: list[Record], pattern: str, targets: list[str]) -> None:
    """A file that calls its columns otherwise would pass for rows with no text, or with no label."""
    names: dict[str, set[str]] = {}
    for record in records:
        names.setdefault(record.file, set()).update(map(fold, record.data))
    for (file, own), wanted in product(names.items(), (pattern_fields(pattern), targets)):
        if own.isdisjoint(map(fold, wanted)):
            raise MorphError(f"{file} has no column {quote(wanted[0])}, as the other files do. Name the columns alike.")


def clean(cell: Json) -> Json:
    return cell.strip() if isinstance(cell, str) else cell


def flat(record: Row) -> Row:
    """A conversation as columns: its last `text`, the `completion` after it, and what came `before`."""
    key = next((name for name in record if fold(name) in CONVERSATIONS and isinstance(record[name], list)), None)
    if key is None or not all(isinstance(item, dict) for item in record[key]):
        return record
    turns, found = as_messages(record[key], "user"), {}
    for role, name in (("assistant", "completion"), ("user", "text")):
        if turns and turns[-1]["role"] == role:
            found[name] = turns.pop()["content"]
    before = {"earlier turns": [turn["content"] for turn in turns]} if turns else {}
    return {name: cell for name, cell in record.items() if name != key} | found | before


def _cell(record: Row, name: str) -> Json:
    found = record[name] if name in record else next((record[key] for key in record if fold(key) == fold(name)), None)
    return None if is_empty(found) else clean(found)


def _listed(names: str, columns: Sequence[Column]) -> list[str]:
    return [names] if _has(columns, [names]) else [name.strip() for name in names.split(",") if name.strip()]


def _has(columns: Sequence[Column], names: Sequence[str]) -> bool:
    return bool(names) and {*map(fold, names)} <= {fold(column.name) for column in columns}


def _spelled(names: Sequence[str], columns: Sequence[Column], source: str) -> list[str]:
    """`names` as the source spells them."""
    known = {fold(column.name): column.name for column in columns}
    if missing := [name for name in names if fold(name) not in known]:
        raise MorphError(f"{source}: {unknown('column', missing[0], known.values())}")
    return [known[fold(name)] for name in names]
