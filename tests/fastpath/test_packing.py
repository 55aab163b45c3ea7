"""Decoding with packed weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from morph_trl.fastpath import packing, sampler
from morph_trl.fastpath.sampler import Sampler, generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.architectures import ARCHITECTURES
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.fastpath.test_sampler import PROMPTS, STOPS, one_by_one
from tests.tiny import tiny_model
from tests.trainers.sides import build, with_lora

pytestmark = pytest.mark.skipif(not packing.has_fbgemm(), reason="this build of torch has no FBGEMM")
STEPS = Sampling(14, STOPS)


@pytest.fixture
def packs(monkeypatch):
    """The format of each matrix that is packed. Tiny models are rounded as large ones are."""
    formats, pack = [], packing._pack
    monkeypatch.setattr(sampler, "_ROUND_FROM_WEIGHTS", 0)
    monkeypatch.setattr(packing, "_pack", lambda weight, kind, rows: formats.append(kind) or pack(weight, kind, rows))
    return formats


def stored_in_16_bits(arch):
    model = varied_model(arch).half().float()
    for name, bias in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(bias, std=0.1)
    return model


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gemma2"])
def test_a_base_stored_in_16_bits_keeps_its_text(arch, packs):
    model = with_lora(stored_in_16_bits(arch)).eval()
    assert generate(model, PROMPTS, STEPS) == one_by_one(model, 14) and set(packs) == {"16bit"}


def test_lora_on_some_layers_of_a_group(packs):
    config = LoraConfig(target_modules=["v_proj", "gate_proj"], init_lora_weights=False, rank_pattern={"v_proj": 3})
    model = get_peft_model(stored_in_16_bits("qwen2"), config).eval()
    assert generate(model, PROMPTS, STEPS) == one_by_one(model, 14)


def test_training_lora_repacks_nothing_and_changing_the_base_does(packs):
    model = with_lora(stored_in_16_bits("llama")).eval()
    kept = Sampler(model)
    before = kept.generate(PROMPTS, STEPS)
    packs.clear()
    for name, weight in model.named_parameters():
        weight.data *= -3 if "lora_B" in name else 1
    assert kept.generate(PROMPTS, STEPS) == one_by_one(model, 14) != before
    with model.disable_adapter():
        assert kept.generate(PROMPTS, STEPS) == one_by_one(model, 14)
    assert not packs
    model.get_base_model().model.layers[1].mlp.up_proj.weight.data *= -2
    assert kept.generate(PROMPTS, STEPS) == one_by_one(model, 14) and len(packs) == 1


@pytest.mark.parametrize("outputs", [64, 200])
def test_8_bits_round_the_merged_weight_alike_for_one_token_and_for_several(outputs):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(48, outputs))
    layer = get_peft_model(model, LoraConfig(target_modules=["0"], init_lora_weights=False)).base_model.model[0]
    weights, x = packing.PackedWeights(), torch.randn(3, 48)
    with torch.no_grad():
        for _ in range(2):
            (product,) = weights.products([(layer,)], "8bit", 1).values()
            torch.testing.assert_close(torch.cat([product(row[None]) for row in x]), product(x), atol=2e-3, rtol=0)
            assert 1e-3 < (product(x) - layer(x)).norm() / layer(x).norm() < 1e-2
            layer.lora_B["default"].weight.data *= -1


@pytest.mark.parametrize("how", ["argument", "variable", "no kernel"])
def test_exact_weights_are_not_rounded(how, packs, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("MORPH_TRL_EXACT_DECODING", "1")
    if how == "no kernel":
        monkeypatch.setattr(packing, "has_fbgemm", lambda: False)
    model = with_lora(varied_model("llama")).eval()
    assert generate(model, PROMPTS, STEPS, weights="exact" if how == "argument" else None) == one_by_one(model, 14)
    assert not packs


def test_weights_that_cannot_be_had_are_refused(monkeypatch):
    with pytest.raises(MorphError, match="one of 16bit, 8bit, exact"):
        Sampler(tiny_model(), "4bit")
    with pytest.raises(MorphError, match="not on one"):
        Sampler(tiny_model().to("meta"), "8bit")
    monkeypatch.setattr(packing, "has_fbgemm", lambda: False)
    with pytest.raises(MorphError, match="no FBGEMM"):
        Sampler(tiny_model(), "8bit")


@pytest.mark.parametrize("weights", ["16bit", "8bit"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_packing_hides_no_divergence(weights, value):
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight.data[1, 2] = value
    with pytest.raises(MorphError, match="up_proj.weight holds NaN"):
        generate(model, PROMPTS, STEPS, weights=weights)


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_rows_of_a_bf16_run_are_multiplied_in_bf16(arch, dtype, packs):
    model = with_lora(varied_model(arch).bfloat16().float()).eval()
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS * 2])
    with torch.autocast("cpu", torch.bfloat16):
        first = torch.tensor([row[:1] for row in generate(model.to(dtype), PROMPTS * 2, STEPS)])
    assert (logits.amax(1, keepdim=True) - logits.gather(1, first)).max() < 0.05
    assert set(packs) == {"bf16" if sampler.cpu_has_bf16() else "16bit"}


def test_a_16_bit_head_that_cannot_be_packed_gets_its_own_dtype():
    config = LoraConfig(target_modules="all-linear", trainable_token_indices={"lm_head": [1, 2]})
    model = get_peft_model(tiny_model(tie_word_embeddings=False).bfloat16(), config)
    assert generate(model, PROMPTS[:1], Sampling(1, []), weights="16bit") == generate(
        model, PROMPTS[:1], Sampling(1, [])
    )


def test_a_layer_that_a_user_has_patched_is_not_packed():
    model = stored_in_16_bits("llama")
    before = one_by_one(model, 14)
    model.model.layers[0].mlp.down_proj.forward = lambda x: 9 * x[..., : model.config.hidden_size]
    assert generate(model, PROMPTS, STEPS, weights="16bit") == one_by_one(model, 14) != before


@pytest.mark.parametrize("lora", [True, False])
def test_grpo_keeps_packed_weights_only_while_they_are_of_use(lora, packs, tmp_path):
    model, kept = with_lora(tiny_model()) if lora else tiny_model(), []
    trainer = build(
        "grpo", True, tmp_path, model=model, extra={"samples": True}, max_steps=1, max_completion_length=12
    ).trainer

    class Probe(TrainerCallback):
        def on_step_end(self, *_, **__):
            kept.append(len(trainer._sampler.packed))

    trainer.add_callback(Probe())
    trainer.train()
    assert packs and kept == [len(packs) if lora else 0] and not trainer._sampler.packed


@pytest.mark.parametrize(
    ("module", "name", "reason"), [(packing, "has_fbgemm", "no FBGEMM"), (sampler, "free_memory", "free memory")]
)
def test_a_default_that_cannot_be_packed_says_why_once(module, name, reason, packs, monkeypatch, caplog):
    sampler._log_unpacked.cache_clear()
    monkeypatch.setattr(module, name, lambda *_: 0)
    for _ in range(2):
        generate(tiny_model(), PROMPTS, STEPS)
    assert not packs and caplog.text.count("Decoding without 16-bit weights") == 1 and reason in caplog.text
