"""Turning a file's records, or a request's messages, into the prompts that a saved model was trained on."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from morph_trl.data.attachments import ATTACHMENTS, with_absolute_paths
from morph_trl.data.chat import as_messages, special_token_escaper, template_kwargs
from morph_trl.data.formats.files import Record
from morph_trl.data.job import Job
from morph_trl.data.layouts.shapes import recognise
from morph_trl.data.names import BODY, GOLD, LABELS, RESPONSES, canonical, fold
from morph_trl.data.patterns import fill, pattern_fields, source_names
from morph_trl.data.problems import BrokenRow
from morph_trl.data.tags import LANGUAGE
from morph_trl.data.templates import template_name
from morph_trl.rewards.completions import Completion
from morph_trl.tasks.base import Task, turn
from morph_trl.tasks.columns import check_header, survey
from morph_trl.tasks.table import choose_pattern, clean, flat
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, Row, Tokenizer

Escape = Callable[[Json], Json]
_ANSWERS = {*RESPONSES, *GOLD, *LABELS}


def language_tags(tokenizer: Tokenizer) -> list[str]:
    """A translation model's tags, such as `<vi>`, which its users write into their prompts."""
    named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token)
    added = tokenizer.get_added_vocab() if template_name(tokenizer) == "translation" else ()
    return [token for token in added if token not in named and re.fullmatch(f"<{LANGUAGE}>", token)]


def text_escaper(tokenizer: Tokenizer) -> Escape:
    """A function that makes special tokens plain text in every string of a JSON value."""
    escape = special_token_escaper(tokenizer, language_tags(tokenizer))

    def escaped(value: Json) -> Json:
        if isinstance(value, dict):
            return {escape(key): escaped(item) for key, item in value.items()}
        return (
            list(map(escaped, value)) if isinstance(value, list) else escape(value) if isinstance(value, str) else value
        )

    return escaped


class Ungraded(Task):
    """Stands in for a task where rows are only answered. A model that was trained with the calculator gets it."""

    name = "predict"
    max_new_tokens = 512
    calculator = None

    def rows(self, split: str) -> list[Row]:
        return []

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return [None] * len(completions)


class RecordPrompts:
    """Builds each record's row. A record's own answer is never part of it.

    Args:
        escape: From `text_escaper`.
        columns: The user's, which win over those of the `job`.
        first: The source's first records, which show its columns.
        raw: Whether the model was trained on strings, with no template.
    """

    def __init__(
        self, escape: Escape, job: Job, columns: dict[str, str], first: list[Record], source: str, raw: bool
    ) -> None:
        self.job, self.raw, self.escape = job, raw, escape
        found = survey([flat(record.data) if job.task else record.data for record in first])
        names = {fold(column.name) for column in found}
        # A file of new rows lacks the target, so only the mappings of columns that it has apply.
        trained = {key: name for key, name in job.columns.items() if {*map(fold, source_names([name]))} <= names}
        self.columns = {key: name for key, name in (trained | columns).items() if canonical(key) not in _ANSWERS}
        given = columns.get("prompt") or columns.get("text")
        if job.task and (
            other := next(
                (key for key in columns if key not in ("prompt", "text", "label", "target", "completion")), None
            )
        ):
            raise MorphError(f"The {job.task} task has no column {other!r}. Name the text: --columns '{{text: NAME}}'.")
        if not given:
            check_header(found, source)
        has_shape = any(canonical(name) in BODY for name in (*self.columns, *(column.name for column in found)))
        self.pattern = None
        if job.pattern or given and pattern_fields(given) or not has_shape:
            answers = {*map(fold, source_names([job.columns.get("completion", "")]))}
            candidates = [column for column in found if fold(column.name) not in answers]
            self.pattern = choose_pattern(given, job.pattern, candidates, source)
            self.columns = {key: name for key, name in self.columns.items() if key != "text"} | {"prompt": self.pattern}
            logger.info(f"The prompt is {self.pattern!r}.")
        elif missing := [name for name in source_names(columns.values()) if fold(name) not in names]:
            raise MorphError(f"`columns` names {missing[0]!r}, and {source} has no such column.")

    def row(self, record: Record) -> Row:
        """Raises BrokenRow if the record has no prompt."""
        if self.job.task and self.pattern:
            text = fill(self.pattern, {name: clean(cell) for name, cell in flat(record.data).items()})
            return {"prompt": turn("user", text)}
        inputs = {*map(fold, source_names(self.columns.values()))}
        data = {
            name: cell for name, cell in record.data.items() if fold(name) in inputs or canonical(name) not in _ANSWERS
        }
        parsed = recognise(data, self.columns)
        prompt = next(parsed.fields[name] for name in ("prompt", "messages", "text") if name in parsed.fields)
        try:
            turns, options = as_messages(prompt, "user"), template_kwargs(parsed.extras.get("chat_template_kwargs"))
        except MorphError as error:
            raise BrokenRow(str(error)) from None
        while "messages" in parsed.fields and turns and turns[-1]["role"] == "assistant":
            turns.pop()
        if not any(turn["content"].strip() for turn in turns):
            raise BrokenRow("there is no text")
        if turns[-1]["role"] == "user":
            turns[-1]["content"] = self.job.with_instruction(turns[-1]["content"])
        row = {"prompt": turns[-1]["content"] if self.raw else turns, "tools": parsed.fields.get("tools")}
        row = self.escape(row) | {"chat_template_kwargs": options, "skill_token": parsed.extras.get("skill_token")}
        row |= {name: with_absolute_paths(name, parsed.extras.get(name), record.file) for name in ATTACHMENTS}
        return {name: value for name, value in row.items() if value}
