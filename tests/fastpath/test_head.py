"""A trained head, against the full softmax."""

import pytest
import torch

from morph_trl.fastpath import head
from tests.tiny import tiny_model


@pytest.mark.parametrize("body_is_trained", [True, False])
def test_a_trained_head_gets_the_gradient_of_the_full_softmax(body_is_trained, monkeypatch):
    monkeypatch.setattr(head, "_TILE_TOKENS", 7)
    monkeypatch.setattr(head, "_TILE_VOCABULARY", 50)
    monkeypatch.setattr(head, "ChunkedLogProbFunction", None)
    lm = tiny_model()
    hidden = (20 * torch.randn(30, 32)).requires_grad_(body_is_trained)
    targets, upstream = torch.randint(10, (30,)) * 30, torch.randn(30)
    inputs = [lm.lm_head.weight, hidden][: 1 + body_is_trained]
    ours = head.Head(temperature=0.7).score(lm, hidden, targets)["log_probs"]
    plain = (lm.lm_head(hidden) / 0.7).log_softmax(1)[range(30), targets]
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(scores, inputs, upstream) for scores in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_trained_head_in_bf16_is_within_rounding_of_fp32(monkeypatch):
    monkeypatch.setattr(head, "ChunkedLogProbFunction", None)
    lm, hidden, targets = tiny_model().cpu(), torch.randn(70, 32), torch.randint(200, (70,))
    with torch.autocast("cpu"):
        rounded = head.Head().score(lm, hidden, targets)["log_probs"]
    exact = lm.lm_head(hidden).log_softmax(1)[range(70), targets]
    ours, plain = (torch.autograd.grad(scores.sum(), lm.lm_head.weight)[0] for scores in (rounded, exact))
    assert 0 < (ours - plain).norm() < 0.01 * plain.norm()


def test_a_certain_token_gives_a_trained_head_no_gradient_in_bf16():
    lm, targets = tiny_model().cpu(), torch.arange(10, 40)
    hidden = 1e4 * lm.lm_head.weight.detach()[targets]
    with torch.autocast("cpu"):
        log_probs = head.Head().score(lm, hidden, targets)["log_probs"]
    (gradient,) = torch.autograd.grad(log_probs.sum(), lm.lm_head.weight)
    assert log_probs.min() > -1e-4 and gradient.norm() < 0.004 * hidden.norm()  # the rounding of `hidden` alone


def test_trls_head_gets_contiguous_targets(monkeypatch):
    """On a GPU it reads them through a pointer."""
    given, apply = [], head.ChunkedLogProbFunction.apply
    monkeypatch.setattr(head.ChunkedLogProbFunction, "apply", lambda *args: given.append(args[3]) or apply(*args))
    targets = torch.arange(12)[::2]
    head.Head(entropy_needs_grad=True).score(tiny_model(), torch.randn(6, 32), targets)
    assert given[0].is_contiguous() and torch.equal(given[0], targets)
