"""TRL's generalized JSD: over the vocabulary, or over the teacher's top tokens and one outcome for all the others.

With that outcome, the student learns how much probability lies outside the top tokens, which is not none.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import log, log1p
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.matmul import compute_dtype, padding
from morph_trl.fastpath.states import hidden_states
from morph_trl.models.common import head_logits
from morph_trl.utils.types import Model

CHUNK = 256  # the tokens whose full logits are held at once
_IMPOSSIBLE = -1e4  # a finite log-probability, so that 0 times it is 0
Logits: TypeAlias = Callable[[], Tensor]  # of one chunk, computed when they are needed
Target: TypeAlias = Logits | tuple[Tensor, Tensor]  # the teacher's logits, or its top ids and their `with_rest`


def scored_logits(
    model: Model, fast_path: FastPath | None, input_ids: Tensor, labels: Tensor, attention_mask: Tensor
) -> Iterator[Logits]:
    """For each `CHUNK` of the labelled tokens, in row order, a function that gives their fp32 logits."""
    scored = labels[:, 1:] != IGNORE
    if fast_path and (states := hidden_states(fast_path, input_ids, labels, attention_mask)) is not None:
        return (partial(_project, fast_path.lm, part) for part in states[scored].split(CHUNK))
    logits = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits
    return (partial(Tensor.float, part) for part in logits[:, :-1][scored].split(CHUNK))


def _project(lm: PreTrainedModel, states: Tensor) -> Tensor:
    extra = padding(len(states), compute_dtype(lm.get_output_embeddings().weight))
    return head_logits(lm, pad(states, (0, 0, 0, extra)))[: len(states)]


def summed_divergence(
    student: Iterable[Logits], teacher: Iterable[Target], beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """The divergence and the student's entropy, over all chunks. The backward pass recomputes all but the last."""

    def of_chunk(logits: Logits, target: Target) -> Tensor:
        log_probs = tempered_log_probs(logits(), temperature)
        entropy = -log_probs.detach().exp().mul_(log_probs.detach()).sum()
        if isinstance(target, tuple):
            return torch.stack([divergence(with_rest(log_probs, target[0]), target[1], beta), entropy])
        with torch.no_grad():
            theirs = tempered_log_probs(target(), temperature)
        return torch.stack([divergence(log_probs, theirs, beta), entropy])

    *earlier, last = zip(student, teacher, strict=True)
    sums = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in earlier]
    loss, entropy = torch.stack([*sums, of_chunk(*last)]).sum(0)
    return loss, entropy.detach()


def tempered_log_probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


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
