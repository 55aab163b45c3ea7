"""A direct answer, pause tokens, latents and written steps on multi-step problems, at equal steps and rows.

    python -m benchmarks.latent [--task three-step|words|gsm8k] [--methods latent no-terms ...] [--output FILE]

Each method trains with the first seed at every learning rate, and with the other seeds at the rate that did best on the
validation problems. Only those models see the test problems. Finished runs in `--work` are not repeated,
and an interrupted one resumes from its checkpoint.
"""

import argparse
import json
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from scipy.stats import t as student

from benchmarks.probes.table import table
from morph_trl import load_model
from morph_trl.data.templates import encode_prompt, stop_token_ids
from morph_trl.evaluation import evaluate
from morph_trl.evaluation.results import Evaluation, compare
from morph_trl.fastpath.sampler import Sampler
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.hardware import use_all_cores
from morph_trl.pipeline.stage import train
from morph_trl.stage.parsing import parse_stage, read_stage_recipe
from morph_trl.utils.logging import with_interval


@dataclass(frozen=True)
class Setup:
    """A task's recipe, and its defaults for the flags."""

    recipe: str
    methods: tuple[str, ...]
    rates: tuple[float, ...]
    seeds: tuple[int, ...]
    timed: dict[int, int]  # how many prompts are timed at each batch size
    overrides: dict[str, Any] = field(default_factory=dict)


_SCRATCH = Setup(
    "arithmetic/latent_scratch",
    ("direct", "pause", "latent", "written"),
    (2.5e-3, 5e-3, 1e-2),
    (0, 1, 2),
    {1: 32, 64: 512},
)
_THREE_STEP = {
    "task_options": {"digits": 1, "steps": 3, "operators": "+-*", "train_size": 20000, "test_size": 1000},
    **{"num_latents": 4, "max_steps": 800, "eval_fraction": 0.025},
}
TASKS = {
    "six-step": _SCRATCH,
    "three-step": replace(
        _SCRATCH, methods=("direct", "curriculum", "latent", "written"), rates=(5e-3, 1e-2), overrides=_THREE_STEP
    ),
    "words": Setup("arithmetic/latent_words", ("direct", "latent"), (1e-3,), (0,), {1: 8, 64: 64}),
    "gsm8k": Setup("gsm8k/latent", ("direct", "latent"), (5e-4,), (0,), {1: 8, 64: 64}),
}
_NO_TERMS = {"step_weight": 0.0, "result_weight": 0.0}
_SELF_DISTILLATION = {"written_weight": 1.0, "self_distillation_weight": 10.0}
_INFONCE = {"infonce_weight": 0.3, "latent_target": "steps", "target_encoder": "written"}
METHODS: dict[str, dict[str, Any]] = {
    "direct": _NO_TERMS | {"num_latents": 0},
    "pause": _NO_TERMS | {"pause_tokens": True},
    "latent": {},
    "written": _NO_TERMS | {"num_latents": 0, "answer_only": False},
    # Ablations
    "no-terms": _NO_TERMS,
    "step": _NO_TERMS | {"step_weight": 1.0},
    "result": _NO_TERMS | {"result_weight": 1.0},
    "self-distillation": _NO_TERMS | _SELF_DISTILLATION,
    "infonce": _NO_TERMS | _INFONCE,
    "all-terms": {"step_weight": 1.0, "result_weight": 1.0} | _SELF_DISTILLATION | _INFONCE,
    "curriculum": _NO_TERMS | {"answer_only": False, "curriculum_steps": 0.4, "infonce_weight": 0.3},
}
TIMINGS = 3


@dataclass
class Experiment:
    recipe: dict[str, Any]
    work: Path
    rates: list[float]
    seeds: list[int]
    timed: dict[int, int]

    def trained(self, method: str, rate: float, seed: int) -> dict[str, Any]:
        folder = self.work / f"{method}-{rate:g}-{seed}"
        settings = self.recipe | METHODS[method] | {"learning_rate": rate, "seed": seed, "output_dir": str(folder)}
        if encoder := settings.get("target_encoder"):
            settings["target_encoder"] = str(self.best(encoder)["folder"])
        if not (file := folder / "benchmark.json").is_file() or json.loads(file.read_text())["settings"] != settings:
            record = train(parse_stage("latent", settings | {"eval_steps": settings["max_steps"]}))
            last = next(entry for entry in reversed(record.history) if "lm_loss" in entry)
            run = {"learning_rate": rate, "seed": seed, "validation": record.evaluation.metrics["accuracy"]["value"]}
            seconds = next(entry["train_runtime"] for entry in record.history if "train_runtime" in entry)
            run |= {"seconds": seconds, "tokens": record.facts["tokens"], "last_log": last}
            file.write_text(json.dumps({"settings": settings, "run": run}))
        return json.loads(file.read_text())["run"] | {"folder": folder}

    def tried(self, method: str) -> list[dict[str, Any]]:
        return [self.trained(method, rate, self.seeds[0]) for rate in self.rates]

    def best(self, method: str) -> dict[str, Any]:
        return max(self.tried(method), key=lambda run: run["validation"])

    def compare(self, methods: list[str]) -> dict[str, Any]:
        task = parse_stage("latent", self.recipe).task
        rows, results, models, pooled = list(task.rows("test")), {}, {}, {}
        for method in methods:
            runs = [self.trained(method, self.best(method)["learning_rate"], seed) for seed in self.seeds]
            results[method] = {"tried": {x["learning_rate"]: x["validation"] for x in self.tried(method)}, "runs": runs}
            models[method] = [load_model(run.pop("folder")) for run in runs]
        for method, result in results.items():
            ablations = ["zero", "swap"] if method == "latent" else "none"
            evaluations = [evaluate(*pair, task, rows, batch_size=64, ablations=ablations) for pair in models[method]]
            for run, evaluation in zip(result["runs"], evaluations, strict=True):
                run |= {"accuracy": evaluation.metrics["accuracy"]["value"], "latents": evaluation.latents}
            pooled[method] = Evaluation([row for evaluation in evaluations for row in evaluation.rows])
            result |= {name: pooled[method].metrics.get(name) for name in ("accuracy", "step_accuracy")}
            result["over_seeds"] = over_seeds([run["accuracy"] for run in result["runs"]])
        # In turns, so that a slow minute of the machine falls on all methods. Each model keeps its best time.
        for _ in range(TIMINGS):
            for method, result in results.items():
                for run, pair in zip(result["runs"], models[method], strict=True):
                    run |= {
                        key: min(x, run.get(key, x)) for key, x in milliseconds(*pair, task, rows, self.timed).items()
                    }
        differences = {}
        for other in (method for method in methods if method != "latent" and "latent" in methods):
            pairs = zip(results["latent"]["runs"], results[other]["runs"], strict=True)
            differences[other] = {
                "over_prompts": compare(pooled[other], pooled["latent"])["accuracy"],
                "over_seeds": over_seeds([ours["accuracy"] - theirs["accuracy"] for ours, theirs in pairs]),
            }
        threads = torch.get_num_threads()
        return {"recipe": self.recipe, "threads": threads, "methods": results, "latent_minus": differences}


