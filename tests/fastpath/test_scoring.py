"""Planned scores against the model's own logits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from morph_trl.fastpath import attention, head, mixers
from morph_trl.fastpath.attention import TreeLayout
from morph_trl.fastpath.backbone import unsupported_reason, unsupported_scoring_reason
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.plan import TokenRow, plan_passes
from morph_trl.fastpath.scoring import Irregular, score_batch, sequence_log_probs
from morph_trl.models.architectures import ARCHITECTURES, KNOWN, towers
from morph_trl.models.layouts import accept_layouts
from tests.families import family_model
from tests.fastpath.models import SCORING_ONLY, scoring_only_model, varied_model
from tests.tiny import DEVICE, tiny_model
from tests.trainers.sides import CLOSE, with_lora

TOKENS = torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], [5, 6, 7, 8, 9, 20, 21, 22, 23, 24, 2, 2]])
MASK = torch.tensor([[1] * 12, [1] * 10 + [0] * 2])
LABELS = TOKENS.masked_fill((MASK == 0) | (torch.arange(12) < 4), -100)


def plain(model, tokens, labels, mask):
    log_probs = model(input_ids=tokens, attention_mask=mask).logits[:, :-1].log_softmax(-1)
    return log_probs.gather(-1, labels[:, 1:, None].clamp(min=0)).squeeze(-1) * (labels[:, 1:] != -100)


def gradients(model, scores):
    weights = torch.linspace(-1, 1, scores.numel(), device=scores.device).view_as(scores)
    unused = tuple(f"model.{name}." for name in towers(model))
    trained = [p for name, p in model.named_parameters() if p.requires_grad and not name.startswith(unused)]
    return torch.autograd.grad((scores * weights).sum(), trained)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, *SCORING_ONLY])
@pytest.mark.parametrize("lora", [False, True])
def test_every_listed_architecture_is_exact(arch, lora):
    model = scoring_only_model(arch) if arch in SCORING_ONLY else varied_model(arch)
    model = with_lora(model, target_modules="all-linear").get_base_model() if lora else model
    model, batch = model.to(DEVICE), [x.to(DEVICE) for x in (TOKENS, LABELS, MASK)]
    expected = plain(model, *batch)
    expected_gradients = gradients(model, expected)
    accept_layouts(model)
    use_lean_layers(model)
    found = score_batch(model, Head(), 100, *batch)["log_probs"]
    torch.testing.assert_close(found, expected, **CLOSE)
    torch.testing.assert_close(gradients(model, found), expected_gradients, atol=2 * CLOSE["atol"], rtol=1e-4)
    torch.testing.assert_close(plain(model, *batch), expected, **CLOSE)


def test_every_scoring_only_architecture_has_a_test_model():
    tested = {family.model_type for family in SCORING_ONLY.values()}
    assert tested == {name for name, known in KNOWN.items() if known.scoring_only}


WINDOWED = tiny_model("mistral", initializer_range=0.1).to(DEVICE)
accept_layouts(WINDOWED)


PADDED_ROWS = st.lists(
    st.tuples(st.integers(0, 3), st.lists(st.integers(3, 4), min_size=2, max_size=12)), min_size=1, max_size=6
)


def padded_batch(rows):
    """Tokens, labels and mask, from each row's left padding and tokens."""
    tokens, mask = torch.zeros(2, len(rows), 15, dtype=torch.long)
    for index, (left, row) in enumerate(rows):
        tokens[index, left : left + len(row)], mask[index, left : left + len(row)] = torch.tensor(row), 1
    tokens, mask = tokens.to(DEVICE), mask.to(DEVICE)
    return tokens, tokens.masked_fill(mask.cumsum(1) * mask < 2, -100), mask


@given(PADDED_ROWS, st.integers(1, 40), st.sampled_from([(1, 2), (6, 512), (96, 512)]))
def test_any_padding_sharing_budget_and_blocking_gives_the_plain_scores(rows, budget, blocking):
    tokens, labels, mask = padded_batch(rows)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(attention, "_MERGED_QUERIES", blocking[0])
        patch.setattr(attention, "_LONG", blocking[1])
        found = score_batch(WINDOWED, Head(), budget, tokens, labels, mask)["log_probs"]
        torch.testing.assert_close(found, plain(WINDOWED, tokens, labels, mask), **CLOSE)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granite4"])
def test_any_padding_sharing_and_budget_gives_the_plain_scores_through_mixers(name, monkeypatch):
    model = scoring_only_model(name).to(DEVICE)
    accept_layouts(model)

    @settings(max_examples=25)
    @given(PADDED_ROWS, st.integers(1, 60), st.sampled_from([0, 4, 2048]))
    def check(rows, budget, padding):
        monkeypatch.setattr(mixers, "_CPU_PADDING", padding)
        batch = padded_batch(rows)
        with torch.no_grad():
            found = score_batch(model, Head(), budget, *batch)["log_probs"]
            torch.testing.assert_close(found, plain(model, *batch), **CLOSE)

    check()


