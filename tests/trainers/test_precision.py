"""The precision of a run and of its trainable parameters, and the log of its device."""

import json
import math
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from morph_trl import MorphSFTConfig, MorphSFTTrainer, load_model
from morph_trl.cli.main import main
from morph_trl.models import hardware
from morph_trl.models.quantization import four_bit
from morph_trl.pipeline.policy import load_policy
from morph_trl.stage.parsing import parse_stage
from morph_trl.trainers import config, cpu_precision
from tests.families import family_model, family_tokenizer, save_family
from tests.tiny import DEVICE, tiny_model, tiny_tokenizer
from tests.trainers.sides import build

ROW = {"prompt": "Who played?", "completion": "three cats"}


def pretend(monkeypatch, dtype):
    """A device whose own precision is `dtype`: float16 is a T4."""
    for module in (config, hardware):
        monkeypatch.setattr(module, "pick_precision", lambda device: dtype)


@pytest.fixture
def overflowing(tmp_path):
    """A Gemma 3 whose residual stream passes 65,504, as that of the released ones does."""
    model = family_model("gemma3")
    model.model.layers[0].post_feedforward_layernorm.weight.data.fill_(6e4)
    model.save_pretrained(tmp_path / "base")
    family_tokenizer("gemma3").save_pretrained(tmp_path / "base")
    assert not model.half()(torch.tensor([[5, 6, 7]])).logits.isfinite().all()
    return str(tmp_path / "base")


def test_gemma_3_trains_loads_and_exports_in_fp32_on_a_t4(overflowing, tmp_path, monkeypatch, caplog):
    pretend(monkeypatch, torch.float16)
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json.dumps(ROW) + "\n")
    flags = "sft --dataset_name rows.jsonl --use_peft --max_steps 1 --output_dir out --model_name_or_path"
    assert main([*flags.split(), overflowing]) == 0
    assert "in fp32, with float32 weights" in caplog.text and "fp16 is off" in caplog.text
    assert 0 < json.loads(Path("out/trainer_state.json").read_text())["log_history"][-1]["train_loss"] < math.inf
    assert load_model("out")[0].dtype == load_model(overflowing)[0].dtype == torch.float32
    assert main(["export", "out", "--output", "merged"]) == 0


@pytest.mark.parametrize(
    ("name", "device", "settings", "mixed", "weights"),
    [
        ("qwen3", torch.float16, {}, "fp16", torch.float16),
        ("qwen3", torch.float16, {"dtype": "float32"}, "no", torch.float32),
        ("qwen3", torch.bfloat16, {"dtype": "float32"}, "no", torch.float32),
        ("qwen3", torch.bfloat16, {"dtype": "float32", "bf16": True}, "bf16", torch.float32),
        ("gemma3", torch.bfloat16, {}, "bf16", torch.bfloat16),
        ("gemma3", torch.float16, {"fp16": True}, "fp16", torch.float16),
        ("gemma3_vision", torch.float16, {"load_in_4bit": True}, "no", torch.float32),
        ("gemma3_vision", torch.float16, {"dtype": "bfloat16"}, "no", torch.bfloat16),
    ],
)
def test_the_precision_follows_the_device_the_model_and_the_user(
    name, device, settings, mixed, weights, tmp_path, monkeypatch
):
    pretend(monkeypatch, device)
    base = {"model_name_or_path": save_family(tmp_path, name), "use_peft": True, "use_cpu": True}
    stage = parse_stage("sft", base | settings)
    model, args = load_policy(stage, family_tokenizer(name))[0], stage.args
    assert (args.mixed_precision, args.fp16, args.bf16) == (mixed, mixed == "fp16", mixed == "bf16")
    assert model.dtype == weights
    assert {module.compute_dtype for module in model.modules() if hasattr(module, "compute_dtype")} <= {weights}


