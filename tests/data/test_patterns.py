"""Prompt patterns, and several files as one source."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from morph_trl import read_dataset
from morph_trl.data.job import Job
from morph_trl.data.patterns import fill, pattern_fields
from morph_trl.utils.errors import MorphError
from tests.jobs import write


@given(st.text(), st.text().filter(str.strip))
def test_cells_are_never_read_as_patterns(first, second):
    assert fill("<{a}|{b c}>", {"A": first, "B_c": second}) == f"<{first}|{second}>"


def test_other_braces_are_literal():
    pattern = 'Like {"a": {"b": 1}} or {} or {{text}}: {text.__class__}'
    assert pattern_fields(pattern) == ["text.__class__"]
    assert fill(pattern, {"text.__class__": 1}) == 'Like {"a": {"b": 1}} or {} or {text}: 1'


def test_a_pattern_takes_each_column_once_from_files_of_several_formats(tmp_path):
    rows = [{"context": "c", "question": "q", "answer": "a", "note": "n"}]
    files = [write(tmp_path / "a.csv", rows), write(tmp_path / "b.jsonl", rows)]
    dataset = read_dataset(files, columns={"prompt": "{question} in {context}", "completion": "It is {answer}."})
    assert list(dataset) == [{"prompt": "q in c", "completion": "It is a.", "answer": "a", "note": "n"}] * 2
    with pytest.raises(MorphError, match="'topic'"):
        read_dataset(files, columns={"prompt": "{question} on {topic}"})


def test_a_column_whose_name_has_braces_is_still_a_column(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"{q}": "x", "completion": "y"}])
    assert read_dataset(file, columns={"prompt": "{q}"})[0]["prompt"] == "x"


def test_a_message_fills_one_field_or_several_from_json():
    assert Job(columns={"prompt": "Sort: {text}"}).message('{"text": 1}') == 'Sort: {"text": 1}'
    job = Job(columns={"prompt": "{a} vs {b}"})
    assert job.message('{"a": "x", "b": 2}') == "x vs 2"
    with pytest.raises(MorphError, match='{"a": "...", "b": "..."}'):
        job.message("x")
