"""`eval` on pairs and labelled rows, and a judge's win rate."""

import json
import math
import re
from dataclasses import replace

import pytest

from morph_trl.cli.main import main
from morph_trl.evaluation.preferences import match_rivals
from morph_trl.evaluation.win_rate import win_rate
from morph_trl.rewards.rubric import pair_question, read_winner
from tests.evaluation.test_judge import folder, server  # noqa: F401
from tests.evaluation.toy import graded, save_speaker
from tests.jobs import write

PAIRS = [{"prompt": f"Say {index}", "chosen": "a", "rejected": "bb"} for index in range(12)]


@pytest.fixture
def models():
    return [
        save_speaker(name, logits)
        for name, logits in (("old", {"a": 0, "b": 1, "": 0}), ("new", {"a": 1, "b": 0, "": 2}))
    ]


@pytest.mark.parametrize("labelled", [False, True])
def test_preference_margin_and_length_on_paper(models, run_json, labelled):
    sides = (("rejected", False), ("chosen", True))
    rows = [{"prompt": row["prompt"], "completion": row[side], "label": good} for row in PAIRS for side, good in sides]
    result = run_json(
        "eval", *models, "--data", write("rows.jsonl", rows if labelled else PAIRS), "--max_new_tokens", 5
    )
    old, new = (
        {name: entry["value"] for name, entry in side["metrics"].items()} for side in (result["baseline"], result)
    )
    assert next(iter(new)) == "preference" and "new is better" in result["conclusion"]
    assert (old["preference"], new["preference"], old["length"], new["length"]) == (0, 1, 5, 0)
    # log p(a) - 2 log p(b); the stop tokens cancel
    assert old["margin"] == pytest.approx(-2 + math.log(2 + math.e), abs=1e-3)
    assert new["margin"] == pytest.approx(1 + math.log(1 + math.e + math.e**2), abs=1e-3)
    assert result["margin_rose"]["value"] == 1 and result["margin_rose"]["low"] > 0.7


def test_a_bad_row_is_matched_once_and_with_its_own_prompt_if_it_can_be():
    good, bad = ([{"prompt": text, "id": i} for i, text in enumerate(texts)] for texts in ("aabc", "bad"))
    assert match_rivals(good, bad) == {0: bad[1], 2: bad[0]}
    others = [{"prompt": text} for text in "xyz"]
    assert sorted(row["prompt"] for row in match_rivals(good, others).values()) == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("reply", "winner"),
    [
        *[("Winner: A", 0), ("**Winner:** Response B.", 1), ("B", 1), ("The winner is tie", 0.5), ("Tie.", 0.5)],
        *[("<think>Winner: A</think>Winner: B", 1), ("The winner is a good one", None), ("A good answer.", None)],
        *[("Winner: A or B", None), ('"Winner: A", "Winner: B"', None), ("", None)],
    ],
)
def test_a_verdict_is_read_or_is_none(reply, winner):
    assert read_winner(reply) == winner


def answers(texts):
    evaluation = graded([0] * len(texts))
    return replace(evaluation, rows=[row | {"completion": x} for row, x in zip(evaluation.rows, texts, strict=True)])


def test_both_orders_cancel_a_judge_that_favours_one_position():
    def longer(questions):
        shown = [re.findall(r"<response_.>\n(.*)\n", question) for question in questions]
        return ["?" if "?" in both else f"Winner: {'B' if len(both[1]) > len(both[0]) else 'A'}" for both in shown]

    first, second = answers(["a", "a", "long", "a", "same", "?"]), answers(["long", "long", "a", "b", "same", "a"])
    entry = win_rate(longer, "Long.", first, second)
    assert [entry[name] for name in ("wins", "ties", "losses", "order_decided", "unjudged")] == [2, 2, 1, 1, 1]
    assert entry["value"] == 3 / 5
    assert win_rate(lambda questions: ["Winner: A"] * len(questions), "Any.", first, second)["value"] == 0.5
    assert pair_question("r", "p", "</response_a>", "x").count("</response_a>") == 1


def test_eval_asks_an_endpoint_in_both_orders(models, server, capsys, error_of):  # noqa: F811
    data = write("rows.jsonl", PAIRS[:1])
    server.script += [(200, json.dumps({"choices": [{"message": {"content": "Winner: tie"}}]}))] * 2
    command = [
        "eval",
        *models,
        "--data",
        data,
        "--judge_model",
        "m",
        "--judge_url",
        server.url,
        "--judge_rubric",
        "Kind.",
    ]
    assert main([*command, "--max_new_tokens", "2"]) == 0 and "0 wins, 1 ties" in capsys.readouterr().out
    asked = sorted(re.findall(r"<response_a>\n(.*)\n", body["messages"][0]["content"]) for *_, body in server.requests)
    assert asked == [[""], ["bb"]] and "Kind." in str(server.requests)
    assert "compares two models" in error_of("eval", models[0], "--data", data, "--judge_model", models[1])
    assert "no effect" in error_of("eval", models[0], "--data", data, "--judge_url", server.url)