@pytest.mark.parametrize("asked", [None, True])
def test_from_python_fp16_is_off_for_gemma_3_unless_it_is_asked_for(asked, tmp_path, monkeypatch, caplog):
    pretend(monkeypatch, torch.float16)
    args = MorphSFTConfig(tmp_path / "out", fp16=asked, max_steps=1, use_cpu=True, report_to="none")
    trainer = MorphSFTTrainer(save_family(tmp_path / "base", "gemma3"), args, train_dataset=Dataset.from_list([ROW]))
    trainer.train()
    assert trainer.accelerator.mixed_precision == ("fp16" if asked else "no")
    assert ("turn `fp16` off" in caplog.text) == bool(asked)


@pytest.mark.parametrize(
    ("flags", "expected"), [("--bf16", "bf16"), ("--fp16", "fp16"), ("--bf16 true", "bf16"), ("--bf16 false", "no")]
)
def test_a_precision_flag_needs_no_value(flags, expected):
    assert parse_stage("sft", {"use_cpu": True}, flags.split()).args.mixed_precision == expected


def trainable(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_lora_on_4_bits_keeps_its_fp32_values_and_takes_small_steps_in_bf16(method, wrapped, tiny_dir, tmp_path):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    options = {"dtype": torch.bfloat16, "quantization_config": four_bit("bfloat16"), "device_map": {"": DEVICE}}
    model, extra = AutoModelForCausalLM.from_pretrained(tiny_dir, **options), {"peft_config": lora}
    if wrapped:
        model, extra = get_peft_model(model, lora), {}
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.1)
        given = trainable(model)
    settings = {"bf16": True, "optim": "adamw_torch", "learning_rate": 2e-5, "max_steps": 1}
    trainer = build(
        method, True, tmp_path, model=model, extra=extra, per_device_train_batch_size=16, **settings
    ).trainer
    before = trainable(trainer.model)
    assert trainer.args.bf16 and trainer.accelerator.mixed_precision == "bf16"
    assert {p.dtype for p in before.values()} == {torch.float32}
    if wrapped:
        torch.testing.assert_close(before, given, rtol=0, atol=0)
    trainer.train()
    moved = torch.cat([(p != before[name]).flatten() for name, p in trainable(trainer.model).items()])
    assert moved.float().mean() > 0.95


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_modules_to_save_train_in_fp32_beside_16_bit_weights_with_no_autocast(method, dtype, fast, tmp_path):
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "norm", "lm_head"])
    extra = {"peft_config": lora, **({"samples": True} if method == "grpo" else {})}
    model = tiny_model().to(dtype)
    trainer = build(method, True, tmp_path, model=model, extra=extra, max_steps=1, fast_path=fast).trainer
    assert {p.dtype for p in trainable(trainer.model).values()} == {torch.float32}
    assert math.isfinite(trainer.train().training_loss)
    assert trainer.model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_all_weights_in_bf16_get_a_warning(tmp_path, caplog):
    build("sft", True, tmp_path, model=tiny_model().bfloat16(), extra={"processing_class": tiny_tokenizer()})
    assert "trainable parameters are in bfloat16" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="concerns a machine whose GPU is out of reach")
