"""MaxRL's advantages (Tajwar et al., 2026): `scale_rewards="mean"`.

Dividing by a group's mean reward gives a prompt that is seldom solved as much weight as one that mostly is. With
rewards of 0 and 1, the gradient is then that of SFT on the right answer, estimated from the samples that found it.
Unlike the paper, the mean is taken above the group's lowest reward, so that rewards may have any sign or offset.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from morph_trl.rewards.monitor import total_rewards

if TYPE_CHECKING:
    from morph_trl.trainers.grpo import MorphGRPOTrainer

_EPSILON = 1e-4  # as TRL adds to the standard deviation


def mean_scaled_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """The advantages [rows] of total `rewards` [rows]. A NaN reward is left out of its group, and gets 0."""
    groups = rewards.view(-1, group_size)
    gains = groups - groups.nan_to_num(float("inf")).amin(dim=1, keepdim=True)
    means = gains.nanmean(dim=1, keepdim=True)
    return ((gains - means) / (means + _EPSILON)).nan_to_num(0.0).flatten()


def replace_advantages(trainer: "MorphGRPOTrainer", rewards: Tensor) -> Tensor:
    """This rank's advantages, from all ranks' `rewards`. They also replace TRL's in the log of completions."""
    size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    advantages = mean_scaled_advantages(total_rewards(rewards, trainer.reward_weights), size)
    logged = trainer._logs["advantages"]
    for _ in range(min(len(logged), len(advantages))):
        logged.pop()
    logged.extend(advantages.tolist())
    return advantages.chunk(trainer.args.world_size)[trainer.args.process_index]
