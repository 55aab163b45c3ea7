"""Llama-like layers run directly, against the model's own modules."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from morph_trl.fastpath import head, matmul, projection
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.projection import dropped_places, trainable_backbone
from morph_trl.fastpath.scoring import score_batch
from morph_trl.models.architectures import KNOWN
from morph_trl.models.layouts import accept_layouts
from tests.fastpath.models import varied_model
from tests.fastpath.test_scoring import LABELS, MASK, TOKENS, gradients, plain
from tests.tiny import tiny_model

DIRECT = [name for name, known in KNOWN.items() if known.llama_layers]


def adapted(model, targets="all-linear", **options):
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    lm = get_peft_model(model, config).get_base_model().train()
    accept_layouts(lm)
    use_lean_layers(lm)
    return lm


def scored(lm):
    scores = score_batch(lm, Head(), 1000, TOKENS, LABELS, MASK)["log_probs"]
    return scores, gradients(lm, scores)


def reference(lm):
    scores = plain(lm, TOKENS, LABELS, MASK)
    return scores, gradients(lm, scores)


def assert_rounds_no_worse(ours, theirs, exact):
    def errors(side):
        flat = [torch.cat([x.flatten() for x in found]) for found in (side[1], exact[1])]
        return torch.stack([(side[0] - exact[0]).norm(), (flat[0] - flat[1]).norm()])

    assert (errors(ours) > 0).all() and (errors(ours) < 1.5 * errors(theirs)).all()


@pytest.mark.parametrize("arch", DIRECT)
@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "up_proj"]])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_scores_and_gradients_are_the_modules(arch, targets, checkpointing, monkeypatch):
    monkeypatch.setattr(matmul, "_ONEDNN_FROM", 0)
    lm = adapted(varied_model(arch), targets, rank_pattern={"k_proj": 2})
    expected = reference(lm)
    if checkpointing:
        lm.activation_checkpointing_enable()
    assert [bool(layer.checkpoint) for layer in trainable_backbone(lm).layers] == [checkpointing] * 2
    torch.testing.assert_close(scored(lm), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("arch", ["llama", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_is_as_close_to_fp32_as_autocast_is(arch, dtype):
    lm = adapted(varied_model(arch).to(dtype))
    exact = reference(adapted(varied_model(arch).to(dtype)).float())
    with torch.autocast("cpu", torch.bfloat16):
        sides = scored(lm), reference(lm)
    assert_rounds_no_worse(*sides, exact)


def test_the_last_layer_finishes_only_scored_tokens_and_each_once(monkeypatch):
    lm, rows, linear = adapted(tiny_model()), [], projection.linear
    monkeypatch.setattr(projection, "linear", lambda x, weight: rows.append(len(x)) or linear(x, weight))
    score_batch(lm, Head(), 1000, TOKENS, LABELS, MASK)
    scored = {
        tuple(TOKENS[row, : end + 2][MASK[row, : end + 2] > 0].tolist())
        for row, end in (LABELS[:, 1:] != -100).nonzero()
    }
    assert len(scored) < (LABELS[:, 1:] != -100).sum()  # two rows begin alike
    assert rows == [rows[0]] * 5 + [len(scored)] * 3 and rows[-1] < rows[0]


def test_bf16_products_have_sizes_that_recur(monkeypatch):
    lm, rows, linear = adapted(tiny_model()), set(), projection.linear
    for module in (projection, head):
        monkeypatch.setattr(module, "linear", lambda x, weight: rows.add(len(x)) or linear(x, weight))
    with torch.autocast("cpu", torch.bfloat16):
        for count in (1, len(TOKENS)):
            score_batch(lm, Head(), 1000, TOKENS[:count], LABELS[:count], MASK[:count])["log_probs"].sum().backward()
    assert rows == {64}


def test_bf16_sizes_recur_in_the_models_own_layers_too():
    lm, rows = tiny_model(), set()
    accept_layouts(lm)
    lm.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: rows.add(args[0].shape[1]))
    exact = score_batch(lm, Head(), 1000, TOKENS, LABELS, MASK)["log_probs"]
    rows.clear()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = score_batch(lm, Head(), 1000, TOKENS, LABELS, MASK)["log_probs"]
    assert rows == {64} and (rounded - exact).abs().max() < 0.05


def test_dropout_is_pefts_given_the_same_masks(monkeypatch):
    """Each LoRA drops inputs of its own, and the backward pass drops the same ones."""
    lm = adapted(tiny_model(), lora_dropout=0.4)
    attention, seeds = lm.model.layers[0].self_attn, []
    group, x = (attention.q_proj, attention.k_proj, attention.v_proj), torch.randn(9, 32, requires_grad=True)
    monkeypatch.setattr(projection, "dropped_places", lambda *args: seeds.append(args[2]) or dropped_places(*args))
    found = projection._project(False, group, None)(x)
    parts = []
    for layer, seed in zip(group, seeds, strict=True):
        kept = torch.ones(x.numel()).index_fill(0, dropped_places(x.numel(), 0.4, seed), 0).view_as(x) / 0.6
        low = layer.lora_B["default"](layer.lora_A["default"](x * kept))
        parts.append(layer.base_layer(x) + low * layer.scaling["default"])
    inputs = [x, *(weight for layer in group for weight in layer.parameters() if weight.requires_grad)]
    sides = [(out, torch.autograd.grad(out.sin().sum(), inputs)) for out in (found, torch.cat(parts, 1))]
    assert len(set(seeds)) == 3
    torch.testing.assert_close(*sides, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("rate", [0, 0.05, 0.5, 0.95, 1])
def test_every_place_is_dropped_at_the_rate_and_independently(rate):
    masks = torch.zeros(2000, 40)
    for seed, mask in enumerate(masks):
        mask[dropped_places(40, rate, seed)] = 1
    assert (masks.mean(0) - rate).abs().max() <= 4 * (rate * (1 - rate) / 2000) ** 0.5
    assert (masks[:, 1:] * masks[:, :-1]).mean().item() == pytest.approx(rate**2, abs=0.01)


@pytest.mark.parametrize(
    "alter",
    [
        lambda lm: lm.model.layers[0].mlp.register_forward_hook(lambda *_: None),
        lambda lm: lm.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: None),
        lambda lm: lm.model.layers[0].mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: None),
        lambda lm: setattr(lm.model.norm, "forward", lambda x: x),
        lambda lm: setattr(lm.model.layers[0], "mlp", torch.nn.Linear(32, 32).requires_grad_(False)),
        lambda lm: setattr(lm.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
        lambda lm: setattr(lm.model.layers[0], "input_layernorm", torch.nn.Identity()),
        lambda lm: setattr(lm.model.layers[0].mlp, "__class__", type("Mine", (type(lm.model.layers[0].mlp),), {})),
        lambda lm: lm.model.layers[0].input_layernorm.requires_grad_(),
        lambda lm: lm.half(),
    ],
)
def test_a_model_that_someone_has_altered_runs_its_own_modules(alter):
    lm = adapted(tiny_model())
    assert trainable_backbone(lm)
    alter(lm)
    assert trainable_backbone(lm) is None


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["input_layernorm"]}, {"lora_bias": True}])
def test_other_adapters_run_their_own_modules(options):
    assert trainable_backbone(adapted(tiny_model(attention_bias=True, mlp_bias=True), **options)) is None


def test_a_normed_input_is_not_saved_for_the_backward_pass():
    layer, x, saved = adapted(varied_model("llama")).model.layers[0], torch.randn(5, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        projection._project(False, (layer.mlp.gate_proj, layer.mlp.up_proj), layer.post_attention_layernorm)(x)
    assert [tensor is x for tensor in saved if tensor.shape == x.shape] == [True]
