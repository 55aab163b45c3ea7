"""Custom attention inside a Transformers model.

A call of the backbone with the keyword `layout` runs `Layout.attend` in place of the model's attention implementation.
Shared prefixes, the sampler's KV cache, components and latents are each such a layout.
"""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils import ModelOutput

from morph_trl.models.architectures import text_backbone
from morph_trl.utils.types import Kwargs

_IMPLEMENTATION = "morph_trl"
_QUERIES = 512  # the most in one masked attention call


class Layout(Protocol):
    """Decides which keys each query attends to."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        dropout: float,
        window: int | None,
        active: Tensor | None = None,
    ) -> Tensor:
        """[batch, heads, tokens, head size] in, [batch, tokens, heads, head size] out.

        With `active` [batch, tokens], only those queries are computed, and the others get zeros.
        """

    def earlier(self, slot: int, x: Tensor, count: int) -> list[Tensor]:
        """`x` [batch, tokens, size] as it was 1 to `count` tokens before; zeros before an example's start.

        A KV cache stores `x` under the layer index `slot`.
        """


def attend_some(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    active: Tensor,
    visible: Callable[[Tensor, int], Tensor],
    scale: float,
    dropout: float,
) -> Tensor:
    """[heads, tokens, head size] in, [tokens, heads, head size] out, computed for the `active` queries only.

    The queries are the last of the keys. `visible(queries, count)` is their mask over the first `count` keys.
    """
    heads, tokens, size = query.shape
    output = value.new_zeros(tokens, heads, size)
    if not query.is_cpu:  # only the CPU kernel takes grouped heads together with a mask
        key, value = (x.repeat_interleave(heads // len(x), dim=0) for x in (key, value))
    for queries in active.nonzero()[:, 0].split(_QUERIES):
        if len(queries):
            count = key.shape[1] - tokens + int(queries[-1]) + 1  # later keys are masked for all these queries
            q, k, v = query[None, :, queries], key[None, :, :count], value[None, :, :count]
            mask = visible(queries, count)
            found = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=len(key) != heads)
            output = torch.index_copy(output, 0, queries, found[0].transpose(0, 1).to(output.dtype))
    return output


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    scale, dropout, window = kwargs["scaling"], kwargs.get("dropout", 0.0), kwargs.get("sliding_window")
    return layout.attend(vars(module)["layer_idx"], query, key, value, scale, dropout, window), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _choose_attention(module: nn.Module, args: tuple, kwargs: Kwargs) -> None:
    module.config = vars(module)["attention_configs"]["layout" in kwargs]


def accept_layouts(lm: PreTrainedModel) -> None:
    """Make the attention modules follow a `layout` keyword, and behave as before without one.

    An attention module reads the name of its implementation from its config. A hook picks the config on each call,
    because activation checkpointing calls the module again after the model's forward pass has returned.
    """
    modules = [
        m for m in text_backbone(lm).modules() if hasattr(m, "is_causal") and not hasattr(m, "attention_configs")
    ]
    if modules:
        ours = copy.deepcopy(lm.config.get_text_config())
        ours._attn_implementation = _IMPLEMENTATION
        for module in modules:
            module.attention_configs = (module.config, ours)
            module.register_forward_pre_hook(_choose_attention, with_kwargs=True)


def run_backbone(lm: PreTrainedModel, positions: Tensor, layout: object, **kwargs: Any) -> ModelOutput:
    """Run the backbone on `input_ids` or `inputs_embeds` under `layout`. Call `accept_layouts` first.

    `layout` is a `Layout`, though only components use its `earlier` and `active`.
    """
    # Transformers passes a 4D mask through untouched, so this empty one keeps it from building a dense one.
    no_mask = torch.empty(0, 0, 0, 0, device=positions.device)
    return lm.base_model(position_ids=positions, attention_mask=no_mask, use_cache=False, layout=layout, **kwargs)
