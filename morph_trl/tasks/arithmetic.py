"""Arithmetic questions made from a seed: a task that a very small model learns in minutes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from random import Random
from typing import Any

from morph_trl.errors import MorphError
from morph_trl.log import logger
from morph_trl.rewards.answers import canonical, grade
from morph_trl.rewards.completions import Completion, rows_of, text_of
from morph_trl.rewards.extraction import in_sentence, marked, reply_of, sentences
from morph_trl.rewards.numerals import NUMBER, read_number, tidy
from morph_trl.tasks.base import Row, check_count, turn
from morph_trl.tasks.questions import QuestionTask
from morph_trl.tasks.sums import OPERATORS, draw, expression_in, slip

DEFAULT_SIZES = {"train": 2000, "test": 200}
_SPELLINGS = {
    "+": r"(?:\+|plus)",
    "-": r"(?:-|minus)",
    "*": r"(?:[*x×]|\\times|\\cdot|times|multiplied by)",
    "/": r"(?:[/÷]|\\div|divided by)",
}


@dataclass(kw_only=True, eq=False)
class Arithmetic(QuestionTask):
    name = "arithmetic"
    template = "user_assistant"

    operators: str | Sequence[str] = "+-"
    digits: int = 2
    steps: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("digits", self.digits, high=12)
        check_count("steps", self.steps, high=8)
        listed = self.operators if isinstance(self.operators, str | list | tuple) else "?"
        symbols = set("".join(map(str, listed))) - {" ", ","}
        if not symbols or not symbols <= OPERATORS.keys():
            raise MorphError(f"The task option `operators` takes one or more of + - * /, not {self.operators!r}.")
        self.operators = "".join(symbol for symbol in OPERATORS if symbol in symbols)
        if self.data and (self.operators, self.digits, self.steps) != ("+-", 2, 1):
            raise MorphError("`operators`, `digits` and `steps` shape generated problems. Remove them, or `data`.")
        # A digit is often a token. One step leaves room for "The sum of 12 and 30 is 42."
        longest = self.digits * (self.steps + 1 if symbols & {"*", "/"} else 1) + 1
        self.max_new_tokens = 16 + 3 * longest if self.steps == 1 else (self.steps + 1) * (8 + 3 * longest)
        if self.data or self.test_data:
            self.max_new_tokens = max(self.max_new_tokens, 96)

    def default_records(self, split: str) -> Iterable[Row]:
        asked = self.train_size if split == "train" else self.test_size
        size = asked or DEFAULT_SIZES[split]
        rng = Random(f"{self.seed} {split}")
        problems = list(islice(draw(split, "".join(self.operators), self.digits, self.steps, rng), size))
        if len(problems) < size:
            supply = f"These `operators`, `digits` and `steps` give only {len(problems):,} distinct {split} problems"
            if asked:
                raise MorphError(f"{supply}, and `{split}_size` is {size:,}. Lower it, or raise `digits`.")
            logger.warning(f"{supply}; using them all.")
        for problem in problems:
            values = problem.values()
            yield {
                "prompt": problem.question,
                "completion": problem.solution(values),
                "rejected": problem.wrong_solution(Random(f"{self.seed} {problem.question}")),
                "answer": str(values[-1]),
            }

    def row(self, record: Row) -> Row:
        row = super().row(record)
        row["question"] = row["prompt"][-1]["content"]
        value = read_number(row["completion"][0]["content"])
        if "rejected" not in row and value is not None and value.denominator == 1:
            row["rejected"] = turn("assistant", str(slip(int(value), Random(f"{self.seed} {row['question']}"))))
        return row

    def identity(self, row: Row) -> str:
        """The operands in any order, so that 12 + 30 and 30 + 12 stay on one side."""
        expression = expression_in(row["question"])
        return " ".join(sorted(re.findall(r"\d+|[^\s\d()]", expression))) if expression else super().identity(row)

    def from_record(self, record: Row) -> Row:
        question = record.get("question") or record.get("prompt") or ""
        if isinstance(question, list) and isinstance(question[-1], dict):
            question = question[-1].get("content")
        return {**super().from_record(record), "question": str(question)}

    def reward(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        if "answer" not in columns:
            raise self.missing("answer", columns)
        rows = rows_of(completions, answer=columns["answer"], question=columns.get("question"))
        return [grade(_answers(text, question), answer) for text, answer, question in rows]

    def vote(self, completions: Sequence[Completion]) -> list[str | None]:
        return [canonical(_answers(text_of(completion), None)) for completion in completions]


def _answers(completion: str, question: str | None) -> list[str]:
    """The numbers that a completion offers. A base model answers first and then rambles, so this reads from the top."""
    pieces = sentences(tidy(reply_of(completion)))[:200]
    if pieces and pieces[0].endswith("?"):  # the question, said back
        pieces = pieces[1:]
    pieces = list(takewhile(lambda piece: not piece.endswith("?"), pieces))  # a question of its own

    stated, restated = marked("\n".join(pieces)), []
    if expression := expression_in(question or ""):
        symbols = re.findall(r"\d+|[^\s()]", expression)
        pattern = r"[\s()]{0,8}".join(_SPELLINGS.get(symbol, re.escape(symbol)) for symbol in symbols)
        asked = re.compile(rf"(?<![\d.])(?<![-+*/] )\(*{pattern}(?!\.?\d|[\s)]{{0,8}}[-+*/])")
        restated = [piece for piece in pieces if asked.search(piece)]
        restated = [answer for piece in restated for answer in in_sentence(asked.split(piece, maxsplit=1)[1])[:9]]
    found = [*stated, *restated] or _unlabelled(pieces)
    # Only a number is an answer here: "12 + 30" equals 42 to math-verify, but it is the question.
    return [answer if read_number(answer) is not None else "" for answer in dict.fromkeys(found)]


def _unlabelled(pieces: list[str]) -> list[str]:
    """The first result given, with any alternatives after it; or, where each step feeds the next, the last step's."""
    found: list[str] = []
    for piece in pieces:
        answers, numbers = in_sentence(piece), NUMBER.findall(piece)
        if not found:
            found = answers
        elif "=" in piece and numbers[:1] == found:
            found = answers
        elif len(numbers) == 1 and (read_number(piece) is not None or re.match(r"(?i)or\b|maybe|perhaps|it is", piece)):
            found = [*found, *numbers]
        else:
            break
    return found
