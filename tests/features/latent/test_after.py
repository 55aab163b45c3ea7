"""A model with a step decoder in `eval`, `chat`, `predict`, `serve` and DPO."""

import io
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file

from morph_trl import MorphDPOConfig, MorphDPOTrainer, load_model
from morph_trl.cli.main import main
from morph_trl.data.templates import encode_prompt
from tests.features.latent.plain import plain_log_prob
from tests.features.latent.test_commands import NEW_MODEL
from tests.jobs import write
from tests.serving.test_serve import said, serving

SOLVED = [{"question": f"Double {n}", "answer": f"{n} + {n} = {2 * n}\n#### {2 * n}"} for n in range(1, 5)]
PAIRS = [{"prompt": row["question"], "chosen": "0 + 0 = 0\n#### 0", "rejected": row["answer"]} for row in SOLVED]
LATENT = {"num_latents": 2, "answer_only": True, "step_weight": 1, "infonce_weight": 0, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    recipe = NEW_MODEL | LATENT | {"dataset_name": str(write(folder / "rows.jsonl", SOLVED)), "max_steps": 120}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"activation_checkpointing": False}))
    assert main(["latent", "--config", str(folder / "recipe.yaml"), "--output_dir", str(folder / "model")]) == 0
    return str(folder / "model")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_eval_writes_each_latent_as_text_and_counts_the_right_steps(model, run_json):
    data = write("rows.jsonl", [*SOLVED[:3], SOLVED[3] | {"answer": "2 * 4 = 8\n#### 8"}])
    result = run_json("eval", model, "--task", "gsm8k", "--data", data, "--output", "out.jsonl", "--ablations", "none")
    assert [result["metrics"][name]["value"] for name in ("accuracy", "step_accuracy")] == [1, 0.75]
    assert json.loads(Path("out.jsonl").read_text().splitlines()[2])["latent_steps"] == ["3 + 3 = 6", ""]
    result = run_json("eval", model, "--task", "gsm8k", "--data", data, "--metric", "step_accuracy")
    assert next(iter(result["metrics"])) == "step_accuracy" and result["latents"]["metric"] == "accuracy"


def test_chat_shows_the_latents_apart_from_the_answer(model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Double 2\n"))
    capsys.readouterr()
    assert main(["chat", model]) == 0
    shown = capsys.readouterr()
    assert shown.out == "#### 4\n" and "latent 1: '2 + 2 = 4'\nlatent 2: ''" in shown.err


def test_predict_and_serve_run_the_loop(model):
    data = write("new.jsonl", [{"prompt": row["question"]} for row in SOLVED])
    assert main(["predict", model, "--data", str(data), "--output", "out.jsonl"]) == 0
    found = [json.loads(line)["prediction"] for line in Path("out.jsonl").read_text().splitlines()]
    assert found == ["#### 2", "#### 4", "#### 6", "#### 8"]
    with serving(model) as client:
        assert said(client, "Double 3") == "#### 6"


@pytest.mark.parametrize("settings", [{}, {"precompute_ref_log_probs": False}, {"fast_path": False}], ids=str)
@pytest.mark.parametrize("adapted", [False, True])
def test_dpo_scores_both_sides_after_the_loop(settings, adapted, model):
    plain, tokenizer = load_model(model)
    pairs = Dataset.from_list([{"prompt": "Double 3", "chosen": "3 - 3 = 0\n#### 0", "rejected": "#### 6"}])
    args = MorphDPOConfig("out", max_steps=2, learning_rate=0.01, logging_steps=1, **settings)
    adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if adapted else None
    trainer = MorphDPOTrainer(model, args=args, train_dataset=pairs, peft_config=adapter)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    prompt = encode_prompt(tokenizer, [{"role": "user", "content": "Double 3"}])
    expected = plain_log_prob(
        plain, prompt, tokenizer.encode(f" #### 0{tokenizer.eos_token}", add_special_tokens=False)
    ).item()
    assert first["logps/chosen"] == pytest.approx(expected, rel=1e-4)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4) and second["loss"] < first["loss"]


def test_the_dpo_command_trains_on_closing_lines_keeps_the_loop_and_resumes(model, run_json, caplog):
    command = ["dpo", "--model_name_or_path", model, "--dataset_name", str(write("pairs.jsonl", PAIRS)), "--use_peft"]
    command += [
        "--max_steps",
        "6",
        "--save_steps",
        "3",
        "--learning_rate",
        "0.02",
        "--per_device_train_batch_size",
        "4",
    ]
    assert main([*command, "--output_dir", "out"]) == 0
    assert "only the closing line" in caplog.text
    torch.testing.assert_close(load_file("out/latent.safetensors"), load_file(f"{model}/latent.safetensors"))
    shutil.copytree("out/checkpoint-3", "saved")
    assert main([*command, "--output_dir", "again", "--resume_from_checkpoint", "saved"]) == 0
    torch.testing.assert_close(*(load_file(f"{x}/adapter_model.safetensors") for x in ("out", "again")), atol=0, rtol=0)
    before = run_json("eval", model, "--data", "pairs.jsonl", "--ablations", "none")["metrics"]["margin"]["value"]
    after = run_json("eval", "out", "--data", "pairs.jsonl", "--ablations", "none")
    assert after["metrics"]["margin"]["value"] > before + 1
    assert after["baseline"]["metrics"]["margin"]["value"] == pytest.approx(before, rel=1e-4)


def test_dpo_refuses_what_the_loop_cannot_do_and_leaves_the_model_whole(model, error_of):
    loaded, tokenizer = load_model(model)
    broken = Dataset.from_list([{"prompt": "a", "chosen": None, "rejected": "b"}])
    with pytest.raises(ValueError, match="No row is left"):
        MorphDPOTrainer(loaded, args=MorphDPOConfig("out"), train_dataset=broken, processing_class=tokenizer)
    assert loaded.latent_loop.num_latents == 2
    command = ["dpo", "--model_name_or_path", model, "--dataset_name", str(write("pairs.jsonl", PAIRS))]
    assert "`max_tokens_per_pass`" in error_of(*command, "--max_tokens_per_pass", "64")
    assert "`use_reentrant`" in error_of(*command, "--activation_checkpointing_kwargs", "{use_reentrant: true}")
    assert main([*command, "--max_steps", "1", "--output_dir", "done"]) == 0
    Path("done/latent.safetensors").unlink()
    assert "latent.safetensors is missing" in error_of("chat", "done")


def test_a_pipeline_goes_from_a_latent_adapter_to_dpo(tiny_dir, run_json):
    latent = LATENT | {"dataset_name": str(write("rows.jsonl", SOLVED)), "use_peft": True}
    stages = [{"latent": latent}, {"dpo": {"dataset_name": str(write("pairs.jsonl", PAIRS)), "logging_steps": 1}}]
    Path("p.yaml").write_text(yaml.safe_dump({"model_name_or_path": str(tiny_dir), "max_steps": 2, "stages": stages}))
    folder = Path(run_json("run", "p.yaml")["model"])
    first = json.loads((folder / "trainer_state.json").read_text())["log_history"][0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4) and load_model(folder)[0].latent_loop.num_latents == 2
