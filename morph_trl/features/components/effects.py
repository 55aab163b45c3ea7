"""What the enabled components do at each place of a pass. The model's modules and the direct layers both call these."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from morph_trl.data.attachments import MEDIA
from morph_trl.features.components.base import ForwardPass, rms
from morph_trl.features.components.marks import bare


def backbone_inputs(lm: PreTrainedModel, state: ForwardPass) -> dict[str, Tensor]:
    """Return `input_ids`, or `inputs_embeds` if the pass has an image or a video."""
    tokens, embedding = bare(state.cells), [part for part in state.parts.values() if part.embeds]
    if not embedding or not (state.cells >= MEDIA).any():
        return {"input_ids": tokens}
    table, size = lm.get_input_embeddings(), lm.config.vocab_size
    with torch.no_grad():  # call the module, which may scale its weights
        unit = rms(table(torch.arange(0, size, max(1, size // 256), device=tokens.device)[None])).mean()
    embedded = table(tokens)
    for part in embedding:
        embedded = part.embed(embedded, unit, state)
    return {"inputs_embeds": embedded}


def with_writes(layer: int, hidden: Tensor, state: ForwardPass) -> Tensor:
    """Return the residual stream [batch, tokens, hidden] as `layer` gets it."""
    if not (writers := {name: part for name, part in state.parts.items() if layer in part.stream_layers}):
        return hidden
    size = rms(hidden)
    unit = (hidden / size).to(hidden.dtype)
    added = sum(_scaled(name, part.write(layer, unit, state), unit, state) for name, part in writers.items())
    return hidden + (size * added).to(hidden.dtype)


def with_experts(layer: int, x: Tensor, output: Tensor, state: ForwardPass) -> Tensor:
    """Return the `output` of the MLP whose input is `x`, plus what runs beside it."""
    for name, part in state.parts.items():
        if layer in part.mlp_layers:
            output = output + _scaled(name, part.beside_mlp(layer, x, state), x, state).to(output.dtype)
    return output


def _scaled(name: str, added: Tensor, x: Tensor, state: ForwardPass) -> Tensor:
    for part in state.parts.values():
        if (weight := part.weigh(name, x, state)) is not None:
            added = added * weight
    return added


class InDirectLayers:
    """The `LayerHooks` of one pass. Direct layers hold hidden states as [batch * tokens, hidden]."""

    def __init__(self, lm: PreTrainedModel, state: ForwardPass) -> None:
        self.lm, self.state, parts = lm, state, state.parts.values()
        self.skipped = frozenset[tuple[int, str]]().union(*(part.always_skipped() for part in parts))
        self._stream_layers = {layer for part in parts for layer in part.stream_layers}
        self._mlp_layers = {layer for part in parts for layer in part.mlp_layers}

    def embeddings(self) -> Tensor:
        ((name, value),) = backbone_inputs(self.lm, self.state).items()
        return self.lm.get_input_embeddings()(value) if name == "input_ids" else value

    def before_layer(self, layer: int, x: Tensor) -> Tensor:
        return with_writes(layer, self._rows(x), self.state).view(x.shape) if layer in self._stream_layers else x

    def after_mlp(self, layer: int, x: Tensor, output: Tensor | None) -> Tensor | None:
        if layer not in self._mlp_layers:
            return output
        normed = self.lm.base_model.layers[layer].post_attention_layernorm(self._rows(x))
        output = torch.zeros_like(x) if output is None else output
        return with_experts(layer, normed, self._rows(output), self.state).view(x.shape)

    def finish(self, hidden: Tensor) -> None:
        for part in self.state.parts.values():
            part.read(self._rows(hidden), self.state)
        self.state.readings = None  # a recomputed layer must not record again

    def _rows(self, x: Tensor) -> Tensor:
        return x.view(*self.state.cells.shape, -1)
