"""The reward for a question that has one right answer."""

import re
from collections.abc import Sequence
from typing import Any

from morph_trl.rewards import symbolic
from morph_trl.rewards.completions import Completion, rows_of
from morph_trl.rewards.extraction import MAX_ANSWER_LENGTH, candidates, gold_answer
from morph_trl.rewards.numerals import read_number

_MAX_CANDIDATES = 8
_DECIMALS = 6  # as math-verify rounds
# math-verify adds up "9 9", and drops "\text{ or 17}" as if it were a unit.
_HIDDEN_LIST = re.compile(r"(?<![\^_}a-z])\d(?:\s|\\[,;: ]|\\q?quad|~)+\d|\d.*\\(?:text|mbox)\w*\{[^{}^]*\d")
_UNDONE_SUM = re.compile(
    r"[-\s(]*\d[\d.,\s()]*(?:[-+*×÷]|/ |\\times|\\cdot|\\div)(?:[-+*/×÷\d.,\s()]|\\times|\\cdot|\\div)+"
)


def answer_reward(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 where the completion's final answer equals the gold one, else 0. None where the gold cannot be read.

    A gold answer is a number, a LaTeX expression, or a worked solution with `####` or `\\boxed`.
    """
    return [grade(candidates(text), gold) for text, gold in rows_of(completions, answer=answer)]


def grade(found: Sequence[str], reference: Any) -> float | None:
    """1 if all that was `found` is the gold answer of `reference`, else 0; None if it has none."""
    gold = gold_answer(reference)
    if gold is None or (read_number(gold) is None and not symbolic.readable(gold)):
        return None
    if not 0 < len(found) <= _MAX_CANDIDATES:
        return 0.0
    if all(equivalent(gold, answer) for answer in found):
        return 1.0
    # Where the gold is itself a list, such as two roots, its parts may come one by one.
    return float(len(found) > 1 and "," in gold and read_number(gold) is None and equivalent(gold, ", ".join(found)))


def equivalent(gold: str, answer: str) -> bool:
    """Whether two final answers are the same. Plain numbers are compared here, and the rest by math-verify."""
    if gold == answer or not answer:
        return gold == answer
    expected, given = read_number(gold), read_number(answer)
    if expected is not None and given is not None:
        rounded = "." in gold + answer and abs(expected) >= 10**-_DECIMALS
        return round(expected, _DECIMALS) == round(given, _DECIMALS) if rounded else expected == given
    if len(answer) > MAX_ANSWER_LENGTH or (expected is not None and _evades(answer)):
        return False
    return symbolic.verify(_latex(gold), _latex(answer))


def canonical(found: Sequence[str]) -> str | None:
    """One spelling for the answer that was `found`, so that equal answers can be counted; None unless there is one."""
    spellings = set(map(_spelling, found))
    return (spellings.pop() or None) if len(spellings) == 1 else None


def _evades(answer: str) -> bool:
    """Whether what should be one number is a list, or a calculation said back ("12 + 30") rather than done."""
    return bool(_HIDDEN_LIST.search(answer) or _UNDONE_SUM.fullmatch(answer))


def _spelling(answer: str) -> str:
    answer = re.sub(r"\s|\\left|\\right|\\[,;!]|\^\{?\\circ\}?|\\?%$", "", answer)
    answer = re.sub(r"\\frac(\d)(\d)", r"\\frac{\1}{\2}", re.sub(r"\\[dt]frac", r"\\frac", answer))
    answer = re.sub(r"^(?:[a-z]|[^a-z=]*)=|(?<=\d)\\text\{[a-zA-Z]+\}$", "", answer)
    number = read_number(answer)
    return answer if number is None else str(number)


def _latex(answer: str) -> str:
    """A plain number without its separators, which math-verify could take for a list; a percent sign escaped."""
    if read_number(answer) is not None:
        return re.sub(r"[,€£¥₹]|\\?\$", "", answer)
    return re.sub(r"(?<!\\)%", r"\\%", answer)
