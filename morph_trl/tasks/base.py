"""The `Task` base class, and validators for task options."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from morph_trl.rewards.completions import Completion, text_of
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.types import Json, JsonDict, Row

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from morph_trl.data.job import Job

Metrics = dict[str, list[float | None]]  # each metric's value per completion; None where it cannot be graded
Tables = dict[str, list[Row]]


class Task(ABC):
    """A task's data, prompt, grader and metrics, in one object that training and evaluation share.

    A subclass implements `rows` and `reward`. The keyword arguments of its constructor are its options.

    Args:
        seed: Seeds generated rows and the train/test split.

    Attributes:
        name: Used in logs and reports. Defaults to the class name.
        headline_metric: The metric on which comparisons conclude. Defaults to the first of `metrics`.
        template: The chat template to train with, unless the recipe or an earlier stage chose one.
        max_new_tokens: The default completion length for evaluation and GRPO.
        vocab_size: The size of a tokenizer that is trained from scratch for the task.
        special_tokens: The special tokens that the task needs besides BOS, EOS and padding.
    """

    name: str = "task"
    headline_metric: str | None = None
    template: str = "auto"
    max_new_tokens: int = 256
    vocab_size: int = 4096
    special_tokens: list[str] = []

    def __init__(self, *, seed: int = 0) -> None:
        self.seed = seed

    @abstractmethod
    def rows(self, split: str) -> "Dataset":
        """Return a dataset with a conversational `prompt`, a gold `completion`, and the columns that `reward` reads.

        Args:
            split: "train" or "test".
        """

    @abstractmethod
    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """Score completions, with the signature of a TRL reward function.

        Args:
            completions: Plain or conversational completions.
            **columns: The dataset's columns, each with one value per completion.

        Returns:
            One reward per completion, or None for a row that cannot be graded.
        """

    def pairs(self, split: str) -> "Dataset":
        """Return a preference dataset for `split`, with `prompt`, `chosen` and `rejected`."""
        raise MorphError(
            f"The {self.name} task has no preference pairs of its own. Make some from a model's samples, with "
            "`morph-trl mine` or a `mine` stage, and train on those."
        )

    def texts(self, split: str = "train") -> dict[str, list[str]]:
        """Return the text of `split` by language, to train a tokenizer on."""
        return {"text": [text for row in self.rows(split) for text in _row_texts(row)]}

    def documents(self, split: str) -> list[str]:
        """Return the text of `split` as plain documents, to pretrain on."""
        return ["\n".join(_row_texts(row)) for row in self.rows(split)]

    def token_labels(self, tokenizer: "PreTrainedTokenizerBase", input_ids: Sequence[int]) -> list[str] | None:
        """Label each of `input_ids`, to group expert routing statistics by. None if the task has no labels."""
        return None

    def from_record(self, record: Row) -> Row:
        """Extract the columns that `reward` reads from one `record` of the file given to `morph-trl score`."""
        for name, parameter in list(inspect.signature(self.reward).parameters.items())[1:]:
            needed = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
            if needed and name not in ("finished", "prompts"):
                self.require(name, record)
        return {name: value for name, value in record.items() if name not in ("completion", "completions")}

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        """Compute each metric per completion, from the arguments of `reward`. The first metric is the headline."""
        return {"reward": self.reward(completions, **columns)}

    def whole_set_metrics(self, completions: Sequence[Completion], **columns: Any) -> dict[str, float]:
        """Compute metrics of the whole set, such as F1, from the arguments of `reward`.

        It is called again on 1,000 resamples of the prompts, for the intervals. So it must be quick.
        """
        return {}

    def result_tables(self, completions: Sequence[Completion], **columns: Any) -> Tables:
        """Break the results down, from the arguments of `reward`. Each table is a list of flat dicts."""
        return {}

    def baseline_answers(self, rows: Sequence[Row]) -> dict[str, list[str]]:
        """A completion for each of `rows` from each method that needs no model. They are graded like a model's.

        By default there is one, `constant`, which always gives the commonest gold answer, or else nothing.
        """
        golds = (row.get("completion") or row.get("reference") for row in rows)
        answers = [gold if isinstance(gold, str) else text_of(gold) if is_messages(gold) else "" for gold in golds]
        keys = [str(row.get("answer", answer)) for row, answer in zip(rows, answers, strict=True)]
        return {"constant": [answers[keys.index(Counter(keys).most_common(1)[0][0])]] * len(rows)}

    def remembered_job(self) -> "Job | None":
        """What a model that is trained on this task must remember, to be asked in the same way later."""
        return None

    def sft_defaults(self, rows: int, config: "PreTrainedConfig") -> JsonDict:
        """Options of SFT on this many `rows`, for a model with `config`. They apply where the user gives none."""
        return {}

    def correct(self, completions: Sequence[Completion], **columns: Any) -> list[bool | None]:
        """Whether each completion solves its row. By default, whether the headline metric reaches 1."""
        headline = next(iter(self.metrics(completions, **columns).values()))
        return [None if value is None else value >= 1 for value in headline]

    def vote(self, completions: Sequence[Completion]) -> list[str | None] | None:
        """Normalize each completion's answer for majority voting. None if the task has no single answer."""
        return None

    def require(self, column: str, record: Row) -> Json:
        """Return `record[column]`, or raise the error of `missing`."""
        if column not in record:
            raise self.missing(column, record)
        return record[column]

    def missing(self, column: str, record: Row) -> MorphError:
        """Build the error for a `record` that lacks `column`."""
        has = ", ".join(repr(name) for name, value in record.items() if value is not None) or "none"
        return MorphError(f"The {self.name} task needs the column {column!r}; this row has {has}.")


def is_messages(value: Json) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _row_texts(row: Row) -> list[str]:
    """The text of each turn of the prompt, then of the completion."""
    prompt = row["prompt"]
    turns = [prompt] if isinstance(prompt, str) else [text_of([{"content": item.get("content")}]) for item in prompt]
    return [text for text in (*turns, text_of(row.get("completion"))) if text]


def check_split(split: str) -> None:
    if split not in ("train", "test"):
        raise unknown("split", split, ("train", "test"))


def check_count(option: str, value: object, low: int = 1, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise MorphError(f"The task option `{option}` must be a whole number {bounds}, not {value!r}.")


def check_sizes(seed: object, train_size: object, test_size: object) -> None:
    check_count("seed", seed, low=0)
    for option, size in (("train_size", train_size), ("test_size", test_size)):
        if size is not None:
            check_count(option, size)


def check_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise MorphError(f"The task option `{option}` takes true or false, not {value!r}.")


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]
