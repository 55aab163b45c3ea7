"""Fits the verifier's head again when SFT ends, on hidden states that are computed once.

In joint training the head sees each row once, on states that LoRA keeps moving and that a few huge channels dominate.
Here it gets several epochs on standardized states, for the price of one forward pass.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from morph_trl.feature import Rows
from morph_trl.features.components.active import active_components
from morph_trl.features.components.base import Examples
from morph_trl.features.components.controls import recorded_passes
from morph_trl.features.components.dataset import shuffled_examples
from morph_trl.features.components.marks import RIGHT, VERDICT
from morph_trl.features.components.verifier import STATES, Verifier, VerifierHead, pooled_logits
from morph_trl.utils.logging import logger

_MAX_ROWS, _MAX_VALUES = 4000, 250_000_000  # of the states, which are kept in 16 bits
_MIN_ANSWERS = 20  # of each label
_BATCH, _LEARNING_RATE = 16, 3e-3


class RefitCallback(TrainerCallback):
    """Refits before the last evaluation and checkpoint, or else once the weights that will be kept are known."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.done = trainer, False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.done = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps and not args.load_best_model_at_end:
            self.on_train_end(args, **kwargs)

    def on_train_end(self, args: TrainingArguments, *_: Any, model: nn.Module, **kwargs: Any) -> None:
        active = active_components(model)
        verifier = active.parts.get("verifier") if active else None
        if not self.done and isinstance(verifier, Verifier) and verifier.head[0].weight.requires_grad:
            states, right = _answer_states(model, self.trainer.train_dataset, verifier.head.hidden, args.seed)
            logger.info(f"The verifier's head is {refit(verifier, states, right, args.seed)}.")
        self.done = True


def _answer_states(model: nn.Module, dataset: Rows, hidden: int, seed: int) -> tuple[list[Tensor], Tensor]:
    """For a sample of the labelled answers, the head's inputs [tokens, hidden], and whether each is right."""
    rows, room = [], _MAX_VALUES // hidden
    for example in shuffled_examples(dataset, seed):
        if answer := sum(VERDICT.get(token) > 0 for token in example["input_ids"]):
            rows.append(example["input_ids"])
            if (room := room - answer) <= 0 or len(rows) == _MAX_ROWS:
                break
    states, right = [], []
    for _, ids, readings in recorded_passes(model, rows, _BATCH):
        for own, verdicts in zip(readings[STATES][0].unflatten(0, ids.shape), VERDICT.get(ids), strict=True):
            states.append(own[verdicts > 0].to("cpu", torch.float16))
            right.append(bool((verdicts == RIGHT).any()))
    return states, torch.tensor(right, dtype=torch.bool)


def refit(verifier: Verifier, states: list[Tensor], right: Tensor, seed: int) -> str:
    """Replace the head if a new one ranks a held-back fifth of the answers better. Returns a clause for the log."""
    by_label = [(right == label).nonzero()[:, 0].tolist() for label in (True, False)]
    if min(map(len, by_label)) < _MIN_ANSWERS:
        return f"kept: a refit takes at least {_MIN_ANSWERS} right and {_MIN_ANSWERS} wrong answers"
    held = [own[::5] for own in by_label]
    rest = sorted({*range(len(states))}.difference(*held))
    width, epochs = verifier.config.width, verifier.config.refit_epochs

    @torch.no_grad()
    def quality(head: VerifierHead) -> tuple[float, float]:
        """The AUC, and the log-likelihood to break a tie."""
        good, bad = (_logits(head, [states[index] for index in own]) for own in held)
        return float((good[:, None] - bad).sign().mean() + 1) / 2, float(logsigmoid(torch.cat([good, -bad])).mean())

    before = quality(deepcopy(verifier.head).cpu())
    after = quality(fit_head([states[index] for index in rest], right[rest], width, epochs, seed))
    change = f"the AUC on a fifth of the training answers from {before[0]:.3f} to {after[0]:.3f}"
    if after <= before:
        return f"kept: a refit would take {change}"
    verifier.head.load_state_dict(fit_head(states, right, width, epochs, seed).state_dict())
    return f"refitted on {len(states):,} answers, which takes {change}"


def fit_head(states: list[Tensor], right: Tensor, width: int, epochs: float, seed: int) -> VerifierHead:
    """A new head, from each answer's `states` [tokens, hidden] and whether it is `right` [answers]."""
    count, steps = sum(map(len, states)), max(1, round(epochs * len(states) / _BATCH))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        head = VerifierHead(states[0].shape[1], width, standardizes=True)
        order = torch.cat([torch.randperm(len(states)) for _ in range(1 + steps * _BATCH // len(states))])
    head.mean = torch.stack([own.float().sum(0) for own in states]).sum(0) / count
    head.deviation = (torch.stack([(own - head.mean).square().sum(0) for own in states]).sum(0) / count).sqrt() + 1e-2
    optimizer = torch.optim.Adam(head.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for batch in order.split(_BATCH)[:steps]:
        optimizer.zero_grad()
        with torch.enable_grad():
            logits = _logits(head, [states[index] for index in batch.tolist()])
            binary_cross_entropy_with_logits(logits, right[batch].float()).backward()
        optimizer.step()
        schedule.step()
    return head


def _logits(head: VerifierHead, states: Sequence[Tensor]) -> Tensor:
    owners = torch.repeat_interleave(torch.tensor([len(own) for own in states]))
    examples = Examples(torch.arange(len(owners)), owners, VERDICT.put(owners * 0, RIGHT), len(states))
    return pooled_logits(head(torch.cat([*states])), examples)
