"""A loss on each step, after SIM-CoT (Wei et al. 2025): a decoder must recover step k of the solution from latent k.

The paper's decoder is a copy of the model. Ours is one GRU layer between the model's own embeddings and head, which
costs a fraction of that. It takes no part in answering, and is saved only to show the latents as text.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.models.common import head_logits

MAX_STEP_TOKENS = 64
_MAX_WIDTH = 512


class StepDecoder(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        width = min(hidden, _MAX_WIDTH)
        self.start = nn.Linear(hidden, width)
        self.gru = nn.GRU(2 * hidden, width, batch_first=True)
        self.out = nn.Linear(width, hidden)

    def forward(self, latents: Tensor, previous: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From `latents` [steps, hidden] and the `previous` tokens' embeddings [steps, tokens, hidden]: the head's
        inputs [steps, tokens, hidden], and the state to go on from.
        """
        with torch.autocast(latents.device.type, enabled=False):
            latents, previous = (layer_norm(x.to(self.out.weight.dtype), x.shape[-1:]) for x in (latents, previous))
            state = self.start(latents).tanh()[None] if state is None else state
            states, state = self.gru(torch.cat([previous, latents[:, None].expand_as(previous)], 2), state)
            return self.out(states), state

    def loss(self, lm: PreTrainedModel, latents: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's mean loss over its tokens, and whether all of them are the likeliest. Both are [rows, latents].

        `latents` is [rows, latents, hidden]. `labels` [rows, latents, tokens] ends each step with EOS, then IGNORE.
        """
        flat = labels.flatten(0, 1)
        scored, embeddings = flat != IGNORE, lm.get_input_embeddings()(flat[:, :-1].clamp(min=0))
        states, _ = self(latents.flatten(0, 1), pad(embeddings, (0, 0, 1, 0)))
        scores = Head(("log_probs", "is_top1")).score(lm, states[scored].to(lm.dtype), flat[scored])
        log_probs = scores["log_probs"].new_zeros(flat.shape).masked_scatter(scored, scores["log_probs"])
        right = torch.ones_like(scored).masked_scatter(scored, scores["is_top1"].bool()).all(1)
        return (-log_probs.sum(1) / scored.sum(1)).view(labels.shape[:2]), right.view(labels.shape[:2])

    def decode(self, lm: PreTrainedModel, latents: Tensor, eos: int) -> list[list[int]]:
        """The likeliest tokens of each of `latents` [steps, hidden], without EOS."""
        previous, state, tokens = torch.zeros_like(latents)[:, None], None, latents.new_zeros(len(latents), 0).long()
        while tokens.shape[1] < MAX_STEP_TOKENS and not (tokens == eos).any(1).all():
            states, state = self(latents, previous, state)
            tokens = torch.cat([tokens, head_logits(lm, states.to(lm.dtype)).argmax(2)], 1)
            previous = lm.get_input_embeddings()(tokens[:, -1:])
        return [ids[: ids.index(eos)] if eos in ids else ids for ids in tokens.tolist()]
