"""Latents that stand for the steps' results: a loss by the model's own head, and teacher forcing.

The head must read step k's result from the hidden state that becomes latent k. A pretrained head already knows the
numbers, so this has nothing of its own to learn first, as the step decoder has. One state stands for all the tokens of
a result, in no order, so n different tokens cost at least ln n.

Teacher forcing follows CoLaR (Tan et al. 2025), with a result in place of a run of tokens: latent k is at first the
result's own embedding, which the projector learns to predict. So all steps are learned at once, from right inputs.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.features.latent.loop import LatentLoop
from morph_trl.rewards.numerals import NUMBER


def result_of(step: str) -> str:
    """The last number of a step, or "" if it has none."""
    return "".join([match[0] for match in NUMBER.finditer(step)][-1:])


class Results:
    """A forward hook on the loop, for one batch.

    Args:
        labels: Each result's tokens [rows, latents, tokens], padded with IGNORE.
        forced: The share of a latent that is its result's embedding. None without teacher forcing.
    """

    def __init__(self, lm: PreTrainedModel, labels: Tensor, forced: float | None) -> None:
        self.lm, self.labels, self.forced, self.scored = lm, labels, forced, labels != IGNORE
        self.embeddings = None if forced is None else self._embed()
        self.states: list[Tensor] = []
        self.errors: list[Tensor] = []

    @torch.no_grad()
    def _embed(self) -> Tensor:
        """[rows, latents, hidden], of root mean square 1. A token is rolled by its place, so 12 is not 21."""
        tokens = self.lm.get_input_embeddings()(self.labels.clamp(min=0)).float() * self.scored[..., None]
        places, width = self.scored.sum(2, keepdim=True) - self.scored.cumsum(2), tokens.shape[3]
        columns = (torch.arange(width, device=tokens.device) - places[..., None]) % width
        return rms_norm(tokens.gather(3, columns).sum(2), [width], eps=1e-12)

    def __call__(self, loop: LatentLoop, args: tuple[Tensor], latent: Tensor) -> Tensor:
        step = len(self.states)
        self.states.append(args[0])
        if self.embeddings is None:
            return latent
        target, has_result = self.embeddings[:, step, None], self.scored[:, step, None].any(2, keepdim=True)
        self.errors.append((latent / loop.scale - target).square().mean(2))
        return latent + self.forced * has_result * (target * loop.scale - latent)

    def loss(self) -> Tensor:
        """Each row's mean [rows] over the latents that have a result. Teacher forcing adds the projector's error."""
        scored, losses = self.scored, self.labels.new_zeros(self.labels.shape, dtype=torch.float32)
        if scored.any():
            hidden = torch.cat(self.states, 1)[:, :, None].expand(*scored.shape, -1)[scored].to(self.lm.dtype)
            losses = losses.masked_scatter(scored, -Head().score(self.lm, hidden, self.labels[scored])["log_probs"])
        by_latent = losses.sum(2) / scored.sum(2).clamp(min=1)
        if self.errors:
            by_latent = by_latent + torch.cat(self.errors, 1) * scored.any(2)
        return by_latent.sum(1) / scored.any(2).sum(1).clamp(min=1)
