"""A loss on each step's result: the model's own head must read it from the hidden state that becomes the latent.

A pretrained head already knows the numbers, so this term has nothing of its own to learn first, as the step decoder
has. One state stands for all the tokens of a result, in no order, so n different tokens cost at least ln n.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.rewards.numerals import NUMBER


def result_of(step: str) -> str:
    """The last number of a step, or "" if it has none."""
    return "".join([match[0] for match in NUMBER.finditer(step)][-1:])


def result_loss(lm: PreTrainedModel, states: Tensor, labels: Tensor) -> Tensor:
    """Each row's mean loss [rows] over the latents that have a result.

    `states` is [rows, latents, hidden], and `labels` [rows, latents, tokens] is padded with IGNORE.
    """
    scored = labels != IGNORE
    if not scored.any():
        return states.new_zeros(len(states), dtype=torch.float32)
    hidden = states[:, :, None].expand(*labels.shape, -1)[scored]
    log_probs = Head().score(lm, hidden.to(lm.dtype), labels[scored])["log_probs"]
    by_latent = log_probs.new_zeros(labels.shape).masked_scatter(scored, log_probs).sum(2) / scored.sum(2).clamp(min=1)
    return -by_latent.sum(1) / scored.any(2).sum(1).clamp(min=1)
