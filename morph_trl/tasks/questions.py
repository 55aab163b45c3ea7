"""The base class of question-answering tasks with one correct answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from morph_trl.data.job import Job
from morph_trl.rewards.answers import answer_reward, canonical_answer
from morph_trl.rewards.completions import Completion, text_of
from morph_trl.rewards.extraction import gold_answer
from morph_trl.tasks.base import Metrics, is_messages, turn
from morph_trl.tasks.sourced import SourcedTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row


@dataclass(kw_only=True, eq=False)
class QuestionTask(SourcedTask):
    """A task graded by `answer_reward`. The option `instruction` is appended to each question."""

    instruction: str = ""
    gold_columns: ClassVar[tuple[str, ...]] = ("answer", "solution", "gold", "ground_truth", "chosen")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.instruction, str):
            raise MorphError(f'The task option `instruction` must be text, or "" for none, not {self.instruction!r}.')

    def row(self, record: Row) -> Row:
        if not record.get("prompt"):
            raise self.missing("question", record)
        prompt = turn("user", record["prompt"]) if isinstance(record["prompt"], str) else record["prompt"]
        if self.instruction:
            prompt = [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{self.instruction}"}]
        solution = text_of(record.get("completion") or record.get("chosen")).strip()
        has_gold = any(record.get(column) is not None for column in self.gold_columns)
        answer = self.from_record(record if has_gold or not solution else {"answer": solution})["answer"]
        row = {"prompt": prompt, "completion": turn("assistant", solution or answer), "answer": answer}
        if record.get("rejected"):
            row["rejected"] = turn("assistant", text_of(record["rejected"]).strip())
        return row

    def from_record(self, record: Row) -> Row:
        """Take the first gold column that can be parsed, verbatim. The grader extracts the final answer from it."""
        values = [record[column] for column in self.gold_columns if record.get(column) is not None]
        if not values and not any(column in record for column in self.gold_columns):
            raise self.missing("answer", record)
        texts = [text_of(value) if is_messages(value) else value for value in values]
        readable = (text if isinstance(text, str) else gold for text in texts if (gold := gold_answer(text)))
        return {"answer": next(readable, "")}

    def remembered_job(self) -> Job:
        return Job(instruction=self.instruction)

    def report(self, rows: list[Row], source: str) -> None:
        if unreadable := sum(not row["answer"] for row in rows):
            logger.warning(
                f"{self.name}: {unreadable:,} of {len(rows):,} rows of {source} have no gold answer that can be read. "
                "Their reward is None, and metrics leave them out."
            )

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        return answer_reward(completions, self.require("answer", columns))

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        return {"accuracy": self.reward(completions, **columns)}

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [canonical_answer(text_of(completion)) for completion in completions]
