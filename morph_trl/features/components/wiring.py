"""Runs components inside a Transformers model, by patching `_call_impl` of its modules and its `generate`.

Unlike a forward hook, such a wrapper can skip the call, and it leaves `forward` free for the fast path to patch. The
`ForwardPass` reaches the layers as a keyword argument, so activation checkpointing passes it again on recomputation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from morph_trl.features.components.anatomy import decoder_layers, output_size
from morph_trl.features.components.base import ForwardPass, Readings
from morph_trl.features.components.effects import backbone_inputs, with_experts, with_writes
from morph_trl.features.components.marks import PROMPT_END, bare
from morph_trl.features.components.padded import PaddedBatch
from morph_trl.models.layouts import Layout, accept_layouts
from morph_trl.utils.types import Kwargs


class _Patch(partial):
    has_layer_hooks = True  # the direct layers may bypass it; see `effects.InDirectLayers`


class Wiring:
    """The patches on one model. Each wrapper gets the module's original call as `call`."""

    def __init__(self, lm: PreTrainedModel, sidecar: BaseTunerLayer) -> None:
        self.lm, self.sidecar = lm, sidecar
        self._patched: list[nn.Module] = []
        self._state: ForwardPass | None = None  # handed from a layer's attention to its MLP, which takes no kwargs
        self._rows: Tensor | None = None  # the tokens that the running attention computes; None for all
        accept_layouts(lm)
        self._patch(lm, self._model)
        self._patch(lm.base_model, self._backbone)
        for index, modules in enumerate(decoder_layers(lm)):
            self._patch(modules.layer, self._layer, index)
            self._patch(modules.attention, self._attention, index)
            self._patch(modules.mlp, self._mlp, index)
            for projection in modules.projections:
                self._patch(projection, self._projection, output_size(projection))
        lm.generate = self._generate

    def _patch(self, module: nn.Module, wrapper: Callable, *fixed: int) -> None:
        # Partials of methods rather than closures, so that a `deepcopy` of the model calls its own modules.
        vars(module)["_call_impl"] = _Patch(wrapper, partial(type(module)._call_impl, module), *fixed)
        self._patched.append(module)

    def remove(self) -> None:
        for module in self._patched:
            del module._call_impl
        del self.lm.generate

    def _generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor | ModelOutput:
        """Call `generate` on unmarked ids, which its logits processors need. `PaddedBatch` restores the marks."""
        controls = self.sidecar.controls
        ids = kwargs.pop("input_ids", None) if inputs is None else inputs
        if ids is not None:
            marks, ids = ids.long() - bare(ids), bare(ids)
            unmarked = ~PROMPT_END.get(marks).any(dim=1)
            marks[unmarked, -1] = PROMPT_END.put(marks[unmarked, -1], 1)
            controls.prompt_marks = marks
        try:
            return type(self.lm).generate(self.lm, ids, *args, **kwargs)
        finally:
            controls.prompt_marks = None

    def _model(self, call: Callable, *args: Any, **kwargs: Any) -> ModelOutput:
        controls = self.sidecar.controls
        if kwargs.get("labels") is not None:  # DPO and GRPO take their labels from the ids
            kwargs["labels"] = bare(kwargs["labels"])
        if controls.tally is None:
            return call(*args, **kwargs)
        controls.tally.labels = kwargs.get("labels")
        try:
            output = call(*args, **kwargs)
        finally:
            controls.tally = None
        if torch.is_grad_enabled() and output.get("log_probs") is not None:
            trainable = [parameter for parameter in self.lm.parameters() if parameter.requires_grad]
            output["log_probs"] = _ZeroGradients.apply(output["log_probs"], *trainable)
        return output

    def _backbone(
        self, call: Callable, input_ids: Tensor | None = None, *, readings: Readings | None = None, **kwargs: Any
    ) -> ModelOutput:
        """`input_ids` are cells if a `layout` is passed, and marked ids otherwise. Fills `readings` if it is given."""
        active = self.sidecar.active()
        if active is None:
            return call(input_ids=None if input_ids is None else bare(input_ids), **kwargs)
        if "layout" in kwargs and input_ids is not None:
            return self._run(call, active.forward_pass(self.lm, input_ids, kwargs["layout"], readings), kwargs)
        batch, tally = PaddedBatch(self.lm, active, input_ids, kwargs), active.controls.tally
        found: Readings = {}
        recorded = found if tally is not None or readings is not None else None
        output = self._run(call, active.forward_pass(self.lm, batch.cells, batch.layout, recorded), batch.kwargs)
        if tally is not None and (examples := batch.examples(tally.labels)):
            tally.examples = examples.count
            tally.losses.append(active.measure(tally, found, examples))
        if readings is not None:
            readings.update({key: [batch.shrink_flat(site) for site in sites] for key, sites in found.items()})
        return batch.shrink(output)

    def _run(self, call: Callable, state: ForwardPass, kwargs: Kwargs) -> ModelOutput:
        try:
            output = call(components=state, **kwargs | backbone_inputs(self.lm, state))
            for part in state.parts.values():
                part.read(output[0], state)
            return output
        finally:
            state.readings = None  # a recomputed layer must not record again

    def _layer(self, call: Callable, index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        state: ForwardPass | None = kwargs.get("components")
        return call(with_writes(index, hidden, state) if state else hidden, *args, **kwargs)

    def _attention(
        self, call: Callable, index: int, *args: Any, components: ForwardPass | None = None, **kwargs: Any
    ) -> tuple:
        state = self._state = components
        x = args[0] if args else kwargs["hidden_states"]
        if state is None or (gate := _gate(index, "attention", x, state)) is None:
            return call(*args, **kwargs)
        self._rows = _open_rows(gate)
        if self._rows is not None:
            kwargs["layout"] = _ActiveQueries(state.layout, gate[..., 0] > 0)
        try:
            output, *rest = call(*args, **kwargs)
        finally:
            self._rows = None
        return output * gate.to(output.dtype), *rest

    def _projection(self, call: Callable, width: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return call(x, *args, **kwargs) if self._rows is None else _on_rows(call, x, self._rows, width)

    def _mlp(self, call: Callable, index: int, x: Tensor) -> Tensor:
        state, self._state = self._state, None
        if state is None:
            return call(x)
        gate = _gate(index, "mlp", x, state)
        rows = None if gate is None else _open_rows(gate)
        output = call(x) if rows is None else _on_rows(call, x, rows, x.shape[-1])
        if gate is not None:
            output = output * gate.to(output.dtype)
        return with_experts(index, x, output, state)


def _gate(index: int, sublayer: str, x: Tensor, state: ForwardPass) -> Tensor | None:
    gates = (part.gate(index, sublayer, x, state) for part in state.parts.values())
    return next((gate for gate in gates if gate is not None), None)


def _open_rows(gate: Tensor) -> Tensor | None:
    """Return the flat indices of the tokens whose gate is open, or None if all are."""
    rows = gate.detach().flatten().nonzero()[:, 0]
    return rows if len(rows) < gate.numel() else None


def _on_rows(call: Callable, x: Tensor, rows: Tensor, width: int) -> Tensor:
    """Apply `call` to the tokens at the flat indices `rows`. The others get zeros."""
    if not len(rows):
        return x.new_zeros(*x.shape[:2], width)
    computed = call(x.flatten(0, 1).index_select(0, rows)[None])[0]  # [open tokens, width]
    return computed.new_zeros(x.shape[0] * x.shape[1], width).index_copy_(0, rows, computed).view(*x.shape[:2], width)


@dataclass(frozen=True)
class _ActiveQueries:
    """A layout in which only the `active` queries are computed."""

    layout: Layout
    active: Tensor

    def attend(self, *args: Any) -> Tensor:
        return self.layout.attend(*args, active=self.active)  # type: ignore[misc]


class _ZeroGradients(torch.autograd.Function):
    """An identity that adds a zero gradient to each parameter, because a batch may skip a layer or the verifier.

    DDP waits for every gradient, and optimizers treat a missing one differently from zero.
    """

    @staticmethod
    def forward(ctx: SimpleNamespace, values: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return values.clone()

    @staticmethod
    def backward(ctx: SimpleNamespace, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, *map(torch.zeros_like, ctx.parameters)


def ignore_marks(model: nn.Module) -> None:
    """Make a model without components, such as a separate `ref_model`, accept marked ids."""
    model.register_forward_pre_hook(_without_marks, with_kwargs=True)


def _without_marks(module: nn.Module, args: tuple, kwargs: Kwargs) -> tuple[tuple, dict]:
    return args, kwargs | {key: bare(kwargs[key]) for key in ("input_ids", "labels") if kwargs.get(key) is not None}
