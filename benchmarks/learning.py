"""What GRPO and rounds of DPO gain on arithmetic from 64 gold rows and a grader, beside SFT for the same time.

    python -m benchmarks.learning [--methods NAME...] [--seeds N...] [--work output/learning-benchmark] [--output FILE]

Every method is the recipe `arithmetic/grader` with another fourth stage, so those of one seed share their start.
Finished stages in `--work` are not repeated.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from benchmarks.latent import over_seeds
from benchmarks.probes.table import table
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.pipeline.run import run_pipeline
from morph_trl.pipeline.run_directory import EVALUATION
from morph_trl.pipeline.spec import read_pipeline
from morph_trl.stage.recipes import find_recipe, read_recipe
from morph_trl.utils.logging import with_interval

RECIPE = "arithmetic/grader"
EVALUATIONS = {"base": "1-eval", "start": "3-eval", "end": "5-eval"}
# TRL's advantages and group size, on a pool small enough for prompts to come up again.
PLAIN = {
    "config": "grpo.yaml",
    "scale_rewards": "group",
    "num_generations": 8,
    "per_device_train_batch_size": 128,
    "learning_rate": 2e-4,
    "max_rows": 1000,
    "max_steps": 200,
}


def fourth_stages() -> dict[str, dict[str, Any]]:
    """`sft_rounds` and `gold_sft` are sized to take about GRPO's time on two cores. `sft_round` has KTO's samples."""
    grpo, rounds = (read_recipe(find_recipe(name))["stages"][3] for name in (RECIPE, "arithmetic/rounds"))
    own_samples = {key: value for key, value in rounds["rounds"].items() if key != "dpo"}
    once = {"repeat": 1, "validation": 0.05, "mine": {"limit": 1000, "samples": 4, "max_new_tokens": 6}}
    kto = {"learning_rate": 2e-4, "warmup_steps": 15, "beta": 0.5, "desirable_weight": 20}
    kto |= {"per_device_train_batch_size": 32, "num_train_epochs": 1, "activation_checkpointing": False}
    return {
        "grpo": grpo,
        "dpo_rounds": rounds,
        "sft_rounds": {"rounds": own_samples | {"repeat": 5, "patience": 5, "sft": {"config": "sft.yaml"}}},
        "kto_round": {"rounds": once | {"kto": kto}},
        "sft_round": {"rounds": once | {"sft": {"config": "sft.yaml"}}},
        "gold_sft": {"sft": {"config": "sft.yaml", "max_steps": 920}},
        "plain_grpo": {"grpo": PLAIN},
        "dynamic_sampling": {"grpo": PLAIN | {"dynamic_sampling": True, "max_steps": 70}},
    }


def measure(
    stage: dict[str, Any], folder: Path, seed: int, **overrides: Any
) -> tuple[dict[str, Any], dict[str, Evaluation]]:
    recipe = read_recipe(find_recipe(RECIPE))
    recipe["stages"][3] = stage
    shutil.copytree(find_recipe(RECIPE).parent, folder.parent, dirs_exist_ok=True)  # the files that `config` names
    (file := folder.with_suffix(".yaml")).write_text(yaml.safe_dump(recipe))
    result = run_pipeline(read_pipeline(str(file), {"output_dir": str(folder), "seed": seed, **overrides}))
    seconds = sum(step["facts"].get("seconds", 0) for step in result["stages"] if step["name"].startswith("4-"))
    evaluations = {name: Evaluation.load(folder / step / EVALUATION) for name, step in EVALUATIONS.items()}
    scores = {name: evaluation.metrics["accuracy"]["value"] for name, evaluation in evaluations.items()}
    return {"seed": seed, "minutes": seconds / 60, **scores, "flags": result["flags"]}, evaluations


def summarize(measured: list[tuple[dict[str, Any], dict[str, Evaluation]]]) -> dict[str, Any]:
    """The seeds' completions are pooled by prompt, so these intervals are over prompts."""
    runs = [run for run, _ in measured]
    pooled = {name: Evaluation([row for _, own in measured for row in own[name].rows]) for name in EVALUATIONS}
    return {
        "runs": runs,
        "accuracy": pooled["end"].metrics["accuracy"],
        "gain": compare(pooled["start"], pooled["end"])["accuracy"],
        "gain_over_seeds": over_seeds([run["end"] - run["start"] for run in runs]),
        "gain_over_base": compare(pooled["base"], pooled["end"])["accuracy"],
    }


def markdown(results: dict[str, Any]) -> str:
    rows = [["method", "minutes", "accuracy", "gain", "over seeds", "over the base model", "by seed"]]
    for method, result in results.items():
        gains = (with_interval(result[key], "+") for key in ("gain", "gain_over_seeds", "gain_over_base"))
        each = ", ".join(f"{run['start']:.3f} to {run['end']:.3f}" for run in result["runs"])
        minutes = fmean(run["minutes"] for run in result["runs"])
        rows.append([method, f"{minutes:.1f}", with_interval(result["accuracy"]), *gains, each])
    return table(rows)


def main() -> None:
    stages = fourth_stages()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--methods", nargs="+", choices=list(stages), default=list(stages))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--work", type=Path, default=Path("output/learning-benchmark"))
    parser.add_argument("--output", type=Path, help="write every figure as JSON, and keep the file's other methods")
    args = parser.parse_args()
    results = json.loads(args.output.read_text()) if args.output and args.output.exists() else {}
    for method in args.methods:
        measured = [measure(stages[method], args.work / f"{method}-{seed}", seed) for seed in args.seeds]
        results[method] = {"stage": stages[method], **summarize(measured)}
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
