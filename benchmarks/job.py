"""A classification or extraction job with default settings: `sft`, `eval` and `predict`, each timed.

    python -m benchmarks.job TASK TRAIN TEST [--per_label 10] [--seed 0] [--flip 0.05] [--replay 0.1] [--work FOLDER]

`--per_label` trains on a seeded sample of each label's rows. `--flip` gives that share of them a wrong label, and
counts how many of those `likely_mislabelled.csv` has. A finished model in `--work` is not trained again.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.commands import run
from morph_trl import get_task
from morph_trl.data.formats.files import read_records
from morph_trl.data.formats.writers import write_rows
from morph_trl.pipeline.mislabelled import FILE


def altered_rows(data: str, per_label: int | None, flip: float, seed: int) -> tuple[list[dict], set[str]]:
    """The training rows, and the texts of those with a wrong label."""
    rng, by_label = random.Random(seed), defaultdict(list)
    for row in get_task("classification", data=data, test_size=0).rows("train"):
        by_label[row["reference"]].append({"text": row["prompt"][0]["content"], "label": row["reference"]})
    rows = [row for own in by_label.values() for row in rng.sample(own, min(per_label or len(own), len(own)))]
    flipped = rng.sample(rows, round(flip * len(rows)))
    for row in flipped:
        row["label"] = rng.choice([label for label in by_label if label != row["label"]])
    return rows, {row["text"] for row in flipped}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    data, model, flipped = args.train, args.work / "model", set()
    if args.per_label or args.flip:
        rows, flipped = altered_rows(data, args.per_label, args.flip, args.seed)
        write_rows(data := args.work / "train.csv", rows)
    flags = ["--use_peft", "--task", args.task, "--dataset_name", data, "--output_dir", model]
    run("sft", "--model_name_or_path", args.model, *flags, *(["--replay", args.replay] if args.replay else []))
    result = {"training": json.loads((model / "morph_run.json").read_text())["results"]}
    if flipped:
        listed = [record.data["text"] for record in read_records(model / FILE)]
        return result | {"flipped": len(flipped), "listed": len(listed), "found": len(flipped.intersection(listed))}
    evaluation = run("eval", model, "--data", args.test, "--json")
    prediction = run("predict", model, "--data", args.test, "--output", args.work / "predictions.csv")
    return result | {"eval": evaluation.json, "eval_seconds": evaluation.seconds, "predict_seconds": prediction.seconds}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["classification", "extraction"])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--per_label", type=int)
    parser.add_argument("--flip", type=float, default=0.0)
    parser.add_argument("--replay", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("output/job-benchmark"))
    print(json.dumps(measure(parser.parse_args(argv))))


if __name__ == "__main__":
    main()
