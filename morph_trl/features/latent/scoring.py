"""Scoring and sampling with the latent loop between each prompt and its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput
from trl.trainer.utils import FusedCausalLMOutput

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.direct import DirectBackbone
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.fastpath.matmul import compute_dtype
from morph_trl.fastpath.projection import trainable_backbone
from morph_trl.fastpath.scoring import load_balancing_loss
from morph_trl.features.latent.context import Context
from morph_trl.features.latent.loop import LatentLoop, teacher_forced, think
from morph_trl.features.latent.wiring import check_positions, latent_loop
from morph_trl.models.architectures import position_limit
from morph_trl.models.common import causal_lm, head_logits, inference
from morph_trl.models.hardware import free_memory
from morph_trl.models.hooks import Decoder, ForwardHooks, LabelledRows
from morph_trl.models.layouts import accept_layouts
from morph_trl.utils.types import Model

SFT_HEAD = Head(("log_probs", "entropy", "is_top1"))


@dataclass
class LatentOutput(FusedCausalLMOutput):
    latents: Tensor | None = None  # [rows, latents, hidden]
    passes: list[Context] | None = None  # if traced: the prompt's first, and the last latent's and the answer's last


def score_answers(
    lm: PreTrainedModel,
    input_ids: Tensor,
    real: Tensor,
    labels: Tensor,
    head: Head = SFT_HEAD,
    fast: bool = True,
    balance_loss: bool = False,
    traced: bool = False,
) -> LatentOutput:
    """What TRL's fused head returns for a padded batch, and the latents."""
    loop, start = latent_loop(lm), Context.empty(lm, len(input_ids), [] if balance_loss else None, traced)
    if fast:
        use_lean_layers(lm)
    if fast and not balance_loss:  # which counts every token of every row
        start.direct, start.compacts = _direct_layers(lm, loop), True
    if loop and position_limit(lm.config):
        check_positions(lm.config, int(real.sum(1).max()) + loop.num_latents)
    hidden, places, latents = teacher_forced(start, loop, input_ids, real, labels)
    label_mask = labels[:, 1:] != IGNORE
    hidden = hidden[torch.nn.functional.pad(label_mask, (0, 1))[places]].to(lm.dtype)  # [scored tokens, hidden]
    targets = labels[:, 1:][label_mask]
    scores = head.score(lm, hidden, targets) if fast else _plain_scores(head, head_logits(lm, hidden), targets)
    scores = {name: x.new_zeros(label_mask.shape).masked_scatter(label_mask, x) for name, x in scores.items()}
    if loop is not None and (loop.decoder or not loop.num_latents):  # DDP must find every parameter from the outputs
        scores["log_probs"] = scores["log_probs"] + 0 * sum(weight.sum() for weight in loop.parameters())
    if start.routing is not None:  # the real positions of all passes count, latents included
        router_logits = [[layer[mask.flatten()] for layer in layers] for mask, layers in start.routing]
        scores["aux_loss"] = load_balancing_loss(lm, router_logits)
    loss = -scores["log_probs"].sum() / label_mask.sum().clamp(min=1)
    passes = list(start.trace or ())
    if start.trace:
        start.trace.clear()  # its contexts refer to it, and a cycle would keep their activations alive
    return LatentOutput(loss=loss, label_mask=label_mask, latents=latents, passes=passes, **scores)


def _direct_layers(lm: PreTrainedModel, loop: LatentLoop | None) -> DirectBackbone | None:
    """The loop's narrow passes gain from them only with a joined copy of the weights, so there must be room for one."""
    if not (loop and loop.num_latents):
        return trainable_backbone(lm)
    size = sum(weight.numel() * compute_dtype(weight).itemsize for weight in lm.base_model.parameters())
    return (
        trainable_backbone(lm, many_passes=True)
        if lm.device.type == "cpu" and size <= free_memory(lm.device) / 3
        else None
    )


