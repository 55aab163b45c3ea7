"""The one table of what is known about each architecture.

An architecture that is not listed trains on the plain path, in the device's precision. Supporting it is one entry in
`KNOWN`: the tests that compare the fast path, the sampler, components and latents with Transformers read this table.
"""

from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Architecture:
    """Facts that cannot be read from a model's config or modules.

    Attributes:
        fast_path: Tokens interact only in causal attention. The sampler, components and latents all need that.
        scoring_only: The fast path trains and scores it, also inside its multimodal wrapper. The sampler, components
            and latents do not run it.
        mixer: A decoder layer's attribute for the causal convolution or recurrence that it has in place of attention.
        convolution_width_field: The config's field for how many tokens a mixer sees. None for a recurrent one.
        fp16_safe: False where the released checkpoints' activations or gradients are reported to overflow in fp16.
        absolute_positions: Learned position embeddings, so `max_position_embeddings` is a hard limit and shifting a row
            changes its logits. Rotary embeddings see only distances.
        fan_in_fan_out: Linear layers are `Conv1D`, for which LoRA needs the option of this name.
        llama_like: Names of the norm, MLP and expert classes that compute what Llama's and Mixtral's do, and so can use
            `fastpath.kernels`.
        llama_layers: Its whole decoder layer is Llama's, but for the differences that `fastpath.direct` knows.
        expert_count_field: The config's field for the number of routed experts in a layer. Experts can be observed and
            pruned only where this is set.
        lora_on_experts: PEFT counts the fused experts among the linear layers, under the names in `EXPERT_TARGETS`.
        bypassed: Linear layers whose weight a GPU kernel reads directly, so that LoRA on them would be skipped.
        ollama_renderer: `ollama create` picks a built-in renderer, which overrides a Modelfile's TEMPLATE.
        layers: The backbone's attribute that lists the decoder layers.
        attention: A decoder layer's attribute for its attention.
        mlp: A decoder layer's attribute for its MLP or mixture of experts.
        router: A mixture of experts' attribute for its router.
    """

    fast_path: bool = False
    scoring_only: bool = False
    mixer: str | None = None
    convolution_width_field: str | None = None
    fp16_safe: bool = True
    absolute_positions: bool = False
    fan_in_fan_out: bool = False
    llama_like: tuple[str, ...] = ()
    llama_layers: bool = False
    expert_count_field: str | None = None
    lora_on_experts: bool = False
    bypassed: tuple[str, ...] = ()
    ollama_renderer: bool = False
    layers: str = "layers"
    attention: str = "self_attn"
    mlp: str = "mlp"
    router: str = "gate"


