"""The hooks through which a feature takes part in loading, scoring, sampling and export.

A feature subclasses `ModelFeature` in its `model.py`. The functions at the end ask whichever features apply.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from os import PathLike
from typing import ClassVar, Protocol, TypeAlias

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from morph_trl.feature import FEATURES, Components, detect, hook_classes
from morph_trl.models.common import causal_lm
from morph_trl.models.layouts import Layout
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Kwargs, Model

Source: TypeAlias = str | PathLike[str]  # a model's folder or Hub id
LabelledRows: TypeAlias = Sequence[Mapping[str, Sequence[int]]]  # each has `input_ids` and `labels`
FEATURE_FILES = tuple(name for entry in FEATURES.values() for name in entry.files)  # saved beside the weights


class Decoder(Protocol):
    """The state of one batch during generation."""

    hidden: Tensor  # [live rows, hidden]: the states that predict each row's next token

    def keep(self, unfinished: list[bool]) -> list[int]:
        """Drop the finished rows. Returns the previous slot of each remaining row."""

    def step(self, tokens: Tensor) -> None:
        """Feed one token to each live row, and update `hidden`."""


class LayerHooks(Protocol):
    """What a feature does inside the direct layers, during one pass. Hidden states are [tokens, hidden]."""

    skipped: frozenset[tuple[int, str]]  # each a layer's index, and "attention" or "mlp"

    def embeddings(self) -> Tensor:
        """The first layer's input [rows, columns, hidden]."""

    def before_layer(self, layer: int, x: Tensor) -> Tensor:
        """The residual stream as `layer` gets it."""

    def after_mlp(self, layer: int, x: Tensor, output: Tensor | None) -> Tensor | None:
        """What to add to the stream `x` in place of its MLP's `output`, which is None if that is skipped."""

    def finish(self, hidden: Tensor) -> None:
        """Observe the last hidden states of all tokens."""


