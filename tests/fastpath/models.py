from dataclasses import replace

from tests.families import FAMILIES, build_model
from tests.tiny import tiny_model, tiny_tokenizer

MIXED = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# What sets each architecture apart, switched on.
TRAITS = {
    "gemma3_text": MIXED | {"final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "granitemoe": {"logits_scaling": 4.0, "num_local_experts": 4},
    "olmoe": EXPERTS,
    "phi3": {"sliding_window": 4},
    "qwen2": MIXED,
    "qwen3": MIXED,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "sliding_window": 4, "use_sliding_window": True},
    "smollm3": MIXED | {"no_rope_layers": [1, 0]},
}


def varied_model(arch):
    return tiny_model(arch, initializer_range=0.1, **TRAITS.get(arch, {}))


def _variant(name, settings, **changes):
    return replace(FAMILIES[name], settings=FAMILIES[name].settings | settings, **changes)


_ROUTED = EXPERTS | {"moe_intermediate_size": 16, "router_aux_loss_coef": 0.02}
_QWEN = {"linear_num_value_heads": 4}
_QWEN_MOE = _QWEN | _ROUTED | {"shared_expert_intermediate_size": 16}
_GEMMA = {"sliding_window": 4, "final_logit_softcapping": 2.0, "global_head_dim": 16}
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
_LARGE_GEMMA = _GEMMA | {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}
_GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_GRANITE = TRAITS["granite"] | {"embedding_multiplier": 3.0}
# The architectures that have the fast path for scoring only, in each form that their checkpoints load as.
SCORING_ONLY = {
    "qwen3_5": _variant("qwen3_5", _QWEN),
    "qwen3_5_text": _variant("qwen3_5", _QWEN, wrapper=None),
    "qwen3_5_moe": _variant("qwen3_5", _QWEN_MOE, model_type="qwen3_5_moe_text", wrapper="qwen3_5_moe"),
    "qwen3_5_moe_text": _variant("qwen3_5", _QWEN_MOE, model_type="qwen3_5_moe_text", wrapper=None),
    "gemma4": _variant("gemma4", _GEMMA | _SHARED_KV | {"use_double_wide_mlp": True}),
    "gemma4_text": _variant("gemma4", _GEMMA | _SHARED_KV, wrapper=None),
    "gemma4_moe": _variant("gemma4", _LARGE_GEMMA | _GEMMA_MOE | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": _variant(
        "gemma4", _LARGE_GEMMA, model_type="gemma4_unified_text", wrapper="gemma4_unified", towers={}
    ),
    "lfm2": FAMILIES["lfm2"],
    "lfm2_moe": _variant("lfm2", _ROUTED | {"num_dense_layers": 1}, model_type="lfm2_moe"),
    "granite4": _variant("granite4", _GRANITE),
    "granite4_moe": _variant("granite4", _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granite4_attention": _variant(
        "granite4", _GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    ),
}


def scoring_only_model(name, **overrides):
    """A model for `tiny_tokenizer`."""
    family = replace(SCORING_ONLY[name], eos="<|im_end|>", stops="")
    model = build_model(family, tiny_tokenizer(), initializer_range=0.1, **overrides)
    for key, weight in model.named_parameters():
        # Gemma 4 leaves the attention scale to this weight. At 1, eager attention and SDPA differ beyond our tolerance.
        if name.startswith("gemma4") and key.endswith("q_norm.weight"):
            weight.data *= len(weight) ** -0.5
    return model
