"""What `--dry_run` predicts, beside what the run then takes.

    python -m benchmarks.dry_run --gsm8k TRAIN --pairs PAIRS [--cases NAME...]

The run's seconds are those in its `morph_run.json`, which leave out Python's imports. Its memory is the process's peak.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import run

CASES = {
    "sft": "sft --use_peft --dataset_name {gsm8k} --max_rows 400 --num_train_epochs 1",
    "sft_all_weights": "sft --dataset_name {gsm8k} --max_rows 120 --num_train_epochs 1 --per_device_train_batch_size 4",
    "dpo": "dpo --use_peft --dataset_name {pairs} --max_rows 120 --num_train_epochs 1 --per_device_train_batch_size 4",
    "grpo": "grpo --use_peft --task gsm8k --dataset_name {gsm8k} --max_steps 16 --max_completion_length 96 "
    "--per_device_train_batch_size 16",
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", required=True, help="rows with `question` and `answer`")
    parser.add_argument("--pairs", required=True, help="rows with `prompt`, `chosen` and `rejected`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args(argv)
    for name in args.cases:
        with TemporaryDirectory() as folder:
            words = [word.format(**vars(args)) for word in CASES[name].split()]
            words += ["--model_name_or_path", args.model, "--output_dir", folder]
            dry, real = run(*words, "--dry_run", "--json"), run(*words)
            seconds = json.loads(Path(folder, "morph_run.json").read_text())["results"]["seconds"]
        measured = {"seconds": seconds, "with_imports": real.seconds, "peak_memory_gb": real.peak_memory_gb}
        print(json.dumps({"case": name, "predicted": dry.json, "measured": measured, "took": dry.seconds}), flush=True)


if __name__ == "__main__":
    main()
