"""MaxRL's advantages (Tajwar et al., 2026): `scale_rewards="mean"`.

Dividing by a group's mean reward gives a prompt that is seldom solved as much weight as one that mostly is. With
rewards of 0 and 1, the gradient is then that of SFT on the right answer, estimated from the samples that found it.
Unlike the paper, the mean is taken above the group's lowest reward, so that rewards may have any sign or offset.
"""

from torch import Tensor

_EPSILON = 1e-4  # as TRL adds to the standard deviation


def mean_scaled_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """The advantages [rows] of total `rewards` [rows]. A NaN reward is left out of its group, and gets 0."""
    groups = rewards.view(-1, group_size)
    gains = groups - groups.nan_to_num(float("inf")).amin(dim=1, keepdim=True)
    means = gains.nanmean(dim=1, keepdim=True)
    return ((gains - means) / (means + _EPSILON)).nan_to_num(0.0).flatten()
