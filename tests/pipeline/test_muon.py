"""Muon, against PyTorch's optimizers."""

import copy
from types import SimpleNamespace

import torch

from morph_trl.pipeline.muon import Muon, orthogonalize
from tests.tiny import tiny_model

ARGS = SimpleNamespace(
    learning_rate=0.01, weight_decay=0.1, adam_beta1=0.9, adam_beta2=0.99, adam_epsilon=1e-8, bf16=False
)


def test_each_matrix_of_a_stack_keeps_its_singular_vectors_and_gets_singular_values_near_one():
    torch.manual_seed(0)
    stack = torch.randn(3, 24, 8) * torch.tensor([1e-4, 1, 50])[:, None, None]
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    core = left.mT @ orthogonalize(stack) @ right.mT
    values = core.diagonal(dim1=-2, dim2=-1)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-3, rtol=0)
    assert values.min() > 0.6 and values.max() < 1.25
    assert not orthogonalize(torch.zeros(4, 4)).any()  # an expert that got no token


def test_two_steps_equal_torchs_muon_on_the_layers_and_adamw_on_the_rest():
    start = tiny_model()
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    inner = [weight for weight in theirs.model.layers.parameters() if weight.ndim == 2]
    tables = [theirs.model.embed_tokens.weight, theirs.lm_head.weight]
    groups = [{"params": tables}, {"params": [w for w in theirs.parameters() if w.ndim == 1], "weight_decay": 0}]
    optimizers = [
        Muon(ours, ARGS),
        torch.optim.Muon(inner, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(2):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for before, one, other in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (one - other).norm() < 0.05 * (other - before).norm()  # PyTorch's iterates in bf16


def test_an_expert_that_gets_no_more_tokens_stands_still():
    model = tiny_model("mixtral")
    optimizer = Muon(model, SimpleNamespace(**vars(ARGS) | {"weight_decay": 0.0}))
    stack = model.model.layers[0].mlp.experts.down_proj
    for starved in (False, True):
        before, stack.grad = stack.detach().clone(), torch.randn_like(stack)
        stack.grad[0] *= not starved
        optimizer.step()
    assert (stack == before).flatten(1).all(1).tolist() == [True, False, False, False]
