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
from morph_trl.tasks.base import turn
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
        *[("winner: b", 1), ("Winner: [B]", 1), ("Winner: (A)", 0), ("Winner: response_a", 0)],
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
    server.script += [(200, json.dumps({"choices": [{"message": {"content": "Winner: tie"}}]}))] * 3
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
    asked = sorted(
        re.findall(r"<response_a>\n(.*)\n", body["messages"][0]["content"]) for *_, body in server.requests[1:]
    )
    assert asked == [[""], ["bb"]] and "Kind." in str(server.requests)
    assert "compares two models" in error_of("eval", models[0], "--data", data, "--judge_model", models[1])
    assert "no effect" in error_of("eval", models[0], "--data", data, "--judge_url", server.url)


def test_one_repeated_prompt_does_not_reduce_the_pairs_to_one():
    good, bad = ([{"prompt": f"{side} {i}"} for i in range(30)] + [{"prompt": "hi"}] for side in "gb")
    assert len(match_rivals(good, bad)) == 31


def test_only_the_last_answers_of_labelled_conversations_are_compared(models, run_json):
    history, sides = (
        [*turn("user", "a"), *turn("assistant", "bbbbbb"), *turn("user", "b")],
        (("a", True), ("bb", False)),
    )
    rows = [{"messages": [*history, *turn("assistant", text)], "label": good} for text, good in sides]
    split = [{"prompt": history, "completion": row["messages"][-1:], "label": row["label"]} for row in rows]
    whole, last = (run_json("eval", models[0], "--data", write("rows.jsonl", x))["metrics"] for x in (rows, split))
    assert (whole["margin"], whole["preference"]) == (last["margin"], last["preference"])


def test_unread_verdicts_do_not_pull_the_win_rate_towards_a_draw():
    replies = ["Winner: B", "Winner: A"] * 2 + ["?"] * 36
    entry = win_rate(lambda _: replies, "Any.", answers(["a"] * 30), answers(["b"] * 20 + ["a"] * 10))
    assert (entry["ties"], entry["unjudged"]) == (10, 18) and entry["value"] == pytest.approx(2.5 / 3, abs=1e-4)


def test_a_judge_that_is_refused_stops_eval_before_it_generates(models, server, error_of, monkeypatch):  # noqa: F811
    server.script.append((404, "no such model"))
    monkeypatch.setattr("morph_trl.pipeline.evaluate._evaluate_one", None)
    flags = ["--data", write("rows.jsonl", PAIRS), "--judge_model", "typo", "--judge_url", server.url]
    assert "no such model" in error_of("eval", *models, *flags)
