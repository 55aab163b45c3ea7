"""Whether a model prefers the better of two answers: in pairs, or in rows that are labelled good or bad."""

from collections import defaultdict
from random import Random

from morph_trl.data.examples import question_digest
from morph_trl.utils.types import Row

Loss = tuple[float, int]  # the mean over an answer's tokens, and their number


def match_rivals(good: list[Row], bad: list[Row]) -> dict[int, Row]:
    """For as many `good` rows as possible a `bad` one, each used once, by the good row's index.

    That is an answer to the same prompt. If that gives under half of the possible pairs, all are drawn at random.
    """
    by_prompt = defaultdict(list)
    for row in bad:
        by_prompt[question_digest(row, "text")].append(row)
    own = (by_prompt[question_digest(row, "text")] for row in good)
    rivals = {index: rows.pop() for index, rows in enumerate(own) if rows}
    rng, count = Random(0), min(len(good), len(bad))
    if 2 * len(rivals) >= count:
        return rivals
    return dict(zip(rng.sample(range(len(good)), count), rng.sample(bad, count), strict=True))


def preference_metrics(better: Loss | None, worse: Loss | None) -> dict[str, float | None]:
    """`preference` compares the mean log-probabilities, so that it does not favour the shorter answer.

    `margin` is the difference of the summed ones. Its change from the reference is the quantity that DPO trains.
    """
    if not (better and worse):
        return {"preference": None, "margin": None}
    preference = 0.5 if better[0] == worse[0] else float(better[0] < worse[0])
    return {"preference": preference, "margin": worse[0] * worse[1] - better[0] * better[1]}
