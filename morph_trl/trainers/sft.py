"""Supervised fine-tuning: TRL's `SFTTrainer`, trained on responses only, on the fast path."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer

from morph_trl.fastpath.head import Head
from morph_trl.feature import Rows
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import MorphArguments
from morph_trl.utils.logging import logger
from morph_trl.utils.types import JsonDict, Kwargs


@dataclass
class MorphSFTConfig(MorphArguments, SFTConfig):
    """`SFTConfig`, with three more fields and a default precision that suits the device.

    Args:
        fast_path: Skip padding, compute shared prefixes once, and run the LM head on scored positions only.
        max_tokens_per_pass: On the fast path, the most tokens whose activations are held at once. By default 16384 on
            CUDA, and 1024 to 8192 elsewhere.
        template: The chat template: auto, none, model, chatml, user_assistant or qa. It is saved with the tokenizer.
        bf16: By default, on for a GPU with native bf16, and for plain LoRA or all weights on a CPU with it.
        fp16: By default, on for a GPU without native bf16, unless the model overflows in fp16.
    """


class MorphSFTTrainer(MorphTrainer, SFTTrainer):
    """`SFTTrainer`, with the same arguments.

    The loss covers each response and the token that ends it, under any chat template. `completion_only_loss=False`
    trains the prompts too. Rows that are truncated or dropped are counted before training starts.
    """

    method = "sft"
    config_class = MorphSFTConfig

    def _configure(self, init_kwargs: Kwargs) -> None:
        # We build the assistant mask ourselves, so turn off TRL's, which needs `{% generation %}` in the template.
        if getattr(init_kwargs["args"], "assistant_only_loss", False) and self.run.text_only:
            init_kwargs["args"].assistant_only_loss = False
            init_kwargs["args"].completion_only_loss = init_kwargs["args"].completion_only_loss or None

    def _fused_head(self) -> Head | None:
        args = self.args
        plain_loss = args.loss_type == "nll" and type(self).compute_loss is MorphTrainer.compute_loss
        # With `summed`, each pass runs its backward early. That keeps a copy of the gradients, and skips loss scaling.
        affordable = hasattr(self.model, "peft_config") and not args.fp16
        reentrant = (args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        summed = plain_loss and affordable and not reentrant and not self.aux_loss_enabled
        return Head(("log_probs", "entropy", "is_top1"), summed=summed)

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable[[JsonDict], str] | None,
        dataset_name: str,
    ) -> Rows:
        tokenized = "input_ids" in (dataset.column_names or ())
        # A custom collator may read any column of rows that the user has tokenized.
        if self._is_vlm or (tokenized and not args.remove_unused_columns):
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        if formatting_func is not None and not tokenized:
            dataset = dataset.map(lambda row: {args.dataset_text_field: formatting_func(row)})
            dataset, formatting_func = dataset.select_columns([args.dataset_text_field]), None
        dataset = self._prepare_rows(dataset, processing_class, args, dataset_name, packing)
        if packing and args.packing_strategy == "wrapped":
            logger.warning("With `packing_strategy='wrapped'` examples attend to each other. 'bfd' keeps them apart.")
        if packing or formatting_func is not None:
            return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset
