"""Running a plan through mixers: the layers that mix tokens outside attention, by convolution or recurrence.

Transformers' own code for them ignores the boundaries in a flat sequence. So each mixer gets the plan's rows apart, and
its output returns to the flat sequence. Every other layer still runs once per distinct token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from morph_trl.fastpath.plan import Plan
from morph_trl.models.architectures import convolution_width, mixers
from morph_trl.utils.types import Kwargs

_ZEROS = -1  # the flat index that stands for a token of zeros
# The most padding tokens that one call of a recurrent layer may hold: about what a further call would cost.
_CPU_PADDING, _GPU_PADDING = 32, 2048


@dataclass(frozen=True)
class MixerLayout:
    """The calls in which a mixer sees every token of a plan after its own row's earlier tokens."""

    shapes: list[tuple[int, int]]  # each call's rows and columns
    sources: Tensor  # the flat index of each token of each call, counted from 1; 0 is a token of zeros
    results: Tensor  # for each flat token, where in `sources` its output is taken

    def run(self, mixer: Callable[..., Tensor], x: Tensor) -> Tensor:
        """[1, tokens, hidden] in and out."""
        gathered = pad(x.squeeze(0), (0, 0, 1, 0)).index_select(0, self.sources)
        inputs = zip(gathered.split([rows * columns for rows, columns in self.shapes]), self.shapes, strict=True)
        outputs = [mixer(hidden_states=part.unflatten(0, shape)).flatten(0, 1) for part, shape in inputs]
        return torch.cat(outputs).index_select(0, self.results).unsqueeze(0)


def mixer_kwargs(lm: PreTrainedModel, plan: Plan, device: torch.device) -> Kwargs:
    """The arguments with which the backbone's mixers follow `plan`. Without them they behave as before."""
    if not (modules := mixers(lm)):
        return {}
    for module in modules:
        # Not `forward`, which Transformers resets when it swaps kernels.
        vars(module)["_call_impl"] = partial(_call_mixer, module)
    return {"mixer_layout": mixer_layout(plan, convolution_width(lm.config), device)}


def _call_mixer(module: nn.Module, *args: Tensor, mixer_layout: MixerLayout | None = None, **kwargs: Tensor) -> Tensor:
    call = partial(type(module)._call_impl, module, *args, **kwargs)
    return call() if mixer_layout is None else mixer_layout.run(call, kwargs["hidden_states"])


def mixer_layout(plan: Plan, width: int | None, device: torch.device) -> MixerLayout:
    """The layout for convolutions of `width` tokens or, with None, for recurrent layers."""
    rows = [(path, prefix) for path, prefix in zip(plan.paths, plan.shared, strict=True) if prefix < len(path)]
    if width is None:
        calls = _batches(rows, _CPU_PADDING if device.type == "cpu" else _GPU_PADDING)
    else:
        calls = [_one_sequence(rows, width - 1)]
    sources, is_own = (np.concatenate([call[part].ravel() for call in calls]) for part in (0, 1))
    results = np.flatnonzero(is_own)[np.argsort(sources[is_own])]
    shapes = [(len(indices), indices.shape[1]) for indices, _ in calls]
    return MixerLayout(shapes, torch.from_numpy(sources - _ZEROS).to(device), torch.from_numpy(results).to(device))


def _one_sequence(rows: list[tuple[np.ndarray, int]], context: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's own tokens after the `context` before them: flat indices [1, tokens], and which are the own ones."""
    parts = [np.pad(path, (context, 0), constant_values=_ZEROS)[prefix:] for path, prefix in rows]
    return np.concatenate(parts)[None], np.concatenate([np.arange(len(part)) >= context for part in parts])[None]


def _batches(rows: list[tuple[np.ndarray, int]], most_padding: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Whole rows of similar length, right-padded: flat indices [rows, columns], and which are a row's own tokens."""
    groups: list[list[tuple[np.ndarray, int]]] = []
    longest = padding = real = 0
    for path, prefix in sorted(rows, key=lambda row: -len(row[0])):
        padding, real = padding + longest - len(path), real + len(path)
        if not groups or padding > min(most_padding, real):
            groups.append([])
            longest, padding, real = len(path), 0, len(path)
        groups[-1].append((path, prefix))
    calls = []
    for group in groups:
        columns = np.arange(len(group[0][0]))
        indices = np.stack([np.pad(path, (0, len(columns) - len(path)), constant_values=_ZEROS) for path, _ in group])
        calls.append((indices, np.stack([(prefix <= columns) & (columns < len(path)) for path, prefix in group])))
    return calls
