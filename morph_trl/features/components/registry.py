"""The component classes by name. Where several act at one place, they do so in this order."""

from collections import UserDict
from pkgutil import resolve_name

from morph_trl import feature
from morph_trl.features.components.base import Component
from morph_trl.features.components.code_bias import CodeBias
from morph_trl.features.components.coordinator import Coordinator
from morph_trl.features.components.depth_module import DepthModule
from morph_trl.features.components.memory import Memory
from morph_trl.features.components.mod import Mod
from morph_trl.features.components.moe_block import MoeBlock
from morph_trl.features.components.reasoner import Reasoner
from morph_trl.features.components.scratchpad import Scratchpad
from morph_trl.features.components.skill_module import SkillModule
from morph_trl.features.components.verifier import Verifier
from morph_trl.utils.types import JsonDict

_CLASSES: tuple[type[Component], ...] = (
    SkillModule,
    CodeBias,
    Scratchpad,  # after the others that annotate, because its positions copy the previous cell
    Memory,
    Reasoner,
    DepthModule,
    MoeBlock,
    Mod,
    Coordinator,
    Verifier,
)


class _Registry(UserDict):
    """Imports the components of other features on first use, from `feature.COMPONENTS`."""

    def __getitem__(self, name: str) -> type[Component]:
        entry = self.data[name]
        return resolve_name(entry) if isinstance(entry, str) else entry


FOR_TEXT = {component.config_class.name: component for component in _CLASSES}  # these need no attached files
COMPONENTS = _Registry(FOR_TEXT | feature.COMPONENTS)
# `--components recommended`, with their options. docs/components.md has the measurements behind it.
RECOMMENDED: dict[str, JsonDict | None] = {
    "skill_module": None,
    "memory": {"layer": 0, "slots": 16384},
    "reasoner": {"lookup": "pointer", "width": 128, "iterations": 6},
    "verifier": {"depth": 0.4, "refit_epochs": 6},
}
