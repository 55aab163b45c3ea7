"""Which models the fast path computes exactly: for scoring, and for the sampler too."""

import os

from torch import nn

from morph_trl.models.architectures import architecture, mixers
from morph_trl.models.common import causal_lm
from morph_trl.utils.types import Model

FAILED_CHECK = "fast_path_mismatch"  # the model attribute that holds why its first-batch check failed


def unsupported_reason(model: Model) -> str | None:
    """Why the fast path and the sampler cannot both run `model` exactly, or None if they can."""
    lm = causal_lm(model)
    if reason := unsupported_scoring_reason(model):
        return reason
    return None if architecture(lm.config).fast_path else f"{type(lm).__name__} has the fast path for scoring only"


def unsupported_scoring_reason(model: Model) -> str | None:
    """Why the fast path cannot score and train `model` exactly, or None if it can."""
    lm = causal_lm(model)
    config, known = lm.config.get_text_config(), architecture(lm.config)
    if os.environ.get("MORPH_TRL_FAST_PATH") == "0":
        return "MORPH_TRL_FAST_PATH is 0"
    if hasattr(lm, FAILED_CHECK):
        return getattr(lm, FAILED_CHECK)
    if not (known.fast_path or known.scoring_only) or not type(lm).__module__.startswith("transformers."):
        return f"{type(lm).__name__} is not among the architectures known to mix tokens only in causal attention"
    # Gemma 4's "vision" applies to image tokens alone, and a batch with images takes the plain path.
    bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if not getattr(config, "is_causal", True) or bidirectional:
        return "the model's attention is not causal"
    if any(isinstance(m, nn.Linear) and m.bias is not None for mixer in mixers(lm) for m in mixer.modules()):
        return "the biases of its convolution or recurrent layers let padding change the results"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "the model reorders and upcasts its attention"
    rope = getattr(config, "rope_parameters", None) or {}
    if any(p.get("rope_type") in ("dynamic", "longrope") for p in (rope, *rope.values()) if isinstance(p, dict)):
        return "the model's rotary frequencies depend on the length of the batch"
    if getattr(lm, "is_loaded_in_8bit", False):
        return "8-bit layers pick their outlier dimensions from the whole batch"
    if len({parameter.device for parameter in lm.parameters()}) > 1:
        return "the model is spread over several devices"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in ("LORA", "MORPH") or adapter.alora_invocation_tokens:
            return "the adapter is not a LoRA that treats every position alike"
    return None
