"""bf16 mixed precision by default, on a CPU that has the instructions and for the runs that it speeds up."""

from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from transformers import PreTrainedConfig, TrainingArguments

from morph_trl.checkpointing.store import last_checkpoint, manifest_of
from morph_trl.feature import RunSetup
from morph_trl.models.architectures import architecture
from morph_trl.models.distributed import sharding
from morph_trl.models.hardware import BF16_FROM_WIDTH, cpu_has_bf16
from morph_trl.models.setup import adapter_of, resume_checkpoint
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Kwargs

_FULL_SFT_FROM_WIDTH = 256  # lower than for LoRA, as the weights' gradients are products too


def settle_cpu_precision(init_kwargs: Kwargs, run: RunSetup, config: PreTrainedConfig) -> None:
    """Choose for one trainer, if the user left it open. Another trainer may have had the same `args`."""
    args = init_kwargs["args"]
    if not (getattr(args, "may_use_cpu_bf16", False) and cpu_has_bf16()):
        return
    gains = gains_from_bf16(config) and _is_plain_lora(init_kwargs, run) or _is_full_sft(init_kwargs, run, config)
    args.bf16 = gains and not _keeps_fp32(args)
    args.mixed_precision = "bf16" if args.bf16 else "no"
    if AcceleratorState._shared_state and AcceleratorState().mixed_precision != args.mixed_precision:
        AcceleratorState._reset_state()  # as Transformers does for each new config
    if args.bf16:
        logger.info("Training in bf16 mixed precision, which this CPU has instructions for. `--bf16 false` is fp32.")


def gains_from_bf16(config: PreTrainedConfig) -> bool:
    return cpu_has_bf16() and architecture(config).llama_layers and config.hidden_size >= BF16_FROM_WIDTH


def _is_plain_lora(init_kwargs: Kwargs, run: RunSetup) -> bool:
    """Whether the run is LoRA on unquantized weights, on the direct layers of the fast path."""
    args, adapter = init_kwargs["args"], adapter_of(init_kwargs)
    quantized = init_kwargs.get("quantization_config") or getattr(init_kwargs["model"], "is_quantized", False)
    is_lora = adapter is not None and adapter.peft_type in ("LORA", "MORPH")
    direct = args.fast_path and all(feature.keeps_direct_layers for feature in run.features.values())
    return is_lora and direct and not (quantized or sharding(args))


def _is_full_sft(init_kwargs: Kwargs, run: RunSetup, config: PreTrainedConfig) -> bool:
    """Whether the run is SFT of all weights on the fast path, of a model whose products are large enough."""
    args, known = init_kwargs["args"], architecture(config)
    suits = (known.llama_layers or known.expert_count_field) and config.hidden_size >= _FULL_SFT_FROM_WIDTH
    is_plain = args.fast_path and run.features.keys() <= {"pruning"} and not sharding(args)
    return bool(suits and is_plain and run.method.name == "sft" and adapter_of(init_kwargs) is None)


def _keeps_fp32(args: TrainingArguments) -> bool:
    """Whether the user names fp32, or the run began in it: perhaps under an earlier release, or on another CPU."""
    if (args.model_init_kwargs or {}).get("dtype") in ("float32", torch.float32):
        return True
    checkpoint = resume_checkpoint(args) or last_checkpoint(Path(args.output_dir), quiet=True)
    return checkpoint is not None and manifest_of(checkpoint).get("settings", {}).get("bf16") is False
