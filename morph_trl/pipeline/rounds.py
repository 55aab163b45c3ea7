"""Rounds: `mine` and then `dpo` or `sft`, repeated while the reward on validation prompts rises.

A `rounds` block in the YAML becomes ordinary steps, so each is checked, resumed and skipped like any other:

    3-rounds-0-eval, 3-rounds-1-mine, 3-rounds-1-dpo, 3-rounds-1-eval, 3-rounds-2-mine, ..., 3-rounds

The last has no folder. It stands for the best round's model.
"""

from dataclasses import dataclass

from morph_trl.data.holdout import Holdout
from morph_trl.evaluation.results import Evaluation
from morph_trl.tasks import Task
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.types import JsonDict, Row

ROUNDS = "rounds"
MINED_FORMAT = {"dpo": "dpo", "sft": "sft", "kto": "labelled"}  # by the kind of stage that trains in a round
TRAINING = tuple(MINED_FORMAT)
MAX_ROUNDS = 30
_DEFAULTS = {"repeat": 3, "validation": 0.1, "patience": 1}


@dataclass(frozen=True)
class Round:
    """The place of a step in a `rounds` block.

    Args:
        block: The name of the block's last step.
        number: From 1. Round 0 only evaluates the starting model.
        validation: The share of the task's training prompts that are evaluated on, and never mined.
        patience: How many rounds in a row may fail to beat the best one.
    """

    block: str
    number: int
    validation: float
    patience: int

    def validation_rows(self, task: Task) -> list[Row]:
        return self._split(task)[0]

    def mining_rows(self, task: Task, limit: int | None) -> list[Row]:
        """`limit` of the other prompts, from where the last round's ended."""
        rows = self._split(task)[1]
        start = (self.number - 1) * (limit or 0) % len(rows)
        return (rows[start:] + rows[:start])[:limit]

    def _split(self, task: Task) -> tuple[list[Row], list[Row]]:
        rows = task.rows("train")
        try:  # with the trainers' default seed, so a stage with the same `eval_fraction` holds out the same prompts
            held = Holdout.split(rows, self.validation, 42)[1]
        except MorphError as error:
            raise MorphError(str(error).replace("`eval_fraction`", "`validation`")) from error
        return list(rows.select(held.nonzero()[0])), list(rows.select((~held).nonzero()[0]))


def take_round_options(block: JsonDict) -> tuple[str, int, float, int]:
    """Remove the block's own options. Returns its training stage's kind, `repeat`, `validation` and `patience`."""
    repeat, validation, patience = (block.pop(key, default) for key, default in _DEFAULTS.items())
    for key, value in (("repeat", repeat), ("patience", patience)):
        if type(value) is not int or not 1 <= value <= MAX_ROUNDS:
            raise MorphError(f"`{key}` must be a whole number from 1 to {MAX_ROUNDS}, not {value!r:.40}.")
    if not isinstance(validation, float) or not 0 < validation < 1:
        raise MorphError(f"`validation` is a share of the training prompts, such as 0.1, not {validation!r:.40}.")
    known = ("mine", "eval", *TRAINING)
    if others := [key for key in block if key not in known]:
        raise unknown("option", others[0], [*known, *_DEFAULTS, "name", "start_from"])
    kinds = [kind for kind in TRAINING if kind in block]
    if len(kinds) != 1:
        raise MorphError("Give either `dpo` or `sft` or `kto`, to train on what each round mines.")
    return kinds[0], repeat, validation, patience


class RoundScores:
    """The validation reward of each model of one block so far, and whether to go on."""

    def __init__(self) -> None:
        self.rewards: dict[str, float] = {}  # by the step that made the model, from round 0 on
        self.stopped: str | None = None  # the reason

    @property
    def best(self) -> str:
        """A tie goes to the earlier model."""
        return max(self.rewards, key=self.rewards.__getitem__)

    @property
    def best_round(self) -> int:
        return list(self.rewards).index(self.best)

    def add(self, model: str, evaluation: Evaluation, patience: int) -> None:
        if "reward" not in evaluation.metrics:
            raise MorphError("No validation prompt has a reward, so rounds cannot be compared. Check the gold answers.")
        self.rewards[model] = evaluation.metrics["reward"]["value"]
        if len(self.rewards) - 1 - self.best_round >= patience:
            self.stopped = "the validation reward stopped rising"

    def facts(self) -> JsonDict:
        rewards = [round(reward, 4) for reward in self.rewards.values()]
        return {"validation_rewards": rewards, "kept_round": self.best_round, "stopped": self.stopped or "at `repeat`"}

    def summary(self) -> str:
        rewards = ", ".join(f"{reward:.3f}" for reward in self.rewards.values())
        kept = f"round {self.best_round}" if self.best_round else "the starting model, which no round beat"
        early = f" Stopped because {self.stopped}." if self.stopped else ""
        return f"Validation reward at the start and after each round: {rewards}.{early} Keeping {kept}."
