"""The interface of a component: a frozen config, and a module that overrides the hooks it needs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from morph_trl.feature import Components
from morph_trl.models.layouts import Layout
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row

Readings = dict[str, list[Tensor]]  # activations recorded in a forward pass: by key, one [positions, ...] per layer


@dataclass(frozen=True)
class ComponentConfig:
    """Base class of a component's options. Each dataclass field is validated by its type and saved in the adapter.

    An `int` must be at least 1, a `float` at least 0, and a `str` not blank. `layer` and `layers` hold 0-based layer
    indices. Any other field is a tuple of distinct strings.

    Attributes:
        name: The component's key in `MorphConfig.components`.
        learns_from: What the dataset must have to train it: "skills", "verdicts", "prompts" or a column's name.
        serves: The components that it modifies. The adapter must have at least one of them.
        stateless: Whether it needs neither marks nor earlier tokens. If all do, decoding keeps its drafts and prefixes.
    """

    name: ClassVar[str]
    learns_from: ClassVar[str | None] = None
    serves: ClassVar[tuple[str, ...]] = ()
    stateless: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if isinstance(value, list):
                object.__setattr__(self, option.name, value := tuple(value))
            if value is None and option.default is None:
                continue
            if option.type is int:
                self.require(type(value) is int and value >= 1, option.name, "a whole number from 1")
            elif option.type is float:
                self.require(type(value) in (int, float) and 0 <= value < math.inf, option.name, "a number from 0")
            elif option.type is str:
                self.require(type(value) is str and bool(value.strip()), option.name, "a name")
            elif option.name == "layer":
                self.require(type(value) is int, option.name, "a layer's index")
            else:
                kind, what = (int, "layer indices") if option.name == "layers" else (str, "names")
                valid = isinstance(value, tuple) and all(type(item) is kind for item in value)
                valid = valid and len(set(value)) == len(value) and bool(value or option.default == ())
                self.require(valid, option.name, f"a list of distinct {what}")

    @property
    def gates_tokens(self) -> bool:
        """Whether `Component.gate` differs between tokens, which only the model's own modules can run."""
        return False

    def fitted(self, rows: Iterable[Row]) -> Self:
        """Return a copy with the options that a new adapter infers from its training `rows`."""
        return self

    def require(self, holds: bool, option: str, what: str) -> None:
        """Raise "`option` must be `what`" unless `holds`."""
        if not holds:
            raise MorphError(f"`{option}` of the component {self.name} must be {what}, not {getattr(self, option)!r}.")


@dataclass(frozen=True)
class Host:
    """The base model that a component is built for."""

    hidden: int  # hidden size
    depth: int  # number of decoder layers
    skippable: dict[str, int]  # for each sublayer that can be gated, the weights that a skipping token saves
    configs: Components  # all components of the adapter
    embeddings: Callable[[], tuple[Tensor, Tensor]]  # the input and output embeddings of a sample of tokens

    def layers(self, name: str, asked: Sequence[int] | int | None, default: Sequence[int]) -> tuple[int, ...]:
        """Return the sorted layer indices of the component `name`: those `asked` for, or else `default`."""
        layers = sorted(default if asked is None else [asked] if isinstance(asked, int) else asked)
        if outside := [layer for layer in layers if not 0 <= layer < self.depth]:
            raise MorphError(f"The component {name} names layer {outside[0]}; the model has 0 to {self.depth - 1}.")
        return tuple(layers)


@dataclass
class ForwardPass:
    """The state of one call of the backbone. Activation checkpointing passes it to a recomputed layer again."""

    cells: Tensor  # [batch, tokens], token ids with flag bits; see `marks`
    layout: Layout  # attends to, or looks back at, earlier tokens of the same example
    parts: dict[str, "Component"]  # the enabled components
    iterations: int | None  # overrides the reasoner's
    readings: Readings | None  # None if nothing is recorded, and after the call has returned
    embeddings: Callable[[Tensor], Tensor]  # the model's, from token ids

    def record(self, key: str, values: Tensor) -> None:
        """Keep `values` [batch, tokens, ...] for `Component.statistics` and `Component.measure`."""
        if self.readings is not None:
            self.readings.setdefault(key, []).append(values.flatten(0, 1))