class ForwardHooks:
    """How the fast path and the sampler run one model for one batch. The defaults run the plain backbone.

    Attributes:
        collects_loss: Whether the trainer wants an auxiliary loss from this batch. Every token of a row then runs.
        decodes: Whether `decoder` replaces the sampler's own KV cache.
    """

    collects_loss = decodes = False

    @property
    def is_plain(self) -> bool:
        """Whether no feature takes part, so that the backbone's inputs are the token ids."""
        return type(self) is ForwardHooks

    @property
    def is_stateless(self) -> bool:
        """Whether a sampled token is the next input as it is, and a row's only state is its keys and values."""
        return self.is_plain

    @property
    def runs_directly(self) -> bool:
        """Whether the direct layers, with `layer_hooks`, compute what the model's modules do."""
        return self.is_plain

    def layer_hooks(self, inputs: Tensor, layout: Layout, kwargs: Kwargs) -> LayerHooks | None:
        """For one pass of the direct layers over `inputs` [rows, columns]. `kwargs` are from `pass_kwargs`."""
        return None

    def mark_prompt(self, ids: list[int], skill: str | None) -> list[int]:
        """The ids of a prompt to generate from, with whatever the feature stores in their high bits."""
        if skill is not None:
            raise MorphError(f"Unknown skill {skill!r}: the model has no skill_module.")
        return ids

    def mark_row(self, ids: Sequence[int], labels: Sequence[int]) -> Sequence[int]:
        """The same for a labelled row to score."""
        return ids

    def expand(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The backbone's inputs for one example and, if they differ in length, the position that stands for each id."""
        return ids, None

    def next_inputs(self, tokens: Tensor, previous: Tensor) -> Tensor:
        """The backbone's inputs [rows] for one decoding step, from the sampled tokens and the previous inputs."""
        return tokens

    def decoder(self, prompts: list[list[int]], max_new_tokens: int, backbone: Callable[..., Tensor]) -> Decoder:
        """Prefill `prompts`. Called only if `decodes`. If `backbone` is a `DirectBackbone`, only it is packed."""
        raise NotImplementedError

    def sequence_log_probs(self, rows: LabelledRows, batch_size: int) -> list[float] | None:
        """Each row's summed log-probability, or None to leave that to the fast path."""
        return None

    def has_loss(self, inputs: np.ndarray) -> bool:
        """Whether an expanded example with no labelled token still has an auxiliary loss."""
        return False

    def begin_loss(self, examples: int) -> None:
        """Announce how many examples the batch's auxiliary loss averages over. Called only if `collects_loss`."""

    def pass_kwargs(self) -> Kwargs:
        """Extra arguments for one call of the backbone. `pass_loss` gets them back."""
        return {}

    def pass_loss(self, kwargs: Kwargs, paths: list[np.ndarray], inputs: Tensor, detach: bool) -> Tensor | float:
        """Record the auxiliary loss of one pass, and return it in the units of a token's log-probability.

        `paths` are each example's positions in `inputs`. With `detach`, the caller runs the backward pass itself.
        """
        return 0.0

    def without_loss(self) -> AbstractContextManager[None]:
        """Passes inside add nothing to the losses and metrics that the trainer is collecting."""
        return nullcontext()


class ModelFeature:
    """A feature's part in loading, running and exporting a model. It is stateless. By default a hook does nothing."""

    module: ClassVar[str] = "model"

    def read_components(self, adapter_config: JsonDict) -> Components:
        """The component configs in the content of an adapter_config.json."""
        return {}

    def check_rows(self, components: Components, rows: Iterable[JsonDict]) -> None:
        """Refuse rows that a model with `components` cannot run."""

    def restore(self, model: Model, path: Source, revision: str | None) -> None:
        """Apply what is saved at `path`, right after its weights load. Called for a base, then for its adapter."""

    def after_load(self, model: Model, path: Source, revision: str | None, trainable: bool) -> None:
        """Finish the model that was asked for at `path`. Called once."""

    def forward_hooks(self, lm: PreTrainedModel) -> ForwardHooks | None:
        """How to run `lm` in its current state, or None for the plain way. Called per batch, so it must be cheap."""
        return None

    def component_names(self, model: Model) -> list[str]:
        """The components of the active adapter."""
        return []

    def tool_names(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """The tools that the model was trained with."""
        return []

    def files(self, model: Model) -> list[str]:
        """Those of `FEATURE_FILES` that saving `model` will write, for a model card that is written first."""
        return []

    def stock_limitation(self, files: Collection[str], components: Collection[str]) -> str | None:
        """Why stock Transformers and PEFT cannot run a model with these files and components, or None if they can."""
        return None

    def check_mergeable(self, path: Source, drop_components: bool) -> None:
        """Refuse to export the model at `path` as a plain one."""

    def mergeable_part(self, model: Model) -> AbstractContextManager[None]:
        """Run only what a merge keeps."""
        return nullcontext()

    def before_merge(self, model: Model) -> None:
        """Drop what cannot be merged, right before PEFT's `merge_and_unload`."""

    def before_export(self, model: Model) -> tuple[JsonDict, JsonDict]:
        """Change the model right before it is saved. Returns keys for the export's results, and for its run record."""
        return {}, {}


@cache
def _feature(name: str) -> tuple[ModelFeature, ...]:
    return tuple(cls() for cls in hook_classes(ModelFeature, [name]).values())


def features_named(names: Collection[str] = tuple(FEATURES)) -> list[ModelFeature]:
    """The hooks of the features `names`, imported on first use. By default all of them, which is what export asks."""
    return [feature for name in FEATURES if name in names for feature in _feature(name)]


def _attached_features(lm: PreTrainedModel) -> list[ModelFeature]:
    """The features that have added a module to `lm` or to its backbone. This runs per batch, and so looks no deeper."""
    attributes = {name for module in (lm, *getattr(lm, "base_model", lm).children()) for name in module._modules}
    return features_named([name for name, entry in FEATURES.items() if not attributes.isdisjoint(entry.attributes)])


def forward_hooks(lm: PreTrainedModel) -> ForwardHooks:
    return next(filter(None, (feature.forward_hooks(lm) for feature in _attached_features(lm))), ForwardHooks())


def component_names(model: Model) -> list[str]:
    return [name for feature in _attached_features(causal_lm(model)) for name in feature.component_names(model)]


def feature_files(model: Model) -> list[str]:
    return [name for feature in _attached_features(causal_lm(model)) for name in feature.files(model)]


def tool_names(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    features = features_named(detect(options=tokenizer.init_kwargs))
    return [name for feature in features for name in feature.tool_names(tokenizer)]


def stock_limitation(files: Collection[str], components: Collection[str]) -> str | None:
    features = features_named(detect(components=components, has_file=files.__contains__))
    return next(filter(None, (feature.stock_limitation(files, components) for feature in features)), None)
