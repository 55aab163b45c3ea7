"""The hooks through which a feature takes part in `eval`, `mine` and `chat`. Each does nothing by default."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from morph_trl.feature import Components, detect, hook_classes
from morph_trl.models.saved import saved_features
from morph_trl.utils.types import JsonDict, Model, Row, Tokenizer

if TYPE_CHECKING:
    from datasets import Dataset

    from morph_trl.evaluation.completions import Decoding, Sample
    from morph_trl.evaluation.conversation import Conversation, TextStream
    from morph_trl.evaluation.references import References
    from morph_trl.evaluation.results import Evaluation
    from morph_trl.tasks.base import Task
    from morph_trl.utils.types import Message

Ablations: TypeAlias = str | int | Sequence[str | int] | None
Tools: TypeAlias = str | Callable | Sequence[str | Callable] | None
Scorer: TypeAlias = Callable[[Sequence[Row]], list[float]]


@dataclass(frozen=True)
class FeatureOptions:
    """The arguments of `evaluate` and the flags of `chat` that only features read. None selects the default."""

    verifier: str | PathLike[str] | None = None
    ablations: Ablations = None
    tools: Tools = None
    max_tool_calls: int | None = None
    skill: str | None = None
    document: str | None = None
    images: list[str] | None = None
    videos: list[str] | None = None


NO_OPTIONS = FeatureOptions()


class EvaluationFeature:
    """A feature's part in `eval` and `mine`. The constructor validates the options."""

    module: ClassVar[str] = "evaluation"

    def __init__(self, options: FeatureOptions) -> None:
        self.options = options

    # Before any weights load.

    def check(self, paths: Sequence[str]) -> None:
        """Refuse options that do not fit the saved models at `paths`. It is empty for a model in memory."""

    def check_rows(self, components: Components, rows: Iterable[Row]) -> None:
        """Refuse rows that a model with `components` cannot take."""

    def attachment_columns(self, components: Components) -> list[str | None]:
        """The dataset columns that `components` read. The files that they name are checked up front."""
        return []

    def prepare_dataset(self, dataset: Dataset, record: JsonDict) -> Dataset:
        """Rewrite reference answers to the form that the model was trained to give. `record` is its run's."""
        return dataset

    def prepare_rows(self, tokenizer: Tokenizer, task: Task, rows: list[Row]) -> list[Row]:
        """Add columns to `rows`. The grader and the output see them too."""
        return rows

    def setup_references(self, references: References) -> None:
        """Adjust the prompts and the token budget of an evaluation that has no task."""

    # With a loaded model.

    def setup_model(self, model: Model, paths: Sequence[str]) -> None:
        """Called after `eval` has loaded `model`, one of the saved models at `paths` or their base."""

    def model_inputs(self, model: Model, tokenizer: Tokenizer, rows: list[Row], warn: bool) -> list[Row]:
        """`rows` as the model gets them, with attachments in their prompts. `warn` reports those it cannot read."""
        return rows

    def wrap_prompts(self, model: Model, rows: list[Row], prompt_ids: list[list[int]]) -> list[list[int]]:
        """Rewrite the token ids of the prompts, one for each of `rows`."""
        return prompt_ids

    def generate(
        self, model: Model, tokenizer: Tokenizer, task: Task, rows: list[Row], decoding: Decoding, progress: str | None
    ) -> list[Sample] | None:
        """Every sample, grouped by row, if this feature takes over generation."""
        return None

    def annotate(self, graded: Row, index: int) -> None:
        """Add columns and metrics to a graded sample of row `index` of the last call of `model_inputs`."""

    def log_probs(
        self, model: Model, rows: list[Row], compute: Callable[[list[int]], list[float]]
    ) -> list[float] | None:
        """Each row's log-probability, if this feature must call `compute`, which takes indices into `rows`, itself."""
        return None

    def load_verifier(self, model: Model, tokenizer: Tokenizer) -> Scorer | None:
        """A function that gives each row's probability of being correct, for best-of-n."""
        return None

    def extend_rows(self, model: Model, tokenizer: Tokenizer, graded: list[Row]) -> None:
        """Add columns and metrics to all graded rows of an evaluation, in place."""

    def after_evaluation(self, model: Model, evaluation: Evaluation, rerun: Callable[..., Evaluation]) -> None:
        """Add to `evaluation`. `rerun` repeats its generation and grading, within a lower token limit if given one."""

    def wrap_pair(self, pair: Row, chosen: Row) -> Row:
        """Rewrite a mined preference pair. `chosen` is the graded sample on its chosen side."""
        return pair


class ChatFeature:
    """A feature's part in `chat`. The constructor validates the options and configures `chat`, with no weights."""

    module: ClassVar[str] = "evaluation"

    def __init__(self, chat: Conversation) -> None:
        self.chat = chat

    def before_answer(self, model: Model, text: str) -> str:
        """The user's message as the model gets it for this answer. The history keeps the original."""
        return text

    def wrap_messages(self, prompt: str | list[Message]) -> str | list[Message]:
        """Rewrite the whole prompt before it is tokenized."""
        return prompt

    def wrap_prompt(self, model: Model, prompt_ids: list[int]) -> list[int]:
        """Rewrite the prompt's token ids."""
        return prompt_ids

    def reasoning(self, model: Model, prompt_ids: list[int]) -> str:
        """Reasoning that the model does not write, to show before its answer."""
        return ""

    def continue_answer(
        self, first: TextStream, generate: Callable[[list[Message]], TextStream]
    ) -> tuple[list[Message], bool] | None:
        """The answer's turns and whether it finished, if the feature can add turns after the `first`.

        `generate` streams the next turn, given those of the answer so far.
        """
        return None


def feature_names(
    options: FeatureOptions = NO_OPTIONS,
    *,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    task: Task | None = None,
    rows: Iterable[Row] = (),
    paths: Iterable[str | PathLike[str]] = (),
) -> set[str]:
    """The features that these switch on. `paths` are saved models."""
    given = {name for name, value in vars(options).items() if value is not None}
    if options.ablations == "none":  # as during training, whatever the model
        given.remove("ablations")
    signs = [*given, *getattr(tokenizer, "init_kwargs", ())]
    if getattr(task, "grades_calls", False):
        signs.append("grades_calls")
    names = detect(options=signs, columns=given.union(*rows), model=model)
    return {*names}.union(*map(saved_features, paths))


def evaluation_features(names: Iterable[str], options: FeatureOptions = NO_OPTIONS) -> list[EvaluationFeature]:
    return [cls(options) for cls in hook_classes(EvaluationFeature, {*names}).values()]


def check_rows(components: Components, rows: Iterable[Row]) -> None:
    """Refuse rows that a model with `components` cannot take, such as those with an unknown skill. Opens no files."""
    for feature in evaluation_features(detect(options=["components"] if components else [])):
        feature.check_rows(components, rows)


def model_inputs(
    model: Model, tokenizer: Tokenizer, rows: list[Row], features: list[EvaluationFeature] | None = None
) -> list[Row]:
    """`rows` with their attachments in their prompts. Without `features`, they are detected and nothing is logged."""
    # In reverse, so that passages are retrieved for a question before it holds image markers.
    for feature in reversed(evaluation_features(feature_names(rows=rows)) if features is None else features):
        rows = feature.model_inputs(model, tokenizer, rows, warn=features is not None)
    return rows
