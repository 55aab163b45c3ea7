"""Reading a user's labelled table, and grading against it."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from morph_trl import get_task
from morph_trl.evaluation.answers import calibrated, fit_calibration
from morph_trl.tasks.scores import calibration_error, coverage_table
from morph_trl.utils.errors import MorphError
from tests.jobs import labelled, write
from tests.tiny import SHARED, needs_shared

TEXTS = [row["text"] + f" number {index}" for index, row in enumerate(labelled(30))]


def table(**columns):
    """Thirty rows. Each column repeats its values."""
    return [{name: cells[index % len(cells)] for name, cells in columns.items()} for index in range(30)]


@pytest.fixture
def load(tmp_path):
    def load(rows, name="rows.csv", **options):
        task = get_task("classification", data=write(tmp_path / name, rows), **{"test_size": 0} | options)
        task.rows("train")
        return task

    return load


@pytest.mark.parametrize(
    ("rows", "pattern", "targets"),
    [
        (table(text=TEXTS, category="ab"), "{text}", ["category"]),
        (table(id=range(30), Beschwerde=TEXTS, Abteilung="ab"), "{Beschwerde}", ["Abteilung"]),
        (table(kind="ab", user_id=[f"u{i}" for i in range(30)], what=TEXTS), "{what}", ["kind"]),
        (table(Review=TEXTS, stars="12345", Sentiment="ab"), "{Review}", ["Sentiment"]),
        (table(text=TEXTS, label="01", label_text=["no", "yes"]), "{text}", ["label_text"]),
        (table(title=TEXTS, text=TEXTS, label="01"), "{text}", ["label"]),
        (table(id=range(30), comment_text=TEXTS, toxic="011", threat="01"), "{comment_text}", ["toxic", "threat"]),
        (table(v1=["ham", "spam"], v2=TEXTS, more=["a long stray piece of some text"] + [""] * 29), "{v2}", ["v1"]),
        (table(text=TEXTS, spam=["spam", "not spam"]), "{text}", ["spam"]),
        (table(prompt=TEXTS, completion="ab"), "{prompt}", ["completion"]),
    ],
)
def test_the_columns_are_found(load, rows, pattern, targets):
    task = load(rows)
    assert (task.pattern, task.targets) == (pattern, targets)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            table(premise=TEXTS, hypothesis=TEXTS, label="ab"),
            r"holds the text.*'premise', 'hypothesis'.*prompt_pattern",
        ),
        (table(text=TEXTS, topic="ab", sentiment="abc"), r"holds the labels.*'topic', 'sentiment'.*--columns"),
        (table(text=TEXTS, team="ab", urgency="abc"), r"holds the labels.*'team', 'urgency'"),
        (table(text=TEXTS), "holds the labels"),
        (table(**{"ham": ["spam", "ham"], "Go until the point, crazy..": TEXTS}), "seems to have no header"),
        (table(text=TEXTS, label="a"), "at least two labels"),
        (table(text=TEXTS, answer=TEXTS), "30 different values in 30 rows"),
    ],
)
def test_it_asks_where_it_cannot_tell(load, rows, message):
    with pytest.raises(MorphError, match=message):
        load(rows)


def test_named_columns_and_a_pattern(load):
    rows = table(premise=TEXTS, hypothesis=["It is {so}."], topic="ab", sentiment="abc")
    task = load(rows, columns={"text": "{Premise}\n{hypothesis} {{x}}", "label": "sentiment"})
    assert task.labels == ["a", "b", "c"]
    assert task.rows("train")[0]["prompt"] == [{"role": "user", "content": TEXTS[0] + "\nIt is {so}. {x}"}]
    with pytest.raises(MorphError, match="Did you mean 'sentiment'"):
        load(rows, columns={"text": "premise", "label": "sentimnt"})


def test_conversations_give_their_last_exchange(load):
    turns = [
        [{"role": "user", "content": r["text"]}, {"role": "assistant", "content": r["label"]}]
        for r in table(text=TEXTS, label="ab")
    ]
    task = load([{"messages": one} for one in turns], "rows.jsonl")
    assert task.labels == ["a", "b"] and task.rows("train")[1]["prompt"] == turns[1][:1]


@pytest.mark.parametrize(
    ("cells", "name", "prediction"),
    [
        (["a|b", "a", "b|c", ""], "rows.csv", "a|b"),
        (["a、b", "a", "b、c", "c"], "rows.csv", "a、b"),
        (["['a' 'b']", "['a']", "['c'\n 'b']", "[]"], "rows.csv", ["a", "b"]),
        (["a, b", "a", "c,b", "c"], "rows.csv", "a,b"),
        (["['a', 'b']", "['a']", "['c']", "[]"], "rows.csv", ["a", "b"]),
        ([["b", "a"], ["a"], ["c"], []], "rows.jsonl", ["a", "b"]),
    ],
)
def test_several_labels_a_row(load, cells, name, prediction):
    task = load(table(text=TEXTS, labels=cells), name)
    rows = task.rows("train")
    assert task.multi_label and task.labels == ["a", "b", "c"] and len(rows) == 30
    assert rows[0]["reference"] == "a, b" and task.prediction("b, a") == prediction
    assert task.reward(["b, a", "a", "none"], reference=["a, b", "a, b", "none"]) == [1, 0, 1]


@pytest.mark.parametrize("cells", [["Food, drink", "Food, takeaway", "Rent"], ["a|x", "a|y", "b|x", "b|y"]])
def test_a_label_with_a_comma_or_a_path_stays_one(load, cells):
    task = load(table(text=TEXTS, label=cells))
    assert not task.multi_label and task.labels == sorted(cells)


def test_spellings_are_merged_and_empty_cells_counted(load, caplog):
    task = load(table(text=[*TEXTS[:29], " "], label=["Card_lost", "card lost ", "Card_lost", "1.0", "1", "1", ""]))
    assert task.labels == ["1", "Card_lost"] and "several spellings" in caplog.text
    assert "4 have no label" in caplog.text and "1 have no text" in caplog.text
    assert task.rows("train")[1]["completion"][0]["content"] == "Card lost"


@pytest.mark.parametrize("labels", [[0, 1, 2], [False, True]])
def test_a_label_keeps_its_type(load, labels):
    task = load(table(text=TEXTS, label=labels), "rows.jsonl")
    predictions = [task.prediction(row["reference"]) for row in task.rows("train")]
    assert len(predictions) == 30 and repr(predictions[: len(labels)]) == repr(labels)


def test_given_labels_still_show_a_separator(load):
    assert load(table(text=TEXTS, label=["a|b", "a"]), labels=["a", "b"]).prediction("a, b") == "a|b"


def test_a_doubtful_choice_of_columns_warns(load, caplog):
    load(table(topic="ab", text=TEXTS, stance="xyz"))
    load(
        [
            {"output": row["label"], "text": f"{row['text']} => {row['label']}"}
            for row in table(text=TEXTS, label=["yes", "maybe"])
        ]
    )
    assert "'stance' could be them too" in caplog.text and "has its own answer in it" in caplog.text


def test_files_must_name_their_columns_alike(tmp_path):
    files = [write(tmp_path / f"{name}.csv", table(text=TEXTS, **{name: ["a|b", "a"]})) for name in ("labels", "tags")]
    with pytest.raises(MorphError, match="tags.csv has no column 'labels'"):
        get_task("classification", data=files).rows("train")


def test_given_labels_must_cover_the_training_rows(load):
    with pytest.raises(MorphError, match="cannot give: 'c'"):
        load(table(text=TEXTS, label="abc"), labels=["a", "b"])


def test_the_held_out_rows_are_stratified_and_leave_every_label_in_training(load):
    rows = [{"text": f"text {i}", "label": "a" if i < 150 else "b" if i < 199 else "rare"} for i in range(200)]
    task = load(rows, test_size=None)
    assert sorted(task.rows("test")["reference"]) == ["a"] * 15 + ["b"] * 5
    assert "rare" in task.rows("train")["reference"]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abc")), min_size=1, max_size=30))
def test_scores_equal_scikit_learns(pairs):
    task, (given_, gold) = get_task("classification", labels=list("abcd")), map(list, zip(*pairs, strict=True))
    assert task.whole_set_metrics(given_, reference=gold)["macro_f1"] == pytest.approx(
        f1_score(gold, given_, average="macro")
    )
    for row in task.result_tables(given_, reference=gold)["classes"]:
        expected = precision_recall_fscore_support(gold, given_, labels=[row["label"]], zero_division=0)
        ours = [row[name] or 0 for name in ("precision", "recall", "f1", "support")]
        assert ours == pytest.approx([value[0] for value in expected])


@given(st.lists(st.tuples(*[st.sets(st.sampled_from("abc"))] * 2), max_size=20))
def test_multi_label_scores_equal_scikit_learns(pairs):
    task = get_task("classification", labels=list("abc"), multi_label=True)
    sides = list(zip(*pairs, ({"a"}, {"a", "b", "c"}), strict=True))
    ours = task.whole_set_metrics(
        [task.joined(sorted(x)) for x in sides[0]], reference=[task.joined(sorted(x)) for x in sides[1]]
    )
    given_, gold = map(MultiLabelBinarizer(classes=list("abc")).fit_transform, sides)
    assert ours == pytest.approx({f"{kind}_f1": f1_score(gold, given_, average=kind) for kind in ("macro", "micro")})


def test_calibration_recovers_the_true_rate():
    rng = random.Random(0)
    odds = [rng.uniform(-4, 12) for _ in range(4000)]
    right = [float(rng.random() < calibrated(x, [0.4, -0.5])) for x in odds]
    assert (fitted := fit_calibration(odds, right)) == pytest.approx([0.4, -0.5], abs=0.08)
    before, after = ([calibrated(x, own) for x in odds] for own in (None, fitted))
    assert calibration_error(after, right) < 0.02 < 0.08 < calibration_error(before, right)
    assert 0.5 < calibrated(5, fit_calibration([5.0] * 8, [1.0] * 8)) < 1  # with no error to learn from


def test_coverage_and_calibration_error_on_paper():
    confidence, right = [0.95, 0.55, 0.95, 0.85], [1, 0, 0, 1]
    assert coverage_table(confidence, right)[1] == {"kept": 0.8, "min_confidence": 0.85, "accuracy": 2 / 3}
    assert calibration_error(confidence, right) == pytest.approx((0.9 + 0.55 + 0.15) / 4)


@needs_shared
def test_banking77_is_read_with_no_option():
    task = get_task("classification", test_data=str(SHARED / "intents/banking77_test.csv"))
    assert len(task.rows("test")) == 3080 and len(task.labels) == 77 and not task.multi_label


@pytest.mark.parametrize(("labels", "held_out"), [(80, 40), (4, 80)])
def test_fewer_rows_are_held_out_where_labels_have_few(tmp_path, labels, held_out):
    rows = [{"text": f"text {index}", "label": f"label {index % labels}"} for index in range(800)]
    assert len(get_task("classification", data=write(tmp_path / "rows.csv", rows)).rows("test")) == held_out
