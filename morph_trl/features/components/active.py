"""The components of a model's active adapter, their run-time settings, and their auxiliary losses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from morph_trl.features.components.base import Component, Examples, ForwardPass, Readings
from morph_trl.features.components.marks import PROMPT_END, SAME_SKILL, SKILL, SLOT, marked
from morph_trl.features.components.skill_module import SkillModule
from morph_trl.models.common import causal_lm
from morph_trl.models.layouts import Layout
from morph_trl.utils.errors import MorphError

ATTRIBUTE = "components"  # the backbone's child module that holds them


@dataclass
class AuxiliaryLosses:
    """Collects the components' losses and metrics over the forward passes of one batch."""

    training: bool
    per_log_prob: float = 0.0  # the weight of these losses in the total, relative to that of a token's log-probability
    examples: int = 0  # in the whole batch; set before the first pass is measured
    labels: Tensor | None = None
    losses: list[Tensor] = field(default_factory=list)  # each pass's share of the mean over examples
    values: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # metrics, [examples] per pass


@dataclass
class Controls:
    """Temporary settings of a model's components. They are never saved."""

    off: frozenset[str] = frozenset()
    skill: str | None = None
    iterations: int | None = None
    learning: tuple[str, ...] = ()  # after `add_skills`, the skills whose experts are all that trains
    prompt_marks: Tensor | None = None  # [batch, tokens], while `generate` runs on unmarked ids
    tally: AuxiliaryLosses | None = None  # filled by the next call of the model


class ActiveComponents:
    """The active adapter's `components`, of which `parts` are enabled."""

    def __init__(self, components: dict[str, Component], controls: Controls) -> None:
        self.components, self.controls = components, controls
        on = components.keys() - controls.off
        self.parts = {
            name: part
            for name, part in components.items()
            if name in on and (not part.config.serves or not on.isdisjoint(part.config.serves))
        }

    def skill_number(self, skill: str | None) -> int:
        """Return the `SKILL` mark for `skill`. None defers to `using_skill`."""
        if skill is None:
            return SAME_SKILL
        if not isinstance(module := self.components.get("skill_module"), SkillModule):
            raise MorphError(f"Unknown skill {skill!r}: the model has no skill_module.")
        return module.config.number(skill)

    def prompt(self, ids: Sequence[int], skill: str | None = None) -> list[int]:
        """Mark `ids` with `skill`, and their last token as the end of the prompt unless one is marked already."""
        end = 0 if any(map(PROMPT_END.get, ids)) else len(ids)
        return marked(ids, range(end, end), self.skill_number(skill))

    def cells(self, ids: Sequence[int] | np.ndarray, before: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells of one example's marked `ids`, and for each id the index of the cell that predicts the next.

        In decoding, `before` is the previous cell.
        """
        cells = np.array(ids, dtype=np.int64)
        if before is None and not SKILL.get(cells[0]) and "skill_module" in self.parts:
            cells[0] = SKILL.put(cells[0], self.skill_number(self.controls.skill))
        repeats = np.flatnonzero(PROMPT_END.get(cells[1:] & cells[:-1])) + 1 if "scratchpad" in self.parts else ()
        if len(repeats):  # the row spells its scratchpad out; see `steps`
            cells = np.delete(cells, repeats)
        for part in self.parts.values():
            cells = part.annotate(cells, before)
        if len(repeats):  # so each cell has an id of its own
            return cells, np.arange(len(cells))
        return cells, np.flatnonzero(np.append(SLOT.get(cells[1:]) == 0, True))

    def forward_pass(
        self, lm: PreTrainedModel, cells: Tensor, layout: Layout, readings: Readings | None
    ) -> ForwardPass:
        return ForwardPass(cells, layout, self.parts, self.controls.iterations, readings, lm.get_input_embeddings())

    def statistics(self, readings: Readings) -> dict[str, Tensor]:
        parts = self.parts.items()
        return {f"{name}/{key}": value for name, part in parts for key, value in part.statistics(readings).items()}

    def measure(self, tally: AuxiliaryLosses, readings: Readings, examples: Examples) -> Tensor:
        """Add one pass's metrics to `tally`, and return its share of the loss."""
        share = torch.zeros((), device=examples.owners.device)
        with torch.no_grad():
            for key, values in self.statistics(readings).items():
                tally.values[key].append(examples.mean(values))
        for name, part in self.parts.items():
            for key, values in part.measure(readings, examples, tally.training).items():
                tally.values[f"{name}/{key}"].append(values.detach())
                if key == "loss":
                    share = share + values.nansum() / tally.examples
        return share


def examples_at(positions: Sequence[np.ndarray], cells: Tensor) -> Examples:
    """Build `Examples` from each example's `positions` in the flattened `cells` of a pass."""
    owners = np.repeat(np.arange(len(positions)), [len(own) for own in positions])
    listed = torch.from_numpy(np.concatenate(positions)).to(cells.device)
    return Examples(listed, torch.from_numpy(owners).to(cells.device), cells.flatten()[listed], len(positions))


def sidecar_of(model: nn.Module) -> BaseTunerLayer | None:
    """Return the `tuner.Sidecar` of a PEFT or Transformers model, or None if no adapter of it has one."""
    return getattr(getattr(causal_lm(model), "base_model", None), ATTRIBUTE, None)


def active_components(model: nn.Module) -> ActiveComponents | None:
    """Return None if the model has no components, or its adapter is disabled."""
    sidecar = sidecar_of(model)
    return None if sidecar is None else sidecar.active()
