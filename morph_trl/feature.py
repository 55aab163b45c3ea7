"""The seam between the core and the optional features. The core imports nothing from `morph_trl.features`.

A feature is a folder and a line in `FEATURES`, which says what switches it on. Each layer of the core has one class of
hooks that do nothing by default. A feature subclasses those that it needs, each in a module of its own:

    data.py        `data.hooks.DataFeature`              columns of files
    model.py       `models.hooks.ModelFeature`           loading, scoring, sampling, export
    evaluation.py  `evaluation.hooks.EvaluationFeature`  `eval` and `mine`; `ChatFeature` for `chat`
    training.py    `Feature`, below                      a trainer, from Python or from a recipe
    stage.py       `stage.hooks.StageFeature`            a recipe's options
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar

from morph_trl.methods import Method
from morph_trl.utils.types import JsonDict, Kwargs

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from torch import Tensor, nn
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase, Trainer, TrainingArguments

Rows: TypeAlias = "Dataset | IterableDataset"
Loss: TypeAlias = "Tensor | tuple[Tensor, object]"  # with the model's outputs under `return_outputs`
Components: TypeAlias = dict[str, Any]  # each component's config by its name. Only features look inside a config


@dataclass(frozen=True)
class FeatureEntry:
    """Where a feature is, and the triggers that switch it on. Any one trigger is enough.

    Args:
        package: Imported only when the feature is needed.
        options: Recipe keys, arguments of a trainer or a command, and keys of `tokenizer_config.json`.
        columns: Columns of the dataset.
        components: Components of the adapter.
        files: Files that the feature saves beside a model's weights.
        attributes: Attributes that the feature puts on a module of a loaded model.
        settings: Settings in a run's record that show its model to need the feature, even if a file is missing.
    """

    package: str
    options: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    components: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()


# Hooks are called in this order.
FEATURES = {
    "latent": FeatureEntry(
        "morph_trl.features.latent",
        options=("ablations", "answer_only"),
        files=("latent.safetensors",),
        attributes=("latent_loop",),
        settings=("num_latents",),
    ),
    "tools": FeatureEntry(
        "morph_trl.features.tools",
        options=("tools", "environment_factory", "tool_use", "max_tool_calls", "morph_tools", "grades_calls"),
        columns=("tools",),
    ),
    "components": FeatureEntry(
        "morph_trl.features.components",
        options=("components", "verifier", "skill", "add_skills"),
        columns=("document", "images", "videos"),
        attributes=("lora_morph",),
    ),
    "media": FeatureEntry(
        "morph_trl.features.media",
        columns=("images", "videos", "image", "video"),
        components=("multimodal_fusion", "video_module"),
    ),
    "documents": FeatureEntry("morph_trl.features.documents", columns=("document",), components=("document_module",)),
    "pruning": FeatureEntry(
        "morph_trl.features.pruning",
        options=("prune_every",),
        files=("expert_masks.json",),
        attributes=("expert_mask",),
    ),
}
# What a feature adds to a table of the core, as `module:name`.
STAGE_KINDS = {
    "experts": "morph_trl.features.pruning.commands:SURVEY",
    "prune": "morph_trl.features.pruning.commands:PRUNE",
}
COMPONENTS = {
    "document_module": "morph_trl.features.documents.document_module:DocumentModule",
    "multimodal_fusion": "morph_trl.features.media.multimodal_fusion:MultimodalFusion",
    "video_module": "morph_trl.features.media.video_module:VideoModule",
}
FUNCTIONS = {
    "CallFormat": "morph_trl.features.tools.calls:CallFormat",
    "ablation_rows": "morph_trl.features.latent.evaluation:ablation_rows",
    "add_calculator_calls": "morph_trl.features.tools.notes:add_calculator_calls",
    "announced_skills": "morph_trl.features.components.announced:announced_skills",
    "check_judge": "morph_trl.features.components.judge:check_judge",
    "morph_stage": "morph_trl.features.components.recipe:morph_stage",
    "read_components": "morph_trl.features.components.config:read_components",
    "switched_off": "morph_trl.features.components:switched_off",
    "verifier_reward": "morph_trl.features.components.judge:verifier_reward",
}
TASKS = {
    "digits": "morph_trl.features.media.tasks.digits:Digits",
    "motion": "morph_trl.features.media.tasks.motion:Motion",
    "multiplication": "morph_trl.features.tools.tasks.multiplication:Multiplication",
    "tool_calls": "morph_trl.features.tools.tasks.tool_calls:ToolCalls",
}


def detect(
    *,
    options: Iterable[str] = (),
    columns: Iterable[str] = (),
    components: Iterable[str] = (),
    has_file: Callable[[str], object] | None = None,
    model: nn.Module | None = None,
) -> list[str]:
    """The names of the features that these triggers switch on. Imports none. Any component switches `components` on."""
    columns, components = set(columns), set(components)
    options = {*options, *(["components"] if components else [])}
    modules = [] if model is None else list(model.modules())
    return [
        name
        for name, entry in FEATURES.items()
        if options.intersection(entry.options)
        or columns.intersection(entry.columns)
        or components.intersection(entry.components)
        or any(key in vars(module) or key in module._modules for key in entry.attributes for module in modules)
        or (has_file is not None and any(map(has_file, entry.files)))
    ]


class _Hooks(Protocol):
    module: ClassVar[str]


HooksT = TypeVar("HooksT", bound=_Hooks)


def hook_classes(base: type[HooksT], names: Collection[str]) -> dict[str, type[HooksT]]:
    """Import the subclass of `base` of each feature in `names` that has one, from the module that `base` names."""
    classes = {}
    for name, entry in FEATURES.items():
        if name in names and find_spec(path := f"{entry.package}.{base.module}"):
            defined = (value for value in vars(import_module(path)).values() if isinstance(value, type))
            (classes[name],) = (cls for cls in defined if base in cls.__mro__ and cls.__module__ == path)
    return classes


@dataclass
class RunSetup:
    """What is known of a training run before its weights load. A recipe builds one, or else the trainer does.

    Args:
        method: The trainer's record.
        args: The trainer's config.
        config: The model's config; for an adapter, its base's.
        train: The training rows, not yet tokenized.
        held_out: Each evaluation dataset.
        components: Those of the starting adapter, or else those asked of a new one. `check` narrows them.
        new_adapter: Whether `components` are for an adapter that does not exist yet.
        text_only: False for a vision-language model, whose rows TRL prepares itself.
        init_kwargs: The trainer's arguments, when it is built from Python.
        data_settings: Fields of `data.settings.Settings` that the run or a feature overrides.
        notes: What `check` has to tell the user, in lower case and without a full stop.
        reported: Whether the summary of the data is in the log already, as a recipe's is, with files and lines.
    """

    method: Method
    args: TrainingArguments
    config: PreTrainedConfig
    train: Rows | None
    held_out: list[Rows] = field(default_factory=list)
    components: Components = field(default_factory=dict)
    new_adapter: bool = False
    text_only: bool = True
    init_kwargs: Kwargs = field(default_factory=dict)
    data_settings: Kwargs = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    reported: bool = False
    features: dict[str, Feature] = field(default_factory=dict)

    @property
    def from_recipe(self) -> bool:
        return not self.init_kwargs

    def add_features(self, names: Collection[str]) -> None:
        """Switch on those of `names` that are not on yet, and let each check the run."""
        added = {name: cls(self) for name, cls in hook_classes(Feature, set(names) - set(self.features)).items()}
        self.features = {name: found for name in FEATURES if (found := self.features.get(name, added.get(name)))}
        for feature in added.values():
            feature.check()


class Feature:
    """A feature's part in one training run. The trainer calls these in about this order."""

    module: ClassVar[str] = "training"
    runs_forward = False  # whether it replaces the model's forward pass, so that no fast path is installed
    keeps_direct_layers = False  # whether the backbone still runs on them, and so gains from bf16 on a CPU

    def __init__(self, run: RunSetup) -> None:
        self.run = run

    def check(self) -> None:
        """Refuse an unsupported combination, and adjust `run.components` and `run.data_settings`. Loads no weights."""

    def configure(self, init_kwargs: Kwargs) -> None:
        """Change the trainer's arguments. The tokenizer has its template, and the rows are as they were given."""

    def prepare(self, dataset: Rows, tokenizer: PreTrainedTokenizerBase) -> Rows:
        """Rewrite rows before they are tokenized."""
        return dataset

    def finish(self, dataset: Rows) -> Rows:
        """Rewrite rows after they are tokenized."""
        return dataset

    def before_init(self, init_kwargs: Kwargs) -> None:
        """Change the trainer's arguments last, right before TRL's constructor gets them."""

    def after_failed_init(self, init_kwargs: Kwargs) -> None:
        """Undo what `before_init` did to the caller's objects."""

    def setup_model(self, trainer: Trainer) -> None:
        """Called once, after TRL has wrapped the policy and the reference, and before either runs."""

    def parameter_counts(self, model: nn.Module) -> dict[str, int]:
        """The feature's trainable parameters, by the name under which the log and the run's record list them."""
        return {}

    def fingerprint(self, model: nn.Module) -> object:
        """Whatever changes `model`'s outputs besides its weights and config, for the key of DPO's reference cache."""
        return None

    def load(self, trainer: Trainer, checkpoint: Path) -> None:
        """Restore what the feature keeps in a checkpoint, after the weights."""

    def wrap_prompts(self, rows: list[JsonDict], prompt_ids: list[list[int]]) -> list[list[int]]:
        """Rewrite the token ids of the prompts that GRPO completes, one for each of `rows`."""
        return prompt_ids

    def wrap_loss(self, compute: Callable[[], Loss], inputs: Mapping[str, Tensor], num_items: Tensor | None) -> Loss:
        """Run the forward pass of one batch by calling `compute`, and add to its loss."""
        return compute()

    def after_evaluation(self, metrics: dict[str, float], prefix: str) -> None:
        """Correct the metrics of an evaluation loop in place."""
