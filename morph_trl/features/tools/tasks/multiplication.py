"""Word problems that multiply two four-digit numbers: too hard for a small model unless it calls a calculator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from morph_trl.features.tools.notes import calculation
from morph_trl.features.tools.schemas import calculator_column
from morph_trl.rewards.completions import Completion
from morph_trl.tasks.base import Metrics, check_count, check_flag
from morph_trl.tasks.questions import QuestionTask
from morph_trl.utils.errors import MorphError
from morph_trl.utils.types import Row

DEFAULT_SIZES = {"train": 2000, "test": 200}
MAX_EASY = 2000
QUESTIONS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "Find the product of {} and {}.",
    "How many nails are in {} boxes of {} each?",
    "A field has {} rows of {} plants. How many plants is that?",
    "What do {} tickets cost at {} yen each?",
)
_SMALL = (
    *("", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def spelled_out(number: int) -> str:
    """A number from 1,000 to 9,999 in English."""
    thousands, hundreds, rest = number // 1000, number // 100 % 10, number % 100
    last = _SMALL[rest] if rest < 20 else f"{_TENS[rest // 10]}-{_SMALL[rest % 10]}".rstrip("-")
    middle = f"{_SMALL[hundreds]} hundred" if hundreds else ""
    return " ".join(filter(None, [f"{_SMALL[thousands]} thousand", middle, last]))


@dataclass(kw_only=True, eq=False)
class Multiplication(QuestionTask):
    """Every second question spells out its numbers. With `calculator`, rows offer that tool and solutions call it.

    Args:
        easy_share: The share of questions that multiply by 1 or 10, which needs no calculator. With it, no number is
            spelled out, so that only the second factor tells the two kinds apart.
        call_share: The share of solutions that call it, drawn regardless of the question. All do by default.
    """

    name = "multiplication"
    max_new_tokens = 64

    calculator: bool = True
    easy_share: float | None = None
    call_share: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("calculator", self.calculator)
        for option in ("easy_share", "call_share"):
            share = getattr(self, option)
            if share is not None and (type(share) not in (int, float) or not 0 <= share <= 1):
                raise MorphError(f"The task option `{option}` must be a number from 0 to 1, not {share!r}.")
        if self.call_share is not None and not self.calculator:
            raise MorphError("`call_share` needs the `calculator`.")
        if self.data or self.test_data:
            raise MorphError("The multiplication task makes its own questions. For your own, use the task gsm8k.")
        for option in ("train_size", "test_size"):
            check_count(option, getattr(self, option) or 1, high=1_000_000)

    def default_records(self, split: str) -> Iterable[Row]:
        size = (self.train_size if split == "train" else self.test_size) or DEFAULT_SIZES[split]
        rng, seen = Random(f"{self.seed} {split}"), set[frozenset[int]]()
        easy_count = round((self.easy_share or 0) * size)
        if easy_count > MAX_EASY:
            raise MorphError(f"A split has at most {MAX_EASY:,} easy questions. Lower `easy_share`, or its size.")
        while len(seen) < size:
            a, b = rng.randrange(1000, 10_000), rng.randrange(1000, 10_000)
            if (len(seen) + 1) * easy_count // size > len(seen) * easy_count // size:  # evenly spread
                b = rng.choice((1, 10))
            # Split by the sum, so that a pair's split depends on neither its order nor the seed.
            if ((a + b) % 7 == 0) == (split == "test") and frozenset((a, b)) not in seen:
                seen.add(frozenset((a, b)))
                spelled = len(seen) % 2 == 0 and self.easy_share is None
                question = rng.choice(QUESTIONS).format(*map(spelled_out if spelled else str, (a, b)))
                yield {"prompt": question, "answer": str(a * b), "expression": f"{a}*{b}", "spelled": spelled}

    def row(self, record: Row) -> Row:
        row = super().row(record)
        if self.calculator:
            calls = self.call_share is None or Random(f"{self.seed} {record['prompt']}").random() < self.call_share
            turns = calculation(record["expression"]) if calls else []
            row |= {"completion": turns + row["completion"], "tools": calculator_column()}
        return row

    def metrics(self, completions: Sequence[Completion], **columns: Any) -> Metrics:
        right = self.reward(completions, **columns)
        pairs = list(zip(right, columns.get("spelled") or [None] * len(right), strict=True))
        kinds = {"accuracy_digits": False, "accuracy_spelled": True}
        parts = {name: [value if spelled is kind else None for value, spelled in pairs] for name, kind in kinds.items()}
        return {"accuracy": right, **parts}
