"""Per-token scores of a padded or packed batch, computed from row plans. They equal those of TRL's fused forward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.allocator import fits_the_heap, keep_freed_memory
from morph_trl.fastpath.attention import TreeLayout
from morph_trl.fastpath.backbone import unsupported_scoring_reason
from morph_trl.fastpath.gpu_layers import gpu_backbone
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.matmul import compute_dtype, padding
from morph_trl.fastpath.mixers import mixer_kwargs
from morph_trl.fastpath.plan import Plan, TokenRow, plan_passes
from morph_trl.fastpath.projection import trainable_backbone
from morph_trl.models.architectures import architecture, is_recurrent, towers
from morph_trl.models.common import AutogradContext, causal_lm, inference
from morph_trl.models.hooks import ForwardHooks, LabelledRows, forward_hooks
from morph_trl.models.layouts import accept_layouts, run_backbone
from morph_trl.utils.types import Kwargs, Model

# Without gradients a pass holds one layer's activations at a time, so this affects speed and hardly memory.
INFERENCE_BUDGET = 2048


class Irregular(Exception):
    """A batch that no plan reproduces. It takes the plain path."""


@dataclass(frozen=True)
class Span:
    """One example of a batch. A packed row holds several."""

    row: TokenRow
    batch_row: int
    column: int  # of its first token
    scored: np.ndarray  # the offsets of the tokens whose next-token prediction is scored
    token_offsets: np.ndarray | None = None  # each token's offset in `row`, if a feature has inserted positions

    def token_path(self, path: np.ndarray) -> np.ndarray:
        """The entries of the row's `path` that belong to the example's own tokens."""
        return path if self.token_offsets is None else path[self.token_offsets]

    def expanded(self, hooks: ForwardHooks) -> "Span":
        inputs, offsets = hooks.expand(self.row.tokens)
        return (
            self
            if inputs is self.row.tokens
            else replace(self, row=replace(self.row, tokens=inputs), token_offsets=offsets)
        )

    def has_loss(self, hooks: ForwardHooks) -> bool:
        return len(self.scored) > 0 or hooks.has_loss(self.row.tokens)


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
        scored = np.flatnonzero(labels[index, 1:] != IGNORE)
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
                spans.append(Span(TokenRow(row, first), index, int(start), offsets))
    return spans


def score_batch(
    lm: PreTrainedModel,
    head: Head,
    budget: int,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    balance_loss: bool = False,
    idle_rows: frozenset[int] = frozenset(),
    whole_rows: bool = False,
) -> dict[str, Tensor]:
    """Each of the head's outputs [rows, columns - 1], zero where nothing is scored.

    Args:
        budget: The most tokens in one pass. Only one pass keeps its activations. The others are recomputed in the
            backward pass or, if the head is `summed`, run their backward pass at once.
        balance_loss: Also return the experts' load-balancing loss, as `aux_loss`.
        idle_rows: Rows to score without gradients.
        whole_rows: Also run the tokens that no score depends on.
    """
    hooks, config = forward_hooks(lm), lm.config.get_text_config()
    tokens, targets = input_ids.cpu().numpy(), labels.cpu().numpy()
    mask, positions = (None if x is None else x.cpu().numpy() for x in (attention_mask, position_ids))
    absolute, whole_rows = architecture(lm.config).absolute_positions, whole_rows or balance_loss or hooks.collects_loss
    spans = find_spans(tokens, targets, mask, positions, keep_positions=absolute, keep_unscored=whole_rows)
    spans = [span.expanded(hooks) for span in spans]
    if not (with_loss := [span for span in spans if span.has_loss(hooks)]):
        raise Irregular("a batch has no token to score")
    if hooks.collects_loss:
        hooks.begin_loss(len(with_loss))
        spans, idle_rows = spans if balance_loss else with_loss, frozenset()
    width, device = tokens.shape[1] - 1, input_ids.device
    places, scores, router_logits = [], [], []
    for idle in (True, False):
        training = torch.is_grad_enabled() and not idle
        part = [span for span in spans if (span.batch_row in idle_rows) == idle]
        limit = budget if training else max(budget, INFERENCE_BUDGET) if device.type == "cuda" else INFERENCE_BUDGET
        plans = plan_passes([span.row for span in part], limit, is_recurrent(lm))
        # Only the largest pass keeps its activations. It runs last, so that the backward pass frees them first.
        plans.sort(key=lambda plan: len(plan.tokens))
        if plans and device.type == "cpu":
            hidden_bytes = len(plans[-1].tokens) * config.hidden_size * 4
            keep_freed_memory(fits_the_heap(hidden_bytes, training and lm.is_activation_checkpointing))
        for plan in plans:
            members = [part[member] for member in plan.members]
            place = np.concatenate([span.batch_row * width + span.column + span.scored for span in members])
            places.append(torch.from_numpy(place).to(device))
            pass_targets, must_free = targets[:, 1:].ravel()[place], training and plan is not plans[-1]
            with torch.set_grad_enabled(training):
                score, logits = _score_pass(
                    lm, hooks, head, plan, members, pass_targets, balance_loss, must_free, device
                )
            scores.append(score)
            router_logits.append(logits)
    result = {}
    for name in head.outputs:
        values = torch.cat([score[name] for score in scores])
        flat = values.new_zeros(len(tokens) * width, *values.shape[1:])
        result[name] = flat.index_put((torch.cat(places),), values).unflatten(0, (-1, width))
    if balance_loss:
        routed = bool(router_logits[0])  # a dense Granite 4 has the config of a mixture of experts, and no router
        result["aux_loss"] = load_balancing_loss(lm, router_logits) if routed else torch.zeros((), device=device)
    if idle_rows and torch.is_grad_enabled() and not result["log_probs"].requires_grad:
        # The optimizer's moments decay on a zero gradient but not on a missing one, and DDP waits for every gradient.
        unused = {p for name in towers(lm) for p in lm.base_model.get_submodule(name).parameters()}
        zero = sum(p.flatten()[:0].sum() for p in lm.parameters() if p not in unused)
        result["log_probs"] = result["log_probs"] + zero
    return result


def load_balancing_loss(lm: PreTrainedModel, router_logits: Sequence[Sequence[Tensor]]) -> Tensor:
    """The experts' auxiliary loss over several passes, from each pass's logits [tokens, experts] of each layer.

    Transformers pools the layers, so one layer's favourite expert is offset by another's. `lm.balances_each_layer`
    takes the mean of the layers' own losses.
    """
    layers = tuple(torch.cat(layer) for layer in zip(*router_logits, strict=True))
    pools = [(layer,) for layer in layers] if getattr(lm, "balances_each_layer", False) else [layers]
    count, top_k = layers[0].shape[-1], lm.config.get_text_config().num_experts_per_tok
    return torch.stack([load_balancing_loss_func(pool, count, top_k) for pool in pools]).mean()


def _score_pass(
    lm: PreTrainedModel,
    hooks: ForwardHooks,
    head: Head,
    plan: Plan,
    members: list[Span],
    labels: np.ndarray,
    balance_loss: bool,
    must_free: bool,
    device: torch.device,
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The scores and router logits of one pass. With `must_free`, it keeps no activations."""
    paths = list(zip(members, plan.paths, strict=True))
    scored = np.concatenate([span.token_path(path)[span.scored] for span, path in paths])
    routed = np.concatenate([span.token_path(path) for span, path in paths]) if balance_loss else None
    # Rows that begin alike predict the same token from the same state, which the head scores once.
    distinct = np.unique(np.stack([scored, labels]), axis=1, return_inverse=True)
    (wanted, targets), inverse = (torch.from_numpy(x).to(device) for x in distinct)
    run = partial(_forward, lm, hooks, plan, wanted, routed)
    # `checkpoint` restores the random state of the devices on which it finds a tensor argument.
    inputs = torch.from_numpy(plan.tokens).to(device)
    early = must_free and head.summed and not balance_loss and len(scored) > 0
    states, router_logits, kwargs = (
        checkpoint(run, inputs, use_reentrant=False) if must_free and not early else run(inputs)
    )
    if len(targets):
        scores = {name: values[inverse] for name, values in head.score(lm, states, targets).items()}
    else:  # empty, but part of the graph
        scores = {name: targets.bool() if name == "is_top1" else states.float().sum(1) for name in head.outputs}
    with_loss = [path for span, path in paths if hooks.collects_loss and span.has_loss(hooks)]
    auxiliary = hooks.pass_loss(kwargs, with_loss, inputs, detach=early) if with_loss else 0.0
    return _backward_early(lm, scores, auxiliary) if early else scores, router_logits


