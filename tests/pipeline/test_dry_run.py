"""`--dry_run`: its count of steps, the rows that it measures, and its advice. Its accuracy is in `benchmarks/`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from morph_trl.cli.main import main
from morph_trl.pipeline import dry_run
from morph_trl.pipeline.dry_run import RunSize, probe_rows
from morph_trl.trainers.sft import MorphSFTTrainer
from tests.jobs import labelled, write

GRPO = "grpo --dataset_name prompts.jsonl --num_generations 2 --max_completion_length 3 --per_device_train_batch_size 4"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = [f"What is {'cats ' * index}?" for index in range(21)]
    write("sft.jsonl", [{"prompt": "dropped", "completion": ""}] + [{"prompt": x, "completion": "a"} for x in prompts])
    write("pairs.jsonl", [{"prompt": text, "chosen": "a", "rejected": "b"} for text in prompts])
    write("prompts.jsonl", [{"prompt": text, "answer": "1"} for text in prompts[:7]])
    write("labels.csv", labelled(40))


@pytest.mark.parametrize(
    "line",
    [
        "sft --dataset_name sft.jsonl --per_device_train_batch_size 2 --gradient_accumulation_steps 3",
        "sft --dataset_name sft.jsonl --per_device_train_batch_size 64 --num_train_epochs 1.5 --eval_fraction 0.2",
        "sft --dataset_name sft.jsonl --dataset_streaming --max_steps 3",
        "sft --dataset_name labels.csv --task classification --use_peft",
        "dpo --dataset_name pairs.jsonl --use_peft --num_train_epochs 2",
        f"{GRPO} --num_train_epochs 1 --num_iterations 2",
        f"{GRPO} --num_train_epochs 1 --gradient_accumulation_steps 2 --steps_per_generation 1",
    ],
)
def test_it_counts_the_steps_of_the_real_run_and_writes_nothing(tiny_dir, run_json, line):
    command = [*line.split(), "--model_name_or_path", tiny_dir, "--output_dir", "out"]
    result = run_json(*command, "--dry_run")
    assert not Path("out").exists() and result["seconds"] > 0 and result["peak_memory_gb"] > 0
    assert main(command) == 0
    assert result["steps"] == json.loads(Path("out/morph_run.json").read_text())["results"]["steps"]


@given(st.lists(st.integers(1, 999), min_size=1, max_size=200), st.integers(1, 16))
def test_the_third_round_has_the_longest_row_and_no_round_repeats_one(lengths, rows):
    rounds = probe_rows(np.array(lengths), RunSize(50, 1, rows := min(rows, len(lengths))), 0)
    assert all(len(set(one)) == rows for one in rounds.tolist())
    assert max(lengths[index] for index in rounds[2]) == max(lengths)


def test_time_is_scaled_from_the_timed_rounds():
    stopwatch = dry_run._Stopwatch(1)
    stopwatch.ends = np.cumsum([10, 5, 1, 9, 2, 4]).tolist()  # loading, a cold round, two for the memory, two more
    weights = np.array([1, 0.2, 3, 0.5, 1.5])
    assert dry_run._training_seconds(stopwatch, RunSize(100, 1, 8), weights, start=0) == 10 + (5 - 3) + 100 * 3


def test_a_tight_fit_gets_advice(tiny_dir, capsys, monkeypatch):
    monkeypatch.setattr(dry_run, "_TIGHT", 0)
    assert main(["sft", "--model_name_or_path", tiny_dir, "--dataset_name", "sft.jsonl", "--dry_run"]) == 0
    out = capsys.readouterr().out
    assert "would take 9 steps" in out and "per_device_train_batch_size" in out


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="the limit is Linux's, on a CPU")
def test_a_run_that_outgrows_the_memory_gets_advice_and_is_not_killed(tiny_dir, error_of, monkeypatch):
    monkeypatch.setattr(dry_run, "free_memory", lambda _: 10**9)
    monkeypatch.setattr(MorphSFTTrainer, "compute_loss", lambda *_, **__: torch.empty(2 * 10**9, dtype=torch.uint8))
    assert "Out of memory" in error_of(
        "sft", "--model_name_or_path", tiny_dir, "--dataset_name", "sft.jsonl", "--dry_run"
    )
    assert len(torch.empty(2 * 10**9, dtype=torch.uint8))  # the limit is gone again
