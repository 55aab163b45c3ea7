"""Fits the verifier's head again when SFT ends, on hidden states that are computed once.

In joint training the head sees each row once, on states that LoRA keeps moving and that a few huge channels dominate.
Here it gets several epochs on standardized states, for the price of one forward pass. The standardization is folded
into its first layer, so the saved head has the same form.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import Trainer, TrainerCallback, TrainingArguments

from morph_trl.features.components.active import active_components
from morph_trl.features.components.base import Examples
from morph_trl.features.components.controls import recorded_passes
from morph_trl.features.components.dataset import shuffled_examples
from morph_trl.features.components.marks import RIGHT, VERDICT
from morph_trl.features.components.verifier import STATES, Verifier, new_head, pooled_logits
from morph_trl.utils.logging import logger

_MAX_ROWS, _MAX_VALUES = 4000, 250_000_000  # of the states, which are kept in 16 bits
_BATCH, _LEARNING_RATE = 16, 3e-3


class RefitCallback(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_end(self, args: TrainingArguments, *_: Any, model: nn.Module, **kwargs: Any) -> None:
        active = active_components(model)
        if not (active and isinstance(verifier := active.parts.get("verifier"), Verifier)):
            return
        if not verifier.head[0].weight.requires_grad:  # only an added skill trains
            return
        rows, room = [], _MAX_VALUES // verifier.head[0].in_features
        for example in shuffled_examples(self.trainer.train_dataset, args.seed):
            if answer := sum(VERDICT.get(token) > 0 for token in example["input_ids"]):
                rows.append(example["input_ids"])
                if (room := room - answer) <= 0 or len(rows) == _MAX_ROWS:
                    break
        states, right = [], []
        for _, ids, readings in recorded_passes(model, rows, _BATCH):
            for own, verdicts in zip(readings[STATES][0].unflatten(0, ids.shape), VERDICT.get(ids), strict=True):
                states.append(own[verdicts > 0].to("cpu", torch.float16))
                right.append(bool((verdicts == RIGHT).any()))
        if len(set(right)) < 2:
            logger.warning("The verifier's head is not refitted: the rows sampled for it all have the same label.")
            return
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(args.seed)
            head = fit_head(states, torch.tensor(right), verifier.config.width, verifier.config.refit_epochs)
        verifier.head.load_state_dict(head.state_dict())
        logger.info(f"The verifier's head is refitted on {len(rows):,} answers.")


def fit_head(states: list[Tensor], right: Tensor, width: int, epochs: float) -> nn.Sequential:
    """A new head, from each answer's `states` [tokens, hidden] and whether it is `right` [answers]."""
    count = sum(map(len, states))
    mean = torch.stack([own.float().sum(0) for own in states]).sum(0) / count
    deviation = (torch.stack([(own - mean).square().sum(0) for own in states]).sum(0) / count).sqrt() + 1e-2
    head, steps = new_head(len(mean), width), max(1, round(epochs * len(states) / _BATCH))
    optimizer = torch.optim.Adam(head.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    order = torch.cat([torch.randperm(len(states)) for _ in range(1 + steps * _BATCH // len(states))])
    for batch in order.split(_BATCH)[:steps]:
        chosen = [states[index] for index in batch.tolist()]
        owners = torch.repeat_interleave(torch.tensor([len(own) for own in chosen]))
        examples = Examples(torch.arange(len(owners)), owners, VERDICT.put(owners * 0, RIGHT), len(chosen))
        logits = pooled_logits(head((torch.cat(chosen) - mean) / deviation), examples)
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, right[batch].float()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        head[0].weight /= deviation
        head[0].bias -= head[0].weight @ mean
    return head
