"""The precision of a run: mixed precision that the model supports, and fp32 for the trainable parameters."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainingArguments

from morph_trl.models.architectures import architecture
from morph_trl.utils.logging import logger

_HALF = (torch.float16, torch.bfloat16)


def settle_precision(args: TrainingArguments, config: PreTrainedConfig, dtype: str | None = None) -> None:
    """Turn default mixed precision off if `dtype` is float32, or if it is fp16 and the model overflows in that.

    `bf16`, `fp16` and a launcher's `mixed_precision` are the user's choice, and stay.
    """
    if dtype == "float32":
        args.may_use_cpu_bf16 = False
    overflows = args.fp16 and not architecture(config).fp16_safe
    if getattr(args, "default_precision", False) and (overflows or dtype == "float32"):
        args.bf16, args.fp16, args.mixed_precision = False, False, "no"
        if dtype != "float32":
            logger.info(f"fp16 is off: {config.model_type} models overflow in it, and this device has no native bf16.")


def upcast_trainable(model: nn.Module) -> None:
    """Keep an adapter's parameters in fp32: in bf16 small updates round away, and fp16 gradients cannot be unscaled.

    PEFT does that for LoRA's matrices, but gives the copies in `modules_to_save` the base's dtype.
    """
    adapted = hasattr(model, "peft_config")
    owners = [(name, module, list(module.parameters(recurse=False))) for name, module in model.named_modules()]
    upcast = []
    for name, module, own in owners:
        trained = [p for p in own if p.requires_grad and p.dtype in _HALF]
        # A bias beside a frozen weight must share its dtype, and full fine-tuning in bf16 is the user's choice.
        if trained and (trained[0].dtype == torch.float16 or (adapted and len(trained) == len(own))):
            upcast += trained
            if ".modules_to_save." in name:  # its neighbours stay in 16 bits, and `generate` has no autocast
                module.register_forward_pre_hook(_inputs_to_fp32)
                module.register_forward_hook(partial(_output_to, trained[0].dtype))
    for parameter in upcast:
        parameter.data = parameter.data.float()
    if left := sum(p.numel() for p in model.parameters() if p.requires_grad and p.dtype == torch.bfloat16):
        logger.warning(
            f"{left:,} trainable parameters are in bfloat16, where small updates round away. "
            "Load the model in float32; `bf16` still computes in 16 bits."
        )


def _inputs_to_fp32(module: nn.Module, inputs: tuple) -> tuple:
    return tuple(x.float() if isinstance(x, Tensor) and x.dtype in _HALF else x for x in inputs)


def _output_to(dtype: torch.dtype, module: nn.Module, inputs: tuple, output: object) -> object:
    return output.to(dtype) if isinstance(output, Tensor) else output
