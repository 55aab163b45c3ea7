"""`morph-trl latent`, and what the other commands make of its model."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.evaluation import evaluate, running
from morph_trl.evaluation.results import Evaluation
from morph_trl.tasks.gsm8k import GSM8K

NEW_MODEL = {
    "architecture": "llama",
    "architecture_config": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.15,
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A pipeline's folder. Its model has learnt to say a question's digit, which only the latents can bring it."""
    folder = tmp_path_factory.mktemp("latent")
    rows = [{"question": f"{word} {n}", "answer": str(n)} for word in ("Say", "Give", "Tell", "Name") for n in range(4)]
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    latent = {"num_latents": 2, "bottleneck": True, "latent_target": "final", "max_steps": 30}
    latent |= {
        "lr_scheduler_type": "constant",
        "learning_rate": 0.01,
        "per_device_train_batch_size": 16,
        "activation_checkpointing": False,
    }
    scoring = {"task": "gsm8k", "task_options": {"test_data": str(data)}, "max_new_tokens": 6}
    stages = [{"latent": latent | {"dataset_name": str(data), "save_strategy": "no"}}, {"eval": scoring}]
    recipe = NEW_MODEL | {"stages": stages}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["run", str(folder / "recipe.yaml"), "--output_dir", str(folder / "out")]) == 0
    return folder


def evaluated(run, capsys, *flags):
    capsys.readouterr()
    assert main(["eval", f"{run}/out/1-latent", "--data", f"{run}/rows.jsonl", "--max_new_tokens", "6", *flags]) == 0
    return capsys.readouterr().out


def test_eval_and_the_report_say_that_the_latents_are_used(run, capsys):
    result = json.loads(evaluated(run, capsys, "--task", "gsm8k", "--json", "--ablations", "swap", "zero", "2", "0"))
    found = {name: entry["value"] for name, entry in result["latents"]["ablations"].items()}
    assert result["metrics"]["accuracy"]["value"] == found["2"] == 1
    assert max(found["swap"], found["zero"], found["0"]) < 0.4 and result["latents"]["used"]
    assert result["latents"]["ablations"]["swap"]["difference"]["value"] == pytest.approx(found["swap"] - 1)
    page = (run / "out/report.html").read_text()
    assert "The model uses its latents" in page and "1 in place of 2" in page and "infonce_loss" in page


def test_eval_with_no_task_gives_the_loss_and_a_table_of_ablations(run, capsys):
    shown = evaluated(run, capsys)
    assert "loss" in shown and "swapped between rows" in shown and "The model uses its latents: exact_match" in shown


def test_latents_that_are_the_same_for_every_prompt_are_not_used(run, tmp_path):
    model, tokenizer = load_model(run / "out/1-latent")
    task = GSM8K(test_data=str(run / "rows.jsonl"))
    assert evaluate(model, tokenizer, task, limit=3, max_new_tokens=6, ablations="swap").latents["used"] is None
    with torch.no_grad():
        model.latent_loop.up.weight.zero_()
    evaluation = evaluate(model, tokenizer, task, max_new_tokens=6)
    assert evaluation.latents["used"] is False and "not using its latents" in evaluation.latents["verdict"]
    evaluation.save(tmp_path / "saved.json")
    assert Evaluation.load(tmp_path / "saved.json").latents == evaluation.latents
    assert (model.latent_loop.num_latents, model.latent_loop.replacement) == (2, None)


def test_only_the_run_with_zeros_is_cut_short(run, monkeypatch):
    limits, once = [], running._evaluate_once
    monkeypatch.setattr(running, "_evaluate_once", lambda *args: limits.append(args[4].max_new_tokens) or once(*args))
    evaluate(*load_model(run / "out/1-latent"), GSM8K(test_data=str(run / "rows.jsonl")), max_new_tokens=20)
    assert limits == [20, 10, 20, 20]  # an answer is one digit


def test_chat_runs_the_loop_on_each_line_alone(run, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Say 3\nGive 1\n"))
    capsys.readouterr()
    assert main(["chat", f"{run}/out/1-latent", "--max_new_tokens", "6"]) == 0
    assert capsys.readouterr().out == "3\n1\n"


def test_nothing_takes_it_for_a_plain_model(run, tmp_path, capsys, tiny_dir):
    model, out = f"{run}/out/1-latent", str(tmp_path / "out")
    recipe = NEW_MODEL | {"task": "arithmetic", "task_options": {"train_size": 8}, "stages": ["latent", "sft"]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    partial = shutil.copytree(model, tmp_path / "partial", ignore=shutil.ignore_patterns("latent.*"))
    start = ["--task", "arithmetic", "--output_dir", out, "--model_name_or_path"]
    refused = {
        "That loop cannot be merged": ["export", model, "--format", "merged", "--output", out],
        "only latent training runs its loop": ["sft", *start, model],
        "Stage 2-sft: The starting model reasons": ["run", str(tmp_path / "recipe.yaml"), "--output_dir", out],
        "latent.safetensors is missing": ["chat", str(partial)],
        "is not one": ["eval", tiny_dir, "--task", "arithmetic", "--ablations", "zero"],
        "not 'zeros'": ["eval", model, "--task", "arithmetic", "--ablations", "zeros"],
        "does not work with components": ["latent", *start, tiny_dir, "--components", "memory"],
    }
    for message, command in refused.items():
        assert main(command) == 1
        assert message in capsys.readouterr().err
    assert not list(Path(out).rglob("*.safetensors"))
