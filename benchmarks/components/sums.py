"""`scratchpad`: the result of four operations on digits, such as `3+5-2+1-4=`, where no step leaves 0 to 9."""

from random import Random
from typing import Any

from benchmarks.components.protocol import Bench, Row, Training, compared
from benchmarks.probes.rows import disjoint

OPERATIONS = 4
SIZES = {"train": 4000, "validation": 300, "test": 1000}


def problem(values: tuple[int, ...]) -> Row:
    """From the value before the first step and after each."""
    terms = "".join(f"{after - before:+d}" for before, after in zip(values, values[1:], strict=False))
    return {"prompt": f"{values[0]}{terms}=", "completion": str(values[-1]), "steps": list(map(str, values[1:-1]))}


def scratchpad(bench: Bench) -> dict[str, Any]:
    rng = Random(0)
    drawn = disjoint(lambda: tuple(rng.choices(range(10), k=OPERATIONS + 1)), **SIZES)
    train, validation, test = (list(map(problem, own)) for own in drawn.values())
    arms = bench.both(Training(train, 16), validation)
    return {"accuracy": compared({arm: bench.right(own.model(), test) for arm, own in arms.items()})}
