"""Adds a skill to a trained adapter. Only the skill's own expert trains, so the earlier skills cannot change."""

from collections.abc import Sequence

from datasets import Dataset
from torch import nn

from morph_trl.data.summary import STREAM_SAMPLE
from morph_trl.data.templates import first_rows
from morph_trl.feature import Components, Rows
from morph_trl.features.components.active import active_components
from morph_trl.features.components.skill_module import SkillModule
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Model


def add_skills(model: Model, *skills: str) -> None:
    """Give each skill a low-rank expert, and freeze all else. Then train with `MorphSFTTrainer` on its rows alone.

    Args:
        model: A PEFT model with a `skill_module`.
        *skills: New skills, or ones that were added before and are to train on.
    """
    active = active_components(model)
    config = model.active_peft_config if active else None
    grown = with_skills(config.components if config else {}, skills)
    assert active and config and isinstance(module := active.components["skill_module"], SkillModule)
    config.components = grown
    module.grow(grown["skill_module"])
    active.controls.learning = skills
    freeze_earlier_skills(model)


def with_skills(components: Components, skills: Sequence[str]) -> Components:
    """Return an adapter's component configs as they are after `add_skills`."""
    if "skill_module" not in components:
        raise MorphError(
            "Skills are added to an adapter that has a skill_module, and this model has none. Train one with "
            "`--components skill_module`, on rows that have a `skill_token`."
        )
    if not skills:
        raise MorphError("Name at least one skill to add.")
    return components | {"skill_module": components["skill_module"].adding(skills)}


def skills_being_added(model: nn.Module | str) -> tuple[str, ...]:
    active = None if isinstance(model, str) else active_components(model)
    return active.controls.learning if active else ()


def freeze_earlier_skills(model: nn.Module) -> None:
    """Call again after PEFT has set or loaded an adapter, which makes all of it trainable."""
    active = active_components(model)
    if active and active.controls.learning and isinstance(module := active.components["skill_module"], SkillModule):
        model.requires_grad_(False)
        for skill in active.controls.learning:
            module.experts[module.config.added.index(skill)].requires_grad_(True)


def check_only_skills(dataset: Rows, skills: Sequence[str]) -> None:
    """Refuse rows that would train nothing, and skills that no row would train."""
    if isinstance(dataset, Dataset):
        values = dataset.unique("skill_token") if "skill_token" in dataset.column_names else [None]
    else:
        values = [row.get("skill_token") for row in first_rows(dataset, STREAM_SAMPLE)]
    found = {"" if value is None else str(value) for value in values}
    if others := sorted(found - {*skills}):
        kind = f"the `skill_token` {others[-1]!r}" if others[-1] else "no `skill_token`"
        raise MorphError(f"Only {', '.join(skills)} will train, but some rows have {kind}. Leave those rows out.")
    if missing := [skill for skill in skills if skill not in found]:
        raise MorphError(f"No row has the `skill_token` {missing[0]!r}, so that skill would not be learned.")
