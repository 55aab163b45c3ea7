"""On-policy distillation (Agarwal et al., 2024). Besides `MorphTrainer`'s additions, it differs from TRL in:

1. Prompts are checked, and completed by our sampler: see `GeneratingTrainer`.
2. The teacher is anything that `load_model` opens, and its vocabulary is compared with the student's token by token.
3. Both models' hidden states come from the fast path, and on a CPU so does the divergence.
4. With `teacher_top_logits` nothing is sampled. The rows are SFT's, and the teacher's logits come from a cache.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from trl import DistillationTrainer
from trl.trainer.utils import add_fused_lm_head

from morph_trl.checkpointing.resume_state import ResumeState
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.head import Head
from morph_trl.fastpath.states import hidden_states
from morph_trl.models.common import causal_lm
from morph_trl.models.setup import map_datasets
from morph_trl.trainers.config import check_prompt_count
from morph_trl.trainers.distillation.cache import ROW, TopLogits, padded
from morph_trl.trainers.distillation.config import MorphDistillationConfig
from morph_trl.trainers.distillation.divergence import CHUNK, Target, scored_logits, summed_divergence
from morph_trl.trainers.distillation.teacher import MISSING, Teacher, check_length, teacher_fast_path
from morph_trl.trainers.generating import GeneratingTrainer
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Kwargs


class _ResumeState(ResumeState):
    reassigned_by_step = ("_step", "_buffered_inputs")  # a generation lasts one step, so checkpoints need neither


class MorphDistillationTrainer(GeneratingTrainer, DistillationTrainer):
    """`DistillationTrainer`, with the same arguments. `teacher_model` defaults to `teacher_model_name_or_path`.

    With `teacher_top_logits`, a teacher that is given by name is scored and freed before such a student is loaded.
    """

    method = "distill"
    config_class = MorphDistillationConfig
    resume_state_class = _ResumeState
    columns_read = {"teacher_id"}
    top_logits: TopLogits | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._init_kwargs_of_teacher:
            self.args.teacher_model_init_kwargs = self._init_kwargs_of_teacher
        teachers = map(self.accelerator.unwrap_model, self.teacher_models.values()) if self.fast_path else ()
        self._fast_paths = {causal_lm(model): teacher_fast_path(model) for model in teachers}
        self._fast_paths[causal_lm(self.model)] = self.fast_path
        if self.top_logits:
            self._signature_columns, self.length_option = ["input_ids", "labels", ROW], "max_length"

    def _configure(self, init_kwargs: Kwargs) -> None:
        args, tokenizer = init_kwargs["args"], init_kwargs.get("processing_class")
        given, self._init_kwargs_of_teacher = init_kwargs.get("teacher_model"), None
        if (given := args.teacher_model_name_or_path if given is None else given) is None:
            raise MorphError(MISSING)
        init_kwargs["teacher_model"], several = given, isinstance(given, dict)
        is_cached = getattr(args, "teacher_top_logits", None)
        if is_cached and (several or tokenizer is None or not self.run.text_only or init_kwargs.get("tools")):
            raise MorphError("`teacher_top_logits` takes one teacher, rows of text, and no `tools` to run.")
        if tokenizer is None or not self.run.text_only:
            return
        options = args.teacher_model_init_kwargs or {}
        sources, options = (given, options) if several else ({None: given}, {None: options})
        if others := options.keys() - sources.keys():
            raise MorphError(f"`teacher_model_init_kwargs` has an entry for {others.pop()!r}, which is no teacher.")
        teachers = {name: Teacher.of(source, args, options.get(name)) for name, source in sources.items()}
        for warning in filter(None, (teacher.check(tokenizer) for teacher in teachers.values())):
            self.warn(warning)
        if is_cached:
            self.top_logits = cache = TopLogits(teachers[None], len(tokenizer))
            map_datasets(init_kwargs, lambda rows, name: self._prepare_rows(rows, tokenizer, args, name))
            map_datasets(init_kwargs, lambda rows, _: cache.add(rows, teachers[None]))
            check_prompt_count(len(init_kwargs["train_dataset"]), args)
            init_kwargs["teacher_model"] = None
            return
        super()._configure(init_kwargs)
        loaded = {name: teacher.load() for name, teacher in teachers.items()}
        init_kwargs["teacher_model"] = loaded if several else loaded[None]
        # TRL refuses them beside a loaded teacher. They are put back for the run's record.
        self._init_kwargs_of_teacher, args.teacher_model_init_kwargs = args.teacher_model_init_kwargs, None

    def _fused_head(self) -> Head:
        add_fused_lm_head(causal_lm(self.model))  # what the fast path is checked against
        return Head()

    def _generate_and_score_completions(self, inputs: list[JsonDict]) -> JsonDict:
        before = self.state.num_input_tokens_seen
        with self._completing(inputs):
            batch = self._fixed_batch(inputs) if self.top_logits else super()._generate_and_score_completions(inputs)
        self._total_train_tokens += self.state.num_input_tokens_seen - before
        return batch

    def _get_last_hidden_state(
        self, unwrapped_model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **images: Any
    ) -> Tensor:
        check_length(unwrapped_model, input_ids.shape[1], "max_completion_length")
        labels = input_ids.masked_fill(attention_mask == 0, IGNORE)
        labels[:, :-logits_to_keep] = IGNORE
        with self.accelerator.autocast():
            states = hidden_states(self._fast_paths.get(causal_lm(unwrapped_model)), input_ids, labels, attention_mask)
        if states is None:
            return super()._get_last_hidden_state(unwrapped_model, input_ids, attention_mask, logits_to_keep, **images)
        return states[:, -logits_to_keep:]

    def _compute_loss(self, unwrapped_student: nn.Module, inputs: JsonDict, num_items_in_batch: Tensor | None) -> tuple:
        """Without Triton, TRL's divergence takes twice as long as all else, so a CPU's fast path has its own."""
        is_own = self.args.device.type == "cpu" and all(self._fast_paths.values()) and not self._multi_teacher
        if not (self.top_logits or is_own):
            return super()._compute_loss(unwrapped_student, inputs, num_items_in_batch)
        ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1) for x in ("ids", "mask"))
        scored = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        batch = ids, ids.masked_fill(pad(scored, (inputs["prompt_ids"].shape[1], 0)) == 0, IGNORE), mask
        with self.accelerator.autocast():
            targets = self._targets(inputs, batch)
            student = scored_logits(unwrapped_student, self.fast_path, *batch)
            loss, entropy = summed_divergence(student, targets, self.beta, self.temperature)
        count = scored.sum()
        return loss / (count if num_items_in_batch is None else num_items_in_batch), entropy, count, None

    def _targets(self, inputs: JsonDict, batch: tuple[Tensor, Tensor, Tensor]) -> Iterable[Target]:
        if self.top_logits:
            cached = zip(*(self.top_logits[row] for row in inputs[ROW]), strict=True)
            return zip(*(torch.cat(parts).to(self.args.device).split(CHUNK) for parts in cached), strict=True)
        teacher = self.accelerator.unwrap_model(self.teacher_models[None]).eval()
        check_length(teacher, batch[0].shape[1], "max_completion_length")
        with torch.no_grad():
            return scored_logits(teacher, self._fast_paths[causal_lm(teacher)], *batch)

    def _fixed_batch(self, rows: list[JsonDict]) -> JsonDict:
        """Tokenized rows as TRL's batch: the first token is the prompt, and `tool_mask` marks the labelled ones."""
        if ROW not in rows[0]:
            raise MorphError("The teacher has not scored these rows. Pass them to the trainer as `eval_dataset`.")
        ids, labels, mask = padded(
            [row["input_ids"] for row in rows], [row["labels"] for row in rows], self.args.device
        )
        scored = (labels[:, 1:] != IGNORE).long()
        tokens, labelled = self.accelerator.reduce(torch.stack([mask.sum(), scored.sum()]))
        self.state.num_input_tokens_seen += tokens.item() * self.model.training
        self.running_metrics["num_tokens"] = [self.state.num_input_tokens_seen]
        batch = {"prompt_ids": ids[:, :1], "prompt_mask": mask[:, :1], "completion_ids": ids[:, 1:]}
        batch |= {"completion_mask": mask[:, 1:], "tool_mask": scored, "num_items_in_batch": labelled}
        return batch | {ROW: [row[ROW] for row in rows]}
