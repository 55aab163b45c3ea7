"""A recipe's part in `morph-trl distill`: the teacher's checks, its job, and its pass before the student loads."""

from dataclasses import replace
from functools import cached_property

from datasets import Dataset

from morph_trl.data.chat import split_default_system
from morph_trl.data.job import NO_JOB, Job, job_of
from morph_trl.data.prepare import prepare
from morph_trl.data.settings import kind_of
from morph_trl.data.templates import columns_of
from morph_trl.models.saved import base_config
from morph_trl.stage.hooks import Inputs, ModelInfo, StageFeature
from morph_trl.tasks.base import turn
from morph_trl.trainers.config import check_prompt_count
from morph_trl.trainers.distillation.cache import TopLogits
from morph_trl.trainers.distillation.teacher import MISSING, Teacher
from morph_trl.utils.errors import MorphError

_TEACHER = "teacher_model_name_or_path"


class DistillationStage(StageFeature):
    @cached_property
    def teacher(self) -> Teacher | None:
        """None while a pipeline has yet to train it."""
        args = self.stage.args
        if _TEACHER in self.stage.pending:
            return None
        return Teacher.of(args.teacher_model_name_or_path, args, args.teacher_model_init_kwargs)

    @cached_property
    def teacher_job(self) -> Job:
        return job_of(self.teacher.tokenizer) if self.teacher else NO_JOB

    def read_options(self) -> None:
        if not (source := self.stage.args.teacher_model_name_or_path):
            raise MorphError(MISSING)
        if not isinstance(source, str):
            raise MorphError("A recipe takes one teacher. For several, use `MorphDistillationTrainer` in Python.")

    def check_model(self, start: ModelInfo) -> None:
        """The teacher must be asked as it was trained: with its system message and its prompt pattern."""
        data = self.stage.data
        if self.teacher and data.system_prompt is None:
            data.system_prompt = split_default_system(self.teacher.tokenizer.chat_template)[0]
        if self.teacher_job.pattern and not (data.task or "prompt" in (data.columns or ())):
            data.columns = {"prompt": self.teacher_job.pattern} | dict(data.columns or {})  # type: ignore[arg-type]

    def job(self) -> Job | None:
        """The student does what the teacher does, though not with the teacher's confidence."""
        if self.teacher_job == NO_JOB:
            return None
        return replace(self.teacher_job, calibration=None)

    def transform(self, inputs: Inputs) -> None:
        job, method = self.teacher_job, self.stage.method
        if method.supervised and kind_of(columns_of(inputs.train)) == "prompt":
            raise MorphError(
                "`teacher_top_logits` needs answers, and the rows have only prompts. Let the teacher write them with "
                "`morph-trl mine` or `predict`, or leave the option out, so that the student samples its own."
            )
        if job.task and not self.stage.task:
            if method.supervised:
                raise MorphError(f"The teacher does {job.task}. Give `--task {job.task}`, so that the rows suit it.")
            inputs.map(lambda rows: rows.map(_as_in_its_job, batched=True, fn_kwargs={"inputs": inputs, "job": job}))
            inputs.notes.append(f"the student takes on the teacher's job, {job.task}, with no calibrated confidence")
        elif job.pattern not in (None, own := job_of(inputs.tokenizer).pattern):
            raise MorphError(f"The teacher was trained on prompts like {job.pattern!r}, and these are like {own!r}.")

    def complete(self, inputs: Inputs) -> None:
        args, tokenizer = self.stage.args, inputs.tokenizer
        if args.teacher_top_logits:
            if not isinstance(inputs.train, Dataset):
                raise MorphError("`teacher_top_logits` scores all rows before training. Remove `dataset_streaming`.")
            check_prompt_count(len(inputs.train), args)
            inputs.unmeasured.append("most of the teacher's pass over the rows")
        if self.teacher is None:
            return
        self.teacher.check(tokenizer)  # the trainer gives its warning
        config = base_config(args.teacher_model_name_or_path, args.teacher_model_revision, args.trust_remote_code)
        sizes = [max(side.get_text_config().vocab_size, len(tokenizer)) for side in (inputs.run.config, config)]  # type: ignore[union-attr]
        if not args.teacher_top_logits and sizes[0] != sizes[1]:
            raise MorphError(
                f"The student's head has {sizes[0]:,} rows and the teacher's {sizes[1]:,}. Only `teacher_top_logits` "
                "allows that."
            )

    def before_loading(self, inputs: Inputs) -> None:
        """The trainer then finds the logits in the cache, and never loads the teacher."""
        if self.teacher and self.stage.args.teacher_top_logits:
            cache = TopLogits(self.teacher, len(inputs.tokenizer))
            for rows in inputs.datasets:
                cache.add(prepare(rows, inputs.tokenizer, self.stage.method, inputs.settings)[0], self.teacher)


def _as_in_its_job(batch: dict[str, list], inputs: Inputs, job: Job) -> dict[str, list]:
    """Each text as one user turn, shortened as the teacher's own training did."""
    from morph_trl.evaluation.answers import fit_texts

    texts = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in batch["prompt"]]
    fitted = fit_texts(inputs.tokenizer, [text.strip() for text in texts], job.options.get("max_input_tokens"))
    return {"prompt": [turn("user", text) for text in fitted]}
