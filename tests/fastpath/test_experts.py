"""The layer of experts for a CPU, against Transformers' own."""

import pytest
import torch

from morph_trl.fastpath import experts, scoring
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.features.pruning.masks import expert_layers
from morph_trl.models.architectures import KNOWN
from tests.fastpath.models import varied_model

MIXTURES = [name for name, known in KNOWN.items() if known.expert_count_field]


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("arch", MIXTURES)
def test_outputs_and_gradients_are_those_of_transformers(arch, bf16, trained, monkeypatch):
    torch.manual_seed(0)
    lm = varied_model(arch).cpu().requires_grad_(trained)
    layer = expert_layers(lm)[0].experts
    x, gates = torch.randn(150, 32, requires_grad=True), torch.rand(150, 2, requires_grad=True)
    chosen, upstream = torch.rand(150, 3).topk(2).indices, torch.randn(150, 32)  # the fourth expert gets no token
    inputs = [x, gates, *(layer.parameters() if trained else ())]
    plain = layer(x, chosen, gates)
    use_lean_layers(lm)
    monkeypatch.setattr(type(layer), "forward", None)
    with torch.autocast("cpu", enabled=bf16):
        ours = layer(x, chosen, gates)
    found, expected = ([out, *torch.autograd.grad(out, inputs, upstream)] for out in (ours, plain))
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype and (one - other).norm() < (0.02 if bf16 else 1e-5) * other.norm()


def test_each_place_is_assigned_once():
    chosen = torch.tensor([[2, 0], [0, 3], [2, 3]])
    assert {expert: own.tolist() for expert, own in experts.assignments(chosen, 4)} == {0: [1, 2], 2: [0, 4], 3: [3, 5]}


def test_only_the_loss_of_each_layer_sees_layers_that_favour_different_experts():
    lm = varied_model("mixtral")
    first = torch.tensor([[20.0, 20.0, 0.0, 0.0]]).repeat(6, 1)
    passes = [[first, first.flip(1)]] * 2
    assert scoring.load_balancing_loss(lm, passes) == pytest.approx(2)  # top-k, as for an even load
    lm.balances_each_layer = True
    assert scoring.load_balancing_loss(lm, passes) == pytest.approx(4)
