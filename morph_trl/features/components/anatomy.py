"""Finds the decoder layers of a supported model, and their attention and MLP modules."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from morph_trl.feature import Components
from morph_trl.features.components.base import Host
from morph_trl.features.components.marks import TOKEN
from morph_trl.models.architectures import ARCHITECTURES, architecture
from morph_trl.utils.errors import MorphError


class DecoderLayer(NamedTuple):
    layer: nn.Module
    attention: nn.Module
    mlp: nn.Module
    projections: list[nn.Module]  # query and output, which later tokens do not need, so that a token can skip them


def decoder_layers(lm: PreTrainedModel) -> list[DecoderLayer]:
    names, found = architecture(lm.config), []
    for layer in getattr(lm.base_model, names.layers):
        attention = getattr(layer, names.attention)
        own = [getattr(attention, name) for name in ("q_proj", "o_proj", "c_proj") if hasattr(attention, name)]
        found.append(DecoderLayer(layer, attention, getattr(layer, names.mlp), own))
    return found


def host_of(lm: PreTrainedModel, configs: Components) -> Host:
    """Describe `lm` for the components' constructors, or refuse a model that they do not support."""
    config = lm.config
    if not architecture(config).fast_path or lm.get_output_embeddings() is None:
        raise MorphError(
            f"Components do not work on a {type(lm).__name__}. Use `LoraConfig`, or a causal language model of one of "
            f"these types: {', '.join(ARCHITECTURES)}."
        )
    if config.vocab_size > TOKEN.largest:
        raise MorphError(f"Components need a vocabulary of at most {TOKEN.largest:,} tokens.")
    if len({parameter.device for parameter in lm.parameters()}) > 1:
        raise MorphError("Components need the model on one device. Load it with `device_map={'': device}`.")
    layers = decoder_layers(lm)
    skippable = {"attention": sum(map(_weight_count, layers[0].projections))}
    if not any(hasattr(layer.mlp, "experts") for layer in layers):
        skippable["mlp"] = sum(map(_weight_count, layers[0].mlp.children()))
    if hasattr(layers[0].layer, "post_feedforward_layernorm"):  # a norm after the sublayer would undo a gate
        skippable = {}
    return Host(config.hidden_size, len(layers), skippable, configs, partial(_some_embeddings, lm))


def _some_embeddings(lm: PreTrainedModel) -> tuple[Tensor, Tensor]:
    stride = max(1, lm.config.vocab_size // 4096)
    tables = (lm.get_input_embeddings(), lm.get_output_embeddings())
    inputs, outputs = (
        table.weight.detach()[::stride].to(torch.get_default_device(), torch.float32) for table in tables
    )
    return inputs, outputs


def output_size(projection: nn.Module) -> int:
    return getattr(projection, "out_features", 0) or getattr(projection, "nf", 0)  # GPT-2's `Conv1D` has `nx` and `nf`


def _weight_count(module: nn.Module) -> int:
    return (getattr(module, "in_features", 0) or getattr(module, "nx", 0)) * output_size(module)
