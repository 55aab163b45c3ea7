"""TRL's generalized JSD, over the teacher's top tokens and one more outcome that holds all the others.

With that outcome, the student learns how much probability lies outside the top tokens, which is not none.
"""

from collections.abc import Iterator
from functools import partial
from math import log, log1p

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.matmul import compute_dtype, padding
from morph_trl.fastpath.states import hidden_states
from morph_trl.models.common import head_logits
from morph_trl.utils.types import Model

CHUNK = 512  # the tokens whose full logits are held at once
_IMPOSSIBLE = -1e4  # a finite log-probability, so that 0 times it is 0


def scored_logits(
    model: Model, fast_path: FastPath | None, input_ids: Tensor, labels: Tensor, attention_mask: Tensor
) -> Iterator[partial[Tensor]]:
    """For each `CHUNK` of the labelled tokens, in row order, a function that gives their fp32 logits."""
    scored = labels[:, 1:] != IGNORE
    if fast_path and (states := hidden_states(fast_path, input_ids, labels, attention_mask)) is not None:
        return (partial(_project, fast_path.lm, part) for part in states[scored].split(CHUNK))
    logits = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
    return (partial(Tensor.float, part) for part in logits[:, :-1][scored].split(CHUNK))


def _project(lm: PreTrainedModel, states: Tensor) -> Tensor:
    extra = padding(len(states), compute_dtype(lm.get_output_embeddings().weight))
    return head_logits(lm, pad(states, (0, 0, 0, extra)))[: len(states)]


def with_rest(log_probs: Tensor, ids: Tensor) -> Tensor:
    """From [tokens, vocabulary], the log-probabilities of `ids` and of all other tokens together: [tokens, top + 1]."""
    rest = log_probs.scatter(1, ids, _IMPOSSIBLE).logsumexp(1, keepdim=True)
    return torch.cat([log_probs.gather(1, ids), rest], 1)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Summed over tokens, from log-probabilities. With p the teacher, q the student and m = beta p + (1 - beta) q:

    KL(p || q) at beta = 0, KL(q || p) at 1, and between them beta KL(p || m) + (1 - beta) KL(q || m).
    """
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + log(beta), student + log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum()