_LFM2 = Architecture(scoring_only=True, mixer="conv", convolution_width_field="conv_L_cache")
_QWEN3_5 = Architecture(scoring_only=True, mixer="linear_attn", fp16_safe=False)
# By the `model_type` of the language model, which in a multimodal checkpoint is that of `text_config`.
KNOWN = {
    "gemma": Architecture(fast_path=True),
    "gemma2": Architecture(fp16_safe=False),
    "gemma3_text": Architecture(fast_path=True, fp16_safe=False),
    "gemma3n_text": Architecture(fp16_safe=False),
    "gemma4_text": Architecture(scoring_only=True, fp16_safe=False, ollama_renderer=True),
    "gemma4_unified_text": Architecture(scoring_only=True, ollama_renderer=True),
    "glm4": Architecture(fp16_safe=False),
    "gpt2": Architecture(fast_path=True, absolute_positions=True, fan_in_fan_out=True, layers="h", attention="attn"),
    "gpt_oss": Architecture(fp16_safe=False),
    "granite": Architecture(fast_path=True, llama_like=("GraniteRMSNorm", "GraniteMLP"), llama_layers=True),
    "granitemoe": Architecture(
        fast_path=True,
        llama_like=("GraniteMoeRMSNorm", "GraniteMoeExperts"),
        expert_count_field="num_local_experts",
        mlp="block_sparse_moe",
        router="router",
    ),
    "granitemoehybrid": Architecture(
        scoring_only=True,
        mixer="mamba",
        llama_like=("GraniteMoeHybridRMSNorm", "GraniteMoeHybridExperts"),
        bypassed=("mamba.out_proj",),
    ),
    "lfm2": replace(_LFM2, llama_like=("Lfm2RMSNorm",)),
    "lfm2_moe": replace(_LFM2, llama_like=("Lfm2MoeRMSNorm",)),
    "llama": Architecture(fast_path=True, llama_like=("LlamaRMSNorm", "LlamaMLP"), llama_layers=True),
    "mistral": Architecture(fast_path=True, llama_like=("MistralRMSNorm", "MistralMLP"), llama_layers=True),
    "mixtral": Architecture(
        fast_path=True,
        llama_like=("MixtralRMSNorm", "MixtralExperts"),
        expert_count_field="num_local_experts",
        lora_on_experts=True,
    ),
    "nemotron_h": Architecture(ollama_renderer=True),
    "olmo2": Architecture(fast_path=True),
    "olmoe": Architecture(
        fast_path=True, llama_like=("OlmoeExperts",), expert_count_field="num_experts", lora_on_experts=True
    ),
    "phi3": Architecture(fast_path=True, llama_like=("Phi3RMSNorm",)),
    "qwen2": Architecture(fast_path=True, llama_like=("Qwen2RMSNorm", "Qwen2MLP"), llama_layers=True),
    "qwen3": Architecture(fast_path=True, llama_like=("Qwen3RMSNorm", "Qwen3MLP"), llama_layers=True),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Architecture(
        fast_path=True,
        llama_like=("Qwen3MoeRMSNorm", "Qwen3MoeExperts"),
        expert_count_field="num_experts",
        lora_on_experts=True,
    ),
    "smollm3": Architecture(fast_path=True, llama_like=("SmolLM3RMSNorm", "SmolLM3MLP"), llama_layers=True),
}
ARCHITECTURES = tuple(name for name, known in KNOWN.items() if known.fast_path)  # those of the fast path
EXPERT_TARGETS = ("w1", "w2", "w3", "gate_proj", "up_proj", "down_proj")
_UNLISTED = Architecture()


def architecture(config: PreTrainedConfig) -> Architecture:
    """The entry for the language model of `config`.

    A multimodal wrapper rules out `fast_path` and pruning, and one of another family `scoring_only` too.
    """
    text_type = config.get_text_config().model_type
    known = KNOWN.get(text_type, _UNLISTED)
    if text_type == config.model_type:
        return known
    scoring_only = known.scoring_only and text_type == f"{config.model_type}_text"
    return replace(known, fast_path=False, scoring_only=scoring_only, expert_count_field=None)


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model can run, or None if its position embeddings set no hard limit."""
    return config.get_text_config().max_position_embeddings if architecture(config).absolute_positions else None


def is_multimodal(config: PreTrainedConfig) -> bool:
    return hasattr(config, "vision_config")


def text_backbone(model: PreTrainedModel) -> PreTrainedModel:
    """The language model's backbone, without a multimodal wrapper's towers."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def mixers(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that mix tokens outside attention."""
    known = architecture(model.config)
    if known.mixer is None:
        return []
    layers = zip(getattr(text_backbone(model), known.layers), model.config.get_text_config().layer_types, strict=True)
    return [getattr(layer, known.mixer) for layer, kind in layers if kind != "full_attention"]


def convolution_width(config: PreTrainedConfig) -> int | None:
    """How many tokens a mixer sees, the current one included, or None if it is not a plain convolution."""
    field = architecture(config).convolution_width_field
    return getattr(config.get_text_config(), field) if field else None


def is_recurrent(model: PreTrainedModel) -> bool:
    """Whether some mixer's output depends on all the earlier tokens of a row."""
    return bool(mixers(model)) and convolution_width(model.config) is None


def towers(model: PreTrainedModel) -> list[str]:
    """The names of the modules that text never passes through: vision and audio encoders, and their projectors."""
    if not is_multimodal(model.config) or (decoder := model.get_decoder()) is model.base_model:
        return []
    text = (decoder, model.get_output_embeddings())
    children = model.base_model.named_children()
    return [name for name, child in children if not any(module in text for module in child.modules())]


def fused_experts(model: PreTrainedModel) -> list[nn.Parameter]:
    """The parameters that stack all of a layer's experts, as [experts, out, in]."""
    return [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
