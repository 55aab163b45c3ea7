"""Generate arithmetic problems, worked solutions, and plausible wrong solutions for preference pairs."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from random import Random

from morph_trl.utils.digests import digest

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_INVERSE = {"+": "-", "-": "+", "*": "/", "/": "*"}
_NAMES = ("Ann", "Ben", "Dan", "Eva", "Joe", "Kim", "Lee", "Max", "Sam", "Tom")
_THINGS = ("apples", "beads", "books", "cards", "coins", "eggs", "pens", "shells", "stamps", "toys")
_EVENTS = {
    "+": ("finds {}", "gets {}", "buys {}", "wins {}"),
    "-": ("loses {}", "sells {}", "drops {}", "gives away {}"),
    "*": ("trades each for {}", "swaps each for {}"),
    "/": ("keeps one in {}", "keeps one of every {}"),
}
_TEST_SHARE = 5  # one problem in five
_PATIENCE = 5000  # consecutive draws without a new problem before generation stops


@dataclass(frozen=True)
class ArithmeticProblem:
    """Operations applied left to right. The question has parentheses where precedence would differ."""

    operands: tuple[int, ...]
    operators: tuple[str, ...]

    @property
    def split(self) -> str:
        """A hash of the sorted operands, so that the split does not depend on the seed, order or operators."""
        return "test" if int(digest(repr(sorted(self.operands)))[:16], 16) % _TEST_SHARE == 0 else "train"

    @property
    def question(self) -> str:
        text, previous = str(self.operands[0]), "*"
        for symbol, operand in zip(self.operators, self.operands[1:], strict=True):
            text = f"({text})" if symbol in "*/" and previous in "+-" else text
            text, previous = f"{text} {symbol} {operand}", symbol
        return f"What is {text}?"

    def word_problem(self, rng: Random) -> str:
        """Such as "Ann has 7 coins, finds 3, trades each for 2 and loses 4. How many now?"."""
        events = [rng.choice(_EVENTS[x]).format(n) for x, n in zip(self.operators, self.operands[1:], strict=True)]
        things = rng.choice(_THINGS).removesuffix("s" if self.operands[0] == 1 else "")
        start = f"{rng.choice(_NAMES)} has {self.operands[0]} {things}"
        return f"{', '.join([start, *events[:-1]])} and {events[-1]}. How many now?"

    def values(self, mistakes: dict[int, int] | None = None) -> list[int]:
        """The first operand, then each step's result. `mistakes` maps a step to a wrong result that propagates."""
        values = [self.operands[0]]
        for step, symbol in enumerate(self.operators):
            values.append((mistakes or {}).get(step, OPERATORS[symbol](values[-1], self.operands[step + 1])))
        return values

    def solution(self, values: list[int]) -> str:
        if len(self.operators) == 1:
            return str(values[-1])
        steps = zip(values, self.operators, self.operands[1:], values[1:], strict=False)
        return "".join(f"{a} {symbol} {b} = {c}\n" for a, symbol, b, c in steps) + f"The answer is {values[-1]}."

    def wrong_solution(self, rng: Random) -> str:
        """A solution with one mistake, whose later steps follow correctly from it."""
        right = self.values()
        while True:  # terminates: a mistake in the last step always changes the answer
            step = rng.randrange(len(self.operators))
            wrong = self.values({step: near_miss(right[step + 1], rng, right[step], self.operands[step + 1])})
            if wrong[-1] != right[-1] and self.is_valid(wrong, start=step + 1):
                return self.solution(wrong)

    def is_valid(self, values: list[int], start: int = 0) -> bool:
        """Whether no value is negative, and no division from step `start` on leaves a remainder."""
        divisions = [step for step in range(start, len(self.operators)) if self.operators[step] == "/"]
        return min(values) >= 0 and all(values[step] % self.operands[step + 1] == 0 for step in divisions)


def near_miss(result: int, rng: Random, a: int | None = None, b: int | None = None) -> int:
    """A plausible wrong `result` of `a` and `b`: a dropped carry, off by one or two, swapped digits."""
    digits = str(abs(result))
    misses = {result + 1, result - 1, result + 2, result - 2}
    misses |= {result + sign * 10**place for place in range(1, min(len(digits), 4)) for sign in (1, -1)}
    if len(digits) > 1 and digits[-1] != "0" and result > 0:
        misses.add(int(digits[:-2] + digits[-1] + digits[-2]))
    if a is not None and b is not None:
        width = len(str(max(a, b)))
        columns = [(int(x), int(y)) for x, y in zip(str(a).zfill(width), str(b).zfill(width), strict=True)]
        if result == a + b:  # no carry into the leading column
            misses.add(result - 10 ** (width - 1) * (width > 1))
        elif result == a - b:  # the smaller digit from the larger, with no borrowing
            misses.add(int("".join(str(abs(x - y)) for x, y in columns)))
        elif result == a * b:  # one row off in the times table
            misses |= {result + a, result - a, result + b, result - b}
    return rng.choice(sorted(value for value in misses if value != result and (value >= 0 or result < 0)))


def generate_problems(
    split: str, operators: str, digits: int, steps: int, rng: Random, max_value: int | None = None
) -> Iterator[ArithmeticProblem]:
    """Yield distinct problems of `split` until none is left. No answer equals an operand, so an echo never scores."""
    seen, misses = set(), 0
    while misses < _PATIENCE:
        symbols = tuple(rng.choice(operators) for _ in range(steps))
        # The operators are kept over several tries, or those that seldom give a valid problem would be rare.
        for _ in range(20):
            problem = (
                _sample_bounded(symbols, digits, rng, max_value)
                if max_value
                else _sample_operands(symbols, digits, rng)
            )
            values = problem.values()
            fits = problem.is_valid(values) and max(values) <= (max_value or inf) and values[-1] not in problem.operands
            if fits and problem not in seen and problem.split == split:
                seen.add(problem)
                misses = 0
                yield problem
                break
            misses += 1


def _sample_bounded(symbols: tuple[str, ...], digits: int, rng: Random, max_value: int) -> ArithmeticProblem:
    """Each operand is drawn from those that keep its step's result within bounds. If none does, it is the smallest."""
    low, high = 10 ** (digits - 1), 10**digits - 1
    operands = [value := rng.randint(low, high)]
    for symbol in symbols:
        most = {"+": max_value - value, "-": value, "*": max_value // max(value, 1), "/": value}[symbol]
        operands.append(rng.randint(low, max(min(most, high), low)))
        value = OPERATORS[symbol](value, operands[-1])
    return ArithmeticProblem(tuple(operands), symbols)


def _sample_operands(symbols: tuple[str, ...], digits: int, rng: Random) -> ArithmeticProblem:
    operands = [rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(len(symbols) + 1)]
    if "/" in symbols:
        # Work back from the last division, so that it comes out whole. The first operand grows as it must.
        last = len(symbols) - 1 - symbols[::-1].index("/")
        for step in range(last, -1, -1):
            operands[0] = OPERATORS[_INVERSE[symbols[step]]](operands[0], operands[step + 1])
        operands[0] = max(operands[0], 1)
    return ArithmeticProblem(tuple(operands), symbols)
