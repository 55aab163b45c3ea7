"""A classifier and an extractor from training to `eval` and `chat`, and what a model remembers of its job."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from morph_trl import MorphSFTConfig, MorphSFTTrainer, read_dataset
from morph_trl.cli.main import main
from morph_trl.data.job import NO_JOB, job_of
from morph_trl.evaluation import Evaluation, answers, compare, completions
from morph_trl.evaluation.scoring import score_file
from morph_trl.models.loading import load_tokenizer
from morph_trl.tasks import Task, classification
from morph_trl.utils.errors import MorphError
from tests.jobs import labelled, read, train, with_fields, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("test.csv", labelled(30, seed=1))


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is generated for."""
    seen, encode = [], completions.prompt_ids

    def watched(tokenizer, row):
        seen.append(tokenizer.decode(ids := encode(tokenizer, row)))
        return ids

    for module in (completions, answers):
        monkeypatch.setattr(module, "prompt_ids", watched)
    return seen


def test_eval_needs_only_the_data_and_asks_the_base_alike(classifier, tiny_dir, run_json, prompts):
    result = run_json("eval", classifier, "--data", "test.csv", "--output", "rows.jsonl", "--skip_drift")
    assert list(result["metrics"])[:2] == ["accuracy", "macro_f1"] and result["metrics"]["accuracy"]["value"] > 0.9
    assert result["baseline"]["model"] == tiny_dir and "is better" in result["conclusion"]
    assert result["difference"]["macro_f1"]["direction"] == "higher"
    assert prompts[:30] == prompts[30:] and all("Sort." in text and "Topic of: " in text for text in prompts)
    simple = {name: entry["metrics"]["accuracy"]["value"] for name, entry in result["simple_baselines"].items()}
    assert simple == {"constant": pytest.approx(1 / 3), "tfidf": 1.0}
    assert sum(row["support"] for row in result["tables"]["classes"]) == 30
    rows, labels = read("rows.jsonl"), {"card_lost", "card_late", "Refund"}
    assert {row["completion"] for row in rows} | {row["baseline"]["completion"] for row in rows} == labels
    calibration = job_of(load_tokenizer(classifier)).calibration
    assert calibration and rows[0]["confidence"] == answers.calibrated(rows[0]["log_odds"], calibration)


def test_eval_prints_its_tables_and_takes_other_columns_and_new_labels(classifier, capsys, caplog):
    rows = [{"Body": row["text"], "Team": row["category"]} for row in labelled(29, 1)] + [{"Body": "x", "Team": "new"}]
    assert main(["eval", classifier, "--data", write("other.csv", rows), "--skip_base"]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("always answering", "TF-IDF", "Each class", "confusions", "most confident"))
    assert "'Topic of: {Body}'" in caplog.text and "cannot give: 'new'" in caplog.text


def test_eval_with_no_data_repeats_the_closing_evaluation(classifier, run_json):
    result, saved = run_json("eval", classifier, "--skip_base"), Evaluation.load(Path(classifier, "_evaluation.json"))
    assert result["n"] == 15 and result["metrics"]["macro_f1"] == saved.metrics["macro_f1"]


def test_eval_warns_of_training_rows_and_refuses_idle_flags(classifier, run_json, error_of, caplog):
    run_json("eval", classifier, "--data", Path(classifier).with_name("train.csv"), "--skip_base")
    assert "135 of the 150 test texts are in the training data" in caplog.text
    for flag in (["--max_new_tokens", 3], ["--template", "qa"], ["--held_out"]):
        assert "has no effect" in error_of("eval", classifier, "--data", "test.csv", *flag)


def test_the_mislabelled_row_is_found(classifier):
    first = read(Path(classifier, "likely_mislabelled.csv"))[0]
    assert first["place"].endswith("train.csv:8") and (first["label"], first["suggested"]) == ("Refund", "card_lost")
    page = Path(classifier, "report.html").read_text()
    assert "most likely mislabelled" in page and "train.csv:8" in page and "TF-IDF" in page


def test_an_extractor_is_judged_on_field_f1(extractor, run_json):
    result = run_json("eval", extractor, "--data", write("test.jsonl", with_fields(30, 1)))
    assert list(result["metrics"])[:3] == ["field_f1", "exact_match", "valid_json"]
    assert result["metrics"]["field_f1"]["value"] > 0.9 and "field_f1 is higher" in result["conclusion"]
    assert result["metrics"]["valid_json"]["value"] == result["baseline"]["metrics"]["valid_json"]["value"] == 1
    assert {row["field"] for row in result["tables"]["fields"]} == {"pet", "n", "place"}


def test_several_labels_on_a_base_model_under_lora(tiny_base_dir, run_json):
    tags = {"card_lost": "a|b", "card_late": "", "Refund": "b"}
    data = write("tags.csv", [{"text": row["text"], "tags": tags[row["category"]]} for row in labelled(60)])
    train(tiny_base_dir, "model", data, "--task", "classification", "--use_peft", epochs=2)
    assert "micro_f1" in run_json("eval", "model", "--data", data)["metrics"]
    run_json("predict", "model", "--data", "test.csv", "--output", "out.csv")
    assert {row["prediction"] for row in read("out.csv")} <= {"", "a", "b", "a|b"}