def milliseconds(model: Any, tokenizer: Any, task: Any, rows: list[Any], timed: dict[int, int]) -> dict[str, float]:
    """For one answer, from the prompt's ids to the answer's, at each batch size."""
    prompts = [encode_prompt(tokenizer, row["prompt"]) for row in rows[: max(timed.values())]]
    sampling, found = Sampling(task.max_new_tokens, stop_token_ids(tokenizer)), {}
    for batch_size, count in timed.items():
        start = time.perf_counter()
        answers = Sampler(model).generate(prompts[:count], sampling, batch_size)
        found[f"ms_at_batch_{batch_size}"] = 1000 * (time.perf_counter() - start) / len(answers)
    return found | {"tokens_an_answer": fmean(map(len, answers))}


def over_seeds(values: list[float]) -> dict[str, Any]:
    """The mean, with Student's 95% interval."""
    mean, count = fmean(values), len(values)
    half = student.ppf(0.975, count - 1) * stdev(values) / count**0.5 if count > 1 else None
    return {"value": mean, "low": None if half is None else mean - half, "high": None if half is None else mean + half}


def markdown(results: dict[str, Any]) -> str:
    scores = ["accuracy", "over_seeds", "step_accuracy"]
    costs = ["seconds", "tokens_an_answer", "ms_at_batch_1", "ms_at_batch_64"]
    methods = [["method", *scores, "by seed", "learning rate", *costs]]
    for method, result in results["methods"].items():
        runs = result["runs"]
        intervals = [with_interval(result[key]) if result.get(key) else "" for key in scores]
        each = ", ".join(f"{run['accuracy']:.3f}" for run in runs)
        means = [f"{fmean(run[key] for run in runs):.3g}" for key in costs]
        methods.append([method, *intervals, each, str(runs[0]["learning_rate"]), *means])
    lines = [
        f"latent minus {other}, {way.replace('_', ' ')}: {with_interval(entry, '+')}"
        for other, ways in results["latent_minus"].items()
        for way, entry in ways.items()
    ]
    for run in results["methods"].get("latent", {}).get("runs", ()):
        entries = run["latents"]["ablations"].items()
        lines += [f"seed {run['seed']}, latents with {name}: {with_interval(entry)}" for name, entry in entries]
    return "\n\n".join([table(methods), "\n".join(lines)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--task", choices=TASKS, default="six-step")
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--learning_rates", type=float, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--data", help="for gsm8k, its training file")
    parser.add_argument("--test_data", help="and its test file")
    parser.add_argument("--validation_only", action="store_true", help="try the rates, and leave the test problems")
    parser.add_argument("--work", type=Path, default=Path("output/latent-benchmark"))
    parser.add_argument("--output", type=Path, help="write every figure as JSON")
    args = parser.parse_args()
    use_all_cores()
    setup = TASKS[args.task]
    recipe, args.methods = read_stage_recipe(setup.recipe) | setup.overrides, args.methods or setup.methods
    if files := {name: file for name in ("data", "test_data") if (file := getattr(args, name))}:
        recipe["task_options"] = recipe.get("task_options", {}) | files
    rates, seeds = list(args.learning_rates or setup.rates), list(args.seeds or setup.seeds)
    experiment = Experiment(recipe, args.work / args.task, rates, seeds, setup.timed)
    if args.validation_only:
        tried = [(method, run) for method in args.methods for run in experiment.tried(method)]
        return print(*(f"{name} at {run['learning_rate']:g}: {run['validation']:.3f}" for name, run in tried), sep="\n")
    results = experiment.compare(args.methods)
    if args.output:
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
