"""`code_bias`: functions of the standard library, and errors in the next token's closing brackets or indentation."""

import re
from random import Random
from statistics import fmean
from typing import Any

import torch

from benchmarks.components.protocol import Bench, Row, Training, compared
from benchmarks.probes import library
from morph_trl.models.common import inference

SIZES = {"train": 240, "validation": 64, "test": 192}


def structure(text: str) -> str:
    """A token's closing brackets, and the line break and indentation that it ends with."""
    return "".join(re.findall(r"[)\]}]|\n *$", text))


@torch.no_grad()
def errors(bench: Bench, model: Any, rows: list[Row]) -> list[int]:
    """For each row, the positions whose likeliest token has another `structure` than the true one."""
    counts, decode = [], bench.tokenizer.decode
    with inference(model):
        for ids in (row["input_ids"] for row in rows):
            guesses = model(input_ids=torch.tensor([ids[:-1]]), use_cache=False).logits[0].argmax(-1).tolist()
            pairs = zip(guesses, ids[1:], strict=True)
            counts.append(sum(structure(decode([guess])) != structure(decode([true])) for guess, true in pairs))
    return counts


def code_bias(bench: Bench) -> dict[str, Any]:
    rng = Random(0)
    train, validation, test = (library.rows(bench.tokenizer, rng, split, "code", n) for split, n in SIZES.items())
    training = Training([{key: row[key] for key in ("input_ids", "labels")} for row in train], 8)
    arms = bench.arms(lambda arm: bench.best(arm, training, lambda model: -fmean(errors(bench, model, validation))))
    return {"errors_a_row": compared({arm: errors(bench, own.model(), test) for arm, own in arms.items()}, None)}
