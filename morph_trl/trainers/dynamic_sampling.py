"""Dynamic sampling (DAPO; Yu et al., 2025): sample more prompts until a batch's groups all have unequal rewards.

It departs from the paper in three ways. A round samples only as many prompts as are likely to be needed. At the cap,
flat groups fill the batch. And `PromptHistory` draws the prompts, in place of the trainer's data loader.

All ranks draw the same prompts, generate a share each, and exchange the results: a group may span ranks.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import ceil, gcd
from typing import TYPE_CHECKING

import torch
from accelerate.utils import gather_object
from torch import Tensor

from morph_trl.rewards.monitor import flat_groups, total_rewards
from morph_trl.trainers.prompt_history import PromptHistory
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict

if TYPE_CHECKING:
    from morph_trl.trainers.grpo import MorphGRPOTrainer

# TRL's `_generate` returns this many lists with an item per row, or None for each. Then come extra fields and images.
_PER_ROW = 6
_MARGIN = 1.2  # a few prompts too many cost less than one more round


@dataclass(frozen=True)
class Rollout:
    """One completion: its dataset row, its items of `_generate`'s lists, and what its rewards gave to `log_extra`."""

    row: JsonDict
    generated: tuple[Json, ...]
    extra: JsonDict


@dataclass(frozen=True)
class SampledBatch:
    """A generation batch, and all that was sampled to fill it.

    Args:
        rollouts: This rank's share of the batch.
        rewards: [rows, functions], of all ranks.
        sampled: The same for every sampled row, the replaced ones too.
        skipped: How many prompts were passed over for their history.
    """

    rollouts: list[Rollout]
    rewards: Tensor
    sampled: Tensor
    skipped: int

    def generated(self) -> tuple:
        """As TRL's `_generate` returns it."""
        columns = zip(*(rollout.generated for rollout in self.rollouts), strict=True)
        return *(None if column[0] is None else list(column) for column in columns), {}, None, []

    def log(self, trainer: "MorphGRPOTrainer") -> None:
        """Replace the means that TRL has just recorded: those of the kept groups say nothing about progress."""
        metrics, weights, size = trainer.running_metrics, trainer.reward_weights, trainer.num_generations
        for name, mean in zip(trainer.reward_func_names, self.sampled.nanmean(0).tolist(), strict=True):
            metrics[f"rewards/{name}/mean"][-1] = mean
        metrics["reward"][-1] = total_rewards(self.sampled, weights).nanmean().item()
        metrics["sampling/prompts"].append(len(self.sampled) / size)
        metrics["sampling/skipped"].append(self.skipped)
        metrics["sampling/informative"].append(1 - flat_groups(self.rewards, weights, size).float().mean().item())


def check_dynamic_sampling(trainer: "MorphGRPOTrainer") -> None:
    unsupported = {
        "a streamed dataset": not hasattr(trainer.train_dataset, "__len__"),
        "a vision-language processor": trainer._is_vlm,
        "`environment_factory`": trainer.environment_factories,
        "`rollout_func`": trainer.rollout_func,
    }
    if cause := next(filter(unsupported.get, unsupported), None):
        raise MorphError(f"`dynamic_sampling` does not work with {cause}. Turn it off.")


def sample_batch(trainer: "MorphGRPOTrainer", history: PromptHistory) -> tuple[SampledBatch, PromptHistory]:
    args, size = trainer.args, trainer.num_generations
    needed, multiple = args.generation_batch_size // size, args.world_size // gcd(args.world_size, size)
    rollouts: list[Rollout] = []
    rewards: list[Tensor] = []
    flat: list[bool] = []
    count, start = needed, history.position
    for _ in range(args.max_sampling_rounds):
        indices, history = history.draw(count, args.seed, trainer.shuffle_dataset)
        rows = [dict(row) for row in map(trainer.train_dataset.__getitem__, indices) for _ in range(size)]
        rollouts += gather_object(_roll_out(trainer, trainer.own_share(rows)))
        rewards.append(trainer.last_rewards)
        flat += flat_groups(rewards[-1], trainer.reward_weights, size).tolist()
        history = history.record(indices, flat[-count:])
        if (informative := flat.count(False)) >= needed:
            break
        expected = _MARGIN * (needed - informative) * len(flat) / max(informative, 1)
        count = min(needed, ceil(expected / multiple) * multiple)
    groups = sorted(range(len(flat)), key=flat.__getitem__)[:needed]
    kept = [group * size + sample for group in groups for sample in range(size)]
    sampled, own = torch.cat(rewards), [rollouts[index] for index in trainer.own_share(kept)]
    trainer._pending_extra_logs = defaultdict(list)
    for name in {name for rollout in own for name in rollout.extra}:
        trainer._pending_extra_logs[name] = [rollout.extra.get(name) for rollout in own]
    return SampledBatch(own, sampled[kept], sampled, history.position - start - len(flat)), history


def _roll_out(trainer: "MorphGRPOTrainer", rows: list[JsonDict]) -> list[Rollout]:
    prompts, trainer._pending_extra_logs = [row["prompt"] for row in rows], defaultdict(list)
    generated = trainer.complete(rows, prompts)[:_PER_ROW]
    trainer.score(rows, prompts, generated[3], generated[1])
    extra = trainer._pending_extra_logs
    return [
        Rollout(
            row,
            tuple(None if column is None else column[index] for column in generated),
            {name: values[index] for name, values in extra.items()},
        )
        for index, row in enumerate(rows)
    ]
