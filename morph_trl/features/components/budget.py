"""Chooses the sublayers that a static `mod` skips: those whose removal raises the loss of some training rows least.

They go in a few rounds early in SFT. Each round measures the model as it then is, so it sees what the task needs and
which sublayers stood in for those already gone. The rest of the run repairs the damage.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.feature import Rows
from morph_trl.features.components.active import active_components
from morph_trl.features.components.dataset import shuffled_examples
from morph_trl.features.components.mod import Mod
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row

ROUNDS = (0.1, 0.2, 0.3)  # the share of the run that is over at each
_SAMPLE_TOKENS = 256  # each candidate costs a forward pass over about this many


class BudgetCallback(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, model: nn.Module, **kwargs: Any
    ) -> None:
        active = active_components(model)
        if not (active and isinstance(mod := active.parts.get("mod"), Mod)):
            return
        share = sum(state.global_step >= int(start * state.max_steps) for start in ROUNDS) / len(ROUNDS)
        if (count := math.ceil(share * mod.budget)) <= int(mod.skips[0].sum()):
            return
        rows, accelerator = _sample(self.trainer.train_dataset, args.seed + state.global_step), self.trainer.accelerator

        def loss() -> float:
            with accelerator.autocast():
                own = -sum(sequence_log_probs(model, rows))
            return float(accelerator.reduce(torch.tensor(own, device=args.device)))

        skip_least_needed(mod, count, loss)
        if count == mod.budget:
            skipped = sorted(mod.always_skipped())
            layers = {name: ", ".join(str(layer) for layer, kind in skipped if kind == name) for name in mod.costs}
            logger.info(f"mod skips {'; '.join(f'{name} in layers {own}' for name, own in layers.items())}.")


def skip_least_needed(mod: Mod, count: int, loss: Callable[[], float]) -> None:
    """Skip more sublayers, until `count` of each kind are skipped."""
    for skips in mod.skips:
        losses = {}
        for place in (skips == 0).nonzero()[:, 0].tolist():
            skips[place] = 1
            losses[place] = np.nan_to_num(loss(), nan=math.inf)
            skips[place] = 0
        skips[sorted(losses, key=losses.__getitem__)[: count - int(skips.sum())]] = 1


def _sample(dataset: Rows, seed: int) -> list[Row]:
    """Random examples that have labels."""
    rows, tokens = [], 0
    for row in shuffled_examples(dataset, seed):
        if any(label != IGNORE for label in row["labels"][1:]):
            rows.append(row)
            if (tokens := tokens + len(row["labels"])) >= _SAMPLE_TOKENS:
                break
    return rows
