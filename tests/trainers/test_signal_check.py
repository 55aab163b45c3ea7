"""The check for a reward signal before GRPO and mining, and DPO's warning of a collapsing likelihood."""

import json
from pathlib import Path

import pytest
import torch

from morph_trl.cli.main import main
from morph_trl.rewards.signal import Signal
from tests.evaluation.toy import TASK, save_speaker, speaker
from tests.trainers.sides import build, rows, train


def test_the_figures_are_those_worked_out_on_paper():
    signal = Signal.of([[0, 0, 0, 0], [1, 0, None, 0], [1, 1, 1, 1], [None] * 4], [0, 0, 1, None], cut_off=0.25)
    assert (signal.greedy, signal.mean, signal.best) == pytest.approx((1 / 3, 5 / 11, 2 / 3))
    assert signal.summary() == (
        "Checked 4 prompts: greedy 0.33, sampled 0.45, pass@4 0.67. 25% of the groups have unequal rewards; "
        "25% of the samples are cut off, 31% not judged."
    )
    assert signal.problem("limit") is None


@pytest.mark.parametrize(
    ("group", "cut_off", "advice"),
    [
        ([0, 0], 0.0, "short SFT on 64 to 128 rows, or use easier rows"),
        ([0, 0], 0.9, "Raise `limit`"),
        ([1, 1], 0.9, "Use harder rows"),
        ([0.3, 0.3], 0.0, "does not tell a prompt's samples apart"),
        ([None, None], 0.0, "Most rewards are None"),
    ],
)
def test_the_advice_follows_the_cause(group, cut_off, advice):
    problem = Signal.of([group] * 8, [], cut_off).problem("limit")
    assert problem.startswith("There is nothing to learn from: 0 of 8") and advice in problem


def test_sft_on_samples_needs_right_ones_and_no_contrast():
    assert Signal.of([[1, 1]] * 8, [], 0).problem("limit", needs_contrast=False) is None
    assert "1 of 8 prompts had a right sample" in Signal.of([[0, 1]] + [[0, 0]] * 7, [], 0).problem("limit", False)


@pytest.mark.parametrize("fast_path", [True, False])
def test_grpo_measures_greedy_and_sampled_rewards_with_its_own_settings(tmp_path, fast_path):
    def is_a(completions, **_):
        return [float(text == "a") for text in completions]

    model, tokenizer = speaker({"a": 0.1, "b": 0})
    extra = {"samples": True, "reward_funcs": is_a, "processing_class": tokenizer}
    options = {"max_completion_length": 1, "num_generations": 16, "per_device_train_batch_size": 16}
    signal = build(
        "grpo", True, tmp_path, model=model, extra=extra, fast_path=fast_path, **options
    ).trainer.check_signal()
    assert (signal.prompts, signal.samples, signal.greedy, signal.best, signal.cut_off) == (8, 16, 1, 1, 1)
    assert signal.mean == pytest.approx(0.52, abs=0.15) and signal.unequal == 1


@pytest.mark.parametrize("streams", [False, True])
def test_the_check_changes_nothing_in_training(tmp_path, streams):
    data = rows("grpo").to_iterable_dataset() if streams else rows("grpo")
    extra = {"samples": True, "reward_funcs": lambda completion_ids, **_: [*map(sum, completion_ids)]}
    checked, plain = (train("grpo", True, tmp_path, data=data, extra=extra, check_prompts=n, beta=0.1) for n in (3, 0))
    assert checked.trainer.signal.prompts == 3 and plain.trainer.signal is None
    torch.testing.assert_close(checked.gradients, plain.gradients, atol=0, rtol=0)
    assert checked.logs[0] | {"step_time": 0} == plain.logs[0] | {"step_time": 0}


def test_a_command_warns_before_and_after_and_in_its_report_and_a_dry_run_writes_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    command = f"grpo --model_name_or_path {save_speaker('m', {'b': 0})} --task {TASK} --max_steps 1".split()
    assert main([*command, "--dry_run"]) == 0 and not Path("output").exists()
    assert "Checked 12 prompts: greedy 0.00, sampled 0.00, pass@8 0.00" in caplog.text
    assert caplog.text.count("Raise `max_completion_length`") == 1
    assert main(command) == 0 and caplog.text.count("Raise `max_completion_length`") == 3
    assert "There is nothing to learn from" in Path("output/grpo/report.html").read_text()


def test_a_dry_run_of_sft_checks_the_data(tiny_dir, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert main(f"sft --model_name_or_path {tiny_dir} --task {TASK} --dry_run".split()) == 0
    assert "12 of 12 rows kept" in caplog.text and not list(tmp_path.iterdir())
    assert main(f"sft --model_name_or_path {tiny_dir} --dataset_name absent.jsonl --dry_run".split()) != 0


def test_mining_checks_first_and_a_dry_run_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = f"mine {save_speaker('m', {'a': 0.1, 'b': 0, '': -1})} --task {TASK} --output p.jsonl --json".split()
    assert main([*command, "--dry_run"]) == 0 and [path.name for path in tmp_path.iterdir()] == ["m"]
    dry = json.loads(capsys.readouterr().out)["signal"]
    assert (dry["greedy"], dry["prompts"], dry["unequal"], dry["unjudged"]) == pytest.approx((1, 12, 11 / 12, 1 / 12))
    assert main(command) == 0 and json.loads(capsys.readouterr().out)["signal"] == dry


@pytest.mark.parametrize(("loss_type", "collapses"), [(["sigmoid"], True), (["sigmoid", "sft"], False)])
def test_dpo_warns_when_the_chosen_side_collapses_and_the_sft_loss_prevents_that(tmp_path, loss_type, collapses):
    # The sides differ only at their end, so the margin grows fastest by lowering what they share.
    data = rows("dpo").map(lambda row: {"chosen": " cats", "rejected": " cats cats cats cats cats cats"})
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 20, "loss_type": loss_type}
    run = train("dpo", True, tmp_path, data=data, **options)
    assert (run.logs[-2]["rewards/chosen"] < -0.1) == collapses
    assert ["likelihood is collapsing" in warning for warning in run.trainer.warnings] == [True] * collapses
