"""A recipe's part in `distill`: asking the teacher as it was trained, and its pass before the student loads."""

from dataclasses import replace
from functools import cached_property

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from morph_trl.data.chat import split_default_system
from morph_trl.data.job import Job, job_of
from morph_trl.data.names import fold
from morph_trl.data.patterns import adapted_pattern, follows, pattern_fields
from morph_trl.data.prepare import prepare
from morph_trl.data.settings import kind_of
from morph_trl.data.sources import DataSource
from morph_trl.data.templates import columns_of, first_rows, template_name
from morph_trl.feature import Rows
from morph_trl.models.saved import base_config, saved_template
from morph_trl.stage.hooks import Inputs, ModelInfo, StageFeature
from morph_trl.tasks.base import turn
from morph_trl.trainers.config import check_prompt_count
from morph_trl.trainers.distillation.cache import TopLogits
from morph_trl.trainers.distillation.teacher import MISSING, Teacher
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row


class DistillationStage(StageFeature):
    @cached_property
    def teacher(self) -> Teacher | None:
        """None while a pipeline has yet to train it."""
        args = self.stage.args
        if "teacher_model_name_or_path" in self.stage.pending:
            return None
        return Teacher.of(args.teacher_model_name_or_path, args, args.teacher_model_init_kwargs)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The teacher's."""
        return self.teacher.tokenizer if self.teacher else self.stage.pending["teacher_model_name_or_path"]

    def read_options(self) -> None:
        if not (source := self.stage.args.teacher_model_name_or_path):
            raise MorphError(MISSING)
        if not isinstance(source, str):
            raise MorphError("A recipe takes one teacher. For several, use `MorphDistillationTrainer` in Python.")
        if self.stage.model.architecture and not self.stage.model.tokenizer:
            raise MorphError(f"A new student needs the teacher's vocabulary. Give `--tokenizer {source}`.")

    def check_model(self, start: ModelInfo) -> None:
        """What the user has left open is the teacher's: the template, the system message and the prompt pattern."""
        data, args, template = self.stage.data, self.stage.args, template_name(self.tokenizer)
        if data.system_prompt is None:
            data.system_prompt = split_default_system(self.tokenizer.chat_template)[0]
        if not (start.tokenizer.chat_template or data.task or template == "none") and args.template == "auto":
            if template == "model":
                start.tokenizer.chat_template = self.tokenizer.chat_template
            else:
                args.template = template  # which adds its tokens too
        if (pattern := job_of(self.tokenizer).pattern) and data.dataset_name and not data.task:
            columns = data.columns if isinstance(data.columns, dict) else {}
            if "prompt" in columns or self._has_columns(pattern_fields(pattern)):
                data.columns = columns | {"prompt": adapted_pattern(pattern, columns.get("prompt"))}

    def _has_columns(self, names: list[str]) -> bool:
        data = self.stage.data
        options = (data.dataset_config, data.dataset_train_split, {name: name for name in names}, data.encoding)
        first = next(DataSource(data.dataset_name or "", *options, data.dataset_streaming).records(True), None)
        return first is not None and {*map(fold, names)} <= {*map(fold, first.data)}

    def job(self) -> Job | None:
        """The student does what the teacher does, though not with the teacher's confidence."""
        job = job_of(self.tokenizer)
        return replace(job, calibration=None, instruction="") if job.task or job.pattern else None

    def transform(self, inputs: Inputs) -> None:
        if self.stage.method.supervised and kind_of(columns_of(inputs.train)) == "prompt":
            raise MorphError(
                "`teacher_top_logits` needs answers, and the rows have only prompts. Let the teacher write them with "
                "`morph-trl mine` or `predict`, or leave the option out, so that the student samples its own."
            )
        if (job := self.job()) is None:
            return
        texts = [text for text in map(_user_text, first_rows(inputs.train)) if text is not None]
        if job.pattern and texts and not any(follows(job.pattern, text) for text in texts):
            raise MorphError(
                f"The teacher was trained on prompts like {job.pattern!r}, and these are like {texts[0]!r:.80}. Name "
                "the column for its pattern, as in --columns '{prompt: NAME}'."
            )
        if job.task and (self.stage.task or self.stage.method.supervised):
            _check_same_answers(job_of(inputs.tokenizer) if self.stage.task else Job(), job)
        elif job.task:
            inputs.map(lambda rows: _as_in_its_job(rows, inputs.tokenizer, job.options.get("max_input_tokens")))
            inputs.notes.append(f"the student takes on the teacher's job, {job.task}, with no calibrated confidence")

    def complete(self, inputs: Inputs) -> None:
        args = self.stage.args
        if args.teacher_top_logits:
            if not isinstance(inputs.train, Dataset):
                raise MorphError("`teacher_top_logits` scores all rows before training. Remove `dataset_streaming`.")
            check_prompt_count(len(inputs.train), args)
            inputs.unmeasured.append("most of the teacher's pass over the rows")
        if self.teacher is None or inputs.run is None:
            return
        self.teacher.check(inputs.tokenizer)  # the trainer gives its warning
        source = args.teacher_model_name_or_path
        is_raw = inputs.template == "none" and "prompt" in columns_of(inputs.train)
        if is_raw and self.tokenizer.chat_template and saved_template(source) != "none":
            inputs.warnings.append("The teacher is a chat model, and gets these prompts with no chat template.")
            logger.warning(inputs.warnings[-1])
        config = base_config(source, args.teacher_model_revision, args.trust_remote_code)
        ours, theirs = (
            max(own.get_text_config().vocab_size, len(tokenizer))
            for own, tokenizer in ((inputs.run.config, inputs.tokenizer), (config, self.tokenizer))
        )
        if ours != theirs and not args.teacher_top_logits:
            raise MorphError(
                f"The student's head has {ours:,} rows and the teacher's {theirs:,}. Only `teacher_top_logits` allows "
                "that."
            )

    def before_loading(self, inputs: Inputs) -> None:
        """The trainer then finds the logits in the cache, and never loads the teacher."""
        if self.teacher and self.stage.args.teacher_top_logits:
            cache = TopLogits(self.teacher, len(inputs.tokenizer))
            for rows in inputs.datasets:
                cache.add(prepare(rows, inputs.tokenizer, self.stage.method, inputs.settings)[0], self.teacher)


