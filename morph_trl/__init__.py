"""Fast, checked post-training of small language models on TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from morph_trl import _compat

if TYPE_CHECKING:
    from morph_trl.data.collator import MorphCollator
    from morph_trl.data.read import read_dataset
    from morph_trl.features.components.config import MorphConfig
    from morph_trl.features.latent.config import LatentConfig
    from morph_trl.features.latent.trainer import LatentTrainer
    from morph_trl.features.pruning.callback import ExpertPruningCallback
    from morph_trl.features.tools.evaluation import generate_with_tools
    from morph_trl.models.loading import load_model
    from morph_trl.tasks import get_task
    from morph_trl.trainers.distillation.config import MorphDistillationConfig
    from morph_trl.trainers.distillation.trainer import MorphDistillationTrainer
    from morph_trl.trainers.dpo import MorphDPOConfig, MorphDPOTrainer
    from morph_trl.trainers.grpo import MorphGRPOTrainer
    from morph_trl.trainers.grpo_config import MorphGRPOConfig
    from morph_trl.trainers.kto import MorphKTOConfig, MorphKTOTrainer
    from morph_trl.trainers.sft import MorphSFTConfig, MorphSFTTrainer

__all__ = [
    "ExpertPruningCallback",
    "LatentConfig",
    "LatentTrainer",
    "MorphCollator",
    "MorphConfig",
    "MorphDPOConfig",
    "MorphDPOTrainer",
    "MorphDistillationConfig",
    "MorphDistillationTrainer",
    "MorphGRPOConfig",
    "MorphGRPOTrainer",
    "MorphKTOConfig",
    "MorphKTOTrainer",
    "MorphSFTConfig",
    "MorphSFTTrainer",
    "generate_with_tools",
    "get_task",
    "load_model",
    "read_dataset",
]

# Imported on first use, so that `morph-trl --help` does not wait for torch.
_HOMES = {
    "ExpertPruningCallback": "features.pruning.callback",
    "LatentConfig": "features.latent.config",
    "LatentTrainer": "features.latent.trainer",
    "MorphCollator": "data.collator",
    "MorphConfig": "features.components.config",
    "MorphDPOConfig": "trainers.dpo",
    "MorphDPOTrainer": "trainers.dpo",
    "MorphDistillationConfig": "trainers.distillation.config",
    "MorphDistillationTrainer": "trainers.distillation.trainer",
    "MorphGRPOConfig": "trainers.grpo_config",
    "MorphGRPOTrainer": "trainers.grpo",
    "MorphKTOConfig": "trainers.kto",
    "MorphKTOTrainer": "trainers.kto",
    "MorphSFTConfig": "trainers.sft",
    "MorphSFTTrainer": "trainers.sft",
    "generate_with_tools": "features.tools.evaluation",
    "get_task": "tasks",
    "load_model": "models.loading",
    "read_dataset": "data.read",
}
_compat.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'morph_trl' has no attribute {name!r}")
    return getattr(import_module(f"morph_trl.{_HOMES[name]}"), name)