def test_chat_uses_the_job_unless_told_not_to(classifier, prompts, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("she said hello the cats\nthey played a time garden\n"))
    assert main(["chat", classifier]) == 0 and capsys.readouterr().out == "card_lost\nRefund\n"
    assert "Topic of: they played" in prompts[1] and "cats" not in prompts[1]
    monkeypatch.setattr(sys, "stdin", io.StringIO("Topic of: she said hello the cats\n"))
    assert main(["chat", classifier, "--ignore_job"]) == 0 and capsys.readouterr().out == "card lost\n"


def test_the_job_follows_an_export_and_holds_no_path(tiny_dir, run_json, tmp_path):
    train(tiny_dir, "model", "test.csv", "--task", "classification", "--use_peft", epochs=1)
    run_json("export", "model", "--format", "merged", "--output", "merged")
    assert job_of(load_tokenizer("merged")) == job_of(load_tokenizer("model")) != NO_JOB
    assert "test.csv" not in Path("merged/tokenizer_config.json").read_text()


def test_training_on_something_else_drops_the_job(classifier, caplog):
    data = write("chat.jsonl", [{"prompt": "hello", "completion": "story"}] * 4)
    assert job_of(load_tokenizer(train(classifier, "next", data, epochs=1))) == NO_JOB
    assert "job is replaced" in caplog.text
    trainer = MorphSFTTrainer(classifier, args=MorphSFTConfig("script"), train_dataset=read_dataset(data))
    assert job_of(trainer.processing_class) == NO_JOB


@pytest.mark.parametrize("job", [{"task": "os:system"}, {"task": "extraction", "options": {"schema": "/etc/x.json"}}])
def test_a_saved_job_names_no_code_and_no_file(classifier, job):
    file = Path(shutil.copytree(classifier, "copy"), "tokenizer_config.json")
    config = json.loads(file.read_text())
    config["morph_job"]["job"] = json.dumps(job)
    file.write_text(json.dumps(config))
    with pytest.raises(MorphError, match="morph_job"):
        job_of(load_tokenizer("copy"))


def test_a_pattern_several_files_and_eval_data_with_no_task(tiny_dir, run_json, error_of, prompts):
    files = [write("a.csv", labelled(6)), write("b.jsonl", labelled(9, 2))]
    flags = ["--prompt_pattern", "Classify:\\n{text}", "--columns", "{completion: category}", "--eval_data", "test.csv"]
    train(tiny_dir, "model", files[0], "--dataset_name", *files, *flags, epochs=1)
    record = json.loads(Path("model/morph_run.json").read_text())
    assert record["results"]["steps"] == 2 and Evaluation.load("model/_evaluation.json").n == 30
    assert run_json("eval", "model", "--data", *files, "--skip_drift")["n"] == 15
    run_json("predict", "model", "--data", write("new.csv", [{"body": "hello"}]), "--output", "out.csv")
    assert all("user\nClassify:\n" in text for text in prompts) and "Classify:\nhello<|im_end|>" in prompts[-1]
    assert "'text'" in error_of("eval", "model", "--data", write("qa.csv", [{"question": "a", "answer": "b"}]))
    other = write("other.csv", [{"source": "hello", "category": "a"}])
    run_json("eval", "model", "--data", other, "--columns", "{prompt: source}", "--skip_base")
    assert "Classify:\nhello<|im_end|>" in prompts[-1]
    assert "named twice" in error_of("eval", "model", "--data", "a.csv", "./a.csv")
    report = run_json("inspect", tiny_dir, "--data", "a.csv", *flags[:4])
    assert report["ok"] and not report["unused"]


def test_eval_data_replaces_the_rows_that_a_task_would_hold_out(tiny_dir):
    data = write("train.csv", labelled(32, 5))
    train(tiny_dir, "model", data, "--task", "classification", "--eval_data", "test.csv", epochs=2)
    assert json.loads(Path("model/morph_run.json").read_text())["results"]["steps"] == 4
    assert Evaluation.load("model/_evaluation.json").n == 30


def test_a_pipeline_evaluates_both_models_under_the_same_pattern(tiny_dir, run_json, prompts):
    shared = {"model_name_or_path": tiny_dir, "task": "classification", "prompt_pattern": "Sort: {text}"}
    stages = ["eval", {"sft": {"max_steps": 1}}, "eval", {"eval": {"data": "test.csv"}}]
    data = write("train.csv", labelled(40, 5))
    Path("run.yaml").write_text(yaml.safe_dump(shared | {"dataset_name": data, "stages": stages}))
    result = run_json("run", "run.yaml")
    assert [stage.get("n") for stage in result["stages"]] == [4, None, 4, 30] and "difference" in result["stages"][2]
    assert sum("Sort: " in text for text in prompts) == 4 + 4 + 4 + 30  # the second is training's own evaluation


