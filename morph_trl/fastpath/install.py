"""Puts a trainer's policy and reference on the fast path, or logs why they stay on the plain path."""

from transformers import PreTrainedModel, ProcessorMixin, Trainer, TrainingArguments

from morph_trl.fastpath.backbone import unsupported_scoring_reason
from morph_trl.fastpath.fast_path import FastPath
from morph_trl.fastpath.head import Head
from morph_trl.models.architectures import architecture, is_multimodal, is_recurrent, mixers
from morph_trl.models.common import causal_lm
from morph_trl.utils.logging import logger
from morph_trl.utils.ranks import is_sharded


def install_fast_path(trainer: Trainer, head: Head, supervised: bool) -> FastPath | None:
    """Returns the policy's fast path, if the trainer's options and its model allow one."""
    if reason := _unsupported_option(trainer, supervised) or unsupported_scoring_reason(trainer.model):
        logger.warning(f"Taking the plain path: {reason}.")
        return None
    logger.info(f"Taking the fast path{_level(causal_lm(trainer.model))}.")
    fast_path = FastPath(trainer.model, head, _token_budget(trainer.args, head.summed))
    reference = getattr(trainer, "ref_model", None)
    if reference is not None and not unsupported_scoring_reason(reference):
        # Accelerate has wrapped the reference's forward in autocast already, and the fast path bypasses that forward.
        head = Head(temperature=head.temperature, in_fp32=head.in_fp32)
        FastPath(reference, head, fast_path.budget, trainer.accelerator.autocast)
    return fast_path


def _level(lm: PreTrainedModel) -> str:
    """How much of the fast path `lm` gets, and why."""
    if architecture(lm.config).fast_path:
        return ": no padding, and shared prefixes computed once"
    if is_recurrent(lm):
        level = "shared prefixes computed once, except in the recurrent layers, whose state needs each row whole"
    else:
        layers = "attention and short convolutions" if mixers(lm) else "attention"
        level = f"no padding, and shared prefixes computed once, as tokens mix only in {layers}"
    return f" for scoring only: {level}. Generation uses Transformers' `generate`"


def _unsupported_option(trainer: Trainer, supervised: bool) -> str | None:
    args = trainer.args
    reasons = {
        "sharded ranks must all make the same passes, and plans differ between ranks": is_sharded(trainer),
        "a processor selects TRL's own vision path": isinstance(trainer.processing_class, ProcessorMixin)
        and is_multimodal(causal_lm(trainer.model).config),
        "NEFTune scales its noise by the padded length": args.neftune_noise_alpha is not None,
        "`torch_compile` would compile again for every plan": args.torch_compile,
        "`use_liger_kernel` replaces the layers": args.use_liger_kernel,
        "`compute_loss_func` and label smoothing need the full logits": supervised
        and (trainer.compute_loss_func is not None or trainer.label_smoother is not None),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _token_budget(args: TrainingArguments, splits_for_free: bool) -> int:
    if budget := getattr(args, "max_tokens_per_pass", None):
        return budget
    if args.device.type == "cuda":
        return 16384
    # Off CUDA, running out of memory takes the machine down. Checkpointing leaves room, and recomputing costs time.
    return 1024 if splits_for_free else 8192 if args.activation_checkpointing else 2048
