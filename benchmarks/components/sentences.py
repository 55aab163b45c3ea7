"""`verifier`: the best of eight sentences that the base model wrote, when asked to use three words.

A sentence is right if it has all three. No two samples are alike, so the vote is by consensus: the sample that shares
most words with the others. LoRA alone trains on the right samples for as many steps, and ranks by its likelihood.
"""

import json
from itertools import combinations
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.components.protocol import Bench, Row, Training, compared
from morph_trl import load_model
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling, seeded
from morph_trl.features.components import component_names, verifier_probabilities
from morph_trl.features.documents.questions import as_words

SAMPLES = 8
SIZES = {"train": (400, 3), "validation": (60, SAMPLES), "test": (200, SAMPLES)}  # prompts, and samples of each
_NOUNS = """dog river ball garden window teacher bread mountain letter horse kitchen music train forest doctor bridge
candle market rain book farmer boat apple street lamp island clock bird chair snow"""
_EXAMPLES = (
    "Words: cat, roof, moon\nSentence: The cat sat on the roof under the moon.\n\n"
    "Words: girl, cake, table\nSentence: A girl put the cake on the table.\n\n"
)


def sampled(bench: Bench) -> dict[str, list[Row]]:
    """Labelled samples by split. Only the sampling prompt has the two examples."""
    if not (file := bench.work / f"samples-{'-'.join(str(count) for count, _ in SIZES.values())}.json").is_file():
        rng, (model, tokenizer), splits = Random(0), load_model(bench.model), {}
        triples = iter(rng.sample(list(combinations(_NOUNS.split(), 3)), sum(count for count, _ in SIZES.values())))
        stops = [token for token in range(len(tokenizer)) if "\n" in tokenizer.decode([token])]
        for split, (count, samples) in SIZES.items():
            words = [own for own in (rng.sample(next(triples), 3) for _ in range(count)) for _ in range(samples)]
            prompts = [f"Words: {', '.join(own)}\nSentence:" for own in words]
            with seeded(0, model.device):
                found = generate(model, tokenizer([_EXAMPLES + x for x in prompts]).input_ids, Sampling(20, stops, 0.8))
            texts = [text.partition("\n")[0] or " " for text in tokenizer.batch_decode(found, skip_special_tokens=True)]
            splits[split] = [
                {"prompt": prompt, "completion": text, "label": all(f" {word}" in as_words(text) for word in own)}
                for prompt, text, own in zip(prompts, texts, words, strict=True)
            ]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(splits))
    return json.loads(file.read_text())


def rankings(bench: Bench, model: Any, rows: list[Row]) -> dict[str, list[float]]:
    if "verifier" in component_names(model):
        return {"verifier": verifier_probabilities(model, bench.tokenizer, rows, "none", 64)}
    totals, tokens = bench.log_probs(model, rows)
    return {"likelihood": totals.tolist(), "likelihood a token": (totals / tokens).tolist()}


def consensus(rows: list[Row]) -> list[float]:
    words = [set(as_words(row["completion"]).split()) for row in rows]
    groups = (words[index - index % SAMPLES :][:SAMPLES] for index in range(len(rows)))
    return [
        sum(len(own & other) / max(len(own | other), 1) for other in group)
        for own, group in zip(words, groups, strict=True)
    ]


def picks(scores: list[float], rows: list[Row]) -> np.ndarray:
    """For each prompt, whether its best-scored sample is right."""
    right = np.reshape([row["label"] for row in rows], (-1, SAMPLES))
    return right[np.arange(len(right)), np.reshape(scores, right.shape).argmax(1)]


def verifier(bench: Bench) -> dict[str, Any]:
    train, validation, test = sampled(bench).values()
    right = [{key: row[key] for key in ("prompt", "completion")} for row in train if row["label"]]
    rows = {"component": train, "lora": (right * len(train))[: len(train)]}

    def validate(model: Any) -> float:
        return max(fmean(picks(scores, validation)) for scores in rankings(bench, model, validation).values())

    arms = bench.arms(lambda arm: bench.best(arm, Training(rows[arm], 16), validate))
    scores = {name: own for arm in arms.values() for name, own in rankings(bench, arm.model(), test).items()}
    found = {name: picks(own, test) for name, own in (scores | {"vote": consensus(test)}).items()}
    labels = np.reshape([row["label"] for row in test], (-1, SAMPLES))
    return {"best_of_8": compared(found | {"one sample": labels.mean(1), "any sample": labels.any(1)})}
