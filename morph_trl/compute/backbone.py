"""Running a Transformers backbone with attention of our own, and the models for which that is exact."""

import copy
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

# Tokens of these architectures meet in causal attention and nowhere else. Each is in the equality tests.
ARCHITECTURES = (
    "gemma",
    "gemma3_text",
    "gpt2",
    "granite",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmoe",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_IMPLEMENTATION = "morph_trl"


class Layout(Protocol):
    """Knows which keys each query sees."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """[batch, heads, tokens, head size] in, [batch, tokens, heads, head size] out."""


def causal_lm(model: Any) -> Any:
    """The Transformers model inside a PEFT model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_absolute_positions(model: Any) -> bool:
    """Whether moving a whole row along the positions changes its result. Rotary embeddings see only distances."""
    return model.config.model_type == "gpt2"


def obstacle(model: Any) -> str | None:
    """Why `model` cannot run on a layout exactly, or None if it can."""
    lm = causal_lm(model)
    config = lm.config
    if config.model_type not in ARCHITECTURES or not type(lm).__module__.startswith("transformers."):
        return f"{type(lm).__name__} is not among the architectures known to mix tokens only in causal attention"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "the model's attention is not causal"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "the model reorders and upcasts its attention"
    rope = getattr(config, "rope_parameters", None) or {}
    if any(p.get("rope_type") in ("dynamic", "longrope") for p in (rope, *rope.values()) if isinstance(p, dict)):
        return "the model's rotary frequencies depend on the length of the batch"
    if getattr(lm, "is_loaded_in_8bit", False):
        return "8-bit layers pick their outlier features from the whole batch"
    if len({parameter.device for parameter in lm.parameters()}) > 1:
        return "the model is spread over several devices"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "the adapter is not a LoRA that treats every position alike"
    return None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, layout: Layout, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    window = kwargs.get("sliding_window")
    return layout.attend(module.layer_idx, query, key, value, scaling, kwargs.get("dropout", 0.0), window), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _choose_attention(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    module.config = module.attention_configs["layout" in kwargs]


def accept_layouts(lm: nn.Module) -> None:
    """Make the attention modules follow a `layout` keyword, and behave as before without one.

    An attention module reads the name of its implementation from its config. The choice is made by a hook on each
    call, and not around the forward pass, because checkpointing calls the module again during the backward pass.
    """
    modules: list[Any] = [m for m in lm.modules() if hasattr(m, "is_causal") and not hasattr(m, "attention_configs")]
    if modules:
        ours: Any = copy.deepcopy(lm.config)
        ours._attn_implementation = _IMPLEMENTATION
        for module in modules:
            module.attention_configs = (module.config, ours)
            module.register_forward_pre_hook(_choose_attention, with_kwargs=True)


def run_backbone(lm: Any, tokens: Tensor, positions: Tensor, layout: Layout, **kwargs: Any) -> Any:
    """The backbone's output for `tokens` [batch, tokens]."""
    # Transformers passes a 4D mask through untouched, so this empty one keeps it from building a dense one.
    no_mask = torch.empty(0, 0, 0, 0, device=tokens.device)
    return lm.base_model(
        input_ids=tokens, position_ids=positions, attention_mask=no_mask, use_cache=False, layout=layout, **kwargs
    )
