"""Drift in `eval`, and `replay` against it."""

import math
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from morph_trl.cli.main import main
from morph_trl.data.defaults import default_kwargs
from morph_trl.data.general_prompts import drift_prompts, replay_prompts
from morph_trl.models.loading import load_tokenizer
from morph_trl.tasks.base import turn
from tests.evaluation.toy import save_speaker
from tests.jobs import labelled, train, write

ROWS = [{"prompt": row["text"], "completion": row["category"]} for row in labelled(40)]
CHATS = [{"messages": [*turn("user", row["prompt"]), *turn("assistant", row["completion"])], "id": 1} for row in ROWS]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def chatty(tiny_dir, tmp_path_factory):
    """Answers general prompts with one sentence."""
    folder = tmp_path_factory.mktemp("chatty")
    rows = [{"prompt": row["prompt"][0]["content"], "completion": "a story of cats"} for row in replay_prompts()[::15]]
    return str(train(tiny_dir, folder / "model", write(folder / "rows.jsonl", rows), epochs=6))


def test_no_prompt_is_both_measured_and_replayed():
    measured, replayed = ({row["prompt"][0]["content"] for row in x()} for x in (drift_prompts, replay_prompts))
    assert (len(measured), len(replayed)) == (48, 1440) and measured.isdisjoint(replayed)


def test_drift_is_the_kl_divergence_from_the_first_model(run_json, capsys):
    old, new = save_speaker("old", {"a": 0, "b": 0}), save_speaker("new", {"a": 0, "b": 2})
    flags = ["--data", "rows.jsonl", "--limit", "2", "--max_new_tokens", "2"]
    drift = run_json("eval", old, new, *flags)["drift"]
    exact = math.log(1 + math.e**2) - 1 - math.log(2)
    assert drift["low"] < exact < drift["high"] and drift["high"] - drift["low"] < 0.15
    assert drift["changed_most"][0]["after"] == "b" * 32 and drift["changed_most"][0]["drift"] > drift["high"]
    assert run_json("eval", old, shutil.copytree(old, "same"), *flags)["drift"]["value"] == 0
    assert "drift" not in run_json("eval", old, new, *flags, "--skip_drift")
    assert main(["eval", old, new, *flags]) == 0 and "after:  'bbb" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [ROWS, CHATS])
def test_replay_holds_drift_down(chatty, run_json, caplog, rows):
    data = write("data.jsonl", rows)
    plain, replayed = train(chatty, "plain", data, epochs=4), train(chatty, "replayed", data, "--replay", 0.5, epochs=4)
    before, after = (run_json("eval", chatty, x, "--data", data, "--limit", 2)["drift"] for x in (plain, replayed))
    assert "added 20 rows" in caplog.text and after["high"] < before["low"] / 2


def test_a_classifier_with_replay_resumes_exactly(chatty):
    flags = [write("rows.csv", labelled(40)), "--task", "classification", "--replay", 0.2, "--save_steps", 3]
    train(chatty, "whole", *flags, "--save_total_limit", 9, epochs=2)
    train(chatty, "again", *flags, "--resume_from_checkpoint", shutil.copytree("whole/checkpoint-3", "saved"), epochs=2)
    first, second = (load_file(Path(name, "model.safetensors")) for name in ("whole", "again"))
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--replay", 10], "at most 1"),
        (["--replay", 0.1, "--template", "none"], "under a chat template"),
        (["--replay", 0.1, "--dataset_streaming"], "a stream"),
        (["--replay", 0.1, "--template", "qa"], "keeps its own template"),
        (["--replay", 0.1], "finished no answer"),
    ],
)
def test_replay_is_refused_where_it_cannot_work(error_of, flags, message):
    command = ["sft", "--model_name_or_path", save_speaker("endless", {"a": 0}), "--dataset_name", "rows.jsonl"]
    assert message in error_of(*command, "--max_steps", 1, *flags)


def test_replay_keeps_the_template_kwargs_that_the_rows_share(chatty):
    data = write("data.jsonl", [row | {"chat_template_kwargs": {"style": "short"}} for row in CHATS])
    template = shutil.copytree(chatty, Path("start")) / "chat_template.jinja"
    template.write_text("{% set unused = style %}" + template.read_text())
    assert default_kwargs(load_tokenizer(train("start", "model", data, "--replay", 0.1, epochs=1))) == {
        "style": "short"
    }


def test_drift_is_not_measured_in_a_template_that_the_model_has_left(chatty, run_json, caplog):
    model = train(chatty, "model", "rows.jsonl", "--template", "qa", epochs=1)
    assert "drift" not in run_json("eval", chatty, model, "--data", "rows.jsonl", "--limit", 2)
    assert "different templates" in caplog.text