@pytest.mark.parametrize(
    ("status", "cuda", "visible", "warning"),
    [
        (0, None, "0", "CPU-only build"),
        (0, "13.0", "0", "Update the driver"),
        (9, None, "0", None),
        (0, None, "", None),
    ],
)
def test_a_run_logs_its_device_and_a_card_that_torch_cannot_use(
    status, cuda, visible, warning, tmp_path, monkeypatch, caplog
):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nexit {status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    trainer = build("sft", True, tmp_path, bf16=True, max_steps=1).trainer
    monkeypatch.setattr(torch.version, "cuda", cuda)
    trainer.train()
    assert any(line.startswith("Training on cpu") and "in bf16 mixed precision" in line for line in caplog.messages)
    assert warning in caplog.text if warning else "NVIDIA" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "has_bf16", "width", "on"),
    [
        ("--use_peft", True, 32, True),
        ("--use_peft", False, 32, False),
        ("--use_peft", True, 33, False),
        ("--use_peft --bf16 false", True, 32, False),
        ("--use_peft --dtype float32", True, 32, False),
        ("--use_peft --fast_path false", True, 32, False),
        ("--components memory", True, 32, True),
        ("--components mod", True, 32, False),
        ("", True, 32, False),
    ],
)
def test_plain_lora_trains_in_bf16_on_a_cpu_that_has_it(flags, has_bf16, width, on, tiny_dir, cpu_run, monkeypatch):
    monkeypatch.setattr(cpu_precision, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(cpu_precision, "BF16_FROM_WIDTH", width)
    assert cpu_run(f"--model_name_or_path {tiny_dir} --max_steps 1 {flags}") == {on}


@pytest.mark.parametrize(
    ("flags", "width", "on"),
    [
        ("", 32, True),
        ("", 33, False),
        ("--bf16 false", 32, False),
        ("--fast_path false", 32, False),
        ("--use_peft", 32, False),
    ],
)
def test_sft_of_all_weights_trains_in_bf16_from_a_lower_width(flags, width, on, tiny_dir, cpu_run, monkeypatch):
    monkeypatch.setattr(cpu_precision, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(cpu_precision, "_FULL_SFT_FROM_WIDTH", width)
    assert cpu_run(f"--model_name_or_path {tiny_dir} --max_steps 1 {flags}") == {on}


def test_a_run_that_began_in_fp32_resumes_in_fp32(tiny_dir, cpu_run, monkeypatch, caplog):
    monkeypatch.setattr(cpu_precision, "BF16_FROM_WIDTH", 32)
    flags = f"--model_name_or_path {tiny_dir} --use_peft --max_steps 2 --save_steps 1 --save_total_limit 2"
    monkeypatch.setattr(cpu_precision, "cpu_has_bf16", lambda: False)
    assert cpu_run(flags) == {False}
    monkeypatch.setattr(cpu_precision, "cpu_has_bf16", lambda: True)
    assert cpu_run(f"{flags} --resume_from_checkpoint out/checkpoint-1") == {False} and "`bf16`" not in caplog.text


@pytest.fixture
def precision_of(tiny_dir, monkeypatch):
    """Builds a trainer on a CPU with bf16, and returns its mixed precision."""
    monkeypatch.setattr(cpu_precision, "BF16_FROM_WIDTH", 32)
    monkeypatch.setattr(cpu_precision, "cpu_has_bf16", lambda: True)

    def build(args, lora=True, train=False):
        adapter = LoraConfig(target_modules="all-linear") if lora else None
        trainer = MorphSFTTrainer(tiny_dir, args, train_dataset=Dataset.from_list([ROW]), peft_config=adapter)
        if train:
            trainer.train()
        return trainer.accelerator.mixed_precision

    return build


def test_each_trainer_of_a_script_gets_its_own_precision(precision_of, tmp_path):
    first, second = (MorphSFTConfig(str(tmp_path), use_cpu=True) for _ in range(2))
    runs = [(first, True), (second, False), (second, True), (first, False)]
    assert [precision_of(*run) for run in runs] == ["bf16", "no", "bf16", "no"]


@pytest.mark.parametrize("dtype", ["float32", torch.float32])
def test_a_script_that_names_float32_gets_it(dtype, precision_of, tmp_path):
    assert precision_of(MorphSFTConfig(str(tmp_path), use_cpu=True, model_init_kwargs={"dtype": dtype})) == "no"


def test_a_script_can_resume_its_fp32_run_in_fp32(precision_of, tmp_path):
    precision_of(MorphSFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, save_steps=1), train=True)
    assert precision_of(MorphSFTConfig(str(tmp_path), use_cpu=True)) == "no"


@pytest.fixture
def cpu_run(tmp_path, monkeypatch):
    """Runs `sft` with more flags, and returns whether autocast was on in its passes."""
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json.dumps(ROW) + "\n")
    seen, embed = set(), torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda *args: seen.add(torch.is_autocast_enabled("cpu")) or embed(*args)
    )

    def run(flags):
        seen.clear()
        assert main(f"sft --dataset_name rows.jsonl --output_dir out --use_cpu {flags}".split()) == 0
        return seen

    return run
