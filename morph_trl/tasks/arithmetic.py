"""Seeded synthetic arithmetic questions: a task that a very small model learns in minutes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

from morph_trl.rewards.answers import canonical_math, grade_math
from morph_trl.rewards.completions import Completion, text_of, zip_answers
from morph_trl.rewards.numerals import read_number
from morph_trl.tasks.arithmetic_grader import extract_results, find_expression
from morph_trl.tasks.arithmetic_problems import OPERATORS, generate_problems, near_miss
from morph_trl.tasks.base import check_count, check_flag, turn
from morph_trl.tasks.questions import QuestionTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Row

DEFAULT_SIZES = {"train": 2000, "test": 200}


@dataclass(kw_only=True, eq=False)
class Arithmetic(QuestionTask):
    """Problems of `steps` operations from `operators` on operands of `digits` digits. It has preference pairs.

    With `max_value`, no step's result is larger, so that more steps make a problem deeper and no step harder.
    With `in_words`, the same problems are told as word problems.
    """

    name = "arithmetic"
    template = "user_assistant"

    operators: str | Sequence[str] = "+-"
    digits: int = 2
    steps: int = 1
    max_value: int | None = None
    in_words: bool | None = None  # not False, which would differ from the settings that older mining runs stored

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("digits", self.digits, high=12)
        check_count("steps", self.steps, high=8)
        check_flag("in_words", self.in_words is not None and self.in_words)
        if self.max_value is not None:
            check_count("max_value", self.max_value, low=10**self.digits)
        listed = self.operators if isinstance(self.operators, str | list | tuple) else "?"
        symbols = set("".join(map(str, listed))) - {" ", ","}
        if not symbols or not symbols <= OPERATORS.keys():
            raise MorphError(f"The task option `operators` takes one or more of + - * /, not {self.operators!r}.")
        self.operators = "".join(symbol for symbol in OPERATORS if symbol in symbols)
        shape = (self.operators, self.digits, self.steps, self.max_value, bool(self.in_words))
        if self.data and shape != ("+-", 2, 1, None, False):
            raise MorphError(
                "`in_words`, `operators`, `digits`, `steps` and `max_value` shape generated problems. "
                "Remove them, or `data`."
            )
        # Allow a token per digit, and with one step, room for "The sum of 12 and 30 is 42."
        longest = self.digits * (self.steps + 1 if symbols & {"*", "/"} else 1) + 1
        self.max_new_tokens = 16 + 3 * longest if self.steps == 1 else (self.steps + 1) * (8 + 3 * longest)
        if self.data or self.test_data:
            self.max_new_tokens = max(self.max_new_tokens, 96)

    def default_records(self, split: str) -> Iterable[Row]:
        requested = self.train_size if split == "train" else self.test_size
        size = requested or DEFAULT_SIZES[split]
        rng = Random(f"{self.seed} {split}")
        operators = "".join(self.operators)
        problems = list(islice(generate_problems(split, operators, self.digits, self.steps, rng, self.max_value), size))
        if len(problems) < size:
            last = "`steps` under `max_value`" if self.max_value else "`steps`"
            supply = f"These `operators`, `digits` and {last} give only {len(problems):,} distinct {split} problems"
            if requested:
                raise MorphError(f"{supply}, and `{split}_size` is {size:,}. Lower it, or raise `digits`.")
            logger.warning(f"{supply}; using them all.")
        for problem in problems:
            values = problem.values()
            yield {
                "prompt": problem.word_problem(Random(problem.question)) if self.in_words else problem.question,
                "completion": problem.solution(values),
                "rejected": problem.wrong_solution(Random(f"{self.seed} {problem.question}")),
                "answer": str(values[-1]),
            }

    def row(self, record: Row) -> Row:
        row = super().row(record)
        row["question"] = row["prompt"][-1]["content"]
        value = read_number(row["completion"][0]["content"])
        if "rejected" not in row and value is not None and value.denominator == 1:
            row["rejected"] = turn("assistant", str(near_miss(int(value), Random(f"{self.seed} {row['question']}"))))
        return row

    def identity(self, row: Row) -> str:
        """The sorted operands and operators, so that 12 + 30 and 30 + 12 are in the same split."""
        expression = find_expression(row["question"])
        return " ".join(sorted(re.findall(r"\d+|[^\s\d()]", expression))) if expression else super().identity(row)

    def from_record(self, record: Row) -> Row:
        question = record.get("question") or record.get("prompt") or ""
        if isinstance(question, list) and isinstance(question[-1], dict):
            question = question[-1].get("content")
        return {**super().from_record(record), "question": str(question)}

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        rows = zip_answers(completions, answer=self.require("answer", columns), question=columns.get("question"))
        return [grade_math(extract_results(text, question), answer) for text, answer, question in rows]

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [canonical_math(extract_results(text_of(completion), None)) for completion in completions]
