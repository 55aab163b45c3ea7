"""`LatentConfig`, and what latent training cannot be combined with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from transformers import TrainingArguments

from morph_trl.features.latent.loop import MOST_LATENTS
from morph_trl.trainers.sft import MorphSFTConfig
from morph_trl.utils.errors import MorphError, unknown
from morph_trl.utils.logging import logger

TARGETS = ("final", "full", "chunks", "steps")
_STEP_TERMS = ("step_weight", "result_weight", "written_weight", "self_distillation_weight")
SHORTEST_PROMPT = 8  # room for `Q:`, some of the question, and `\nA:`
T = TypeVar("T")


def _option(default: T, summary: str) -> T:
    return field(default=default, metadata={"help": summary})


@dataclass
class LatentConfig(MorphSFTConfig):
    """`MorphSFTConfig`, with the options of the latent loop, its loss terms and its curriculum.

    Args:
        num_latents: Continuous steps between the prompt and the answer. 0 is plain SFT.
        latent_target: The text whose encoding InfoNCE pulls the latents towards: `final` (the final answer), `full`
            (the whole solution), `chunks` (an equal part of it for each latent) or `steps` (step k for latent k).
        target_encoder: A saved model of the same width that encodes those texts, best one that has learned to write
            the solutions. By default the starting model, without its adapter.
        step_weight: The weight of the loss of a decoder that recovers step k from latent k. 0 turns it off.
        result_weight: The weight of the loss of the model's own head on step k's last number, read before latent k.
        written_weight: The weight of the loss on the written steps, which the model learns beside the latent ones.
        self_distillation_weight: The weight of the distance between the two forms' states before the final value.
        pause_tokens: A control: the latents are learned constants, which add positions and carry nothing over.
        infonce_weight: The weight of the InfoNCE term. 0 turns it off.
        infonce_temperature: Divides the cosine similarities.
        num_negatives: How many other rows' targets each latent is contrasted with.
        bottleneck: Whether the answer attends only to the latents, and not to the prompt.
        answer_only: Train on the final answer without the written steps, from the first step.
        curriculum_steps: Optimizer steps over which latents replace the written steps. Below 1, a fraction of the run.
        max_prompt_length: In tokens. A longer prompt loses the end of its question.
        max_answer_length: In tokens. A longer answer loses its end, including EOS.
        max_length: If below the sum of those two limits, lowers both in proportion.
    """

    num_latents: int = _option(4, "Continuous steps between the prompt and the answer. 0 is plain SFT.")
    latent_target: str = _option("chunks", "What InfoNCE ties the latents to: final, full, chunks or steps.")
    target_encoder: str | None = _option(None, "The saved model that encodes those targets. Default: the starting one.")
    step_weight: float = _option(0.0, "The weight of a decoder's loss on recovering step k from latent k. 0 is off.")
    result_weight: float = _option(0.0, "The weight of the head's loss on step k's last number, before latent k.")
    written_weight: float = _option(0.0, "The weight of the loss on the written steps, learned beside the latents.")
    self_distillation_weight: float = _option(0.0, "The weight of the distance from the written form's states (CODI).")
    pause_tokens: bool = _option(False, "A control: the latents are learned constants.")
    infonce_weight: float = _option(0.3, "The weight of the InfoNCE term. 0 is off, and encodes no targets.")
    infonce_temperature: float = _option(0.1, "Divides the cosine similarities.")
    num_negatives: int = _option(64, "Other rows' targets that each latent is contrasted with.")
    bottleneck: bool = _option(False, "The answer attends to the latents, and not to the prompt.")
    answer_only: bool = _option(False, "Train on the final answer without the written steps, from the first step.")
    curriculum_steps: float = _option(
        0.0, "Replace the written steps by latents, one latent a stage, over this many steps. Below 1: a share of all."
    )
    max_prompt_length: int = _option(256, "In tokens. A longer prompt loses the end of its question.")
    max_answer_length: int = _option(256, "In tokens. A longer answer loses its end, and EOS with it.")
    max_length: int | None = _option(None, "If below the sum of those two, lowers both in proportion.")

    def __post_init__(self) -> None:
        if self.latent_target not in TARGETS:
            raise unknown("latent_target", self.latent_target, TARGETS)
        self._check_numbers()
        if self.max_length is not None:
            self._split_max_length(self.max_length)
        self._check_combination()
        # Rows are truncated by the two limits, after the template that writes `Q: {question}\nA:`.
        self.template, self.max_length = "qa", None
        super().__post_init__()

    def stage_at(self, step: int, total: int) -> int:
        """How many latents the optimizer step `step` (from 0) of `total` runs."""
        length = self.curriculum_steps * total if self.curriculum_steps < 1 else self.curriculum_steps
        return self.num_latents if step >= length else int(step * self.num_latents / length)

    def _check_numbers(self) -> None:
        minimums = {"num_latents": 0, "num_negatives": 1, "max_prompt_length": SHORTEST_PROMPT, "max_answer_length": 1}
        for name, low in minimums.items():
            if type(value := getattr(self, name)) is not int or value < low:
                raise MorphError(f"`{name}` must be a whole number of at least {low}, not {value!r}.")
        if self.num_latents > MOST_LATENTS:
            raise MorphError(f"`num_latents` can be {MOST_LATENTS} at most, not {self.num_latents}.")
        for name in ("infonce_weight", "infonce_temperature", "curriculum_steps", *_STEP_TERMS):
            if type(value := getattr(self, name)) not in (int, float) or not 0 <= value < math.inf:
                raise MorphError(f"`{name}` must be a number from 0, not {value!r}.")
        if not self.infonce_temperature:
            raise MorphError("`infonce_temperature` must be above 0. To turn the term off, set `infonce_weight` to 0.")

    def _split_max_length(self, length: int) -> None:
        if length >= (both := self.max_prompt_length + self.max_answer_length):
            if length > both:
                logger.warning(f"Rows stay within {both} tokens: raise `max_prompt_length` and `max_answer_length`.")
            return
        if length <= SHORTEST_PROMPT:
            raise MorphError(f"`max_length` must be above {SHORTEST_PROMPT}, for a prompt and an answer.")
        self.max_prompt_length = max(length * self.max_prompt_length // both, SHORTEST_PROMPT)
        self.max_answer_length = length - self.max_prompt_length
        logger.info(f"`max_length` leaves {self.max_prompt_length} tokens to a prompt, and the rest to its answer.")

    def _check_combination(self) -> None:
        if not self.num_latents and (self.bottleneck or self.curriculum_steps):
            raise MorphError("`bottleneck` and `curriculum_steps` need latents. Turn them off, or raise `num_latents`.")
        if self.answer_only and self.curriculum_steps:
            raise MorphError("`answer_only` leaves no written steps for `curriculum_steps` to replace. Give one.")
        term = next((name for name in (*_STEP_TERMS, "pause_tokens", "target_encoder") if getattr(self, name)), None)
        if term and not self.num_latents:
            raise MorphError(f"`{term}` needs latents. Remove it, or raise `num_latents`.")
        if self.written_weight and not (self.answer_only or self.curriculum_steps):
            raise MorphError("`written_weight` needs `answer_only` or `curriculum_steps`, or both forms are written.")
        if self.self_distillation_weight and not self.written_weight:
            raise MorphError("`self_distillation_weight` needs a `written_weight`, or its teacher learns nothing.")
        if self.target_encoder and not self.infonce_weight:
            raise MorphError("`target_encoder` has no effect with an `infonce_weight` of 0.")
        if self.pause_tokens and (self.step_weight or self.infonce_weight or self.bottleneck):
            raise MorphError(
                "Pause tokens hold nothing of a row. Turn off `step_weight`, `infonce_weight`, `bottleneck`."
            )
        if self.pause_tokens and self.result_weight:
            raise MorphError("Pause tokens are not made from hidden states. Turn off `result_weight`.")
        conflicts = {
            "another `template` than qa": self.template not in (None, "auto", "qa") or self.chat_template_path,
            "`packing` or `padding_free`": self.packing or self.eval_packing or self.padding_free,
            "`pad_to_multiple_of`": self.pad_to_multiple_of not in (None, "auto"),
            "`truncation_mode`": self.truncation_mode != "keep_start",
            "`completion_only_loss: false`": self.completion_only_loss is False,
            "`dataset_kwargs` or `dataset_text_field`": self.dataset_kwargs or self.dataset_text_field != "text",
            "`label_smoothing_factor`": self.label_smoothing_factor,
        }
        refuse(conflicts)
        check_loop_settings(self)


def check_loop_settings(args: TrainingArguments) -> None:
    """Refuse what no trainer can do while it runs the loop."""
    checkpointing = args.activation_checkpointing_kwargs or args.gradient_checkpointing_kwargs
    is_reentrant = isinstance(checkpointing, dict) and checkpointing.get("use_reentrant")
    conflicts = {
        "`max_tokens_per_pass`": getattr(args, "max_tokens_per_pass", None),
        "`torch_compile` or `use_liger_kernel`": args.torch_compile or args.use_liger_kernel,
        "`use_reentrant` checkpointing, which gives the prompt no gradient": is_reentrant,
    }
    refuse(conflicts)


def refuse(conflicts: Mapping[str, object]) -> None:
    """Raise for the first entry whose value is truthy. Its key completes "Latent training does not work with"."""
    if conflict := next((text for text, holds in conflicts.items() if holds), None):
        raise MorphError(f"Latent training does not work with {conflict}. Leave that out.")
