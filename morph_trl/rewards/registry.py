"""Look up a reward function by name: a built-in one, or a user's own as `module:name`."""

import inspect
from collections.abc import Callable

from morph_trl import rewards
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.imports import import_object
from morph_trl.utils.types import Row

# The keyword arguments that a trainer passes to every reward, in addition to the dataset's columns.
SUPPLIED = {"prompts", "completions", "completion_ids", "finished", "trainer_state", "log_extra", "log_metric"}


def get_reward(name: str) -> Callable[..., list[float | None]]:
    """The reward function called `name`, or the callable that `module:name` names."""
    if ":" not in str(name):
        if name not in rewards.__all__:
            raise MorphError(f"{unknown('reward', name, rewards.__all__)} Name one of your own as module:name.")
        return getattr(rewards, name)
    reward = import_object(name, "reward")
    if not callable(reward) or isinstance(reward, type):
        raise MorphError(f"The reward {name!r} must be a function of (completions, **columns); it is {reward!r:.60}.")
    return reward


def check_arguments(name: str, reward: Callable[..., object], row: Row) -> None:
    """Refuse a reward that cannot be called with the columns of `row`."""
    try:
        inspect.signature(reward).bind(**dict.fromkeys(SUPPLIED | row.keys() - {"prompt", "completion"}))
    except TypeError as error:
        raise MorphError(
            f"The reward {name!r} cannot be called on this data: {error}. It gets the columns "
            f"({', '.join(row)}) as keywords, and should end in `**_` to take those that it does not use."
        ) from error
