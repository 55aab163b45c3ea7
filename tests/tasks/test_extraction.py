"""Reading JSON targets, their schema, and F1 by field."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from morph_trl import get_task
from morph_trl.tasks.json_schemas import in_schema_order, infer_schema
from morph_trl.utils.errors import MorphError
from tests.jobs import with_fields, write
from tests.tiny import SHARED, needs_shared

LEAVES = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text("ab ", max_size=3)
KEYS = st.sampled_from("wxyz")
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)
OBJECTS = st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=5)


@pytest.fixture
def targets(tmp_path):
    def targets(rows, name="rows.csv", **options):
        task = get_task("extraction", data=write(tmp_path / name, rows), test_size=0, **options)
        return list(task.rows("train")["reference"])

    return targets


@given(OBJECTS)
def test_every_target_satisfies_the_inferred_schema_and_matches_itself(objects):
    task = get_task("extraction", schema=(schema := infer_schema(objects)))
    for one in objects:
        jsonschema.validate(one, schema)
        assert in_schema_order(one, schema, schema) == one
    texts = list(map(json.dumps, objects))
    assert task.whole_set_metrics(texts, reference=texts) == {"field_f1": 1.0}
    assert task.metrics(texts, reference=texts) == {"exact_match": [1] * len(texts), "valid_json": [1] * len(texts)}


@pytest.mark.parametrize("form", [json.dumps, repr, lambda value: f"```json\n{json.dumps(value, indent=2)}\n```"])
def test_an_object_in_a_csv_cell_reads_as_in_json_lines(targets, form):
    rows = with_fields(9)
    assert targets([row | {"fields": form(row["fields"])} for row in rows]) == targets(rows, "rows.jsonl")


def test_a_column_for_each_field(targets):
    rows = [
        {"id": 1, "message": "Two for Ann at 007", "name": "Ann", "room": "007", "seats": "2"},
        {"id": 2, "message": "Hello there, anyone?", "name": "", "room": "", "seats": ""},
    ]
    assert targets(rows) == ['{"name": "Ann", "room": "007", "seats": "2"}', "{}"]
    assert targets(rows, columns={"target": "seats, name"})[0] == '{"seats": "2", "name": "Ann"}'
    schema = {"type": "object", "properties": {"seats": {"type": "integer"}, "room": {"type": "string"}}}
    assert targets(rows, schema=schema)[0] == '{"seats": 2, "room": "007"}'


def test_fields_that_look_like_ids_stay_and_a_nested_one_is_not_the_whole_target(targets):
    rows = [{"id": i, "text": f"Bill {i} is due", "invoice_id": f"A{i}", "total": None} for i in range(3)]
    assert targets(rows, "rows.jsonl")[0] == '{"invoice_id": "A0"}'
    schema = {"properties": {"total": {"type": ["number", "null"]}}, "required": ["total"]}
    assert targets(rows, "rows.jsonl", schema=schema)[0] == '{"total": null}'
    with pytest.raises(MorphError, match="Which column"):
        targets([row | {"vendor": "V", "address": {"city": "C"}} for row in rows], "rows.jsonl")


def test_a_numpy_list_keeps_its_items_apart(targets):
    assert targets([{"text": "a", "names": "['Ann Lee' 'Bob']", "n": "[ 8 20]"}]) == [
        '{"names": ["Ann Lee", "Bob"], "n": [8, 20]}'
    ]


def test_keys_follow_a_schema_with_references(targets, tmp_path):
    item = {"type": "object", "properties": {"b": {}, "a": {}}}
    items = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Item"}}, {"type": "null"}]}
    (file := tmp_path / "schema.json").write_text(json.dumps({"$defs": {"Item": item}, "properties": {"items": items}}))
    rows = [{"text": "x", "out": {"items": [{"a": 1, "b": 2}]}}]
    assert targets(rows, "rows.jsonl", schema=str(file)) == ['{"items": [{"b": 2, "a": 1}]}']


def test_a_broken_target_is_named_with_its_line_or_skipped(targets):
    rows = [row | {"fields": json.dumps(row["fields"])} for row in with_fields(6)]
    rows[2]["fields"], rows[4]["fields"] = '{"place": ', "{'a': __import__('os')}"
    with pytest.raises(MorphError, match=r"2 of 6 rows are broken.\n.*line 4: not valid JSON"):
        targets(rows)
    assert len(targets(rows, skip_broken=True)) == 4
    with pytest.raises(MorphError, match=r"line 1: the target breaks the schema at \$.n: 3 is not of type 'string'"):
        targets(with_fields(3), "rows.jsonl", schema={"properties": {"n": {"type": "string"}}})


@pytest.mark.parametrize("schema", [{"city": "string"}, {"type": "text"}, "absent.json", [1]])
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(MorphError, match="schema"):
        get_task("extraction", schema=schema)


def test_field_f1_on_paper():
    task = get_task("extraction", schema=infer_schema([{"city": "a", "tags": ["x"]}, {"n": 1}]))
    gold = ['{"city": "NY", "tags": ["a", "b"]}', '{"n": 2}', "{}", '{"city": "LA"}']
    ours = ['{"city": "ny", "tags": ["b", "a", "a"]}', '{"n": 2.0, "city": ""}', '{"other": null}', "city: LA"]
    assert task.whole_set_metrics(ours, reference=gold) == {"field_f1": 2 * 3 / (5 + 5)}
    assert task.metrics(ours, reference=gold) == {"exact_match": [0, 1, 1, 0], "valid_json": [1, 1, 0, 0]}
    assert task.result_tables(ours, reference=gold)["fields"][:2] == [
        {"field": "city", "precision": 0.0, "recall": 0.0, "f1": 0.0, "support": 2},
        {"field": "tags[]", "precision": 2 / 3, "recall": 1.0, "f1": 0.8, "support": 2},
    ]


@needs_shared
def test_the_empty_object_is_the_trivial_baseline_of_the_events():
    task = get_task("extraction", test_data=str(SHARED / "extraction/sgd_events_train.jsonl"))
    rows = task.rows("test")
    (answers,) = task.baseline_answers(list(rows)).values()
    assert sum(task.metrics(answers, reference=rows["reference"])["exact_match"]) == 1361 - 418