@dataclass(frozen=True)
class Examples:
    """Maps the positions of a forward pass to its examples. A shared prefix has one entry per example."""

    positions: Tensor  # [entries], indices into the flattened positions
    owners: Tensor  # [entries], example indices
    cells: Tensor  # [entries]
    count: int

    def mean(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Average `values` [positions] to [examples] over the entries in the mask `where`; zero if it has none."""
        weights = torch.ones_like(self.owners, dtype=torch.float32) if where is None else where.float()
        return self.total(values.float()[self.positions] * weights) / self.total(weights).clamp(min=1)

    def total(self, listed: Tensor) -> Tensor:
        """Sum [entries] to [examples]."""
        return listed.new_zeros(self.count).index_add(0, self.owners, listed)


class Component(nn.Module):
    """Base class of a component. Override the hooks that it needs.

    A row of a batch may hold several examples, so a hook must treat each token on its own, and reach earlier tokens
    only through `state.layout`.

    Args:
        config: An instance of `config_class`.
        host: The sizes of the base model.
    """

    config_class: ClassVar[type[ComponentConfig]]
    embeds: ClassVar[bool] = False  # whether `embed` is called
    stream_layers: tuple[int, ...] = ()  # where `write` is called
    mlp_layers: tuple[int, ...] = ()  # where `beside_mlp` is called

    def __init__(self, config: ComponentConfig, host: Host) -> None:
        super().__init__()
        self.config = config

    def annotate(self, cells: np.ndarray, before: int | None) -> np.ndarray:
        """Set flag bits in one example's `cells`, or insert positions. In decoding, `before` is the previous cell."""
        return cells

    def embed(self, embedded: Tensor, unit: Tensor, state: ForwardPass) -> Tensor:
        """Return `embedded` with this component's positions replaced. `unit` is the RMS of a token's embedding."""
        raise NotImplementedError

    def write(self, layer: int, unit: Tensor, state: ForwardPass) -> Tensor:
        """Return an update of the residual stream before `layer`. It and the stream `unit` are RMS-normalized."""
        raise NotImplementedError

    def beside_mlp(self, layer: int, x: Tensor, state: ForwardPass) -> Tensor:
        """Return what to add to the output of the MLP whose input is `x`."""
        raise NotImplementedError

    def weigh(self, name: str, x: Tensor, state: ForwardPass) -> Tensor | None:
        """Return a factor [batch, tokens, 1] for the output of the component `name`, whose input is `x`."""
        return None

    def gate(self, layer: int, sublayer: str, x: Tensor, state: ForwardPass) -> Tensor | None:
        """Return a factor [batch, tokens, 1] for a sublayer's output. Tokens whose factor is zero are not computed."""
        return None

    def always_skipped(self) -> set[tuple[int, str]]:
        """Return each layer and sublayer whose `gate` is zero for all tokens."""
        return set()

    def read(self, hidden: Tensor, state: ForwardPass) -> None:
        """Observe the backbone's last hidden states."""

    def statistics(self, readings: Readings) -> dict[str, Tensor]:
        """Return per-token values [positions] for `token_statistics`. Training logs their means."""
        return {}

    def measure(self, readings: Readings, examples: Examples, training: bool) -> dict[str, Tensor]:
        """Return metrics [examples] to log, NaN where one does not apply. "loss" is added to the training loss."""
        return {}

    def after_step(self, total: Callable[[Tensor], Tensor]) -> None:
        """Update state after each optimizer step. `total` sums a tensor over the ranks."""

    def register_resizable_buffer(self, name: str, empty: Tensor) -> None:
        """Register a buffer that takes its shape from the state dict that is loaded."""
        self.register_buffer(name, empty)
        self.register_load_state_dict_pre_hook(partial(_resize_buffer, name))


def _resize_buffer(name: str, module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
    if (saved := state_dict.get(prefix + name)) is not None:
        setattr(module, name, module.get_buffer(name).new_empty(saved.shape))


class Dense(nn.Linear):
    """An `nn.Linear` that accepts inputs of any dtype and returns fp32."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype)).float()

    def zeroed(self) -> "Dense":
        """Zero the weight and the bias, and return the layer."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self


def rms(x: Tensor) -> Tensor:
    """The root mean square [..., 1] in fp32, plus an epsilon."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) * x.shape[-1] ** -0.5 + 1e-4


def normed(x: Tensor) -> Tensor:
    return x / rms(x)


def gate_logit(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a `Dense` with few outputs to RMS-normalized `x`, scaled so that an Adam step acts alike at any width."""
    assert isinstance(layer, Dense)
    product = nn.functional.linear(x.to(layer.weight.dtype), layer.weight).float()
    return product * (4 * x.shape[-1] ** -0.5) / rms(x) + layer.bias.float()
