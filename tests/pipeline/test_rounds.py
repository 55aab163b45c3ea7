"""A pipeline's `rounds` block, and what its output calls the stages."""

import json
from pathlib import Path

import pytest
import yaml

from morph_trl.cli.main import main
from morph_trl.pipeline import run as running
from tests.evaluation.toy import TASK, graded, save_speaker
from tests.pipeline.test_run import redone, run

MINE = {"limit": 4, "samples": 8, "keep_unfinished": True}
# The speaker never stops, so the stop token's loss lowers both letters. Adam would lower them equally.
DPO = {"max_steps": 16, "learning_rate": 0.05, "optim": "sgd", "loss_type": ["sigmoid", "sft"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_speaker("m", {"a": 0, "b": 0.2})


def write(*stages, **shared):
    settings = {"model_name_or_path": "m", "task": TASK, "task_options": {"size": 20}, "max_new_tokens": 2}
    Path("p.yaml").write_text(yaml.safe_dump(settings | shared | {"stages": list(stages)}))


def rounds(**options):
    return {
        "rounds": {"mine": MINE, "dpo": DPO | {"learning_rate": 1e-5, "max_steps": 1}, "validation": 0.25} | options
    }


def script_validation(monkeypatch, rewards):
    rewards = iter(rewards)
    monkeypatch.setattr(running, "evaluate_step", lambda *_, **__: graded([next(rewards)] * 2, "reward"))


def prompts(file):
    return {json.loads(line)["prompt"][0]["content"] for line in Path("output/p", file).read_text().splitlines()}


@pytest.mark.parametrize("training", [{"dpo": DPO}, {"sft": {"max_steps": 8, "learning_rate": 0.02}}])
def test_rounds_raise_the_score_and_stop_when_validation_no_longer_rises(capsys, training):
    write("eval", {"rounds": {"repeat": 5, "validation": 0.25, "mine": MINE, **training}}, "eval")
    result, (method,) = run(capsys), training
    *_, block, last = result["stages"]
    assert block["facts"]["validation_rewards"][:2] == [0, 1] and block["facts"]["kept_round"] == 1
    assert not Path("output/p/2-rounds-3-mine").exists()
    assert result["model"] == f"output/p/2-rounds-1-{method}" and last["difference"]["reward"]["value"] == 1
    assert result["conclusion"].startswith(f"The model after {method.upper()} rounds is better than the model at the")
    assert json.loads(Path(result["model"], "morph_run.json").read_text())["measured"]
    assert redone(run(capsys)) == []


def test_each_round_mines_new_training_prompts_and_none_that_validate(capsys):
    write(rounds(repeat=3, patience=3))
    run(capsys)
    sets = [prompts(f"1-rounds-{n}-mine/mined.jsonl") for n in (1, 2, 3)] + [prompts("1-rounds-0-eval/rows.jsonl")]
    assert all(sets) and len(set().union(*sets)) == sum(map(len, sets))
    assert len(sets[-1]) == 5 and all(prompt.startswith("train") for prompt in sets[-1])
    write(rounds(repeat=4, patience=4))
    assert redone(run(capsys)) == [f"1-rounds-4-{kind}" for kind in ("mine", "dpo", "eval")]


@pytest.mark.parametrize(
    ("rewards", "patience", "kept"),
    [
        ([0.1, 0.2, 0.3, 0.4], 1, "output/p/1-rounds-3-dpo"),
        ([0.1, 0.3, 0.2], 1, "output/p/1-rounds-1-dpo"),
        ([0.1, 0.0, 0.3, 0.2], 2, "output/p/1-rounds-2-dpo"),
        ([0.1, 0.1], 1, "m"),
    ],
)
def test_the_next_stage_starts_from_the_best_round(capsys, monkeypatch, rewards, patience, kept):
    script_validation(monkeypatch, rewards)
    write(rounds(patience=patience), {"sft": {"max_steps": 1}})
    result = run(capsys)
    assert result["stages"][-2]["facts"]["validation_rewards"] == rewards
    assert json.loads(Path("output/p/2-sft/morph_run.json").read_text())["started_from"] == kept
    assert any("No round raised" in warning for warning in result["warnings"]) == (kept == "m")


def test_rounds_end_when_nothing_is_mined(capsys):
    save_speaker("m", {"a": 0})
    write(rounds())
    result = run(capsys)
    assert result["stages"][-1]["facts"]["stopped"] == "nothing was mined" and result["model"] == "m"
    assert "solves these prompts already" in result["warnings"][0]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("rounds", "Give either `dpo` or `sft`"),
        (rounds(sft=None), "Give either `dpo` or `sft`"),
        (rounds(repeat=0), "`repeat` must be a whole number from 1 to 30"),
        (rounds(validation=200), "`validation` is a share"),
        (rounds(validation=0.99), "`validation` holds out all"),
        (rounds(repat=2), "repeat"),
        (rounds(mine={"sampels": 2}), "samples"),
        (rounds(eval={"data": "rows.jsonl"}), "`data` cannot be set for the stages inside `rounds`"),
        (rounds(mine={"format": "sft"}), "writes rows for a sft stage"),
        (rounds(dpo={"start_from": "start"}), "`start_from` cannot be set"),
    ],
)
def test_a_wrong_block_is_refused_before_anything_runs(capsys, block, message):
    write("eval", block)
    assert main(["run", "p.yaml"]) != 0 and message in " ".join(capsys.readouterr().err.split())
    assert not Path("output/p/1-eval").exists()


def test_the_output_names_stages_by_what_they_are_and_a_piped_table_stays_whole(capsys, caplog, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    grpo = {"max_steps": 2, "logging_steps": 1, "eval_fraction": 0.2, "eval_steps": 2, "max_completion_length": 2}
    write("eval", {"grpo": grpo}, "eval", task="constraints", task_options={"train_size": 10, "test_size": 4})
    assert main(["run", "p.yaml"]) == 0
    out, err = capsys.readouterr()
    (heading,) = (line for line in out.splitlines() if line.lstrip().startswith("model "))
    assert all(name in heading for name in ("all_met", "paired gain", "repeated_trigrams", "reward"))
    assert [line.split("  ")[0].strip() for line in out.splitlines() if "(0." in line] == ["at the start", "after GRPO"]
    assert "== evaluation after GRPO [3-eval]" in caplog.text
    together = next(line for line in err.splitlines() if "eval_all_met" in line)
    assert all(name in together for name in ("reward", "entropy", "flat groups"))
    page = Path("output/p/report.html").read_text()
    curves = [part.partition(" by step")[0] for part in page.split('alt="')[2:6]]
    assert "after GRPO" in page and curves == ["reward", "all_met", "entropy", "frac_reward_zero_std"]
