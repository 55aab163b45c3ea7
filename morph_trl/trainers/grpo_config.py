"""The options that `MorphGRPOTrainer` adds to TRL's."""

from dataclasses import dataclass, field

from trl import GRPOConfig

from morph_trl.trainers.config import MorphArguments
from morph_trl.utils.errors import MorphError

_SAMPLING_ROUNDS = 3


@dataclass
class MorphGRPOConfig(MorphArguments, GRPOConfig):
    """`GRPOConfig`, with the additions of `MorphSFTConfig`.

    Args:
        scale_rewards: Also takes "mean", which divides by a group's mean reward above its lowest (MaxRL).
        dynamic_sampling: Replace groups whose rewards are all equal, and draw their prompts less often.
        max_sampling_rounds: With `dynamic_sampling`, the most generations for one batch. None is larger than the batch.
        check_prompts: Before training, sample this many prompts and warn if there is nothing to learn from.
    """

    scale_rewards: str = field(
        default="group",
        metadata={"help": "Divide advantages by the standard deviation of the group or batch, by the mean, or none."},
    )
    dynamic_sampling: bool = field(
        default=False, metadata={"help": "Replace groups whose rewards are all equal, and draw their prompts less."}
    )
    max_sampling_rounds: int = field(
        default=_SAMPLING_ROUNDS, metadata={"help": "With `dynamic_sampling`, the most generations for one batch."}
    )
    check_prompts: int = field(
        default=0, metadata={"help": "The prompts to check for a reward signal first. 0 is off; a recipe checks 16."}
    )

    def __post_init__(self) -> None:
        if self.max_sampling_rounds < 1 or self.max_sampling_rounds != _SAMPLING_ROUNDS and not self.dynamic_sampling:
            raise MorphError("`max_sampling_rounds` must be at least 1, and needs `dynamic_sampling`.")
        if self.check_prompts < 0:
            raise MorphError(f"`check_prompts` must be 0 (off) or more, not {self.check_prompts}.")
        if self.scale_rewards == "mean" and self.multi_objective_aggregation != "sum_then_normalize":
            raise MorphError("`scale_rewards: mean` needs `multi_objective_aggregation: sum_then_normalize`.")
        super().__post_init__()
