"""What a model was trained to do, so that `eval`, `predict`, `serve` and `chat` ask it in the same way.

It is saved in `tokenizer_config.json`, and so follows every checkpoint, merge and upload. It refers to no code and no
file. The system message is not part of it: that is in the chat template.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from morph_trl.data.names import fold
from morph_trl.data.patterns import fill, pattern_fields
from morph_trl.data.problems import BrokenRow
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import JsonDict, Tokenizer

KEY = "morph_job"
FORMAT_VERSION = 1
TABLE_TASKS = ("classification", "extraction")  # they read a user's own columns, and hold answers to a form


@dataclass(frozen=True)
class Job:
    """A model's job.

    Args:
        task: One of `TABLE_TASKS`, or None.
        options: That task's labels or schema, and its other options.
        columns: The `columns` of training. The entry `prompt` may be a pattern.
        instruction: What a task appended to each question.
        calibration: A classifier's slope and intercept, from the log-odds of an answer to those of its being right.
    """

    task: str | None = None
    options: JsonDict = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    instruction: str = ""
    calibration: list[float] | None = None

    @property
    def pattern(self) -> str | None:
        return prompt if pattern_fields(prompt := self.columns.get("prompt", "")) else None

    def with_instruction(self, text: str) -> str:
        done = not self.instruction or text.endswith(self.instruction)
        return text if done else f"{text}\n\n{self.instruction}"

    def message(self, text: str) -> str:
        """A user's `text` as the model saw such a text in training. Several fields come as one JSON object."""
        if not self.pattern:
            return self.with_instruction(text)
        names = pattern_fields(self.pattern)
        record = {names[0]: text} if len(names) == 1 else None
        with suppress(ValueError, RecursionError):
            record = record or json.loads(text)
        if not isinstance(record, dict) or not {*map(fold, names)} <= {*map(fold, record)}:
            example = json.dumps(dict.fromkeys(names, "..."), ensure_ascii=False)
            raise MorphError(f"This model's prompt has several fields. Write the message as {example}.")
        try:
            return fill(self.pattern, record)
        except BrokenRow:
            raise MorphError("The message is empty.") from None


NO_JOB = Job()


def job_of(tokenizer: Tokenizer) -> Job:
    if (saved := tokenizer.init_kwargs.get(KEY)) is None:
        return NO_JOB
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        if saved["format_version"] == FORMAT_VERSION:
            job = Job(**json.loads(saved["job"]))
            names_a_file = {"data", "test_data"} & {*job.options} or isinstance(job.options.get("schema"), str)
            if job.task in (None, *TABLE_TASKS) and not names_a_file:
                return job
    raise MorphError(f"`{KEY}` in tokenizer_config.json is not of format {FORMAT_VERSION}. Upgrade morph-trl.")


def set_job(tokenizer: Tokenizer, job: Job) -> None:
    tokenizer.init_kwargs.pop(KEY, None)
    if job != NO_JOB:  # as text, because Transformers sorts the file's keys, and a schema's order matters
        saved = json.dumps(asdict(job), ensure_ascii=False)
        tokenizer.init_kwargs[KEY] = {"format_version": FORMAT_VERSION, "job": saved}
