"""Components in a loaded model: how the fast path and the sampler run them, and how export leaves them out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.feature import Components
from morph_trl.features.components.active import ActiveComponents, active_components, examples_at
from morph_trl.features.components.config import check_skills, read_components
from morph_trl.features.components.controls import component_names, switched_off
from morph_trl.features.components.effects import InDirectLayers
from morph_trl.features.components.marks import TOKEN, VERDICT, last_answer, marked, without_media
from morph_trl.models.hooks import ForwardHooks, ModelFeature, Source
from morph_trl.models.layouts import Layout
from morph_trl.models.saved import saved_components
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Kwargs, Model


class ComponentModel(ModelFeature):
    def read_components(self, adapter_config: JsonDict) -> Components:
        return read_components(adapter_config)

    def check_rows(self, components: Components, rows: Iterable[JsonDict]) -> None:
        check_skills(components, rows)

    def forward_hooks(self, lm: PreTrainedModel) -> ForwardHooks:
        active = active_components(lm)
        return _ActiveHooks(lm, active) if active else _DisabledHooks()

    def component_names(self, model: Model) -> list[str]:
        return component_names(model)

    def stock_limitation(self, files: Collection[str], components: Collection[str]) -> str | None:
        return "PEFT alone does not know its components" if components else None

    def check_mergeable(self, path: Source, drop_components: bool) -> None:
        if not drop_components and (names := sorted(saved_components(path))):
            raise MorphError(
                f"The adapter {path} has MORPH components, which cannot be merged into the base's weights: "
                f"{', '.join(names)}. Serve it with `morph_trl.load_model`, or take its LoRA "
                "part alone with `morph-trl export --drop_components`."
            )

    def mergeable_part(self, model: Model) -> AbstractContextManager[None]:
        return switched_off(model, *names) if (names := component_names(model)) else nullcontext()

    def before_merge(self, model: Model) -> None:
        if component_names(model):
            model.active_peft_config.components = {}  # PEFT then allows the merge, and unloads them


class _DisabledHooks(ForwardHooks):
    """A disabled adapter ignores marks, so rows that differ only in their marks can share a prefix."""

    is_stateless = runs_directly = True

    def expand(self, ids: np.ndarray) -> tuple[np.ndarray, None]:
        return TOKEN.get(without_media(ids.astype(np.int64))), None


class _ActiveHooks(ForwardHooks):
    """The backbone takes cells in place of token ids, and the components' losses go to the trainer. See `marks`."""

    def __init__(self, lm: PreTrainedModel, active: ActiveComponents) -> None:
        self.lm, self.active, self.tally = lm, active, active.controls.tally
        self.collects_loss = self.tally is not None

    @cached_property
    def is_stateless(self) -> bool:
        return self.runs_directly and all(part.config.stateless for part in self.active.parts.values())

    @cached_property
    def runs_directly(self) -> bool:
        return not any(part.config.gates_tokens for part in self.active.parts.values())

    def layer_hooks(self, inputs: Tensor, layout: Layout, kwargs: Kwargs) -> InDirectLayers:
        return InDirectLayers(self.lm, self.active.forward_pass(self.lm, inputs, layout, kwargs.get("readings")))

    def mark_prompt(self, ids: list[int], skill: str | None) -> list[int]:
        prompt = self.active.prompt(ids, skill)  # its mark would keep drafts and shared prefixes from matching
        return [TOKEN.get(without_media(token)) for token in prompt] if self.is_stateless else prompt

    def mark_row(self, ids: Sequence[int], labels: Sequence[int]) -> list[int]:
        return marked(ids, last_answer(labels))

    def expand(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.active.cells(ids)

    def next_inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        pairs = zip(tokens.tolist(), previous.tolist(), strict=True)
        return tokens.new_tensor([int(self.active.cells([token], before=cell)[0][0]) for token, cell in pairs])

    def has_loss(self, inputs: np.ndarray) -> bool:
        return bool(VERDICT.get(inputs).any())  # a wrong answer has no labelled token, but trains the verifier

    def begin_loss(self, examples: int) -> None:
        assert self.tally is not None
        self.tally.examples = examples

    def pass_kwargs(self) -> Kwargs:
        return {"readings": {}} if self.collects_loss else {}

    def pass_loss(self, kwargs: Kwargs, paths: list[np.ndarray], inputs: Tensor, detach: bool) -> Tensor:
        assert self.tally is not None
        loss = self.active.measure(self.tally, kwargs["readings"], examples_at(paths, inputs))
        self.tally.losses.append(loss.detach() if detach else loss)
        return loss * self.tally.per_log_prob

    @contextmanager
    def without_loss(self) -> Iterator[None]:
        self.active.controls.tally = None
        try:
            yield
        finally:
            self.active.controls.tally = self.tally
