"""The fields that our configs add to TRL's, and what the data code reads from a config."""

import os
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from transformers import TrainingArguments

from morph_trl.data.settings import Settings, check_template_name
from morph_trl.models.hardware import pick_device, pick_precision
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Kwargs

_SWITCH = {"nargs": "?", "const": True}  # a flag that defaults to None would otherwise need a value


@dataclass
class MorphArguments:
    """List it before TRL's config among the bases, so that TRL's positional arguments keep their order."""

    fast_path: bool = field(
        default=True,
        metadata={"help": "Skip padding, compute shared prefixes once, and run the head on scored positions only."},
    )
    max_tokens_per_pass: int | None = field(
        default=None,
        metadata={
            "help": "On the fast path, the most tokens whose activations are held at once. "
            "Default: 16384 on CUDA, and 1024 to 8192 elsewhere."
        },
    )
    template: str | None = field(
        default=None,
        metadata={"help": "auto, none, model, chatml, user_assistant or qa. It is saved with the tokenizer."},
    )
    bf16: bool | None = field(
        default=None,
        metadata={
            "help": "Default: on for a GPU with native bf16, and for plain LoRA or SFT on a CPU with it.",
            **_SWITCH,
        },
    )
    fp16: bool | None = field(
        default=None,
        metadata={"help": "Default: on for a GPU without native bf16, unless the model overflows in fp16.", **_SWITCH},
    )

    own_meaning: ClassVar[tuple[str, ...]] = ()  # fields that mean something else in other configs

    @staticmethod
    def unused_fields(settings: Kwargs) -> tuple[str, ...]:
        """The fields that have no effect beside `settings`. A pipeline does not pass its own values of them on."""
        return ()

    def __post_init__(self) -> None:
        check_template_name(self.template)
        if self.max_tokens_per_pass is not None and (self.max_tokens_per_pass < 1 or not self.fast_path):
            raise MorphError("`max_tokens_per_pass` must be positive, and needs `fast_path`.")
        device = pick_device(self.use_cpu)  # type: ignore[has-type]  # TRL's config has it
        launched = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))
        precision = launched or pick_precision(device)
        # `settle_precision` may still turn a default off, once it has seen the model.
        self.default_precision = not (launched or self.bf16 or self.fp16)
        self.may_use_cpu_bf16 = device.type == "cpu" and self.default_precision and self.bf16 is None
        if self.bf16 is None:
            self.bf16 = precision == torch.bfloat16 and not self.fp16
        if self.fp16 is None:
            self.fp16 = precision == torch.float16 and not self.bf16
        if device.type == "cpu":
            self.use_cpu, self.dataloader_pin_memory = True, False
        super().__post_init__()  # type: ignore[misc]


def data_settings(args: TrainingArguments, skip_broken: bool = False, packing: bool | None = None) -> Settings:
    """The settings of `args`, our config or TRL's, that decide how a row is tokenized."""
    packing = getattr(args, "packing", False) if packing is None else packing
    splits_rows = packing and args.packing_strategy != "bfd"
    return Settings(
        template=getattr(args, "template", None),
        max_length=None if splits_rows else getattr(args, "max_length", None),
        truncation_mode=getattr(args, "truncation_mode", "keep_start"),
        dataset_text_field=getattr(args, "dataset_text_field", "text"),
        completion_only_loss=getattr(args, "completion_only_loss", None),
        num_proc=getattr(args, "dataset_num_proc", None),
        skip_broken=skip_broken,
    )


def prompts_per_generation(args: TrainingArguments) -> int:
    """Over all ranks. A trainer with no `generation_batch_size` generates once for each optimizer step."""
    if hasattr(args, "generation_batch_size"):
        return args.generation_batch_size // args.num_generations
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def check_prompt_count(prompts: int, args: TrainingArguments) -> None:
    """TRL drops the prompts that do not fill a generation batch, so with too few it would train on nothing."""
    if prompts < (needed := prompts_per_generation(args)):
        raise MorphError(
            f"One generation takes {needed} prompts, and the data has {prompts}. "
            "Lower `per_device_train_batch_size` or `gradient_accumulation_steps`."
        )
