"""A run that diverged or trained nothing says so, and a resumed one uses the settings that it is given."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

from morph_trl import MorphSFTConfig, MorphSFTTrainer
from morph_trl.checkpointing.health import Health
from morph_trl.pipeline import stage
from tests.checkpointing.conftest import QUESTIONS
from tests.checkpointing.outcomes import history, names, snapshot, weights
from tests.checkpointing.processes import run


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("morph_trl.pipeline.report._curves", lambda stage: [])  # the slowest part of a tiny run


@pytest.fixture
def sft(model):
    return f"sft --model_name_or_path {model} --dataset_name rows.jsonl --output_dir out --logging_steps 1"


@pytest.mark.parametrize(
    "flags", ["1e30 --max_steps 1", "1e6 --max_steps 12", "1e6 --max_steps 12 --use_peft", "100 --max_steps 2"]
)
def test_a_diverged_run_fails_and_saves_nothing(sft, flags):
    log = run(f"{sft} --learning_rate {flags}", status=1)
    assert "diverged" in log and "Saved" not in log and not list(Path("out").rglob("*.safetensors"))


def test_no_steps_are_refused(sft):
    assert "would train nothing" in run(f"{sft} --max_steps 0", status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_steps 2 --learning_rate 0", "trained nothing: the learning rate was 0"),
        ("--max_steps 1 --warmup_steps 5", "trained nothing: the learning rate was 0"),
        ("--max_steps 4 --learning_rate 1", "diverged: the loss rose"),
        ("--max_steps 4 --learning_rate 3 --use_peft", "diverged: the largest weight grew"),
    ],
)
def test_a_useless_run_does_not_end_in_saved_nor_does_its_second_call(sft, flags, message):
    for log in (run(f"{sft} {flags}"), run(f"{sft} {flags}"), run(f"{sft} {flags} --resume_from_checkpoint true")):
        assert message in log.splitlines()[-2] and "Saved" not in log
    assert message in Path("out/report.html").read_text()


def test_grpo_without_a_difference_in_rewards_says_so_and_healthy_runs_do_not(sft):
    Path("flat.py").write_text("def same(completions, **_):\n    return [1.0] * len(completions)\n")
    grpo = f"grpo{sft[3:]} --max_steps 2 --max_completion_length 4 --reward_funcs"
    assert "got the same reward" in run(f"{grpo} flat:same --output_dir flat").splitlines()[-2]
    dpo = f"dpo{sft[3:]} --dataset_name pairs.jsonl --max_steps 6 --learning_rate 0.01 --output_dir dpo"
    for command in (f"{grpo} dice:luck --output_dir grpo", dpo, f"{sft} --max_steps 12 --learning_rate 0.03"):
        log = run(command)
        assert log.splitlines()[-1].startswith("Saved to") and "The run" not in log


def test_one_hard_batch_at_the_end_is_no_divergence():
    health = Health()
    for loss in (0.3, 1.9, 1.2, 2.5, 9.0):
        health.observe(loss, True, 1e-4)
    assert health.problem(has_rewards=False) is None


def test_a_finished_checkpoint_is_refused_for_new_data_and_kept(sft):
    run(sft := f"{sft} --max_steps 2")
    Path("new.jsonl").write_text(Path("rows.jsonl").read_text().replace("What", "How much"))
    before = snapshot("out")
    for resume in ("true", "out/checkpoint-2 --output_dir other"):
        log = run(f"{sft} --dataset_name new.jsonl --resume_from_checkpoint {resume}", status=1)
        assert "nothing would be trained on the new data" in log
    log = run(f"{sft} --resume_from_checkpoint true --max_steps 4 --use_peft", status=1)
    assert "holds all the weights, and this run trains an adapter of rank 16" in log
    assert snapshot("out") == before and not names("other", "*.safetensors")
    log = run(f"{sft} --resume_from_checkpoint true")
    assert "No step was left to train" in log


def test_warnings_about_the_data_close_a_run_and_a_pipeline(sft, model, monkeypatch, capsys):
    def gather(*args, plain=stage.gather_inputs):
        inputs = plain(*args)
        inputs.warnings.append("`label` is unused.")
        return inputs

    monkeypatch.setattr(stage, "gather_inputs", gather)
    assert run(f"{sft} --max_steps 1").splitlines()[-2] == "warning: `label` is unused."
    Path("p.yaml").write_text(f"model_name_or_path: {model}\nstages: [sft: {{dataset_name: rows.jsonl, max_steps: 1}}]")
    for _ in ("trained", "skipped"):
        run("run p.yaml")
        assert capsys.readouterr().out.splitlines()[-1] == "warning: SFT: `label` is unused."


def rates(folder):
    return [line["learning_rate"] for line in history(folder) if "learning_rate" in line]


def test_a_resumed_run_uses_its_own_optimizer_settings(sft):
    run(sft := f"{sft} --max_steps 4 --save_steps 2 --learning_rate 0.01")

    def resumed(name, flags):
        log = run(f"{sft} --resume_from_checkpoint out/checkpoint-2 --output_dir {name} {flags}")
        return log, torch.load(f"{name}/checkpoint-4/optimizer.pt")["param_groups"][0]

    _, group = resumed("new", "--learning_rate 0.04 --weight_decay 0.1 --adam_beta1 0.5 --adam_epsilon 0.001")
    assert rates("new") == pytest.approx([0.01, 0.0075, 0.02, 0.01])
    assert (group["weight_decay"], group["betas"][0], group["eps"]) == (0.1, 0.5, 0.001)
    resumed("still", "--learning_rate 0")
    torch.testing.assert_close(weights("still"), load_file("out/checkpoint-2/model.safetensors"), rtol=0, atol=0)
    resumed("constant", "--lr_scheduler_type constant")
    assert rates("constant")[2:] == [0.01, 0.01]
    log, group = resumed("sgd", "--optim sgd")
    assert "another `optim`, the optimizer's state starts anew" in log and "momentum" in group
    assert rates("sgd") == rates("out")
    resumed("plateau", "--lr_scheduler_type reduce_lr_on_plateau --eval_fraction 0.2 --metric_for_best_model loss")
    assert rates("plateau")[2:] == [0.01, 0.01]

    shutil.copytree("out", "longer")
    run(f"{sft} --output_dir longer --resume_from_checkpoint true --max_steps 5")
    assert rates("longer")[4] == pytest.approx(0.002)


def test_the_same_trainer_resumes_with_a_new_learning_rate(model):
    args = MorphSFTConfig("out", max_steps=2, save_steps=1, logging_steps=1, lr_scheduler_type="constant")
    trainer = MorphSFTTrainer(model, args, train_dataset=Dataset.from_list(QUESTIONS))
    trainer.train()
    trainer.args.learning_rate = 0.003
    trainer.train("out/checkpoint-1")
    assert (
        json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["log_history"][1]["learning_rate"] == 0.003
    )
