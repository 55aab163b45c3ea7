"""`skill_module`: one adapter learns intents and extraction, and later arithmetic, without the earlier rows.

Every prompt ends in a word that names its task, so LoRA knows the skill too.
"""

from collections import defaultdict
from functools import partial
from random import Random
from typing import Any

from benchmarks.components.events import event_rows
from benchmarks.components.protocol import Bench, Row, Trained, Training, compared
from morph_trl.data.formats.files import read_records
from morph_trl.features.components import add_skills

INTENTS, ROWS, VALIDATION, TEST = 20, 400, 80, 300
ADDED = "arithmetic"


def intent_rows(bench: Bench, split: str) -> list[Row]:
    """Banking77's questions of the first intents by name."""
    records = [record.data for record in read_records(bench.file(f"intents/banking77_{split}.csv"))]
    intents = sorted({row["category"].lower() for row in records})[:INTENTS]
    Random(0).shuffle(records)
    return [
        {"prompt": f"{row['text']}\nIntent:", "completion": " " + row["category"].lower().replace("_", " ")}
        for row in records
        if row["category"].lower() in intents
    ]


def sum_rows() -> list[Row]:
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    Random(0).shuffle(pairs)
    return [{"prompt": f"What is {a} plus {b}?\nAnswer:", "completion": f" {a + b}"} for a, b in pairs]


def skill_module(bench: Bench) -> dict[str, Any]:
    sums, rows = sum_rows(), defaultdict(dict)
    for skill, (train, test) in {
        "intents": (intent_rows(bench, "train"), intent_rows(bench, "test")),
        "extraction": (event_rows(bench, "train"), event_rows(bench, "test")),
        ADDED: (sums[TEST:], sums),
    }.items():
        splits = {"train": train[VALIDATION:][:ROWS], "validation": train[:VALIDATION], "test": test[:TEST]}
        for split, own in splits.items():
            rows[split][skill] = [row | {"skill_token": skill} for row in own]
    train, validation, test = rows.values()
    earlier = Training(train["intents"] + train["extraction"], 8)
    first = bench.both(earlier, validation["intents"] + validation["extraction"])

    def start(arm: str) -> Any:
        model = first[arm].model()
        model.set_requires_grad(model.active_adapter)
        if arm == "component":
            add_skills(model, ADDED)
        return model

    def continued(arm: str) -> Trained | None:
        """Its rate is chosen on all three skills, so LoRA may learn less in order to forget less."""
        validate = bench.accuracy_on([row for own in validation.values() for row in own])
        return bench.best(arm, Training(train[ADDED], 8), validate, partial(start, arm), f"{arm}-later")

    later, found = bench.arms(continued), {}
    after = {arm: own.model() for arm, own in later.items()}
    for arm, own in first.items():
        before = own.model()
        for skill in ("intents", "extraction"):
            scores = {"after": bench.right(after[arm], test[skill]), "before": bench.right(before, test[skill])}
            found[f"{arm}, {skill}"] = compared(scores)
    return found | {ADDED: compared({arm: bench.right(model, test[ADDED]) for arm, model in after.items()})}
