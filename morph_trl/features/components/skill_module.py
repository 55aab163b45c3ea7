"""`skill_module`: FiLM (Perez et al., 2018) on the residual stream, conditioned on a row's `skill_token`.

The paper computes the scale and shift with a network. Here they are looked up by skill, and a row with none gets zeros.

A skill that is added to a trained adapter has no shared weight to adapt. It gets an expert instead: a bottleneck
adapter (Houlsby et al., 2019) before every layer, which only its own rows pass through. See `adding`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad, silu

from morph_trl.features.components.base import Component, ComponentConfig, ForwardPass, Host
from morph_trl.features.components.marks import FIRST_SKILL, NO_SKILL, SKILL
from morph_trl.utils.errors import MorphError, unknown

_GAIN = 4.0  # raises the effective learning rate: a step on a vector changes the output less than one on a matrix


@dataclass(frozen=True)
class SkillModuleConfig(ComponentConfig):
    name = "skill_module"
    learns_from = "skills"
    skills: tuple[str, ...] = ()  # a trainer fills them in from the data
    layers: tuple[int, ...] | None = None  # default: up to four, evenly spaced from the first
    added: tuple[str, ...] = ()  # the last of `skills`, which have experts; `add_skills` fills them in
    rank: int = 16  # of an expert

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = SKILL.largest - FIRST_SKILL + 1
        self.require(len(self.skills) <= limit, "skills", f"at most {limit} names")
        self.require(self.skills[len(self.skills) - len(self.added) :] == self.added, "added", "the last of `skills`")

    def adding(self, skills: Sequence[str]) -> Self:
        """Return a copy that has an expert for each of `skills`."""
        new = tuple(skill for skill in dict.fromkeys(skills) if skill not in self.added)
        if shared := [skill for skill in new if skill in self.skills]:
            raise MorphError(
                f"The adapter has the skill {shared[0]!r} from its first training, in weights that the others share. "
                "Train it without adding it, or add it under another name."
            )
        return replace(self, skills=self.skills + new, added=self.added + new)

    def number(self, skill: str | None) -> int:
        """Return the `SKILL` mark for `skill`, or refuse an unknown one."""
        if skill is None or skill == "":
            return NO_SKILL
        if str(skill) not in self.skills:
            error = unknown("skill", str(skill), self.skills)
            if "Known:" not in str(error):
                error.args = (f"{error} Known: {', '.join(self.skills) or 'none'}.",)
            raise error
        return FIRST_SKILL + self.skills.index(str(skill))


class _Expert(nn.Module):
    def __init__(self, host: Host, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(host.depth, rank, host.hidden) * host.hidden**-0.5)
        self.up = nn.Parameter(torch.zeros(host.depth, rank, host.hidden))

    def forward(self, layer: int, unit: Tensor) -> Tensor:
        return silu(linear(unit.to(self.down.dtype), self.down[layer])) @ self.up[layer] / self.up.shape[1] ** 0.5


class SkillModule(Component):
    config_class = SkillModuleConfig
    config: SkillModuleConfig

    def __init__(self, config: SkillModuleConfig, host: Host) -> None:
        super().__init__(config, host)
        self.host = host
        self.film_layers = host.layers(config.name, config.layers, [*{host.depth * i // 4 for i in range(4)}])
        first_skills = len(config.skills) - len(config.added)
        self.modulations = nn.Parameter(torch.zeros(len(self.film_layers), first_skills, 2 * host.hidden))
        self.experts = nn.ModuleList()
        self.grow(config)

    def grow(self, config: SkillModuleConfig) -> None:
        """Take on `config`, which is this module's with more skills added."""
        new = [_Expert(self.host, config.rank) for _ in config.added[len(self.experts) :]]
        self.experts.extend(expert.to(self.modulations.device) for expert in new)
        self.config, self.stream_layers = config, tuple(range(self.host.depth)) if config.added else self.film_layers

    def annotate(self, cells: np.ndarray, before: int | None) -> np.ndarray:
        skills = np.concatenate([[SKILL.get(before or 0)], SKILL.get(cells)])
        latest = np.maximum.accumulate(np.where(skills > 0, np.arange(len(skills)), 0))
        return SKILL.put(cells, skills[latest[1:]])

    def write(self, layer: int, unit: Tensor, state: ForwardPass) -> Tensor:
        skills, update = SKILL.get(state.cells), torch.zeros_like(unit)
        if layer in self.film_layers:
            table = pad(self.modulations[self.film_layers.index(layer)] * _GAIN, (0, 0, FIRST_SKILL, len(self.experts)))
            scale, shift = embedding(skills, table).chunk(2, dim=-1)  # each [batch, tokens, hidden]
            update = scale * unit + shift
        for number, expert in enumerate(self.experts, FIRST_SKILL + self.modulations.shape[1]):
            update = update + expert(layer, unit) * (skills == number)[..., None]
        return update
