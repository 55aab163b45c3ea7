"""`morph-trl morph --components recommended` against `--no-components`, on a mix of real data, at equal wall time.

A short run of each gives its time for a step, and so its number of steps. No row is seen twice.
"""

import json
from random import Random
from typing import Any

import numpy as np

from benchmarks.components.events import event_rows
from benchmarks.components.protocol import Bench, Row, Trained, compared
from benchmarks.components.skills import intent_rows
from morph_trl.data.formats.files import read_records
from morph_trl.evaluation.files import json_lines
from morph_trl.features.components.recipe import morph_stage
from morph_trl.pipeline.stage import train

SECONDS, TRIAL_STEPS = 90, 16
ROWS, VALIDATION, TEST = 1200, 50, 200  # of each source
FLAGS = {"component": ["--components", "recommended"], "lora": ["--no-components"]}


def translation_rows(bench: Bench, split: str) -> list[Row]:
    records = [record.data for record in read_records(bench.file(f"parallel/tatoeba_en_vi_{split}.jsonl"))]
    Random(0).shuffle(records)
    return [{"prompt": f"{row['vi']}\nEnglish:", "completion": f" {row['en']}"} for row in records]


def losses(bench: Bench, model: Any, rows: list[Row]) -> np.ndarray:
    """Each row's, in nats a token."""
    return -np.divide(*bench.log_probs(model, rows))


def recommended(bench: Bench) -> dict[str, Any]:
    sources = {"intents": intent_rows, "extraction": event_rows, "translation": translation_rows}
    known = {name: rows(bench, "train") for name, rows in sources.items()}
    validation = [row for own in known.values() for row in own[:VALIDATION]]
    bench.work.mkdir(parents=True, exist_ok=True)
    data = bench.work / "mix.jsonl"
    data.write_bytes(json_lines([row for own in known.values() for row in own[VALIDATION:][:ROWS]]))

    def trained(arm: str, rate: float, steps: int) -> Trained:
        run = Trained(bench.work / f"{arm}-{rate:g}-{steps}", {})
        if not (file := run.folder / "benchmark.json").is_file():
            flags = ["--base", bench.model, "--data", str(data), "--output", str(run.folder), "--lr", str(rate)]
            flags += f"--max_steps {steps} --batch 8 --grad-accum 1 --warmup_steps 0.05 --template none".split()
            flags += ["--system_prompt", "", "--activation_checkpointing", "false", *FLAGS[arm]]
            seconds = train(morph_stage(flags)).history[-1]["train_runtime"]
            facts = {"learning_rate": rate, "steps": steps, "seconds": seconds}
            score = {} if steps == TRIAL_STEPS else {"validation": -losses(bench, run.model(), validation).mean()}
            file.write_text(json.dumps(facts | score))
        print(arm, facts := json.loads(file.read_text()), flush=True)
        return Trained(run.folder, facts)

    def best(arm: str) -> Trained | None:
        steps = round(SECONDS * TRIAL_STEPS / trained(arm, 1e-3, TRIAL_STEPS).facts["seconds"])
        return bench.chosen(arm, [trained(arm, rate, steps) for rate in bench.rates[arm]])

    models = {arm: own.model() for arm, own in bench.arms(best).items()}
    tests = {name: rows(bench, "test")[:TEST] for name, rows in sources.items()}
    found = {name: {arm: losses(bench, own, rows) for arm, own in models.items()} for name, rows in tests.items()}
    found["all"] = {arm: np.concatenate([own[arm] for own in found.values()]) for arm in models}
    return {f"loss, {name}": compared(own, None) for name, own in found.items()}
