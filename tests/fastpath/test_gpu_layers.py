"""The direct layers of CUDA against the model's own modules. Without a GPU, the same code runs on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from morph_trl.fastpath import gpu_layers, graphs
from morph_trl.fastpath.gpu_layers import gpu_backbone
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.scoring import score_batch
from morph_trl.models.layouts import accept_layouts
from morph_trl.models.quantization import four_bit, keep_4bit_trainable
from tests.fastpath.models import varied_model
from tests.fastpath.test_decoding import expected, traced
from tests.fastpath.test_direct import DIRECT, adapted, assert_rounds_no_worse
from tests.fastpath.test_sampler import PROMPTS, STOPS
from tests.fastpath.test_scoring import LABELS, MASK, TOKENS, gradients, plain
from tests.tiny import DEVICE, tiny_model
from tests.trainers.sides import CLOSE, with_lora

BATCH = [x.to(DEVICE) for x in (TOKENS, LABELS, MASK)]
GRADIENTS = {"atol": 2 * CLOSE["atol"], "rtol": 1e-4}


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(gpu_layers, "runs_on", lambda device: True)


def direct(lm):
    assert gpu_backbone(lm)
    scores = score_batch(lm, Head(), 1000, *BATCH)["log_probs"]
    return scores, gradients(lm, scores)


def modules(lm):
    scores = plain(lm, *BATCH)
    return scores, gradients(lm, scores)


@pytest.mark.parametrize("arch", DIRECT)
@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "up_proj"], None])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_scores_and_gradients_are_the_modules(arch, targets, checkpointing):
    model = varied_model(arch).train()
    lm = (adapted(model, targets, rank_pattern={"k_proj": 2}, lora_alpha=6) if targets else model).to(DEVICE)
    accept_layouts(lm)
    reference = modules(lm)
    if checkpointing:
        lm.activation_checkpointing_enable()
    torch.testing.assert_close(direct(lm), reference, **GRADIENTS)


@pytest.mark.parametrize("arch", ["llama", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_is_as_close_to_fp32_as_autocast_is(arch, dtype):
    lm = adapted(varied_model(arch).to(dtype)).to(DEVICE)
    exact = modules(adapted(varied_model(arch).to(dtype)).float().to(DEVICE))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        sides = direct(lm), modules(lm)
    assert_rounds_no_worse(*sides, exact)


def test_a_4_bit_base_gives_the_modules_scores_and_gradients(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16, attention_bias=True).save_pretrained(tmp_path)
    options = {"quantization_config": four_bit("float32"), "device_map": {"": DEVICE}}
    lm = adapted(AutoModelForCausalLM.from_pretrained(tmp_path, **options))
    keep_4bit_trainable(lm)
    torch.testing.assert_close(direct(lm), modules(lm), **GRADIENTS)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert gpu_backbone(lm) is None


def test_dropout_is_pefts_from_the_same_seed():
    attention = adapted(tiny_model(), lora_dropout=0.4).to(DEVICE).model.layers[0].self_attn
    group, x = (attention.q_proj, attention.k_proj, attention.v_proj), torch.randn(9, 32, device=DEVICE)
    product = gpu_layers._project(torch.float32, group, None)
    torch.manual_seed(0)
    found = product(x)
    torch.manual_seed(0)
    torch.testing.assert_close(found, torch.cat([layer(x) for layer in group], 1))
    assert not torch.allclose(found, product(x))


def test_a_disabled_adapter_is_left_out():
    model = with_lora(varied_model("llama")).to(DEVICE)
    lm = model.get_base_model()
    accept_layouts(lm)
    with torch.no_grad(), model.disable_adapter():
        found = score_batch(lm, Head(), 1000, *BATCH)["log_probs"]
    torch.testing.assert_close(found, plain(varied_model("llama").to(DEVICE), *BATCH), **CLOSE)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["input_layernorm"]}, {"lora_bias": True}])
def test_other_adapters_run_their_own_modules(options):
    assert gpu_backbone(adapted(tiny_model(attention_bias=True, mlp_bias=True), **options)) is None


@pytest.mark.parametrize("arch", DIRECT)
@pytest.mark.parametrize("switch", [None, "0"])
def test_decoding_gives_the_text_of_generate_with_and_without_graphs(arch, switch, monkeypatch):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "record", traced)
    monkeypatch.setenv(graphs.SWITCH, switch) if switch else monkeypatch.delenv(graphs.SWITCH, raising=False)
    model, stops = with_lora(varied_model(arch)).eval(), STOPS[::4]
    texts, sampler = expected(model, PROMPTS[:5], 20, stops), Sampler(model.to(DEVICE))
    assert sampler.generate(PROMPTS[:5], Sampling(20, stops), batch_size=3) == texts
    assert sampler.graph is None if switch else sampler.graph.failure is None and sampler.graph.replays > 10
