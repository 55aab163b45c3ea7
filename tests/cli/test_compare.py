"""`compare` and `sweep`."""

import json
import os
import signal
from pathlib import Path

import pytest

from morph_trl.cli.main import main
from morph_trl.evaluation import Evaluation, compare
from morph_trl.pipeline import sweep as sweeps
from morph_trl.pipeline.ranking import Entry, rank, verdict
from tests.evaluation.toy import graded
from tests.jobs import labelled, train, write

ROWS = [{"prompt": row["text"], "completion": row["category"]} for row in labelled(120)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("train.jsonl", ROWS)


def sweep(model, values, *flags):
    shared = [
        "--model_name_or_path",
        model,
        "--dataset_name",
        "train.jsonl",
        "--max_steps",
        40,
        "--disable_tqdm",
        "true",
    ]
    return ["sweep", "sft", "--values", values, *map(str, [*shared, "--metric", "loss", *flags])]


def test_the_ranking_is_paired_and_knows_which_way_is_better():
    runs = {"far": [0] * 30 + [1] * 10, "best": [1] * 38 + [0] * 2, "near": [1] * 37 + [0] * 3}
    settings = {"far": {"lr": 1, "beta": 2, "output_dir": "a"}, "best": {"lr": 2, "output_dir": "b"}, "near": {"lr": 2}}
    seconds = {"far": 1, "best": 9, "near": 5}
    result = rank([Entry(x, graded(runs[x]), settings[x], {"seconds": seconds[x]}) for x in runs], None)
    assert [(run["run"], run["within_noise"]) for run in result["runs"]] == [
        ("best", True),
        ("near", True),
        ("far", False),
    ]
    assert result["runs"][1]["difference"]["value"] == pytest.approx(-1 / 40) and result["runs"][2]["settings"] == {
        "lr": 1
    }
    assert verdict(result).endswith("1 other is within noise of it. Of them all, near trained fastest.")
    assert rank([Entry(name, graded(runs[name], "loss")) for name in runs], None)["best"] == "far"


def test_compare_takes_saved_evaluations_or_makes_new_ones(tiny_dir, run_json, error_of, capsys):
    for name, rate in (("<slow>", 1e-5), ("fast", 1e-2)):
        train(
            tiny_dir, name, "train.jsonl", "--learning_rate", rate, "--eval_fraction", 0.2, "--eval_steps", 99, epochs=4
        )
    saved = run_json("compare", "<slow>", "fast", "--metric", "chrf")
    assert [run["settings"] for run in saved["runs"]] == [{"learning_rate": 1e-2}, {"learning_rate": 1e-5}]
    expected = compare(*(Evaluation.load(f"{name}/_evaluation.json") for name in ("fast", "<slow>")))["chrf"]
    assert saved["runs"][1]["difference"] == expected and saved["runs"][0]["cost"]["steps"] == 48
    page = Path("output/comparison.html").read_text()
    assert "&lt;slow&gt;" in page and "<slow>" not in page
    assert (
        main(["compare", tiny_dir, "<slow>", "fast", "--data", write("test.jsonl", ROWS[:9]), "--metric", "loss"]) == 0
    )
    assert "fast has the best loss on 9 prompts, by more than noise" in capsys.readouterr().out
    train(tiny_dir, "other", "train.jsonl", "--eval_fraction", 0.1, "--max_steps", 1)
    assert "different prompts" in error_of("compare", "fast", "other")
    assert "no saved evaluation" in error_of("compare", "fast", tiny_dir)
    assert "at least two" in error_of("compare", "fast", "./fast")
    assert "no effect" in error_of("compare", "fast", "other", "--limit", 3)
    assert "Unknown metric" in error_of("compare", "fast", "<slow>", "--metric", "f1")


def test_a_sweep_drops_a_hopeless_trial_survives_a_diverged_one_and_takes_more_values(tiny_dir, run_json, monkeypatch):
    result = run_json(*sweep(tiny_dir, "{learning_rate: [1e-2, 1e-6, 1e30]}"))
    assert result["best"] == "output/sweep/trial-1" and result["runs"][0]["settings"] == {}
    assert [(one["values"]["learning_rate"], one["status"]) for one in result["stopped"]] == [
        (1e-6, "dropped"),
        (1e30, "failed"),
    ]
    assert "after 25%" in result["stopped"][0]["reason"] and not Path("output/sweep/trial-2/model.safetensors").exists()
    assert Path(result["best"], "model.safetensors").is_file() and "dropped" in Path(result["report"]).read_text()
    trained, run_stage = [], sweeps.run_stage
    monkeypatch.setattr(
        sweeps, "run_stage", lambda stage, hook: trained.append(stage.args.learning_rate) or run_stage(stage, hook)
    )
    result = run_json(*sweep(tiny_dir, "{learning_rate: [5e-3, 1e-2, 1e-6]}", "--keep_all"))
    assert trained == [1e-6, 5e-3] and [run["settings"]["learning_rate"] for run in result["runs"]] == [
        1e-2,
        5e-3,
        1e-6,
    ]


def test_an_interrupted_sweep_continues_to_the_same_result(tiny_dir, run_json, monkeypatch):
    values, step_end, steps = "{learning_rate: [3e-3, 1e-2]}", sweeps._Referee.on_step_end, []
    whole = run_json(*sweep(tiny_dir, values, "--output_dir", "whole"))

    def watched(self, args, state, control, **_):
        steps.append(state.global_step)
        if len(steps) == 55:
            os.kill(os.getpid(), signal.SIGTERM)
        step_end(self, args, state, control)

    monkeypatch.setattr(sweeps._Referee, "on_step_end", watched)
    with pytest.raises(SystemExit):
        main(sweep(tiny_dir, values))
    again = run_json(*sweep(tiny_dir, values))
    assert len(steps) == 80 and [run["metrics"] for run in again["runs"]] == [run["metrics"] for run in whole["runs"]]


def test_a_sweep_on_a_task_chooses_on_training_prompts(tiny_dir, run_json):
    data, test = write("train.csv", labelled(60)), write("test.csv", [{"text": "TEST", "category": "Refund"}])
    flags = ["--model_name_or_path", tiny_dir, "--task", "classification", "--dataset_name", data, "--max_steps", 4]
    result = run_json(
        "sweep", "sft", *flags, "--task_options", f"{{test_data: {test}}}", "--values", "{warmup_steps: [0, 2]}"
    )
    assert (result["metric"], result["prompts"]) == ("accuracy", 6)
    assert all("TEST" not in file.read_text() for file in Path("output/sweep").glob("*/*.json"))
    assert Evaluation.load("output/sweep/trial-1/_evaluation.json").prompts == 6


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ("{learning_rate: 1e-3}", [], "a list for each"),
        ("{learning_rat: [1]}", [], "Did you mean 'learning_rate'"),
        ("{learning_rate: [1e-3, fast]}", [], "takes a number"),
        ("{lora_r: [4, 16]}", [], "without `--use_peft`"),
        ("{template: [none, auto]}", [], "cannot be swept"),
        ("{seed: [1, 2]}", [], "cannot be swept"),
        (json.dumps({"warmup_steps": list(range(201))}), [], "limit of 200"),
        ("{lora_r: [4]}", ["--eval_steps", 3], "by itself"),
    ],
)
def test_mistakes_are_found_before_the_first_trial(tiny_dir, error_of, values, flags, message):
    assert message in error_of(*sweep(tiny_dir, values, *flags)) and not Path("output").exists()


