"""The architectures that have the fast path for scoring only, against stock TRL over two optimizer steps."""

import pytest
from transformers import ProcessorMixin

from morph_trl.fastpath import sampler
from morph_trl.fastpath.install import install_fast_path
from tests.fastpath.models import scoring_only_model
from tests.fastpath.test_fast_path import force_check, raising
from tests.trainers.sides import assert_same, assert_same_gradients, build, train, with_lora

FAMILIES = ["qwen3_5", "gemma4", "lfm2", "granite4"]
VARIANTS = ["qwen3_5_moe", "gemma4_moe", "gemma4_unified", "lfm2_moe", "granite4_moe", "granite4_attention"]
TEXT_LAYERS = r"(?!.*(visual|vision|audio)).*\.(q_proj|k_proj|in_proj\w*|down_proj|w2|output_linear)"


def run(method, ours, folder, name, lora=True, **options):
    model = scoring_only_model(name)
    model = with_lora(model, target_modules=TEXT_LAYERS) if lora else model
    return train(method, ours, folder, model=model, **options)


def both(method, folder, name, **options):
    return run(method, True, folder, name, **options), run(method, False, folder, name, **options)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("method", "lora", "options"),
    [
        ("sft", False, {}),
        ("sft", True, {"activation_checkpointing": True, "max_tokens_per_pass": 40}),
        ("dpo", False, {"activation_checkpointing": True, "max_tokens_per_pass": 80}),
        ("dpo", True, {}),
        ("grpo", False, {"gradient_accumulation_steps": 2}),
        ("grpo", True, {"activation_checkpointing": True, "beta": 0.1}),
    ],
    ids=str,
)
def test_a_family_equals_stock_trl(name, method, lora, options, tmp_path, caplog):
    ours, stock = both(method, tmp_path, name, lora=lora, **options)
    assert_same(ours, stock)
    assert "plain path" not in caplog.text
    assert "max_tokens_per_pass" in options or ours.positions < 0.85 * stock.positions


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("method", "lora"), [("sft", False), ("grpo", True)])
def test_a_variant_equals_stock_trl_with_fewer_positions(name, method, lora, tmp_path):
    ours, stock = both(method, tmp_path, name, lora=lora, activation_checkpointing=lora)
    assert_same(ours, stock)
    assert ours.positions < 0.85 * stock.positions


@pytest.mark.parametrize("name", FAMILIES)
def test_packing_equals_stock_trl_without_packing(name, tmp_path):
    """Without their GPU kernels, Transformers' mixers carry their state from one packed example into the next."""
    options = {"per_device_train_batch_size": 8, "max_steps": 1, "max_length": 96}
    packed, stock = (run("sft", ours, tmp_path, name, packing=ours, **options) for ours in (True, False))
    assert len(packed.trainer.train_dataset) < len(stock.trainer.train_dataset)
    assert packed.logs[0]["loss"] == pytest.approx(stock.logs[0]["loss"], abs=1e-5)
    assert_same_gradients(packed, stock)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("qwen3_5", "except in the recurrent layers"),
        ("gemma4", "only in attention."),
        ("lfm2", "short convolutions"),
        ("granite4", "except in the recurrent layers"),
        ("granite4_attention", "only in attention."),
    ],
)
def test_grpo_logs_the_level_passes_the_check_and_generates_with_transformers(name, why, tmp_path, monkeypatch, caplog):
    force_check(monkeypatch)
    monkeypatch.setattr(sampler, "run_backbone", raising)
    model = scoring_only_model(name)
    train("grpo", True, tmp_path, model=model, extra={"samples": True}, max_steps=1)
    (line,) = [line for line in caplog.messages if line.startswith("Taking the")]
    assert "fast path for scoring only" in line and why in line
    assert "matches the plain path" in caplog.text


def test_a_processor_keeps_the_plain_path(tmp_path, caplog):
    trainer = build("sft", True, tmp_path, model=scoring_only_model("gemma4"), fast_path=False).trainer
    trainer.processing_class = object.__new__(ProcessorMixin)
    assert install_fast_path(trainer, trainer._fused_head(), supervised=True) is None and "processor" in caplog.text