def test_a_pipeline_evaluates_on_eval_data_and_by_the_models_own_task(tiny_dir, run_json):
    sft = {"task": "classification", "dataset_name": write("train.csv", labelled(40, 5)), "max_steps": 1}
    for recipe in (
        sft | {"eval_data": "test.csv", "stages": ["sft", "eval"]},
        {"stages": [{"sft": sft}, {"eval": {"data": "test.csv"}}]},
    ):
        Path("run.yaml").write_text(yaml.safe_dump(recipe | {"model_name_or_path": tiny_dir}))
        last = run_json("run", "run.yaml")["stages"][-1]
        assert last["n"] == 30 and "macro_f1" in last["metrics"] and "tfidf" in last["simple_baselines"]


def test_a_continued_classifier_keeps_its_pattern_and_its_labels(classifier, caplog):
    rows = [{"body": row["text"], "label": row["category"]} for row in labelled(30) if row["category"] != "Refund"]
    rows[0]["label"] = rows[2]["label"] = "new"
    job = job_of(
        load_tokenizer(train(classifier, "next", write("more.csv", rows), "--task", "classification", epochs=1))
    )
    assert job.pattern == "Topic of: {body}" and job.options["labels"] == ["card_late", "card_lost", "new", "Refund"]
    assert "may unlearn them" in caplog.text


def test_long_texts_give_way_to_their_answers(tiny_dir, caplog):
    rows = [row | {"text": "the story " * 99 + row["text"]} for row in with_fields(20)]
    train(tiny_dir, "model", write("long.jsonl", rows), "--task", "extraction", "--max_length", 128, epochs=1)
    assert "lose their middle" in caplog.text and "18 of 18 rows kept" in caplog.text and " cut " not in caplog.text


def test_a_failed_closing_evaluation_does_not_lose_the_model(tiny_dir, monkeypatch, caplog):
    monkeypatch.setattr(answers.Answerer, "generate", lambda *_: read_dataset("absent.csv"))
    train(tiny_dir, "model", "test.csv", "--task", "classification", epochs=1)
    assert job_of(load_tokenizer("model")).task and "closing evaluation failed" in caplog.text


def test_a_changed_file_is_not_split_again_and_tfidf_gets_the_rows_that_the_model_got(tiny_dir, error_of, monkeypatch):
    sizes = []
    monkeypatch.setattr(classification, "tfidf_predictions", lambda rows, *_: sizes.append(len(rows)))
    train(tiny_dir, "model", write("train.csv", labelled(40)), "--task", "classification", "--max_rows", 6, epochs=1)
    assert main(["eval", "model", "--data", "test.csv", "--skip_base"]) == 0 and sizes == [6, 6]
    assert "no effect" in error_of("eval", "model", "--task_options", "{seed: 1}")
    write("train.csv", labelled(35))
    assert "with --data FILE" in error_of("eval", "model")


class Spam(Task):
    """A user's own task with a metric of the whole set."""

    headline_metric = "precision"

    def rows(self, split):
        raise NotImplementedError

    def reward(self, completions, score, **_):
        return [float(ours == gold) for ours, gold in zip(completions, score, strict=True)]

    def whole_set_metrics(self, completions, score, **_):
        flagged = [gold == "spam" for ours, gold in zip(completions, score, strict=True) if ours == "spam"]
        return {"precision": sum(flagged) / len(flagged)}


def test_a_users_whole_set_metric_gets_a_paired_bootstrap():
    def scored(wrong):
        rows = [{"prompt": str(i), "score": "spam" if i < 50 else "ham"} for i in range(200)]
        rows = [row | {"completion": "spam" if i < 50 + wrong else "ham"} for i, row in enumerate(rows)]
        return score_file(write("rows.jsonl", rows), Spam())

    before, after = scored(50), scored(0)
    name, entry = next(iter(before.metrics.items()))
    assert name == "precision" and list(entry.values()) == pytest.approx([0.5, 0.402, 0.598], abs=0.015)
    before.save("saved.json")
    gain = compare(Evaluation.load("saved.json"), after)["precision"]
    assert [gain["value"], gain["low"], gain["high"]] == pytest.approx([0.5, 1 - entry["high"], 1 - entry["low"]])
    assert compare(before, before)["precision"]["direction"] == "unclear"


def test_every_task_shows_a_trivial_baseline(tiny_dir, run_json):
    rows = [{"question": f"What is {n}?", "answer": "7" if n < 6 else str(n + 10)} for n in range(10)]
    for flags, metric in ((["--task", "gsm8k"], "accuracy"), ([], "exact_match")):
        result = run_json("eval", tiny_dir, "--data", write("qa.jsonl", rows), "--max_new_tokens", 2, *flags)
        entry = result["simple_baselines"]["constant"]
        assert entry["answer"] == "7" and entry["metrics"][metric]["value"] == 0.6