def _forward(
    lm: PreTrainedModel, hooks: ForwardHooks, plan: Plan, scored: Tensor, routed: np.ndarray | None, inputs: Tensor
) -> tuple[Tensor, list[Tensor], Kwargs]:
    """The hidden states at `scored`, each layer's router logits at `routed`, and the hooks' arguments to this call."""
    device = inputs.device
    kwargs = hooks.pass_kwargs() | ({} if routed is None else {"output_router_logits": True})
    direct = hooks.runs_directly and routed is None
    if direct and (on_gpu := gpu_backbone(lm)):
        positions = torch.from_numpy(plan.positions).to(device)
        return on_gpu(inputs[None], positions[None], TreeLayout(plan, device), scored, kwargs), [], kwargs
    backbone, dtype = trainable_backbone(lm) if direct else None, compute_dtype(next(lm.parameters()))
    if (backbone or hooks.is_plain) and device.type == "cpu":
        plan = plan.padded(padding(len(plan.tokens), dtype))
        inputs = torch.from_numpy(plan.tokens)
    positions, layout = torch.from_numpy(plan.positions).to(device), TreeLayout(plan, device)
    if backbone:
        wanted = pad(scored, (0, padding(len(scored), dtype)))
        return backbone(inputs[None], positions[None], layout, wanted, kwargs)[: len(scored)].to(lm.dtype), [], kwargs
    for_mixers = mixer_kwargs(lm, plan, device)
    output = run_backbone(lm, positions[None], layout, input_ids=inputs[None], **for_mixers, **kwargs)
    states = output.last_hidden_state.squeeze(0).index_select(0, scored)  # [scored, hidden]
    if routed is None:
        return states, [], kwargs
    # The balance loss counts a shared token once for each row that has it.
    index = torch.from_numpy(routed).to(device)
    return states, [logits.flatten(0, -2).index_select(0, index) for logits in output.router_logits or ()], kwargs


