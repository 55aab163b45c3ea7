"""Extraction of fields from a user's own texts. The model answers with a JSON object, and is held to a schema."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from morph_trl.data.formats.json_values import parse_json
from morph_trl.data.names import fold
from morph_trl.data.patterns import cell_text
from morph_trl.data.problems import BrokenRow, quote
from morph_trl.rewards.completions import Completion, text_of
from morph_trl.tasks import scores
from morph_trl.tasks.base import Metrics, Tables, check_count
from morph_trl.tasks.columns import Column, ask, find_text, structured
from morph_trl.tasks.json_schemas import field_values, in_schema_order, infer_schema, normalized
from morph_trl.tasks.sourced import SkipRecord
from morph_trl.tasks.table import TableTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict, Row

_TARGET_NAMES = {
    *("fields", "target", "json", "output", "completion", "response", "answer", "label", "labels", "entities"),
    *("slots", "extraction", "extracted", "result", "groundtruth", "expected", "gold", "annotation", "annotations"),
}


@dataclass(kw_only=True, eq=False)
class Extraction(TableTask):
    """A JSON object for each text: from one column that holds it, or from a column for each field.

    Args:
        schema: A JSON schema, or the path of one. By default it is inferred from the training data.
        max_answer_tokens: After this many tokens an answer is closed. By default it suits the longest in training.
    """

    name = "extraction"
    headline_metric = "field_f1"
    target_noun: ClassVar[str] = "the fields are"
    target_key: ClassVar[str] = "target"
    schema: Json = None
    max_answer_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.schema, str):
            try:
                self.schema = json.loads(Path(self.schema).expanduser().read_bytes())
            except (OSError, ValueError) as error:
                raise MorphError(f"Cannot read the schema {quote(self.schema, 200)} as JSON: {error}") from None
        if self.schema is not None:
            try:
                if not isinstance(self.schema, dict) or not {"type", "properties", "$ref"} & self.schema.keys():
                    raise SchemaError('it must be like {"type": "object", "properties": {"city": {"type": "string"}}}')
                self._validator.check_schema(self.schema)
            except SchemaError as error:
                raise MorphError(f"The task option `schema` is no JSON schema: {error.message[:300]}") from None
        if self.max_answer_tokens is not None:
            check_count("max_answer_tokens", self.max_answer_tokens)
            self.max_new_tokens = self.max_answer_tokens

    @cached_property
    def _validator(self) -> Validator:
        schema = self.schema or {"type": "object"}
        return validator_for(schema, Draft202012Validator)(schema, registry=Registry())  # so that nothing is fetched

    def _violation(self, value: Json) -> str | None:
        try:
            error = best_match(self._validator.iter_errors(value))
        except Unresolvable as unresolved:
            raise MorphError(f"The schema refers to {unresolved.ref!r}, which is not in it.") from None
        return error and f"{error.json_path}: {error.message[:200]}"

    # Reading

    def find_targets(self, columns: list[Column], source: str, has_text: bool) -> list[str]:
        """The one column of JSON objects, or else the schema's fields, or else all but the text and ids."""
        objects, fields = [x for x in columns if x.holds_objects], (self.schema or {}).get("properties", ())
        if len(named := [x.name for x in objects if fold(x.name) in _TARGET_NAMES and x.name not in fields]) == 1:
            return named
        if named := [column.name for column in columns if column.name in fields and fold(column.name) != "text"]:
            return named
        text = None if has_text else find_text([x for x in columns if x not in objects], source)
        rest = [column for column in columns if column.name != text and not column.numbers_rows]
        if len(objects) == 1 and all(column.is_id or column in objects for column in rest):
            return [objects[0].name]
        if objects or not rest:
            error = ask("the JSON objects", "target", source, rest, columns)
            raise MorphError(f"{error} For a column for each field, name them all: '{{target: \"a, b\"}}'.")
        return [column.name for column in rest]

    def learn(self, targets: list[Row], source: str) -> None:
        cells = [cell_text(cell) for target in targets for cell in target.values() if cell is not None]
        self._whole = len(self.targets) == 1 and 2 * sum(x.startswith(("{", "`")) for x in cells) > len(cells)
        objects = []
        for target in targets:
            with suppress(BrokenRow, SkipRecord):  # `answer` reports it, with its place
                objects.append(self._object(target))
        if self.schema is None and (earlier := self.inherited.get("schema")):
            if all(map(Draft202012Validator(earlier, registry=Registry()).is_valid, objects)):
                self.schema = earlier
            else:
                logger.warning("extraction: these rows break the starting model's schema, so it is inferred anew.")
        if self.schema is None and objects:
            self.schema = infer_schema(objects)
            if not any(map(normalized, objects)):
                raise MorphError(f"No row of {source} has a field, so there is nothing to learn.")
            logger.info(f"extraction: the inferred schema is {json.dumps(self.schema, ensure_ascii=False)[:1000]}")
        if self.max_answer_tokens is None:  # a token has at least one byte, and mostly several
            longest = max((len(json.dumps(one, ensure_ascii=False).encode()) for one in objects), default=0)
            self.max_new_tokens = self.max_answer_tokens = max(longest + 32, self.inherited.get("max_answer_tokens", 0))

    def _object(self, target: Row) -> JsonDict:
        if not (self._whole and len(target) == 1):
            required = (self.schema or {}).get("required", ())  # there, an empty cell is null
            return {name: self._typed(name, x) for name, x in target.items() if x is not None or name in required}
        (cell,) = target.values()
        if cell is None:
            raise SkipRecord("have an empty target (write {} where there is nothing to extract)")
        if not isinstance(value := structured(cell), dict):
            raise BrokenRow(f"the target must be a JSON object, not {quote(value)}")
        return value

    def _typed(self, name: str, cell: Json) -> Json:
        """A table's cell stays text, unless it holds a list or an object, or the schema wants no text there."""
        field = (self.schema or {}).get("properties", {}).get(name)
        if not isinstance(cell, str) or field is not None and self._validator.evolve(schema=field).is_valid(cell):
            return cell
        with suppress(BrokenRow):
            if field is not None or cell.startswith(("[", "{")):
                return structured(cell.lower() if cell in ("TRUE", "FALSE") else cell)
        return cell

    def answer(self, target: Row) -> tuple[str, str]:
        value = self._object(target)
        # A test row that breaks the schema of training only counts against the model.
        if self.reads_training_rows and (violation := self._violation(value)):
            raise BrokenRow(f"the target breaks the schema at {violation}")
        text = json.dumps(in_schema_order(value, self.schema, self.schema), ensure_ascii=False)
        return text, text

    def remembered(self) -> JsonDict:
        return {"schema": self.schema, "max_answer_tokens": self.max_answer_tokens}

    def prediction(self, completion: str) -> Json:
        return _parsed(completion)

    # Grading

    def from_record(self, record: Row) -> Row:
        names = ("reference", "gold", "target", "fields", "answer")
        return {"reference": cell_text(self.require(next((x for x in names if x in record), "target"), record))}

    def _pairs(self, completions: Sequence[Completion], columns: JsonDict) -> list[tuple[str, str]]:
        return list(zip(map(text_of, completions), self.require("reference", columns), strict=True))

    def _counts(self, completions: Sequence[Completion], columns: JsonDict) -> dict[str, scores.Counts]:
        pairs = Counter(self._pairs(completions, columns)).items()
        return scores.summed((path, n * a, n * b, n * c) for pair, n in pairs for path, a, b, c in _compared(*pair))

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """Each row's own F1."""
        pairs = self._pairs(completions, columns)
        return [(_parsed(pair[0]) is not None) * scores.micro_f1(scores.summed(_compared(*pair))) for pair in pairs]

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        pairs = [(_parsed(given), _parsed(gold)) for given, gold in self._pairs(completions, columns)]
        return {
            "exact_match": [
                float(given is not None and _canonical(given) == _canonical(gold)) for given, gold in pairs
            ],
            "valid_json": [float(given is not None and not self._violation(given)) for given, _ in pairs],
        }

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [None if (value := _parsed(text_of(one))) is None else _canonical(value) for one in completions]

    def whole_set_metrics(self, completions: Sequence[Completion], **columns: Any) -> dict[str, float]:
        return {"field_f1": scores.micro_f1(self._counts(completions, columns))}

    def result_tables(self, completions: Sequence[Completion], **columns: Any) -> Tables:
        return {"fields": scores.score_table("field", self._counts(completions, columns))}


def _parsed(text: str) -> JsonDict | None:
    with suppress(BrokenRow):
        return value if isinstance(value := parse_json(text), dict) else None
    return None


def _canonical(value: Json) -> str:
    return json.dumps(normalized(value))


@lru_cache(maxsize=1 << 16)  # the bootstrap meets each pair hundreds of times
def _compared(given: str, gold: str) -> list[tuple[str, int, int, int]]:
    """For each value of a field: the field, and how often the value is right, predicted and in the reference."""
    ours, theirs = (field_values(normalized(_parsed(text))) for text in (given, gold))
    return [(key[0], min(ours[key], theirs[key]), ours[key], theirs[key]) for key in ours.keys() | theirs.keys()]
