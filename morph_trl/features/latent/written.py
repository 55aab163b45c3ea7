"""Self-distillation, after CODI (Shen et al. 2025): the same model also learns to write its steps, and teaches itself.

At the token before the final value, each layer's state after the latents is pulled towards the state after the written
steps. The written form lacks its last step, or it would only copy the value. The prompt is computed once for both.
The paper divides by the batch's standard deviation, and we by each state's own, so that batching changes nothing.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence

from morph_trl.fastpath.head import Head
from morph_trl.features.latent.context import Context


def read_written(prompt: Context, answers: list[list[int]], scores_first: bool) -> tuple[Context, Tensor]:
    """Read each row's written answer after its prompt. Returns the context, and each row's mean loss [rows].

    Without `scores_first`, the prompt's last state has another job, and does not learn the first token.
    """
    lm, device = prompt.lm, prompt.real.device
    ids = pad_sequence([torch.tensor(answer) for answer in answers], True, -1).to(device)
    real = ids >= 0
    context = replace(prompt, routing=None, trace=[]).read_tokens(ids.clamp(min=0), real)
    context.trace = None  # which would refer to it
    hidden = torch.cat([prompt.hidden[:, -1:], context.hidden[:, :-1]], 1)
    real = real & (scores_first | (real.cumsum(1) > 1))
    log_probs = Head().score(lm, hidden[real].to(lm.dtype), ids[real])["log_probs"]
    return context, -log_probs.new_zeros(real.shape).masked_scatter(real, log_probs).sum(1) / real.sum(1).clamp(min=1)


def states_before_value(before: Context, answer: Context, tails: Tensor) -> Tensor:
    """Each layer's state [rows, layers, hidden] at the token that precedes the last `tails` [rows] of `answer`."""
    places = (answer.real[:, before.real.shape[1] :].sum(1) - tails).clamp(min=0)
    rows = torch.arange(len(places), device=places.device)
    layers = zip(before.states, answer.states, strict=True)
    return torch.stack([torch.cat([first[:, -1:], rest], 1)[rows, places] for first, rest in layers], 1)


def distance(student: Tensor, teacher: Tensor) -> Tensor:
    """Each row's smooth L1 distance [rows], from [rows, layers, hidden]. No gradient reaches the teacher."""
    student, teacher = student.float(), teacher.detach().float()
    return (smooth_l1_loss(student, teacher, reduction="none").mean(2) / teacher.std(2)).mean(1)
