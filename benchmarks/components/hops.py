"""`reasoner`: the colour at the end of a chain of facts in the prompt, two to five hops away.

    cat = dog, fox = red, dog = blue, ... cat? blue

There are three chains, so guessing among the prompt's colours scores a third.
"""

from random import Random
from typing import Any

from benchmarks.components.protocol import Bench, Row, Training, compared
from morph_trl.data.masks import IGNORE

CHAINS, HOPS, ROWS = 3, 5, 800
_NAMES = """cat dog fox owl bee cow pig rat bat elk hen ant duck frog goat lion bear wolf deer fish crab moth seal
snake"""
_COLOURS = "red blue green black white pink brown yellow"


def puzzle(rng: Random) -> tuple[str, list[Row]]:
    """The facts, and a question on each name."""
    names, facts, questions = rng.sample(_NAMES.split(), CHAINS * HOPS), [], []
    for colour in rng.sample(_COLOURS.split(), CHAINS):
        meaning = colour
        for hops in range(1, HOPS + 1):
            facts.append(f" {(name := names.pop())} = {meaning},")
            questions.append({"prompt": f" {name}?", "completion": f" {colour}", "hops": hops})
            meaning = name
    rng.shuffle(facts)
    return "Facts:" + "".join(facts), questions


def training_row(rng: Random, tokenizer: Any) -> Row:
    """Several questions follow one set of facts, each chain's longest first, so that no answer gives a later away."""
    facts, questions = puzzle(rng)
    ids = tokenizer.encode(facts)
    labels, chains = [IGNORE] * len(ids), rng.sample(range(CHAINS), CHAINS)
    for chain in chains:
        question = questions[chain * HOPS + rng.randrange(HOPS)]
        prompt = tokenizer.encode(question["prompt"])
        answer = [*tokenizer.encode(question["completion"]), tokenizer.eos_token_id]
        ids, labels = ids + prompt + answer, labels + [IGNORE] * len(prompt) + answer
    return {"input_ids": ids, "labels": labels}


def held_out(rng: Random, count: int) -> list[Row]:
    """One question of two or more hops on each set of facts."""
    rows = []
    for facts, questions in (puzzle(rng) for _ in range(count)):
        question = rng.choice([question for question in questions if question["hops"] > 1])
        rows.append(question | {"prompt": facts + question["prompt"]})
    return rows


def reasoner(bench: Bench) -> dict[str, Any]:
    rng = Random(0)
    validation, test = held_out(rng, 100), held_out(rng, 300)
    train = [training_row(rng, bench.tokenizer) for _ in range(ROWS)]
    arms = bench.both(Training(train, 8), validation)
    return {"accuracy": compared({arm: bench.right(own.model(), test) for arm, own in arms.items()})}
