"""The MORPH components: small trainable modules beside LoRA, chosen by name in `MorphConfig`."""

from morph_trl.features.components.adding import add_skills
from morph_trl.features.components.config import MorphConfig
from morph_trl.features.components.controls import (
    component_names,
    mark,
    parameter_counts,
    read_vocabulary,
    switched_off,
    token_statistics,
    using_iterations,
    using_skill,
    verifier_probabilities,
)
from morph_trl.features.components.dataset import trainable_components

__all__ = [
    "MorphConfig",
    "add_skills",
    "component_names",
    "mark",
    "parameter_counts",
    "read_vocabulary",
    "switched_off",
    "token_statistics",
    "trainable_components",
    "using_iterations",
    "using_skill",
    "verifier_probabilities",
]
