"""Components in the direct layers, against the model's own modules."""

import pytest
import torch

from morph_trl.fastpath import gpu_layers
from morph_trl.fastpath.direct import DirectBackbone
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.scoring import score_batch
from morph_trl.features.components import add_skills, switched_off, verifier_probabilities
from morph_trl.models.layouts import accept_layouts
from tests.fastpath.test_direct import DIRECT
from tests.features.components.models import ALL, TOKENIZER, labelled_rows, stirred, with_static_mod
from tests.features.components.test_contract import (
    PROMPTS,
    assert_generation_equals_the_full_pass,
    close,
    logits,
    marked_rows,
    padded,
)
from tests.trainers.sides import assert_same, train

UNGATED = [name for name in ALL if name != "mod"]


@pytest.fixture
def direct_passes(monkeypatch):
    passes, run = [], DirectBackbone.from_embeddings
    monkeypatch.setattr(DirectBackbone, "from_embeddings", lambda *a, **k: passes.append(1) or run(*a, **k))
    return passes


@pytest.mark.parametrize("arch", DIRECT)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_scores_and_gradients_equal_those_of_the_modules(arch, as_on_a_gpu, direct_passes, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(gpu_layers, "runs_on", lambda device: True)
    model = with_static_mod(UNGATED, arch)
    lm, batch = model.get_base_model(), padded(marked_rows(model, ALL), left=False)
    ids, mask = (batch[key].to(lm.device) for key in ("input_ids", "attention_mask"))
    labels, weights = (ids & 0xFFFFF).masked_fill(mask == 0, -100), [p for p in lm.parameters() if p.requires_grad]
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    expected = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
    accept_layouts(lm)
    direct_passes.clear()
    found = score_batch(lm, Head(), 1000, ids, labels, mask)["log_probs"]
    assert direct_passes
    close(found, expected)
    gradients = (torch.autograd.grad(x.sum(), weights, materialize_grads=True) for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("names", [UNGATED, ["moe_block", "verifier"], []])
def test_decoding_equals_the_full_pass(names, direct_passes):
    model = with_static_mod(names)
    if "skill_module" in names:
        add_skills(model, "c")
    direct_passes.clear()
    assert_generation_equals_the_full_pass(model, names)
    assert direct_passes


def test_gates_per_token_need_the_modules(direct_passes):
    model = stirred(["mod", "memory"])
    generate(model, PROMPTS, Sampling(12, ()))
    assert not direct_passes
    with switched_off(model, "mod"):
        generate(model, PROMPTS, Sampling(12, ()))
    assert direct_passes


def test_stateless_components_share_a_prefix_in_decoding():
    model, prompts = with_static_mod(["moe_block"]), [[*range(3, 83), last] for last in (5, 6, 7, 8)]
    alone, tokens = [generate(model, [prompt], Sampling(12, ()))[0] for prompt in prompts], []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel())):
        assert generate(model, prompts, Sampling(12, ()), batch_size=2, drafts=False) == alone
    assert sum(tokens) < 2 * 80 + 4 * 12


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_verifier_below_the_last_layer_reads_only_up_to_there_and_trains_alike(checkpointing, tmp_path):
    def model():
        return stirred(["verifier"], verifier={"depth": 0.5})

    own, asked = model(), [{"prompt": "Hi", "completion": " there"}]
    layers, before = own.get_base_model().model.layers, verifier_probabilities(own, TOKENIZER, asked)
    with switched_off(own, "verifier"):
        unchanged = logits(own, PROMPTS[0])
    assert torch.equal(logits(own, PROMPTS[0]), unchanged)
    for layer, reads in ((1, False), (0, True)):
        layers[layer].mlp.down_proj.base_layer.weight.data *= 9
        assert (verifier_probabilities(own, TOKENIZER, asked) != before) == reads
    options = {"data": labelled_rows(), "activation_checkpointing": checkpointing}
    assert_same(*(train("sft", True, tmp_path, model=model(), fast_path=fast, **options) for fast in (True, False)))
