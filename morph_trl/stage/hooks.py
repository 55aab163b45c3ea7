"""How features take part in recipes: `StageFeature` hooks into training, and `StageKind` adds a pipeline stage."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import ClassVar

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, Trainer

from morph_trl.data.holdout import Holdout
from morph_trl.data.job import Job
from morph_trl.data.settings import Settings
from morph_trl.data.templates import columns_of
from morph_trl.feature import Components, Rows, RunSetup, detect, hook_classes
from morph_trl.models.loading import load_tokenizer
from morph_trl.models.saved import adapter_base, base_config, saved_components, saved_features
from morph_trl.stage.options import Stage
from morph_trl.utils.types import JsonDict


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a stage's starting model without its weights.

    Args:
        path: The model on disk or on the Hub; for a predicted model, its nearest ancestor. None if from scratch.
        config: The model's config; for an adapter, its base's.
        features: The features that it was saved with.
        predicted: Whether it is the output of an earlier pipeline stage that has not run yet.
    """

    path: str | None
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    is_adapter: bool
    components: Components
    features: set[str]
    predicted: bool = False

    @classmethod
    def of(cls, path: str, revision: str | None = None, trust_remote_code: bool = False) -> "ModelInfo":
        tokenizer = load_tokenizer(path, trust_remote_code=trust_remote_code, revision=revision)
        config, is_adapter = base_config(path, revision, trust_remote_code), adapter_base(path, revision) is not None
        return cls(
            path, tokenizer, config, is_adapter, saved_components(path, revision), saved_features(path, revision)
        )


@dataclass
class Inputs:
    """Everything that a stage's trainer needs except the weights."""

    train: Rows
    tokenizer: PreTrainedTokenizerBase
    held_out: "Rows | None" = None
    holdout: Holdout | None = None  # how `eval_fraction` chose those rows
    components: Components = field(default_factory=dict)  # of the adapter that will be saved
    inherited: Components = field(default_factory=dict)  # of the starting adapter
    rewards: list[str] = field(default_factory=list)
    tools: list[Callable] = field(default_factory=list)  # the functions that rollouts may call
    template: str = "none"  # the name of the chat template in use
    summary: str = ""  # the short form of `morph-trl inspect`
    notes: list[str] = field(default_factory=list)  # logged under the summary
    warnings: list[str] = field(default_factory=list)  # about the data; the run repeats them in its closing lines
    unmeasured: list[str] = field(default_factory=list)  # the work that a dry run's estimates leave out
    features: list["StageFeature"] = field(default_factory=list)
    run: RunSetup | None = None
    settings: Settings = field(default_factory=Settings)  # under which the rows are tokenized

    @property
    def report(self) -> str:
        return "\n  ".join([self.summary, *self.notes])

    @property
    def datasets(self) -> list[Rows]:
        return [rows for rows in (self.train, self.held_out) if rows is not None]

    def map(self, change: Callable[[Rows], Rows]) -> None:
        """Apply `change` to the training and the held-out rows."""
        self.train, self.held_out = change(self.train), self.held_out and change(self.held_out)


class StageFeature:
    """A feature's or a method's hooks into a training stage, in the order of calling. They do nothing by default."""

    module: ClassVar[str] = "stage"

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def read_options(self) -> None:
        """Parse the feature's options, right after the flags and the YAML."""

    def check_launch(self) -> None:
        """Refuse a launch, such as a sharded one, under which the feature cannot work."""

    def check_model(self, start: ModelInfo) -> None:
        """Refuse a starting model that the stage cannot train with this feature."""

    def job(self) -> Job | None:
        """The job that the new model carries on, in place of the starting model's."""
        return None

    def transform(self, inputs: Inputs) -> None:
        """Rewrite the rows, or add to `inputs.components`, before the run is set up."""

    def complete(self, inputs: Inputs) -> None:
        """Add to `inputs` once the rows have passed their checks."""

    def columns_read(self, inputs: Inputs) -> set[str]:
        """The columns that the feature reads, which must not be reported as unused."""
        return set()

    def load_reward(self, name: str) -> Callable | None:
        """The reward called `name`, if it is this feature's."""
        return None

    def before_loading(self, inputs: Inputs) -> None:
        """Do what needs the memory that the model is about to take."""

    def after_loading(self, model: PreTrainedModel) -> None:
        """Change the starting model before the trainer gets it."""

    def setup_trainer(self, trainer: Trainer, inputs: Inputs) -> None:
        """Add callbacks."""

    def report(self, metrics: dict[str, JsonDict]) -> None:
        """Log the feature's metrics from the last held-out evaluation, and whatever else it has to say at the end."""

    def predict(self, result: ModelInfo, mined: str | None) -> ModelInfo:
        """Adjust `result`, the model that the stage is expected to save, when a pipeline is checked up front.

        `mined` is the format of the rows that an earlier stage will write for this one, if any.
        """
        return result


@dataclass(frozen=True)
class StageKind:
    """A kind of pipeline stage that a feature registers in `feature.STAGE_KINDS`. It runs on the main process only.

    Args:
        run: `run(model_path, folder, **options)` writes into `folder`, and returns flat facts for the report. Its
            keyword-only parameters are the stage's options. They include `task` and `data`, of which one is given.
        check: `check(model, **options)` makes every check that needs no weights, and returns the predicted output.
        files: The files that it writes, by role. The report shows the "picture". Empty if it writes a model.
    """

    run: Callable[..., JsonDict]
    check: Callable[..., ModelInfo]
    files: dict[str, str] = field(default_factory=dict)


def feature_names(stage: Stage, inputs: Inputs | None = None) -> set[str]:
    """The features that the stage's method and options switch on, and with `inputs` those that its data does."""
    options = [name for name, value in stage.given.items() if value] + ["tool_use"] * stage.uses_tool_use
    options += stage.data.reward_funcs or ()
    names = {*detect(options=options, components=stage.components), *filter(None, [stage.method.feature])}
    if inputs is not None:
        columns = [column for rows in inputs.datasets for column in columns_of(rows)]
        names.update(detect(options=inputs.tokenizer.init_kwargs, columns=columns, components=inputs.components))
    return names


def stage_features(stage: Stage, inputs: Inputs | None = None, also: Collection[str] = ()) -> list[StageFeature]:
    """The hooks of the stage's method, then those of its features."""
    own = [resolve_name(stage.method.stage_hooks)] if stage.method.stage_hooks else []
    return [cls(stage) for cls in (*own, *hook_classes(StageFeature, {*feature_names(stage, inputs), *also}).values())]
