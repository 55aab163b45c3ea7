"""`memory`: 1,000 made-up facts, the home port and the cargo of 500 ships, asked in wordings that training lacks."""

from itertools import product
from random import Random
from typing import Any

import numpy as np

from benchmarks.components.protocol import Bench, Row, Training, compared
from morph_trl import load_model
from morph_trl.data.general_prompts import drift_prompts
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.fastpath.scoring import sequence_log_probs

SHIPS, EXPOSURES = 500, 6
_FIRST = """Amber Silver Golden Crimson Northern Southern Eastern Western Royal Silent Swift Brave Lonely Wandering
Iron Scarlet Azure Emerald Midnight Morning Winter Summer Wild Gentle Noble Lucky Restless Frozen Shining Ancient"""
_SECOND = """Falcon Star Wave Queen Dolphin Arrow Horizon Spirit Eagle Pearl Voyager Lantern Tiger Heron Comet Rose
Anchor Maiden Otter Compass Raven Breeze Crown Albatross Dragon Harbinger Swan Thunder Mermaid Pilgrim"""
_PORTS = """London Lisbon Oslo Hamburg Naples Athens Dublin Boston Sydney Tokyo Mumbai Shanghai Istanbul Barcelona
Amsterdam Copenhagen Stockholm Venice Alexandria Singapore Seattle Vancouver Liverpool Miami Manila"""
_CARGOES = """coal wheat timber rice sugar coffee cotton salt steel oil wool tea copper corn fish wine cement paper
rubber glass cocoa fruit sand silk tobacco"""
# For each relation: its values, three wordings to train on, one to validate on, and two to test on.
RELATIONS = {
    _PORTS: (
        ("The home port of the {} is", "The {} sails from", "Where is the {} based? In"),
        ("The city that the {} calls home is",),
        ("Which port does the {} belong to? It belongs to", "The {} is registered in the port of"),
    ),
    _CARGOES: (
        ("The cargo of the {} is", "The {} carries", "What does the {} transport? Mostly"),
        ("The freight aboard the {} is",),
        ("Which goods does the {} deliver? It delivers", "The {} is loaded with"),
    ),
}


def splits(rng: Random) -> tuple[list[Row], list[Row], list[Row]]:
    ships = [" ".join(name) for name in rng.sample(list(product(_FIRST.split(), _SECOND.split())), SHIPS)]
    facts = [(ship, rng.choice(values.split()), wordings) for ship in ships for values, wordings in RELATIONS.items()]

    def asked(split: int, turn: int) -> list[Row]:
        return [
            {"prompt": own[split][(turn + i // 2) % len(own[split])].format(ship), "completion": f" {value}"}
            for i, (ship, value, own) in enumerate(facts)
        ]

    return [row for turn in range(EXPOSURES) for row in asked(0, turn)], asked(1, 0)[:200], asked(2, 0)


def drifts(bench: Bench, models: dict[str, Any]) -> dict[str, np.ndarray]:
    """For each general prompt, how much less likely each model finds the base's own continuation, in nats a token."""
    base = load_model(bench.model)[0]
    prompts = bench.tokenizer([row["prompt"][0]["content"] for row in drift_prompts()]).input_ids
    with seeded(0, base.device):
        texts = generate(base, prompts, Sampling(32, (), 1.0))
    rows = [{"input_ids": p + t, "labels": [IGNORE] * len(p) + t} for p, t in zip(prompts, texts, strict=True)]
    before = np.array(sequence_log_probs(base, rows))
    return {arm: (before - sequence_log_probs(model, rows)) / 32 for arm, model in models.items()}


def memory(bench: Bench) -> dict[str, Any]:
    train, validation, test = splits(Random(0))
    models = {arm: own.model() for arm, own in bench.both(Training(train, 32), validation).items()}
    recall = compared({arm: bench.right(model, test) for arm, model in models.items()})
    return {"recall": recall, "drift": compared(drifts(bench, models), None)}