@pytest.mark.parametrize(
    ("width", "device", "shapes"),
    [
        (3, "cpu", [(1, 100 + 10 + 30 + 3 * 2)]),
        (None, "cpu", [(2, 100), (1, 30)]),
        (None, "meta", [(3, 100)]),
    ],
)
def test_a_convolution_repeats_only_its_width_and_recurrent_rows_share_calls(width, device, shapes):
    rows = [[1] * 100, [1] * 80 + [2] * 10, [3] * 30]
    (plan,) = plan_passes([TokenRow(np.array(row)) for row in rows], 999)
    assert mixers.mixer_layout(plan, width, torch.device(device)).shapes == shapes


@pytest.mark.parametrize(("name", "passes"), [("lfm2", [15]), ("granite4", [9, 11])])
def test_the_budget_counts_a_prefix_as_often_as_recurrent_layers_run_it(name, passes):
    model, sizes = scoring_only_model(name), []
    accept_layouts(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    score_batch(model, Head(), 16, TOKENS, LABELS, MASK)
    assert sizes == passes


@pytest.mark.parametrize("mask", [[[0, 0, 1, 1]], [[1, 0, 1, 1]]])
def test_batches_that_no_plan_reproduces_are_refused(mask):
    tokens = torch.tensor([[5, 6, 7, 8]])
    labels = torch.tensor([[-100, -100, 7 if mask[0][0] == 0 else -100, 8]])
    with pytest.raises(Irregular):
        score_batch(WINDOWED, Head(), 100, tokens, labels, torch.tensor(mask))


def test_saved_activations_follow_the_budget_and_not_the_batch():
    model = with_lora(tiny_model()).get_base_model()
    accept_layouts(model)

    def saved(rows, budget):
        tokens, sizes = torch.randint(3, 300, (rows, 32), generator=torch.Generator().manual_seed(0)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            score_batch(model, Head(), budget, tokens, tokens)
        return sum(sizes)

    assert saved(32, 128) < 1.4 * saved(4, 128)
    assert saved(32, 4096) > 4 * saved(32, 128)


def test_a_summed_loss_needs_no_second_forward_pass_and_refuses_unequal_weights():
    model, sizes = with_lora(tiny_model()).get_base_model(), []
    accept_layouts(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    score_batch(model, Head(summed=True), 12, TOKENS, LABELS, MASK)["log_probs"].sum().backward()
    assert sizes == [9, 11]
    with pytest.raises(RuntimeError, match="unequally"):
        gradients(model, score_batch(model, Head(summed=True), 12, TOKENS, LABELS, MASK)["log_probs"])


def test_recomputed_passes_repeat_their_dropout():
    model = with_lora(tiny_model(attention_dropout=0.3), lora_dropout=0.3).get_base_model().train()
    accept_layouts(model)
    use_lean_layers(model)
    parameter = next(p for name, p in model.named_parameters() if "lora_B" in name)

    def total():
        torch.manual_seed(0)
        return score_batch(model, Head(), 12, TOKENS, LABELS, MASK)["log_probs"].sum()

    (gradient,) = torch.autograd.grad(total(), parameter)
    step = 0.02 * gradient / gradient.norm()
    parameter.data += step
    above = total()
    parameter.data -= 2 * step
    assert ((above - total()) / 0.04).item() == pytest.approx(gradient.norm().item(), rel=0.02)


def test_lean_lora_with_dropout_equals_pefts():
    results = []
    for lean in (False, True):
        model = with_lora(tiny_model("qwen2"), lora_dropout=0.3).train()
        if lean:
            use_lean_layers(model)
        torch.manual_seed(0)
        scores = plain(model, TOKENS, LABELS, MASK)
        results.append((scores, gradients(model, scores)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_the_head_over_several_tiles_gives_the_values_of_a_full_softmax(monkeypatch):
    monkeypatch.setattr(head, "_TILE_TOKENS", 7)
    monkeypatch.setattr(head, "_TILE_VOCABULARY", 50)
    model = tiny_model(initializer_range=0.5).requires_grad_(False)
    model.lm_head.weight[200] = model.lm_head.weight[10] = model.lm_head.weight[10] * 3  # a tie across tiles
    hidden = torch.randn(20, 32)
    hidden[:2] = model.lm_head.weight[10] / 3
    logits = model.lm_head(hidden.requires_grad_()) / 0.7
    targets = torch.cat([torch.tensor([10, 200]), logits[2:10].argmax(1), torch.randint(0, 300, (10,))])
    expected = {
        "log_probs": logits.log_softmax(1)[range(20), targets],
        "entropy": torch.distributions.Categorical(logits=logits).entropy(),
        "mean_logits": logits.mean(1),
        "is_top1": logits.argmax(1) == targets,
    }
    found = Head(tuple(expected), temperature=0.7).score(model, hidden, targets)
    assert found["is_top1"][:3].tolist() == [True, False, True]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    slopes = [torch.autograd.grad(side["log_probs"].sum(), hidden) for side in (found, expected)]
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 3])
def test_the_variable_length_call_describes_the_same_attention(window, monkeypatch):
    """The kernel needs a GPU. This stands in for it with the arithmetic that its documentation gives."""

    def documented(query, key, value, query_bounds, key_bounds, *longest, scale, **options):
        assert longest == (query_bounds.diff().max(), key_bounds.diff().max())
        assert options.keys() <= {argument.name for argument in schema.arguments} and options["is_causal"]
        left = options.get("window_size_left")
        parts = [
            x.split(bounds.diff().tolist())
            for x, bounds in zip((query, key, value), (query_bounds, key_bounds, key_bounds), strict=True)
        ]
        outputs = []
        for q, k, v in zip(*parts, strict=True):
            mask = causal_lower_right(len(q), len(k))._materialize()
            mask = mask if left is None else mask.triu(len(k) - len(q) - left)
            heads_first = (x.transpose(0, 1) for x in (q, k, v))
            outputs.append(
                scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1)
            )
        return (torch.cat(outputs),)

    schema = attention._flash_attention._schema
    monkeypatch.setattr(attention, "_flash_attention", documented)
    (plan,) = plan_passes([TokenRow(np.array(row)) for row in ([1, 2, 3, 4, 5], [1, 2, 6], [1, 2], [7, 8, 9, 9])], 99)
    layout, (query, key, value) = TreeLayout(plan, torch.device("cpu")), torch.randn(3, 10, 4, 8)
    key, value = key[:, :2], value[:, :2]
    expected = layout._blockwise(query, key, value, 0.3, 0.0, window)
    torch.testing.assert_close(layout._variable_length(query, key, value, 0.3, window), expected)


@pytest.mark.skipif(DEVICE.type != "cuda" or torch.cuda.get_device_capability() < (8, 0), reason="needs an Ampere GPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_variable_length_kernel_is_used_on_a_card_that_has_it(dtype):
    assert attention.varlen_works(DEVICE, dtype, 64)


@pytest.mark.skipif(DEVICE.type != "cuda" or torch.cuda.get_device_capability() < (8, 0), reason="needs an Ampere GPU")
@pytest.mark.parametrize("window", [None, 40])
def test_the_variable_length_kernel_has_the_gradients_of_blockwise_attention(window):
    torch.manual_seed(0)
    rows = [
        np.array([*range(shared), *range(1000 * own, 1001 * own)]) for shared, own in ((150, 3), (150, 200), (9, 70))
    ]
    (plan,) = plan_passes([TokenRow(row) for row in rows], 999)
    layout, noise = TreeLayout(plan, DEVICE), torch.randn(len(plan.tokens), 14, 64, device=DEVICE).half()

    def gradient(attend, dtype):
        x, upstream = noise[:, :8].to(dtype).requires_grad_(), noise[:, 8:12].to(dtype)
        return torch.autograd.grad(attend(*x.split([4, 2, 2], 1)), x, upstream)[0].float()

    found = gradient(lambda *x: layout._variable_length(*x, 0.125, window), torch.float16)
    expected = gradient(lambda *x: layout._blockwise(*x, 0.125, 0.0, window), torch.float32)
    assert (found - expected).norm() < 0.005 * expected.norm()


def test_a_kernel_that_does_not_run_is_not_used():
    assert not attention.varlen_works(torch.device("cpu"), torch.float32, 8)


def test_obstacles():
    assert unsupported_reason(with_lora(tiny_model())) is None
    tuned = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "adapter" in unsupported_reason(tuned)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert "rotary" in unsupported_reason(tiny_model(rope_parameters=rope))


def test_obstacles_to_scoring_only():
    assert unsupported_scoring_reason(scoring_only_model("gemma4_moe")) is None
    assert "scoring only" in unsupported_reason(scoring_only_model("gemma4_moe"))
    assert "not causal" in unsupported_scoring_reason(scoring_only_model("gemma4", use_bidirectional_attention="all"))
    assert "biases" in unsupported_scoring_reason(scoring_only_model("lfm2", conv_bias=True))
    assert "biases" in unsupported_scoring_reason(scoring_only_model("granite4", mamba_proj_bias=True))
    assert "not among" in unsupported_scoring_reason(family_model("gemma3_vision"))


@pytest.mark.parametrize("arch", ["llama", "gemma2", "qwen3_5", "gemma4", "lfm2", "granite4"])
def test_sequence_log_probs(arch):
    model = scoring_only_model(arch) if arch in SCORING_ONLY else tiny_model(arch)
    rows = [
        {"input_ids": t[m == 1].tolist(), "labels": y[m == 1].tolist()}
        for t, y, m in zip(TOKENS, LABELS, MASK, strict=True)
    ]
    expected = plain(model, TOKENS, LABELS, MASK).sum(1).tolist()
    assert sequence_log_probs(model.to(DEVICE), rows) == pytest.approx(expected, abs=1e-4)
