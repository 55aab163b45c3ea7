"""The training methods. The CLI, the pipeline and the data code read these records, and never compare a method's name.

A new method is a trainer file (see `trainers/dpo.py`), a record in `METHODS`, and a launch script in `recipes/`.
"""

from dataclasses import dataclass
from enum import StrEnum
from pkgutil import resolve_name

from morph_trl.utils.errors import unknown


class DatasetType(StrEnum):
    """What a method trains on, after TRL's dataset types."""

    SUPERVISED = "supervised"  # text, conversations, or prompts with completions
    PREFERENCE = "preference"  # `chosen` and `rejected`
    UNPAIRED = "unpaired"  # answers with a `label`, good or bad
    PROMPT_ONLY = "prompt_only"  # the model writes the completions, and rewards score them


@dataclass(frozen=True)
class Method:
    """One trainer, and what the rest of the package must know about it.

    Args:
        name: Its command, and its kind of stage in a pipeline.
        summary: Its line in `morph-trl --help`.
        trainer: `module:Class`, imported on first use. The class names its config in `config_class`.
        dataset_type: What its rows hold.
        learning_rate: A recipe's default when all weights are trained.
        adapter_learning_rate: A recipe's default under LoRA.
        uses_reference: Whether its loss compares the policy with the starting model.
        feature: The key in `morph_trl.feature.FEATURES` of the feature that it belongs to, if any.
    """

    name: str
    summary: str
    trainer: str
    dataset_type: DatasetType
    learning_rate: float
    adapter_learning_rate: float
    uses_reference: bool = False
    feature: str | None = None

    @property
    def trainer_class(self) -> type:
        return resolve_name(self.trainer)

    @property
    def config_class(self) -> type:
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
            "morph_trl.trainers.sft:MorphSFTTrainer",
            DatasetType.SUPERVISED,
            learning_rate=2e-5,
            adapter_learning_rate=2e-4,
        ),
        Method(
            "dpo",
            "train on preference pairs",
            "morph_trl.trainers.dpo:MorphDPOTrainer",
            DatasetType.PREFERENCE,
            learning_rate=5e-7,
            adapter_learning_rate=2e-5,
            uses_reference=True,
        ),
        Method(
            "grpo",
            "train on rewards",
            "morph_trl.trainers.grpo:MorphGRPOTrainer",
            DatasetType.PROMPT_ONLY,
            learning_rate=1e-6,
            adapter_learning_rate=2e-5,
            uses_reference=True,
        ),
        Method(
            "kto",
            "train on answers labelled good or bad",
            "morph_trl.trainers.kto:MorphKTOTrainer",
            DatasetType.UNPAIRED,
            learning_rate=1e-6,
            adapter_learning_rate=1e-4,
            uses_reference=True,
        ),
        Method(
            "latent",
            "fine-tune with a few continuous steps of reasoning before the answer",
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