def _plain_scores(head: Head, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    log_probs = logits.log_softmax(-1)
    found = {
        "log_probs": log_probs.gather(1, targets[:, None])[:, 0],
        "entropy": torch.special.entr(log_probs.detach().exp()).sum(-1),
        "is_top1": logits.argmax(-1) == targets,
        "mean_logits": logits.detach().mean(-1),
        "log_sum_sq_probs": (2 * log_probs.detach()).logsumexp(-1),
    }
    return {name: found[name] for name in head.outputs}


def answer_fused_calls(model: Model, head: Head, fast: bool, traced: bool = False) -> None:
    """Make a trainer's `model(..., fused_lm_head=True)` run the loop, and leave other calls alone."""
    lm = causal_lm(model)
    accept_layouts(lm)
    plain = lm.forward.__func__  # unbound, so that a copy of the model runs its own weights

    @wraps(type(lm).forward)
    def forward(this: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> ModelOutput:
        if not fused_lm_head:
            return plain(this, *args, **kwargs)
        batch = kwargs["input_ids"], kwargs["attention_mask"].bool(), kwargs["labels"]
        return score_answers(
            this, *batch, head, fast, bool(kwargs.get("output_router_logits")), traced and this.training
        )

    lm.forward = MethodType(forward, lm)


class LatentHooks(ForwardHooks):
    """Scoring and sampling outside training, with the loop before each answer."""

    decodes = True

    def __init__(self, lm: PreTrainedModel, loop: LatentLoop) -> None:
        self.lm, self.loop = lm, loop

    def sequence_log_probs(self, rows: LabelledRows, batch_size: int) -> list[float]:
        """Each run of labelled tokens is an answer. In plain text, the first token stands in for the prompt."""
        lm, answers, sums = self.lm, [], [0.0] * len(rows)
        for index, row in enumerate(rows):
            labelled = [False, *(label != IGNORE for label in row["labels"][1:]), False]
            edges = [place for place in range(1, len(labelled)) if labelled[place] != labelled[place - 1]]
            for first, end in zip(edges[::2], edges[1::2], strict=True):
                answers.append((index, row["input_ids"][:end], [IGNORE] * first + list(row["labels"][first:end])))
        with inference(lm):
            for first in range(0, len(answers), batch_size):
                indices, ids, labels = zip(*answers[first : first + batch_size], strict=True)
                output = score_answers(lm, *padded(ids, lm.device), padded(labels, lm.device, IGNORE)[0])
                for index, value in zip(indices, output.log_probs.sum(1).tolist(), strict=True):
                    sums[index] += value
        return sums

    def decoder(self, prompts: list[list[int]], max_new_tokens: int, backbone: Callable[..., Tensor]) -> Decoder:
        """Equal prompts run the loop once."""
        lm, distinct = self.lm, {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        check_positions(lm.config, max(map(len, prompts)) + self.loop.num_latents + max_new_tokens - 1)
        start = Context.empty(lm, len(distinct))
        start.direct, start.compacts = backbone if isinstance(backbone, DirectBackbone) else None, True
        context, _ = think(start, self.loop, *padded(list(distinct), lm.device))
        if len(distinct) < len(prompts):
            context = context.select(torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=lm.device))
        return _ContextDecoder(context)


class _ContextDecoder:
    def __init__(self, context: Context) -> None:
        self.context, self.hidden = context, context.hidden[:, -1]

    def keep(self, unfinished: list[bool]) -> list[int]:
        kept = [slot for slot, live in enumerate(unfinished) if live]
        self.context = self.context.select(torch.tensor(kept, device=self.hidden.device))
        return kept

    def step(self, tokens: Tensor) -> None:
        self.context = self.context.read_tokens(tokens[:, None])
        self.hidden = self.context.hidden[:, -1]


def padded(rows: Sequence[Sequence[int]], device: torch.device, value: int = 0) -> tuple[Tensor, Tensor]:
    """The rows padded on the left with `value`, and their attention mask."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, value, padding_side="left")
    real = torch.arange(ids.shape[1], 0, -1) <= torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(device), real.to(device)
