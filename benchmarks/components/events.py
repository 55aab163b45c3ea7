"""`mod`: extracting event fields from Schema-Guided Dialogue as JSON, and the time that decoding takes."""

import json
import time
from random import Random
from typing import Any

from benchmarks.components.protocol import Bench, Row, Training, compared
from morph_trl.data.formats.files import read_records
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling

_TIMINGS, _TIMED_TOKENS = 5, 32


def event_rows(bench: Bench, split: str) -> list[Row]:
    records = [record.data for record in read_records(bench.file(f"extraction/sgd_events_{split}.jsonl"))]
    Random(0).shuffle(records)
    return [
        {"prompt": f"{row['text']}\nFields:", "completion": f" {json.dumps(row['fields'], sort_keys=True)}"}
        for row in records
    ]


def decoding_speeds(models: dict[str, Any], prompts: list[list[int]]) -> dict[str, dict[str, float]]:
    """Tokens a second with the prompt's pass, at equal lengths. Models take turns, and each keeps its best time."""
    samplers = {arm: Sampler(model, drafts=False) for arm, model in models.items()}
    speeds: dict[str, dict[str, float]] = {}
    for rows in (1, 16):
        best = speeds[f"{rows} at once"] = dict.fromkeys(models, 0.0)
        for _ in range(_TIMINGS):
            for arm, sampler in samplers.items():
                start = time.perf_counter()
                sampler.generate(prompts[:rows], Sampling(_TIMED_TOKENS, ()))
                best[arm] = max(best[arm], rows * _TIMED_TOKENS / (time.perf_counter() - start))
        best["ratio"] = best["component"] / best["lora"]
    return speeds


def mod(bench: Bench) -> dict[str, Any]:
    train, test = event_rows(bench, "train"), event_rows(bench, "test")
    models = {arm: own.model() for arm, own in bench.both(Training(train[200:], 8, 2), train[:200]).items()}
    return {
        "exact_match": compared({arm: bench.right(model, test) for arm, model in models.items()}),
        "tokens_per_second": decoding_speeds(models, bench.tokenizer([row["prompt"] for row in test]).input_ids),
    }
