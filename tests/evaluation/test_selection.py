import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.evaluation.selection import limit_rows, lopsided


def labelled(labels):
    return [
        {"prompt": f"text {index}", "completion": [{"role": "assistant", "content": label}]}
        for index, label in enumerate(labels)
    ]


SORTED = labelled(f"intent {index // 40}" for index in range(3080))


@given(st.integers(1, 30), st.integers(1, 40), st.none() | st.integers(1, 40), st.integers(0, 3))
def test_a_sample_is_seeded_distinct_in_order_and_capped_by_the_limit(size, sample, limit, seed):
    rows = [{"index": index} for index in range(size)]
    drawn = [row["index"] for row in limit_rows(rows, limit, sample, seed)]
    assert drawn == sorted(set(drawn)) and len(drawn) == min(size, sample, limit or size)
    assert drawn == [row["index"] for row in limit_rows(rows, limit, sample, seed)]


@pytest.mark.parametrize("limit", [None, 20])
def test_a_sample_of_a_sorted_file_has_many_classes(limit, caplog):
    one, other = (limit_rows(SORTED, limit, 20 if limit is None else 2000, seed) for seed in (0, 1))
    assert len({row["completion"][0]["content"] for row in one}) >= 14 and one != other
    assert "not typical" not in caplog.text


@pytest.mark.parametrize("limit", [5, 20, 500, 2000])
def test_the_first_rows_of_a_sorted_file_get_a_warning(limit, caplog):
    assert limit_rows(SORTED, limit) == SORTED[:limit]
    assert "`completion` is 'intent " in caplog.text and f"--sample {limit}" in caplog.text


def test_a_file_that_is_sorted_by_another_column_gets_one_too():
    rows = [{"prompt": str(index), "language": "vi" if index < 100 else "ja"} for index in range(200)]
    assert lopsided(rows[:20], rows[20:]) == "`language` is 'vi' in 100% of them, and in 44% of the others"


def test_two_rows_for_each_sentence_are_not_a_sorted_column():
    rows = labelled(str(index // 2) for index in range(1000))
    assert lopsided(rows[:500], rows[500:]) is None


@pytest.mark.parametrize(("classes", "limit"), [(2, 10), (5, 20), (77, 20), (77, 200)])
def test_a_shuffled_file_gets_none(classes, limit):
    for seed in range(10):
        rows = labelled(map(str, random.Random(seed).choices(range(classes), k=400)))
        assert lopsided(rows[:limit], rows[limit:]) is None
