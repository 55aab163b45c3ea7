"""The training methods. The CLI, the pipeline and the data code read these records, and never compare a method's name.

A new method is a trainer file (see `trainers/dpo.py`), a record in `METHODS`, and a launch script in `recipes/`.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from morph_trl.utils.errors import unknown

if TYPE_CHECKING:
    from morph_trl.trainers.config import MorphArguments


class DatasetType(StrEnum):
    """What a method trains on, after TRL's dataset types."""

    SUPERVISED = "supervised"  # text, conversations, or prompts with completions
    PREFERENCE = "preference"  # `chosen` and `rejected`
    UNPAIRED = "unpaired"  # answers with a `label`, good or bad
    PROMPT_ONLY = "prompt_only"  # the model writes the completions


@dataclass(frozen=True)
class Method:
    """One trainer, and what the rest of the package must know about it.

    Args:
        name: Its command, and its kind of stage in a pipeline.
        summary: Its line in `morph-trl --help`.
        title: What a model card calls it.
        trainer: `module:Class`, imported on first use. The class names its config in `config_class`.
        dataset_type: What its rows hold.
        learning_rate: A recipe's default when all weights are trained.
        adapter_learning_rate: A recipe's default under LoRA.
        uses_reference: Whether its loss compares the policy with the starting model.
        uses_rewards: Whether it takes reward functions.
        uses_teacher: Whether it learns from another model's logits, and not from its rows' answers.
        trains_components: Whether its adapter may have MORPH components.
        switch: A field of its config, and the dataset type that it trains on instead when that is set.
        stage_hooks: `module:Class` of a `StageFeature` with what only this method does in a recipe.
        feature: The key in `morph_trl.feature.FEATURES` of the feature that it belongs to, if any.
    """

    name: str
    summary: str
    title: str
    trainer: str
    dataset_type: DatasetType
    learning_rate: float
    adapter_learning_rate: float
    uses_reference: bool = False
    uses_rewards: bool = False
    uses_teacher: bool = False
    trains_components: bool = True
    switch: tuple[str, DatasetType] | None = None
    stage_hooks: str | None = None
    feature: str | None = None

    def under(self, config: object) -> "Method":
        """The record for a run with this config."""
        is_switched = self.switch and getattr(config, self.switch[0], None)
        return replace(self, dataset_type=self.switch[1]) if self.switch and is_switched else self

    @property
    def trainer_class(self) -> type:
        return resolve_name(self.trainer)

    @property
    def config_class(self) -> "type[MorphArguments]":
        return resolve_name(f"{self.trainer}.config_class")

    @property
    def supervised(self) -> bool:
        return self.dataset_type is DatasetType.SUPERVISED

    @property
    def paired(self) -> bool:
        return self.dataset_type is DatasetType.PREFERENCE

    @property
    def labelled(self) -> bool:
        return self.dataset_type is DatasetType.UNPAIRED

    @property
    def needs_bad_answers(self) -> bool:
        """Whether it learns from worse answers too, which a task has only in its pairs."""
        return self.paired or self.labelled

    @property
    def generates(self) -> bool:
        return self.dataset_type is DatasetType.PROMPT_ONLY


METHODS = {
    method.name: method
    for method in (
        Method(
            "sft",
            "fine-tune on responses",
            "supervised fine-tuning (SFT)",
            "morph_trl.trainers.sft:MorphSFTTrainer",
            DatasetType.SUPERVISED,
            learning_rate=2e-5,
            adapter_learning_rate=2e-4,
        ),
        Method(
            "dpo",
            "train on preference pairs",
            "direct preference optimisation (DPO)",
            "morph_trl.trainers.dpo:MorphDPOTrainer",
            DatasetType.PREFERENCE,
            learning_rate=5e-7,
            adapter_learning_rate=2e-5,
            uses_reference=True,
        ),
        Method(
            "grpo",
            "train on rewards",
            "group relative policy optimisation (GRPO)",
            "morph_trl.trainers.grpo:MorphGRPOTrainer",
            DatasetType.PROMPT_ONLY,
            learning_rate=1e-6,
            adapter_learning_rate=2e-5,
            uses_reference=True,
            uses_rewards=True,
        ),
        Method(
            "kto",
            "train on answers labelled good or bad",
            "Kahneman-Tversky optimisation (KTO)",
            "morph_trl.trainers.kto:MorphKTOTrainer",
            DatasetType.UNPAIRED,
            learning_rate=1e-6,
            adapter_learning_rate=1e-4,
            uses_reference=True,
            trains_components=False,
        ),
        Method(
            "distill",
            "train on a teacher's logits",
            "distillation",
            "morph_trl.trainers.distillation.trainer:MorphDistillationTrainer",
            DatasetType.PROMPT_ONLY,
            learning_rate=2e-5,
            adapter_learning_rate=2e-4,
            uses_teacher=True,
            trains_components=False,
            switch=("teacher_top_logits", DatasetType.SUPERVISED),
            stage_hooks="morph_trl.stage.distillation:DistillationStage",
        ),
        Method(
            "latent",
            "fine-tune with a few continuous steps of reasoning before the answer",
            "latent reasoning",
            "morph_trl.features.latent.trainer:LatentTrainer",
            DatasetType.SUPERVISED,
            learning_rate=2e-5,
            adapter_learning_rate=2e-4,
            feature="latent",
        ),
    )
}


def get_method(name: str) -> Method:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
