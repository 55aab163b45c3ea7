import re
from operator import add, floordiv, mul, sub

import pytest
import sympy

from morph_trl import get_task
from morph_trl.evaluation.mining import _grading_options
from morph_trl.utils.errors import MorphError


def texts(rows, column):
    return [messages[0]["content"] for messages in rows[column]]


def operands(question):
    return tuple(sorted(map(int, re.findall(r"\d+", question))))


@pytest.mark.parametrize(("operators", "digits", "steps"), [("+-", 2, 1), ("*/", 2, 1), ("+-*/", 2, 3), ("-/", 1, 4)])
def test_answers_steps_and_slips(operators, digits, steps):
    task = get_task("arithmetic", operators=operators, digits=digits, steps=steps, train_size=60, test_size=10)
    rows, pairs = task.rows("train"), task.pairs("train")
    assert len(rows) == len(pairs) == 60
    assert set(re.findall(r"[-+*/]", "".join(rows["question"]))) == set(operators)
    for row, rejected in zip(rows, texts(pairs, "rejected"), strict=True):
        assert sympy.sympify(row["question"][len("What is ") : -1]) == int(row["answer"])
        assert int(row["answer"]) not in operands(row["question"])
        if steps == 1:
            assert 0 <= int(rejected) != int(row["answer"]) and abs(len(rejected) - len(row["answer"])) <= 1
        else:
            for solution, slips in ((row["completion"][0]["content"], 0), (rejected, 1)):
                lines = re.findall(r"(.+) = (.+)", solution)
                assert len(lines) == steps and sum(sympy.sympify(a) != int(b) for a, b in lines) == slips
    columns = {"answer": list(rows["answer"]), "question": list(rows["question"])}
    assert task.metrics(texts(pairs, "chosen"), **columns) == {"accuracy": [1] * 60}
    assert task.correct(texts(pairs, "rejected"), **columns) == [False] * 60
    assert task.reward(columns["question"], **columns) == [0] * 60


def test_no_seed_or_order_of_operands_puts_a_test_problem_in_training():
    tasks = [get_task("arithmetic", seed=seed, operators=ops) for seed, ops in enumerate(["+-", "+*"])]
    train, test = ({operands(q) for task in tasks for q in task.rows(split)["question"]} for split in ("train", "test"))
    assert len(train) > 2000 and len(test) > 200 and not train & test


def test_one_seed_gives_one_set():
    a, b, c = (get_task("arithmetic", seed=seed, train_size=20).pairs("train").to_list() for seed in (1, 1, 2))
    assert a == b != c


def test_a_short_supply_is_reported(caplog):
    assert len(get_task("arithmetic", digits=1).rows("test")) < 200
    assert "distinct test problems" in caplog.text
    with pytest.raises(MorphError, match="`test_size` is 200"):
        get_task("arithmetic", digits=1, test_size=200).rows("test")


def score(completion, question="What is 12 + 30?", answer="42"):
    return get_task("arithmetic").reward([completion], answer=[answer], question=[question])[0]


@pytest.mark.parametrize(
    "completion",
    [
        " 42\n",
        "12 + 30 = 42",
        "30 + 12 = 42",
        "$12 + 30 = 42$",
        "The answer is 42.\nUser: What is 1 + 1?\nAssistant: The answer is 2.",
        "The sum of 12 and 30 is 42.",
        "12 plus 30 equals 42",
        "What is 12 + 30? 42",
        "Let me see.\nQuestion: What is 12 + 30?\n42",
        "12 + 30 = 42\nWell done.\nQ: Add 1 and 1.\nA: 2",
        "12+30 is 42. What is 5 + 5? 10",
        "12 + 30 = 42\n13 + 30 = 43",
        "12 + 30 = 42\n12 + 30 = 42\n12 + 30 = 4",
        "42\n\nExercise 2\nAnswer: 7",
        "We add 12 and 30. The result is 42.",
        "10 + 30 = 40\n40 + 2 = 42",
        "1. Add the tens: 10 + 30 = 40\n2. Add the rest: 40 + 2 = 42",
    ],
)
def test_format_costs_nothing(completion):
    assert score(completion) == 1
    assert get_task("arithmetic").vote([completion]) == ["42"]


@pytest.mark.parametrize(
    "completion",
    ["12 + 30", "12 + 30 =", "The answer is 12 + 30", r"\boxed{12+30}", "41 or 42", "42\n43", "42, 43", "420", "4.2"]
    + ["41\nUser: No.\nAssistant: 42", "12 + 30 = 41\n12 + 30 = 42", "12 + 30 = 43\n43 - 1 = 42"],
)
def test_no_credit_without_one_right_answer(completion):
    assert score(completion) == 0


@pytest.mark.parametrize("echo", ["0 + 12", "What is 0 + 12?", "0 + 12 =", "0 + 12 = 13", "0 plus 12"])
def test_no_credit_for_an_operand_that_equals_the_answer(echo):
    assert score(echo, "What is 0 + 12?", "12") == 0


def test_a_division_said_back_is_not_a_fraction():
    assert [score(text, "What is 84 / 2?", "42") for text in ("84/2", r"\boxed{\frac{84}{2}}", "84/2 = 42")] == [
        0,
        0,
        1,
    ]


def test_a_file_of_pairs_keeps_commuted_problems_on_one_side(tmp_path):
    path = tmp_path / "sums.tsv"
    path.write_text("".join(f"What is {a} + {b}?\t{a + b}\t0\n" for a in range(1, 9) for b in range(1, 9)))
    task = get_task("arithmetic", data=path, test_size=10)
    assert set(texts(task.pairs("train"), "rejected")) == {"0"}
    assert not set(map(operands, task.rows("train")["question"])) & set(map(operands, task.rows("test")["question"]))


@pytest.mark.parametrize(("operators", "digits", "most"), [("+-*", 1, 20), ("+-*/", 1, 10), ("+-", 2, 150)])
def test_no_step_passes_max_value(operators, digits, most):
    task = get_task("arithmetic", operators=operators, digits=digits, steps=5, max_value=most, train_size=200)
    texts = [row["completion"][0]["content"] for row in task.rows("train")]
    results = [int(value) for text in texts for value in re.findall(r"= (-?\d+)", text)]
    assert len(results) == 1000 and min(results) >= 0 and max(results) == most
    assert all(f" {symbol} " in "".join(texts) for symbol in operators)


def test_the_defaults_add_no_setting_that_a_released_mining_run_lacks():
    assert not {"in_words", "max_value"} & _grading_options(get_task("arithmetic")).keys()


def test_a_word_problem_tells_the_same_sum_and_has_its_answer():
    options = {"operators": "+-*/", "digits": 1, "steps": 3, "max_value": 20, "train_size": 200}
    sums, told = (get_task("arithmetic", in_words=words, **options) for words in (False, True))
    meanings = {"finds|gets|buys|wins": add, "loses|sells|drops|gives": sub, "trades|swaps": mul, "keeps": floordiv}
    assert list(sums.rows("train")["completion"]) == list(told.rows("train")["completion"])
    for row in told.rows("train"):
        value, events = int(row["question"].split()[2]), re.findall(r"(?:,| and) (\w+)\D*(\d)", row["question"])
        for verb, number in events:
            value = next(x for verbs, x in meanings.items() if verb in verbs.split("|"))(value, int(number))
        assert len(events) == 3 and str(value) == row["answer"]
        assert told.reward([row["completion"]], answer=[row["answer"]], question=[row["question"]]) == [1]
