"""The verifier in use: mining its data, training it, best-of-n, AUC, and GRPO's reward."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy.stats import mannwhitneyu

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.evaluation import Evaluation, compare, mine, verifier_reward
from morph_trl.features.components import verifier_probabilities
from morph_trl.models import loading
from morph_trl.pipeline import stage
from morph_trl.pipeline.inputs import gather_inputs
from morph_trl.stage.parsing import stage_from_command
from morph_trl.utils.errors import MorphError
from tests.evaluation.toy import TASK, Letters, save_speaker, speaker
from tests.tiny import SHARED, needs_shared


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def scored(groups):
    """An evaluation from each prompt's samples, as (the verifier's score, whether it is right)."""
    return Evaluation(
        [
            {"prompt_id": index, "prompt": "", "verifier_score": score, "solved": right, "metrics": {"accuracy": right}}
            for index, group in enumerate(groups)
            for score, right in group
        ]
    )


@pytest.fixture(scope="module")
def judge(tiny_dir, tmp_path_factory):
    """A folder with `scored.jsonl`, in which answers of `a`s alone are right, and `model`, trained on most of it."""
    folder, answers = tmp_path_factory.mktemp("judge"), ("a", "aa", "aaa", "b", "ab", "ba")
    rows = [{"question": f"test {n}", "completion": a, "correct": "b" not in a} for n in range(12) for a in answers]
    (folder / "scored.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = f"--dataset_name {folder}/scored.jsonl --output_dir {folder}/model --components verifier --max_steps 30"
    options = "--learning_rate 1e-2 --eval_fraction 0.25 --eval_steps 30 --gradient_checkpointing false"
    assert main(["sft", "--model_name_or_path", tiny_dir, *flags.split(), *options.split()]) == 0
    return folder


def test_best_of_n_against_values_on_paper():
    metrics = scored(
        [[(0.9, True), (0.2, False)], [(0.7, False), (0.6, True)], [(0.5, True), (0.5, False)]] * 2
    ).metrics
    assert metrics["best_of_n"]["value"] == metrics["one_sample"]["value"] == 0.5
    assert metrics["verifier_auc"]["value"] == pytest.approx(6.5 / 9)
    lucky = scored([[(0.9, True), (0.2, False)]] * 2).metrics["best_of_n_gain"]
    assert lucky["value"] == 0.5 and lucky["low"] < 0  # two wins prove nothing
    assert "verifier_auc" not in scored([[(0.9, True)], [(0.1, True)], [(0.5, False)]]).metrics


def test_the_auc_interval_is_that_of_resampling_whole_questions():
    rng = np.random.default_rng(0)
    right = rng.random((150, 4)) < rng.random((150, 1))
    scores = right + rng.normal(size=(150, 1)) + 0.3 * rng.normal(size=(150, 4))

    def auc(rows):
        good, bad = scores[rows][right[rows]], scores[rows][~right[rows]]
        return mannwhitneyu(good, bad).statistic / (len(good) * len(bad))

    found = scored([zip(s.tolist(), r.tolist(), strict=True) for s, r in zip(scores, right, strict=True)])
    entry = found.metrics["verifier_auc"]
    bounds = np.percentile([auc(rng.integers(150, size=150)) for _ in range(400)], [2.5, 97.5])
    assert entry["value"] == pytest.approx(auc(np.arange(150)))
    assert [entry["low"], entry["high"]] == pytest.approx(bounds, abs=0.012)
    assert compare(found, found)["verifier_auc"]["verdict"] == "the same on every prompt"


def test_mining_labels_every_distinct_sample(tmp_path):
    path = tmp_path / "o.jsonl"
    counts = mine(*speaker({"a": 2, "b": 0, "": 0.5}), Letters(), path, model_id="m", format="labelled")
    rows = lines(path)
    texts = [row["completion"][0]["content"] for row in rows]
    assert [row["label"] for row in rows] == ["b" not in text for text in texts]
    assert 0 < counts["wrong"] == sum("b" in text for text in texts) < counts["written"] == len(rows)
    assert "aaaaaa" not in texts and counts["unfinished_right"] > 0
    assert sum(counts[k] for k in ("written", "unjudged", "empty", "duplicates", "unfinished_right")) == 96


def test_training_and_eval_give_the_auc_on_the_same_held_out_questions(judge, capsys, tmp_path):
    history = json.loads((judge / "model/trainer_state.json").read_text())["log_history"]
    (logged,) = (entry for entry in history if "eval_verifier_auc" in entry)
    assert main(["eval", f"{judge}/model", "--data", f"{judge}/scored.jsonl", "--held_out", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["labelled"], result["labelled_prompts"]) == (18, 3)
    assert result["metrics"]["verifier_auc"]["value"] == pytest.approx(logged["eval_verifier_auc"])
    assert logged["eval_verifier_auc"] > 0.9 and logged["eval_one_sample"] == 0.5
    assert "verifier_auc" not in result["baseline"]["metrics"]


def test_a_verifier_picks_the_best_of_another_models_samples(judge, tmp_path, capsys):
    model, rows = save_speaker(tmp_path / "m", {"a": 0, "b": 0, "": 0}), tmp_path / "rows.jsonl"
    command = ["eval", model, "--task", TASK, "--samples", "8", "--verifier", f"{judge}/model", "--output", str(rows)]
    assert main([*command, "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    picked = {row["prompt_id"]: row["solved"] for row in sorted(lines(rows), key=lambda row: row["verifier_score"])}
    assert metrics["best_of_n"]["value"] == pytest.approx(np.mean([x for x in picked.values() if x is not None]))
    assert metrics["one_sample"] == metrics["pass@1"] and metrics["best_of_n_gain"]["value"] > 0.2


def test_grpo_is_rewarded_by_a_frozen_copy_of_its_starting_model(judge, tmp_path, monkeypatch):
    trainers, build = [], stage.build_trainer
    monkeypatch.setattr(stage, "build_trainer", lambda *args: trainers.append(build(*args)) or trainers[0])
    flags = f"--task {TASK} --reward_funcs verifier --max_steps 2 --learning_rate 0.05 --output_dir {tmp_path}/o"
    assert main(["grpo", "--model_name_or_path", f"{judge}/model", *flags.split()]) == 0
    prompt = [{"role": "user", "content": "test 1"}]
    rows = [{"prompt": prompt, "completion": [{"role": "assistant", "content": text}]} for text in ("aa", "ab")]
    given = trainers[0].reward_funcs[0]([prompt] * 2, [row["completion"] for row in rows])
    assert given == pytest.approx(verifier_probabilities(*load_model(judge / "model"), rows)) and given[0] > given[1]
    assert given != pytest.approx(verifier_probabilities(*load_model(tmp_path / "o"), rows))
    assert "rewards/verifier/mean" in trainers[0].state.log_history[0]
    with pytest.raises(MorphError, match="must not be a model in training"):
        verifier_reward(trainers[0].model)
    state = torch.get_rng_state()
    verifier_reward(judge / "model")
    assert torch.equal(state, torch.get_rng_state())


def test_a_pipeline_mines_trains_a_verifier_and_uses_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stages = [{"mine": {"format": "labelled"}}, {"sft": {"components": "verifier"}}]
    stages += [{"grpo": {"start_from": "start", "reward_funcs": ["task", "verifier"], "verifier": "output/p/2-sft"}}]
    stages += [{"eval": {"samples": 4, "verifier": "sft"}}]
    model = save_speaker(tmp_path / "m", {"a": 0, "b": 0, "": 0})
    Path("p.yaml").write_text(yaml.safe_dump({"model_name_or_path": model, "task": TASK, "stages": stages}))
    assert main(["run", "p.yaml", "--max_steps", "1", "--gradient_checkpointing", "false", "--json"]) == 0
    assert "best_of_n" in json.loads(capsys.readouterr().out)["stages"][-1]["metrics"]
    assert "verifier_auc" in Path("output/p/report.html").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval {tiny} --task {task} --verifier {tiny}", "has no verifier"),
        ("eval {tiny} --data {judge}/scored.jsonl --held_out", "records none"),
        ("eval {judge}/model --task {task} --held_out", "adds words of its own"),
        ("grpo --model_name_or_path {tiny} --task {task} --reward_funcs verifier", "has no verifier"),
        ("grpo --model_name_or_path {tiny} --task {task} --verifier {judge}/model", "Add that to `reward_funcs`"),
        ("grpo --model_name_or_path {tiny} --task {task} --reward_funcs verifier --verifier output/grpo", "must stay"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(tiny_dir, judge, tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded weights"))
    assert main(command.format(tiny=tiny_dir, judge=judge, task=TASK).split()) == 1
    assert message in capsys.readouterr().err


@needs_shared
def test_scored_gsm8k_is_split_by_question(tiny_dir):
    flags = f"--dataset_name {SHARED}/gsm8k/scored.jsonl --components verifier --eval_fraction 0.1 --max_rows 40"
    made = stage_from_command("sft", ["--model_name_or_path", tiny_dir, *flags.split()])
    inputs = gather_inputs(made, loading.load_tokenizer(tiny_dir), {})
    held = Counter(repr(prompt) for prompt in inputs.held_out["prompt"])
    assert list(held.values()) == [4] * 100 and held.keys().isdisjoint(map(repr, inputs.train["prompt"]))
    assert list(inputs.components) == ["verifier"] and set(inputs.held_out["label"]) == {True, False}
