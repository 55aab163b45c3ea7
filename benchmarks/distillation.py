"""A classifier with few labels and many unlabelled texts: a distilled student against the same one on the labels alone.

    python -m benchmarks.distillation TRAIN TEST [--per_label 10] [--epochs 1] [--work FOLDER]

Both models are trained on the few labels, and the teacher labels the texts of all of TRAIN. The student then goes on in
two ways, for equal steps: distilled on those texts, or on the few labels. Finished runs in `--work` are not repeated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.commands import run
from benchmarks.job import altered_rows
from morph_trl.data.formats.writers import write_rows

_BATCH = 32


def measure(args: argparse.Namespace) -> dict[str, Any]:
    work: Path = args.work
    labelled, texts, predicted = (work / f"{name}.csv" for name in ("labelled", "texts", "predicted"))
    write_rows(labelled, altered_rows(args.train, args.per_label, 0, args.seed)[0])
    write_rows(texts, [{"text": row["text"]} for row in altered_rows(args.train, None, 0, args.seed)[0]])

    def train(command: str, name: str, model: str | Path, data: Path, *flags: object) -> dict[str, Any]:
        job = ["--use_peft", "--task", "classification", "--dataset_name", data, "--output_dir", work / name]
        run(command, "--model_name_or_path", model, *job, *flags)
        return json.loads((work / name / "morph_run.json").read_text())["results"]

    results = {"teacher": train("sft", "teacher", args.teacher, labelled)}
    results["labels"] = train("sft", "labels", args.model, labelled)
    if not predicted.exists() or predicted.with_suffix(".csv.progress").exists():
        run("predict", work / "teacher", "--data", texts, "--output", predicted)
    flags = ["--columns", "{label: prediction}", "--num_train_epochs", args.epochs]
    flags += ["--teacher_model_name_or_path", work / "teacher", "--teacher_top_logits", 32]
    results["distilled"] = train("distill", "distilled", work / "labels", predicted, *flags)
    flags = ["--max_steps", results["distilled"]["steps"], "--per_device_train_batch_size", _BATCH]
    results["labels-longer"] = train("sft", "labels-longer", work / "labels", labelled, *flags)
    ranking = run("compare", *(work / name for name in results), "--data", args.test, "--json")
    return {"training": results, "test": ranking.json}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--per_label", type=int, default=10)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("output/distillation-benchmark"))
    print(json.dumps(measure(parser.parse_args(argv))))


if __name__ == "__main__":
    main()
