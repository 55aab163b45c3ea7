"""Loading and checking the reward functions that a stage names in `reward_funcs`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from morph_trl.rewards.registry import check_arguments, get_reward
from morph_trl.rewards.signal import CHECKED_PROMPTS
from morph_trl.stage.hooks import Inputs, StageFeature
from morph_trl.stage.options import Stage
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Json, JsonDict

if TYPE_CHECKING:
    from morph_trl.tasks import Task


def configure_rewards(stage: Stage, inputs: Inputs) -> None:
    """Set `inputs.rewards` and a recipe's own defaults."""
    inputs.rewards = _check_rewards(stage, next(iter(inputs.train)))
    if "check_prompts" not in stage.given:
        stage.args.check_prompts = CHECKED_PROMPTS


def _check_rewards(stage: Stage, row: JsonDict) -> list[str]:
    """The names of the stage's rewards, checked to accept the columns of `row`. Loads no model."""
    names, weights, task = stage.data.reward_funcs, stage.args.reward_weights, stage.task
    if not names and task is None and "answer" not in row:
        raise MorphError("GRPO needs a reward: give `reward_funcs`, a `task`, or data with an `answer` column.")
    if task is None and "task" in (names or ()):
        raise MorphError("The reward `task` needs a `task`.")
    names = names or ["task" if task is not None else "answer_reward"]
    if weights is not None and len(weights) != len(names):
        raise MorphError(f"There are {len(weights)} `reward_weights` for {len(names)} rewards: {', '.join(names)}.")
    for name in (name for name in names if name != "verifier"):
        (reward,) = load_rewards(stage, [name])
        check_arguments(name, reward, row)
    return names


def load_rewards(stage: Stage, names: list[str], features: Sequence[StageFeature] = ()) -> list[Callable]:
    def load(name: str) -> Callable:
        if name == "task" and stage.task:
            return _task_reward(stage.task)
        if name == "judge":
            from morph_trl.evaluation import judge_reward

            data, trusts = stage.data, stage.args.trust_remote_code
            return judge_reward(
                str(data.judge_model), str(data.judge_rubric), url=data.judge_url, trust_remote_code=trusts
            )
        return next(filter(None, (feature.load_reward(name) for feature in features)), None) or get_reward(name)

    return list(map(load, names))


def _task_reward(task: "Task") -> Callable:
    """The task's reward. Its metrics are logged beside it, which is how the report sees reward hacking."""

    def reward(completions: list[Json], log_metric: Callable, **columns: Json) -> list[float | None]:
        rewards = task.reward(completions, **columns)
        for name, values in task.metrics(completions, **columns).items():
            for value in values:
                if value is not None:
                    log_metric(f"task/{name}", value)
        return rewards

    reward.__name__ = task.name
    return reward
