import pytest

from morph_trl.tasks import get_task
from morph_trl.utils.errors import MorphError

TASK = get_task("constraints", train_size=500, test_size=200)
RULES = {"topic": "harbor", "keyword": "quiet", "min_words": 5, "max_words": 8}


@pytest.mark.parametrize(
    ("text", "rule", "broken"),
    [
        ("The harbor is quiet tonight!", "exclamation", []),
        ("The harbor is quiet tonight.", "exclamation", ["format"]),
        ("Is the harbor quiet tonight?\n", "question", []),
        ("the harbor is quiet tonight", "lowercase", []),
        ("The harbor is quiet tonight", "lowercase", ["format"]),
        ('"The harbor is quiet tonight."', "quoted", []),
        ('"The harbor" is "quiet tonight."', "quoted", ["format"]),
        ("Tonight, the harbor is quiet", "no_commas", ["format"]),
        ("The harbor is quiet", "no_commas", ["length"]),
        ("The harbor is quiet when all the ships leave", "no_commas", ["length"]),
        ("The harbor sleeps quietly at night", "no_commas", ["words"]),
        ("The village is quiet tonight", "no_commas", ["words"]),
        ("The quiet harbor is quiet and quiet", "no_commas", ["words"]),
        ("", "quoted", ["length", "format", "words"]),
    ],
)
def test_each_rule_is_graded(text, rule, broken):
    columns = {name: [value] for name, value in (RULES | {"format": rule}).items()}
    metrics = TASK.metrics([text], **columns)
    assert [name for name in ("length", "format", "words") if not metrics[name][0]] == broken
    assert TASK.reward([text], **columns) == pytest.approx([(3 - len(broken)) / 6 if broken else 1])
    assert TASK.metrics([text], **columns, finished=[False])["all_met"] == [0]


def test_rows_state_their_rules_have_no_answer_and_share_no_word_between_splits():
    train, test = TASK.rows("train"), TASK.rows("test")
    assert "completion" not in train.column_names and len({str(prompt) for prompt in test["prompt"]}) == 200
    assert all(set(train[name]).isdisjoint(test[name]) for name in ("topic", "keyword"))
    assert all(str(row[name]) in row["prompt"][0]["content"] for row in test for name in RULES)
    with pytest.raises(MorphError, match="test_size"):
        get_task("constraints", test_size=10**6).rows("test")