def _user_text(row: Row) -> str | None:
    """The prompt, or the last user turn. Plain text has neither."""
    prompt = row.get("prompt") or row.get("messages") or []
    texts = [prompt] if isinstance(prompt, str) else [x["content"] for x in prompt if x["role"] == "user"]
    return str(texts[-1]) if texts else None


def _check_same_answers(student: Job, teacher: Job) -> None:
    """The student would learn the teacher's labels or keys, and then be held to its own."""
    if student.task != teacher.task:
        raise MorphError(f"The teacher does {teacher.task}. Give `--task {teacher.task}`, so that the rows suit it.")
    if new := [label for label in student.options.get("labels", ()) if label not in teacher.options["labels"]]:
        raise MorphError(f"The teacher does not know {len(new):,} of these labels, such as {new[0]!r}.")
    for name in ("multi_label", "schema"):
        if student.options.get(name) != teacher.options.get(name):
            raise MorphError(f"These rows' `{name}` is not the teacher's, which is {teacher.options[name]!r:.300}.")


def _as_in_its_job(rows: Rows, tokenizer: PreTrainedTokenizerBase, limit: int | None) -> Rows:
    """Each text as one user turn, shortened as in the teacher's own training."""
    from morph_trl.evaluation.answers import fit_texts

    def fitted(prompts: list) -> dict[str, list]:
        texts = [(_user_text({"prompt": prompt}) or "").strip() for prompt in prompts]
        return {"prompt": [turn("user", text) for text in fit_texts(tokenizer, texts, limit)]}

    return rows.map(fitted, batched=True, input_columns="prompt")
