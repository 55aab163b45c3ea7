"""Per-token scores of a padded or packed batch, computed from a plan: what TRL's fused forward returns, for less."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from morph_trl.compute.attention import TreeLayout
from morph_trl.compute.backbone import accept_layouts, causal_lm, has_absolute_positions, obstacle, run_backbone
from morph_trl.compute.head import Head
from morph_trl.compute.plan import Plan, Row, plan_passes
from morph_trl.modeling.loading import inference

IGNORED = -100
# Without a gradient a pass holds one layer at a time, so its size is a matter of speed and hardly of memory.
INFERENCE_BUDGET = 2048


class Irregular(Exception):
    """A batch that no plan reproduces."""


@dataclass(frozen=True)
class Span:
    """One example of a batch."""

    row: Row
    batch_row: int
    column: int  # of its first token
    scored: np.ndarray  # the offsets of the tokens whose prediction of the next one is scored


def find_spans(
    tokens: np.ndarray,
    labels: np.ndarray,
    mask: np.ndarray | None,
    positions: np.ndarray | None,
    *,
    keep_positions: bool,
    keep_unscored: bool,
) -> list[Span]:
    """The examples in a batch of [rows, columns] arrays, read as Transformers reads them.

    Tokens after an example's last scored one affect no score, and are left out unless `keep_unscored`.
    """
    positions = np.broadcast_to(np.arange(tokens.shape[1]) if positions is None else positions, tokens.shape)
    spans = []
    for index in range(len(tokens)):
        real = np.arange(tokens.shape[1]) if mask is None else np.flatnonzero(mask[index])
        scored = np.flatnonzero(labels[index, 1:] != IGNORED)
        if not np.isin(scored, real).all():
            raise Irregular("a label is predicted from a padding position")
        if not len(real):
            continue
        restarts = real[1:][np.diff(positions[index, real]) != 1]
        if mask is not None and (len(restarts) or real[-1] - real[0] >= len(real)):
            raise Irregular("the attention mask has a gap, or the positions under it are not consecutive")
        for start, end in pairwise([real[0], *restarts, real[-1] + 1]):
            offsets = scored[np.searchsorted(scored, start) : np.searchsorted(scored, end)] - start
            if keep_unscored or len(offsets):
                row = tokens[index, start : end if keep_unscored else start + offsets[-1] + 1]
                first = int(positions[index, start]) if keep_positions else 0
                spans.append(Span(Row(row, first), index, int(start), offsets))
    return spans


def score_batch(
    lm: Any,
    head: Head,
    budget: int,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    balance_loss: bool = False,
    idle_rows: frozenset[int] = frozenset(),
) -> dict[str, Tensor]:
    """The head's outputs [rows, columns - 1], zero where nothing is scored, and `aux_loss` if `balance_loss`.

    `idle_rows` are scored without a gradient.
    """
    tokens, targets = input_ids.cpu().numpy(), labels.cpu().numpy()
    mask, positions = (None if x is None else x.cpu().numpy() for x in (attention_mask, position_ids))
    spans = find_spans(
        tokens, targets, mask, positions, keep_positions=has_absolute_positions(lm), keep_unscored=balance_loss
    )
    if not any(len(span.scored) for span in spans):
        raise Irregular("a batch has no token to score")
    width, device = tokens.shape[1] - 1, input_ids.device
    places, scores, routed = [], [], []
    for idle in (True, False):
        part = [span for span in spans if (span.batch_row in idle_rows) == idle]
        if not part:
            continue
        with torch.set_grad_enabled(torch.is_grad_enabled() and not idle):
            hidden, place = [], []
            for members, states, router_logits in _passes(lm, part, budget, device, balance_loss):
                hidden.append(states)
                routed.append(router_logits)
                place += [span.batch_row * width + span.column + span.scored for span in members]
            places.append(torch.from_numpy(np.concatenate(place)).to(device))
            scores.append(head.score(lm, torch.cat(hidden), labels[:, 1:].flatten()[places[-1]]))
    result = {}
    for name in head.outputs:
        values = torch.cat([score[name] for score in scores])
        result[name] = values.new_zeros(len(tokens) * width).index_put((torch.cat(places),), values).view(-1, width)
    if balance_loss:
        layers = tuple(torch.cat(layer) for layer in zip(*routed, strict=True))
        result["aux_loss"] = load_balancing_loss_func(layers, layers[0].shape[-1], lm.config.num_experts_per_tok)
    if torch.is_grad_enabled() and not result["log_probs"].requires_grad and idle_rows:
        # The optimizer's moments decay on a gradient of zero and not on a missing one, and DDP waits for each.
        result["log_probs"] = result["log_probs"] + sum(p.flatten()[:0].sum() for p in lm.parameters())
    return result


def _passes(
    lm: Any, spans: list[Span], budget: int, device: torch.device, routing: bool
) -> Iterator[tuple[list[Span], Tensor, list[Tensor]]]:
    """For each pass: its spans, their scored hidden states, and each layer's router logits for all their tokens.

    Only the largest pass keeps its activations. It runs last, so the backward pass frees them first, and then
    recomputes the other passes one at a time: memory follows the budget, whatever the loss does with the scores.
    """
    training = torch.is_grad_enabled()
    plans = plan_passes([span.row for span in spans], budget if training else min(budget, INFERENCE_BUDGET))
    plans.sort(key=lambda plan: len(plan.tokens))
    for plan in plans:
        members = [spans[member] for member in plan.members]
        scored = np.concatenate([path[span.scored] for path, span in zip(plan.paths, members, strict=True)])
        run = partial(_run, lm, plan, torch.from_numpy(scored).to(device), routing)
        # `checkpoint` restores the random state of the devices on which it finds a tensor argument.
        tokens = torch.from_numpy(plan.tokens).to(device)
        recomputed = training and plan is not plans[-1]
        states, *router_logits = checkpoint(run, tokens, use_reentrant=False) if recomputed else run(tokens)
        yield members, states, router_logits


def _run(lm: Any, plan: Plan, scored: Tensor, routing: bool, tokens: Tensor) -> tuple[Tensor, ...]:
    device = tokens.device
    positions = torch.from_numpy(plan.positions).to(device)
    options = {"output_router_logits": True} if routing else {}
    output = run_backbone(lm, tokens[None], positions[None], TreeLayout(plan, device), **options)
    states = output.last_hidden_state.squeeze(0).index_select(0, scored)  # [scored, hidden]
    if not routing:
        return (states,)
    # The balance loss counts a shared token once for each row that has it.
    every = torch.from_numpy(np.concatenate(plan.paths)).to(device)
    return states, *(logits.flatten(0, -2).index_select(0, every) for logits in output.router_logits)


def sequence_log_probs(model: Any, rows: Sequence[dict[str, Any]], batch_size: int = 16) -> list[float]:
    """For each row of `input_ids` and `labels`, the summed log-probability of its labelled tokens."""
    lm, fast = causal_lm(model), obstacle(model) is None
    if fast:
        accept_layouts(lm)
    rows, sums = list(rows), []
    size = batch_size if fast else 1  # the plain path holds a row's full logits
    with inference(model):
        for start in range(0, len(rows), size):
            input_ids, labels = (
                torch.nn.utils.rnn.pad_sequence(
                    [torch.tensor(row[key], device=lm.device) for row in rows[start : start + size]], True, padding
                )
                for key, padding in (("input_ids", 0), ("labels", IGNORED))
            )
            if fast and (labels[:, 1:] != IGNORED).any():
                log_probs = score_batch(lm, Head(), INFERENCE_BUDGET, input_ids, labels)["log_probs"]
            else:
                logits = model(input_ids=input_ids).logits[:, -input_ids.shape[1] : -1].float()
                log_probs = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
            sums += log_probs.sum(1).tolist()
    return sums