def _backward_early(lm: PreTrainedModel, scores: dict[str, Tensor], auxiliary: Tensor | float) -> dict[str, Tensor]:
    """Run a pass's backward now, which frees its activations without recomputing them later."""
    parameters = [parameter for parameter in lm.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(scores["log_probs"].sum() + auxiliary, parameters, allow_unused=True)
    scores = {name: values.detach() for name, values in scores.items()}
    return scores | {"log_probs": _PrecomputedGradients.apply(scores["log_probs"], gradients, *parameters)}


class _PrecomputedGradients(torch.autograd.Function):
    """Log-probabilities whose sum's gradient is already known. The loss may only scale them, all by one factor."""

    @staticmethod
    def forward(ctx: AutogradContext, log_probs: Tensor, gradients: tuple[Tensor | None, ...], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return log_probs.clone()

    @staticmethod
    def backward(ctx: AutogradContext, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if upstream.min() < upstream.max():
            raise RuntimeError("The loss weights its tokens unequally, which `Head.summed` rules out.")
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(None if gradient is None else gradient * upstream[0] for gradient in gradients)


def sequence_log_probs(model: Model, rows: LabelledRows, batch_size: int = 16) -> list[float]:
    """For each row of `input_ids` and `labels`, the summed log-probability of its labelled tokens."""
    lm = causal_lm(model)
    hooks = forward_hooks(lm)
    if (sums := hooks.sequence_log_probs(rows, batch_size)) is not None:
        return sums
    if fast := unsupported_scoring_reason(model) is None:
        accept_layouts(lm)
    pairs, sums = [(hooks.mark_row(row["input_ids"], row["labels"]), row["labels"]) for row in rows], []
    size = batch_size if fast else 1  # the plain path holds a row's full logits
    with inference(model):
        for start in range(0, len(pairs), size):
            input_ids, labels = (
                pad_sequence([torch.tensor(row, device=lm.device) for row in column], True, filler)
                for column, filler in zip(zip(*pairs[start : start + size], strict=True), (0, IGNORE), strict=True)
            )
            if fast and (labels[:, 1:] != IGNORE).any():
                log_probs = score_batch(lm, Head(), INFERENCE_BUDGET, input_ids, labels)["log_probs"]
            else:
                logits = model(input_ids=input_ids).logits[:, -input_ids.shape[1] : -1].float()
                log_probs = -cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
            sums += log_probs.sum(1).tolist()
    return sums
