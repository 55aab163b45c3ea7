"""Choosing experts greedily, by the error that their removal leaves in the layer's output.

Unlike a score for each expert, this sees that one expert can stand in for another. The inner products between all
experts' outputs are computed once for each token, and give the error of any choice without running an expert again.
"""

import torch
from torch import Tensor

from morph_trl.features.pruning.mixture import Mixture
from morph_trl.features.pruning.stream import Block, Stream

MAX_TOKENS = 16384  # each goes through every expert
_CHUNK = 512


def choose_greedily(mixture: Mixture, block: Block, stream: Stream, count: int, seed: int) -> list[int]:
    """The `count` experts that are left of `mixture`. `stream` has passed this layer's attention."""
    tokens, counts = _sample(stream.counts, seed)
    hidden = stream.hidden[tokens]
    x = block.mlp_norm(hidden).float()
    logits = x @ mixture.router.T  # [tokens, experts]
    original = _gates(mixture, logits, [])
    chunks = zip(x.split(_CHUNK), hidden.split(_CHUNK), original.split(_CHUNK), strict=True)
    products = torch.cat([_products(mixture, block, *chunk) for chunk in chunks]).mul_(counts[:, None, None])

    def errors(gates: Tensor, rows: Tensor | slice) -> Tensor:
        change = gates - original[rows]
        return ((products[rows] @ change[..., None])[..., 0] * change).sum(1)

    kept = list(range(len(mixture)))
    removed: list[int] = []
    while len(kept) > count:
        gates = _gates(mixture, logits, removed)
        before, growth = errors(gates, slice(None)), {}
        for expert in reversed(kept):  # of equals, the lower index stays
            rows = gates[:, expert].nonzero()[:, 0]  # the other tokens keep their experts
            after = errors(_gates(mixture, logits[rows], [*removed, expert]), rows) if len(rows) else before[rows]
            growth[expert] = float((after - before[rows]).sum())
        removed.append(min(growth, key=growth.__getitem__))
        kept.remove(removed[-1])
    return kept


def error_scale(before: Tensor, after: Tensor) -> Tensor:
    """What a token's error is multiplied by [tokens, 1], from its states on both sides of the experts.

    Every later layer normalizes the state, so an error matters in proportion to it. Otherwise the few tokens whose
    states are thousands of times larger, the attention sinks, would be all that counts.
    """
    norms = (torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32) for x in (before, after))
    return torch.maximum(*norms).clamp(min=1e-12).reciprocal()


def _sample(counts: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Indices of tokens, and how often each counts."""
    if len(counts) > MAX_TOKENS:
        drawn = torch.multinomial(counts.cpu(), MAX_TOKENS, True, generator=torch.Generator().manual_seed(seed))
        counts = drawn.bincount().to(counts)
    return counts.nonzero()[:, 0], counts[counts > 0]


def _gates(mixture: Mixture, logits: Tensor, removed: list[int]) -> Tensor:
    """Every expert's gate weight [tokens, experts], once the router no longer has `removed`."""
    kept = torch.tensor([expert for expert in range(len(mixture)) if expert not in removed], device=logits.device)
    gates, experts = mixture.route(logits, torch.eye(len(mixture), device=logits.device)[kept])
    return torch.zeros_like(logits).scatter_(1, kept[experts], gates)


def _products(mixture: Mixture, block: Block, x: Tensor, hidden: Tensor, gates: Tensor) -> Tensor:
    """[tokens, experts, experts]."""
    outputs = torch.stack([mixture.output(expert, x) for expert in range(len(mixture))], 1).mul_(block.multiplier)
    outputs *= error_scale(hidden, hidden + (gates[:, None] @ outputs)[:, 0])[..., None]
    return outputs @ outputs.mT
