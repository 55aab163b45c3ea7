"""A loss on each step's result: the model's own head must read it from the latent, and from the state behind it.

A pretrained head already knows the numbers, so this term has nothing of its own to learn first, as the step decoder
has. One state stands for all the tokens of a result, in no order, so n different tokens cost at least ln n.

The state's loss teaches the model to compute the result. Alone, it leaves the latents nearly constant, and later steps
get the result by attention. The latent's loss trains only the projector, to pass the result on. With tied embeddings,
a latent then resembles its result's tokens.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.features.latent.loop import LatentLoop
from morph_trl.rewards.numerals import NUMBER


def result_of(step: str) -> str:
    """The last number of a step, or "" if it has none."""
    return "".join([match[0] for match in NUMBER.finditer(step)][-1:])


def result_loss(lm: PreTrainedModel, loop: LatentLoop, states: Tensor, labels: Tensor) -> Tensor:
    """Each row's loss [rows]: the sum of the two, each a mean over the latents that have a result.

    `states` is [rows, latents, hidden], and `labels` [rows, latents, tokens] is padded with IGNORE.
    """
    return _read(lm, states, labels) + _read(lm, loop(states.detach()) / loop.scale, labels)


def _read(lm: PreTrainedModel, states: Tensor, labels: Tensor) -> Tensor:
    scored = labels != IGNORE
    if not scored.any():
        return states.new_zeros(len(states), dtype=torch.float32)
    hidden = states[:, :, None].expand(*labels.shape, -1)[scored]
    log_probs = Head().score(lm, hidden.to(lm.dtype), labels[scored])["log_probs"]
    by_latent = log_probs.new_zeros(labels.shape).masked_scatter(scored, log_probs).sum(2) / scored.sum(2).clamp(min=1)
    return -by_latent.sum(1) / scored.any(2).sum(1).clamp(min=1)