def test_a_sweep_refuses_to_mix_trials_of_other_settings_or_data(tiny_dir, run_json, error_of):
    command = sweep(tiny_dir, "{learning_rate: [1e-3]}", "--max_steps", 4)
    run_json(*command)
    assert "`weight_decay` was unset" in error_of(*command, "--weight_decay", 0.1)
    write("train.jsonl", ROWS[1:])
    assert "the data changed" in error_of(*command)


def test_earlier_trials_stay_in_the_ranking_and_a_recipes_evaluation_steps_give_way(tiny_dir, run_json):
    Path("recipe.yaml").write_text("eval_strategy: steps\neval_steps: 3\n")
    for rate in ("1e-2", "1e-7"):
        result = run_json(*sweep(tiny_dir, f"{{learning_rate: [{rate}]}}", "--config", "recipe.yaml", "--max_steps", 8))
    assert result["best"] == "output/sweep/trial-1" and result["runs"][0]["cost"]["peak_memory_gb"] is None


def test_a_resumed_run_has_no_time_to_compare():
    (run,) = rank([Entry("a", graded([1]), facts={"steps": 9, "seconds": 1, "resumed_at_step": 8})], None)["runs"]
    assert (run["cost"]["steps"], run["cost"]["seconds"]) == (9, None)
