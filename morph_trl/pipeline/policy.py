"""Checking and loading the model that a stage trains: all of its weights, a new adapter, or its existing adapter."""

import copy
import json
import re
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from peft import LoraConfig, PeftConfig, inject_adapter_in_model
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, set_seed
from trl import get_peft_config, get_quantization_config

from morph_trl.models.architectures import architecture
from morph_trl.models.distributed import ZERO_3, device_map, sharding
from morph_trl.models.loading import load_weights, model_class, skeleton
from morph_trl.models.precision import settle_precision
from morph_trl.models.quantization import (
    DEQUANTIZED,
    four_bit,
    saved_quantization,
    stored_quantization,
    unmergeable_quantization,
)
from morph_trl.models.saved import absolute_name, adapter_base, base_config
from morph_trl.models.targets import check_head, exclude_unused, unmatched_names
from morph_trl.pipeline.validation import check_scaling
from morph_trl.stage.hooks import ModelInfo, stage_features
from morph_trl.stage.options import SFT_ONLY, Stage
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger

SCRATCH_LEARNING_RATE = 1e-3
_ADAPTER_KEYS = {  # recipe option: field of `LoraConfig`
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def starting_model(stage: Stage) -> AbstractContextManager[dict[str, int]]:
    """A context in which `model_name_or_path` names a saved model. For one from scratch, it yields parameter counts."""
    if stage.model.architecture:
        from morph_trl.pipeline.scratch import scratch_model

        return scratch_model(stage)
    if not stage.model.model_name_or_path:
        raise MorphError("Name the model to train, with `model_name_or_path`, or a new one with `architecture`.")
    if stage.model.architecture_config or stage.model.tokenizer:
        raise MorphError("`architecture_config` and `tokenizer` describe a new model. Give its `architecture` too.")
    check_scaling(stage)
    return nullcontext({})


def check_model(stage: Stage, start: ModelInfo) -> None:
    """Check the stage against its starting model, without loading weights."""
    _check_model_options(stage, start.is_adapter)
    _check_config(stage, start.config, start.is_adapter)
    for feature in stage_features(stage, also=start.features):
        feature.check_model(start)
    new_adapter = stage.model.use_peft and not start.is_adapter
    if new_adapter and stage.given.get("lora_dropout") and _targets_parameters(stage, start.config):
        raise MorphError("LoRA on fused experts has no dropout. Remove `lora_dropout`.")
    if stage.method.name != "sft" and (name := next((key for key in SFT_ONLY if getattr(stage.model, key)), None)):
        raise MorphError(f"`{name}` is for SFT.")
    if stage.model.dropout:
        _check_dropout(stage, start)
    has_router = hasattr(start.config.get_text_config(), "output_router_logits")
    for name, owner in {"router_aux_loss_coef": stage.args, "balance_each_layer": stage.model}.items():
        if getattr(owner, name, None) and not has_router:
            raise MorphError(f"A {start.config.model_type} model has no experts to balance. Remove `{name}`.")
    if stage.model.balance_each_layer:
        _check_balance(stage, start.config)


def _check_balance(stage: Stage, config: PreTrainedConfig) -> None:
    own, given = getattr(config.get_text_config(), "router_aux_loss_coef", 0), stage.args.router_aux_loss_coef
    if not (stage.args.fast_path and (own if given is None else given)):
        raise MorphError("`balance_each_layer` needs the fast path, and a `router_aux_loss_coef` above 0.")


def _check_dropout(stage: Stage, start: ModelInfo) -> None:
    if not 0 < stage.model.dropout < 1:
        raise MorphError(f"`dropout` is a rate from 0 to below 1, not {stage.model.dropout}.")
    if start.is_adapter or stage.model.use_peft:
        raise MorphError("`dropout` is for SFT of all weights. An adapter has `lora_dropout`.")
    if not architecture(start.config).fast_path:
        raise MorphError(f"`dropout` does not know the layers of a {start.config.model_type} model. Remove it.")


def _check_model_options(stage: Stage, from_adapter: bool) -> None:
    model = stage.model
    if from_adapter and stage.given.get("use_peft") is False:
        raise MorphError("The starting model is an adapter, so only that can be trained. Remove `use_peft: false`.")
    if model.muon and (from_adapter or model.use_peft):
        raise MorphError("`muon` needs whole weight matrices: no adapter.")
    if model.muon and "optim" in stage.given:
        raise MorphError("`muon` and `optim` both choose the optimizer. Give one of them.")
    for name in ("prune_keep", "prune_criterion"):
        if name in stage.given and "prune_every" not in stage.given:
            raise MorphError(f"`{name}` has no effect without `prune_every`.")
    if not from_adapter and not model.use_peft:
        if model.load_in_4bit or model.load_in_8bit:
            raise MorphError("Quantized weights cannot be trained themselves. Add `use_peft`.")
        if model.dtype == "float16":
            raise MorphError("Weights in float16 cannot be trained. Remove `dtype`; `fp16` computes in 16 bits.")
        # A recipe's LoRA settings may stay in place when `--use_peft false` overrides it.
        if "use_peft" not in stage.given and (key := next((k for k in _ADAPTER_KEYS if k in stage.given), None)):
            raise MorphError(f"`{key}` has no effect without `use_peft`.")


def _check_config(stage: Stage, config: PreTrainedConfig, from_adapter: bool) -> None:
    """Refuse a model that cannot be trained as it is stored, or with the stage's attention or LoRA targets."""
    model_class(config)
    model, stored = stage.model, stored_quantization(config)
    if stored not in (None, *DEQUANTIZED) and not (from_adapter or model.use_peft):
        raise MorphError(f"The weights are stored quantized ({stored}), and cannot be trained. Add `use_peft`.")
    if method := unmergeable_quantization(config):
        logger.warning(
            f"The base is stored in {method}, which cannot be dequantized: the adapter will load, but `export` cannot "
            "merge it. Start from 16-bit weights if you need a merged model."
        )
    names = (model.lora_target_modules, model.lora_target_parameters, model.lora_modules_to_save)
    targets = model.use_peft and not from_adapter and any(names)
    if not (targets or model.attn_implementation) or sharding(stage.args) == ZERO_3:  # ZeRO-3 would shard it
        return
    options = {"attn_implementation": model.attn_implementation, "trust_remote_code": stage.args.trust_remote_code}
    try:
        modules = skeleton(config, **options)
    except (ImportError, ValueError, OSError) as error:
        if not model.attn_implementation:
            raise
        raise MorphError(
            f"`attn_implementation: {model.attn_implementation}` cannot be used. Remove it, to use PyTorch's own "
            f"attention.\n{str(error).strip().splitlines()[0][:300]}"
        ) from error
    if targets:
        _check_targets(exclude_unused(_lora_config(stage, config), config, modules), modules)


def _check_targets(peft_config: PeftConfig, model: PreTrainedModel) -> None:
    try:
        check_head(peft_config)
        if errors := unmatched_names(peft_config, model):
            raise errors[0]
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(peft_config, model)
    except MorphError:
        raise
    except (ValueError, TypeError, re.error) as error:
        cause = re.sub(r"(?s)\(.*\) is not supported.*", " is not a linear layer or an embedding.", str(error))
        raise MorphError(f"LoRA cannot be applied to these modules: {cause[:300]}") from error


def _lora_config(stage: Stage, config: PreTrainedConfig) -> LoraConfig:
    """TRL's `LoraConfig` for the stage, with our defaults. Names may be separated by commas."""
    model = copy.copy(stage.model)
    for key in ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save"):
        value = getattr(model, key)
        text = value if isinstance(value, str) else ",".join(value or ())
        if re.fullmatch(r"[\w., ]+", text):  # else it is a regex, or "all-linear"
            setattr(model, key, text.replace(",", " ").split())
    peft_config = get_peft_config(model)
    peft_config.target_modules = peft_config.target_modules or "all-linear"
    peft_config.fan_in_fan_out = architecture(config).fan_in_fan_out
    if _targets_parameters(stage, config):
        peft_config.lora_dropout = 0.0
    return peft_config


def _targets_parameters(stage: Stage, config: PreTrainedConfig) -> bool:
    """Whether LoRA targets raw parameters, which have no dropout in PEFT. `all-linear` may include fused experts."""
    everything = stage.model.lora_target_modules in (None, "all-linear")
    return bool(stage.model.lora_target_parameters) or (everything and architecture(config).lora_on_experts)


def load_policy(stage: Stage, tokenizer: PreTrainedTokenizerBase) -> tuple[PreTrainedModel, LoraConfig | None]:
    """Load the model, and return it with the trainer's `peft_config`. Also sets the default learning rate."""
    model, args = stage.model, stage.args
    source = absolute_name(model.model_name_or_path)  # an adapter stores it, and may be loaded from another directory
    from_adapter = adapter_base(source, model.model_revision) is not None
    adapted = from_adapter or model.use_peft
    if "learning_rate" not in stage.given | stage.defaults:
        default = stage.method.adapter_learning_rate if adapted else stage.method.learning_rate
        args.learning_rate = SCRATCH_LEARNING_RATE if model.architecture else default

    config = base_config(source, model.model_revision, args.trust_remote_code)
    settle_precision(args, config, model.dtype)
    # Weights that are trained stay in fp32: small updates would round away in 16 bits.
    compute_dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    dtype = model.dtype or (compute_dtype if adapted else torch.float32)
    quantization = get_quantization_config(model) if model.load_in_8bit else None
    if model.load_in_4bit:
        quantization = four_bit(
            compute_dtype, model.bnb_4bit_quant_type, model.use_bnb_nested_quant, model.bnb_4bit_quant_storage
        )
    elif from_adapter and quantization is None and "load_in_4bit" not in stage.given:
        quantization = saved_quantization(source, compute_dtype)
    set_seed(args.seed)
    policy = load_weights(
        source,
        tokenizer,
        trainable=True,
        dtype=dtype,
        quantization_config=quantization,
        device_map={"": args.device} if quantization else device_map(args),
        revision=model.model_revision,
        attn_implementation=model.attn_implementation,
        trust_remote_code=args.trust_remote_code,
    )
    if from_adapter:
        _warn_of_ignored_lora_options(stage, policy.active_peft_config)
        return policy, None
    if model.model_revision and not adapted and stage.method.uses_reference:
        args.model_init_kwargs = {"revision": model.model_revision}  # for the reference that TRL may load
    return policy, _lora_config(stage, policy.config) if model.use_peft else None


def _warn_of_ignored_lora_options(stage: Stage, adapter: PeftConfig) -> None:
    def ordered(value: object) -> object:
        return sorted(value) if isinstance(value, set | list) else value

    kept = {key: ordered(getattr(adapter, name, None)) for key, name in _ADAPTER_KEYS.items() if key in stage.given}
    if differing := {key: value for key, value in kept.items() if value != ordered(stage.given[key])}:
        shown = json.dumps(differing)[:200]
        logger.warning(f"Training continues in the starting adapter, which keeps its own settings: {shown}.")
