"""`eval --benchmark`, on task files of lm-evaluation-harness."""

from pathlib import Path

import pytest
import yaml

from tests.evaluation.toy import save_speaker
from tests.jobs import labelled, read, train, write

pytest.importorskip("lm_eval")

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": ["a", "b"], "doc_to_target": "gold"}
WRITTEN = {
    "output_type": "generate_until",
    "doc_to_target": "{{'bb' if gold else 'aa'}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 2},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def task_file(metric, **config):
    data = write(Path("docs.jsonl").resolve(), [{"text": f"Say {i}:", "gold": int(i % 4 > 0)} for i in range(40)])
    config |= {"task": "letters", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    config |= {"test_split": "test", "doc_to_text": "text", "target_delimiter": "", "metric_list": [{"metric": metric}]}
    Path("letters.yaml").write_text(yaml.safe_dump(config))
    return "letters.yaml"


@pytest.mark.parametrize(("metric", "config"), [("acc", CHOICE), ("exact_match", WRITTEN)])
def test_two_models_are_paired_on_the_harness_scores(run_json, metric, config):
    old, new = save_speaker("old", {"a": 1, "b": 0}), save_speaker("new", {"a": 0, "b": 1})
    result = run_json("eval", old, new, "--benchmark", task_file(metric, **config), "--output", "rows.jsonl")
    assert (result["baseline"]["metrics"][metric]["value"], result["metrics"][metric]["value"]) == (0.25, 0.75)
    assert result["difference"][metric]["value"] == 0.5 and "new is better" in result["conclusion"]
    assert result["tables"]["harness"] == [{"task": "letters", "metric": metric, "value": 0.75}]
    assert [row["prompt"] for row in read("rows.jsonl")] == [f"Say {i}:" for i in range(40)]


def test_an_adapter_is_set_beside_its_base_whatever_job_it_remembers(tiny_dir, run_json):
    train(tiny_dir, "adapter", write("rows.csv", labelled(30)), "--task", "classification", "--use_peft", epochs=1)
    result = run_json("eval", "adapter", "--benchmark", task_file("acc", **CHOICE), "--limit", 6)
    assert (result["baseline"]["model"], result["difference"]["acc"]["prompts"]) == (tiny_dir, 6)


def test_mistakes_are_named_before_any_weights_load(tiny_dir, error_of, monkeypatch):
    monkeypatch.setattr("morph_trl.models.loading.load_model", None)
    command = ["eval", tiny_dir, "--benchmark"]
    assert "Cannot load the benchmark" in error_of(*command, "missing.yaml")
    assert "--samples has no effect" in error_of(*command, task_file("acc", **CHOICE), "--samples", 2)
    assert "--columns has no effect" in error_of(*command, "letters.yaml", "--columns", "{prompt: a}")
    assert "as code" in error_of(*command, task_file("acc", unsafe_code=True, **CHOICE))
    assert "no score for each" in error_of(*command, task_file("bleu", **WRITTEN))
