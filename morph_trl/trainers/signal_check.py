"""The check before GRPO: sample a few prompts with the trainer's own settings, rewards and tools."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import isnan
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset

from morph_trl.data.holdout import sample_indices
from morph_trl.data.templates import first_rows
from morph_trl.fastpath.sampling import seeded
from morph_trl.models.common import inference
from morph_trl.rewards.monitor import total_rewards
from morph_trl.rewards.signal import Signal
from morph_trl.utils.types import JsonDict

if TYPE_CHECKING:
    from morph_trl.trainers.grpo import MorphGRPOTrainer


def measure_signal(trainer: "MorphGRPOTrainer", prompts: int) -> Signal:
    """All ranks call this together. The trainer's metrics and torch's random state stay as they were."""
    args, data, group = trainer.args, trainer.train_dataset, trainer.num_generations
    if isinstance(data, Dataset):
        rows = list(data.select(sample_indices(np.arange(len(data)), min(prompts, len(data)), args.seed)))
    else:
        rows = first_rows(data, prompts)
    rows += (rows * args.world_size)[: -len(rows) % args.world_size]  # the ranks must have equal shares
    with seeded((args.seed + args.process_index) % 2**32, args.device), inference(trainer.model):
        sampled, cut_off = _rewards(trainer, rows, group)
        greedy: list[float | None] = []
        if not (trainer.has_engine or trainer.rollout_func):  # those have sampling settings of their own
            greedy_config = deepcopy(trainer.generation_config)
            greedy_config.do_sample = False
            with _replaced(trainer, generation_config=greedy_config):
                greedy, _ = _rewards(trainer, rows, 1)
    return Signal.of([sampled[start : start + group] for start in range(0, len(sampled), group)], greedy, cut_off)


def _rewards(trainer: "MorphGRPOTrainer", rows: list[JsonDict], samples: int) -> tuple[list[float | None], float]:
    """The total reward of each row's samples, and the share that was cut off."""
    args, totals = trainer.args, []
    metrics: dict[str, list[float]] = defaultdict(list)
    # No more rows at once than in training, so that the check needs no more memory.
    size = max(1, args.generation_batch_size // samples // args.world_size)
    size = min(len(rows), size * args.world_size)
    with _replaced(trainer, num_generations_eval=samples, _metrics={"eval": metrics}, _logs=deepcopy(trainer._logs)):
        for start in range(0, len(rows), size):
            repeated = [dict(row) for row in rows[start : start + size] for _ in range(samples)]
            trainer._generate_and_score_completions(trainer.own_share(repeated))
            totals += total_rewards(trainer.last_rewards, trainer.reward_weights).tolist()
            metrics["cut_off"] += metrics["completions/clipped_ratio"][-1:] * len(repeated)
    return [None if isnan(total) else total for total in totals], fmean(metrics["cut_off"])


@contextmanager
def _replaced(trainer: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(trainer, name) for name in attributes}
    trainer.__dict__.update(attributes)
    try:
        yield
    finally:
        trainer.__dict__.update(before)
