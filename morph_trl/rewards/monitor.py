"""Counts rewards that are None, and warns when most groups have equal rewards and so zero advantages."""

from collections import deque

import torch
from torch import Tensor

from morph_trl.utils.logging import logger

_MIN_GROUPS, _WINDOW = 8, 64  # in groups


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sums [rows] of `rewards` [rows, functions]. NaN stands for None, in both."""
    return (rewards * weights.to(rewards.device)).nansum(dim=1).masked_fill(rewards.isnan().all(dim=1), torch.nan)


def flat_groups(rewards: Tensor, weights: Tensor, group_size: int) -> Tensor:
    """For each group, whether all of its judged completions have the same total reward."""
    totals = total_rewards(rewards, weights).view(-1, group_size)
    return totals.nan_to_num(-torch.inf).amax(1) <= totals.nan_to_num(torch.inf).amin(1)


class RewardMonitor:
    """Watches the rewards of one GRPO run."""

    def __init__(self) -> None:
        self.none_count = self.unjudged_rows = 0
        self._flat: deque[bool] = deque(maxlen=_WINDOW)  # whether each recent group had equal rewards
        self._warned = False

    def count(self, rewards: Tensor) -> dict[str, int]:
        """Take one generation's `rewards` [rows, functions], NaN for None. Returns the counts so far, as metrics."""
        missing = rewards.isnan()
        self.none_count += int(missing.sum())
        self.unjudged_rows += int(missing.all(dim=1).sum())
        return {"rewards/none_count": self.none_count, "rewards/unjudged_rows": self.unjudged_rows}

    def observe(self, rewards: Tensor, weights: Tensor, group_size: int) -> None:
        """Take the `rewards` of the groups that are trained on."""
        self._flat.extend(flat_groups(rewards, weights, group_size).tolist())
        if len(self._flat) >= _MIN_GROUPS:
            self._warn_if_flat()

    def _warn_if_flat(self) -> None:
        if not self._warned and 2 * sum(self._flat) > len(self._flat):
            self._warned = True
            logger.warning(
                f"{sum(self._flat)} of the last {len(self._flat)} groups had equal rewards, and nothing is being "
                "learned from them. If rewards are low: start from an SFT adapter, use easier prompts, give partial "
                "credit, or raise `max_completion_length`. If they are high: use harder prompts. Raising "
                "`num_generations` or `temperature` helps in both cases, and so does `dynamic_sampling`."
            )

    def close(self) -> None:
        self._warn_if_flat()
        if self.none_count:
            logger.warning(
                f"{self.none_count:,} rewards were None. {self.unjudged_rows:,} completions had no reward at all, and "
                "were left out of their groups' statistics."
            )
