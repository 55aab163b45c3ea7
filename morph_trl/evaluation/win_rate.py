"""A judge's verdict between two models' answers. It is asked in both orders, since judges favour one position."""

import numpy as np

from morph_trl.evaluation.intervals import interval
from morph_trl.evaluation.judge import Ask
from morph_trl.evaluation.results import Evaluation
from morph_trl.rewards.rubric import pair_question, read_winner
from morph_trl.utils.logging import with_interval
from morph_trl.utils.types import JsonDict

DEFAULT_RUBRIC = "The better response is correct, does what was asked, and is clear. Length alone earns nothing."


def win_rate(ask: Ask, rubric: str, first: Evaluation, second: Evaluation) -> JsonDict:
    """How often `second` wins, on each prompt's first sample. A tie counts half, as do orders that disagree."""
    old, new = ({row["prompt_id"]: row for row in reversed(side.rows)} for side in (first, second))
    pairs = [(old[i], new[i]) for i in sorted(old.keys() & new.keys()) if new[i]["finished"] is not None]
    differing = [
        (a["prompt"], a["completion"], b["completion"]) for a, b in pairs if a["completion"] != b["completion"]
    ]
    questions = [pair_question(rubric, prompt, *both) for prompt, a, b in differing for both in ((a, b), (b, a))]
    winners = list(map(read_winner, ask(questions)))  # 0 for the answer that is shown first, and 1 for the other
    orders = zip(winners[::2], winners[1::2], strict=True)
    verdicts = [(one, 1 - other) for one, other in orders if one is not None and other is not None]
    scores = np.array([sum(both) / 2 for both in verdicts] + [0.5] * (len(pairs) - len(differing)))
    counts = {"wins": scores > 0.5, "ties": scores == 0.5, "losses": scores < 0.5}
    result = {name: int(found.sum()) for name, found in counts.items()}
    result |= {"unjudged": len(differing) - len(verdicts), "order_decided": sum({*both} == {0, 1} for both in verdicts)}
    if not verdicts and differing or not len(scores):
        return result | {"value": None, "low": None, "high": None}
    # Equal answers need no judge. They keep their share, so unread verdicts do not pull the rate towards a draw.
    equal = round((len(pairs) - len(differing)) * (len(verdicts) / len(differing) if differing else 1))
    scores = scores[: len(verdicts) + equal]
    return result | interval(float(scores.mean()), scores, 1.0)


def win_rate_line(entry: JsonDict) -> str:
    if entry["value"] is None:
        return "There is no win rate: none of the judge's verdicts could be read."
    clear = "more than noise" if not entry["low"] <= 0.5 <= entry["high"] else "within noise of a draw"
    return (
        f"The second model's win rate is {with_interval(entry)}, which is {clear}: {entry['wins']:,} wins, "
        f"{entry['ties']:,} ties and {entry['losses']:,} losses. The order of the answers decided "
        f"{entry['order_decided']:,} of the ties, and {entry['unjudged']:,} verdicts could not be read."
    )
