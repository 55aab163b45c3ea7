"""Corrections to how TRL loads a reference model and caches its log-probabilities."""

from transformers import PreTrainedModel, TrainingArguments


def match_reference_attention(policy: PreTrainedModel | str, args: TrainingArguments) -> None:
    """TRL asks for the policy's attention in every part of the reference, and Gemma 4's audio tower has no SDPA."""
    if isinstance(policy, str):
        return
    config = policy.config
    parts = {name: part._attn_implementation for name in config.sub_configs if (part := getattr(config, name, None))}
    if len(set(parts.values())) > 1:
        attention = {"": config._attn_implementation, **parts}
        args.model_init_kwargs = {"attn_implementation": attention} | (args.model_init_kwargs or {})


def reference_fingerprint(reference: PreTrainedModel, args: TrainingArguments) -> str:
    """What changes a model's log-probabilities besides its weights: its config, its adapters and the precision."""
    return model_settings(reference) + repr((args.bf16, args.fp16, args.device.type))


def model_settings(reference: PreTrainedModel) -> str:
    layers = [
        (name, sorted(layer.scaling.items()), layer.active_adapters, layer.disable_adapters)
        for name, layer in reference.named_modules()
        if hasattr(layer, "lora_A")
    ]
    adapters = [
        {key: sorted(value) if isinstance(value, set) else value for key, value in adapter.to_dict().items()}
        for adapter in getattr(reference, "peft_config", {}).values()
    ]
    return reference.config.to_json_string(use_diff=False) + repr((layers, adapters))
