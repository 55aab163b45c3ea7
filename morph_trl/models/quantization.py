"""Loading in 4 or 8 bits, and checkpoints that are stored quantized."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig, PreTrainedModel

from morph_trl.models.architectures import fused_experts
from morph_trl.models.hooks import Source
from morph_trl.models.hub_kernels import asks_for_kernels, without_hub_kernels
from morph_trl.models.saved import saved_record
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict

# Inference-only formats, with no backward pass: gpt-oss is stored in MXFP4, and Ministral 3 in FP8.
DEQUANTIZED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def four_bit(
    dtype: str | torch.dtype, quant_type: str = "nf4", double: bool = True, storage: str | torch.dtype | None = None
) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )


def four_bit_record(quantization: BitsAndBytesConfig | None) -> JsonDict | None:
    """What a run's record keeps of a quantization config, for `saved_quantization`."""
    if quantization is None or not getattr(quantization, "load_in_4bit", False):
        return None
    return {"quant_type": quantization.bnb_4bit_quant_type, "double": quantization.bnb_4bit_use_double_quant}


def saved_quantization(path: Source, dtype: str | torch.dtype) -> BitsAndBytesConfig | None:
    """The 4-bit settings that the adapter at `path` was trained with, or None."""
    settings = saved_record(path).get("four_bit")
    return four_bit(dtype, settings["quant_type"], settings["double"]) if settings else None


def keep_4bit_trainable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes repacks a layer at its first evaluation, and it then has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def stored_quantization(config: PreTrainedConfig) -> str | None:
    """The `quant_method` of a checkpoint's weights, or None if they are not quantized."""
    settings = config.to_dict().get("quantization_config") or {}
    method = settings.get("quant_method", "bitsandbytes") if settings else None
    return getattr(method, "value", method)


def unmergeable_quantization(config: PreTrainedConfig) -> str | None:
    """The `quant_method` of a checkpoint's weights, if export cannot dequantize them."""
    method = stored_quantization(config)
    return None if method in ("bitsandbytes", *DEQUANTIZED) else method


def load_quantized(
    auto: type[PreTrainedModel], path: str, config: PreTrainedConfig, dequantize: bool, **options: Any
) -> PreTrainedModel:
    """`auto.from_pretrained`, with `quantization_config` reconciled with the format that the weights are stored in.

    MXFP4 and FP8 weights are dequantized if `dequantize`, or if they are to be quantized in another format.
    """
    stored, asked = stored_quantization(config), options.pop("quantization_config", None)
    converts = stored and getattr(asked, "quant_method", None) == "bitsandbytes"
    wants_kernels = asks_for_kernels(options)
    if stored in DEQUANTIZED and converts:
        logger.info(f"Converting the weights from {stored} to bitsandbytes. They pass through host memory unquantized.")
        on_host = options | {"device_map": None, "quantization_config": DEQUANTIZED[stored](dequantize=True)}
        with without_hub_kernels(unless=wants_kernels):
            plain = auto.from_pretrained(path, **on_host)
            options |= {"config": plain.config, "state_dict": plain.state_dict(), "quantization_config": asked}
            model = type(plain).from_pretrained(None, **options)
        model.name_or_path = model.config.name_or_path = path
        model.generation_config = plain.generation_config
    else:
        if converts:
            _check_same_bits(path, config, asked)
            asked = None
        elif stored in DEQUANTIZED and dequantize and asked is None:
            logger.info(f"Dequantizing the {stored} weights, through which an adapter cannot be trained or merged.")
            asked = DEQUANTIZED[stored](dequantize=True)
        needs_kernels = stored in DEQUANTIZED and asked is None  # to multiply in that format
        with without_hub_kernels(unless=wants_kernels or needs_kernels):
            model = auto.from_pretrained(path, **options, **{"quantization_config": asked} if asked else {})
    if stored == "bitsandbytes" or (stored and not getattr(model, "is_quantized", False)):
        _set_dtype(model, options.get("dtype"))
    _warn_of_fused_experts(model)
    return model


def _check_same_bits(path: str, config: PreTrainedConfig, asked: BitsAndBytesConfig) -> None:
    option = "load_in_4bit" if asked.load_in_4bit else "load_in_8bit"
    if not config.to_dict()["quantization_config"].get(option):
        raise MorphError(
            f"{path} is already stored quantized, in another format ({stored_quantization(config)}). "
            f"Remove `{option}`, or start from 16-bit weights."
        )


def _set_dtype(model: PreTrainedModel, dtype: torch.dtype | str | None) -> None:
    """A quantized checkpoint loads and computes in the dtype that it was saved with: usually bf16, which a T4 lacks."""
    saved = model.get_input_embeddings().weight.dtype
    wanted = saved if dtype in (None, "auto") else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    for parameter in model.parameters():
        if parameter.dtype == saved and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(wanted)
    if getattr(model, "is_loaded_in_4bit", False):
        model.config.quantization_config.bnb_4bit_compute_dtype = wanted
        for module in model.modules():
            if state := getattr(getattr(module, "weight", None), "quant_state", None):
                module.compute_dtype = state.dtype = wanted


def _warn_of_fused_experts(model: PreTrainedModel) -> None:
    if stored_quantization(model.config) == "bitsandbytes" and (experts := fused_experts(model)):
        count = sum(weight.numel() for weight in experts)
        logger.warning(
            f"bitsandbytes cannot quantize fused experts: {count / model.num_parameters():.0%} of the weights stay in "
            f"{str(model.dtype).removeprefix('torch.')}, and take {count * model.dtype.itemsize / 1e9:.2f} GB."
        )
