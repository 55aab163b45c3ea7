"""KTO's data, its command and its stage. `test_equality.py` compares it with TRL's."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from safetensors.torch import load_file

from morph_trl import MorphKTOConfig, MorphKTOTrainer
from morph_trl.cli.main import main
from morph_trl.data.prepare import Settings, prepare
from morph_trl.tasks.base import turn
from tests.evaluation.toy import TASK, save_speaker
from tests.jobs import write
from tests.tiny import SHARED, needs_shared, tiny_tokenizer
from tests.trainers.sides import assert_same, rows, train

ROWS = [{"prompt": f"Say {i}", "completion": "cats" if i % 2 else "story", "label": i % 2 == 1} for i in range(16)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kto(model, data, *flags, output="out"):
    command = ["kto", "--model_name_or_path", model, "--dataset_name", data, "--output_dir", output]
    return [*command, "--per_device_train_batch_size", "4", "--logging_steps", "1", *map(str, flags)]


def test_the_label_is_about_the_last_answer_also_when_that_is_cut_off():
    tokenizer, turns = tiny_tokenizer(), [*turn("user", "a"), *turn("assistant", "first"), *turn("user", "b " * 9)]
    data = Dataset.from_list([{"messages": [*turns, *turn("assistant", "last")], "label": x} for x in (True, False)])
    prepared, summary = prepare(data, tokenizer, "kto", Settings())
    assert list(prepared["label"]) == [True, False] and not summary.left_out
    assert tokenizer.decode(prepared[1]["completion_ids"]) == "last<|im_end|>"
    assert prepared[1]["prompt_ids"] == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    with pytest.raises(ValueError, match="answer beyond max_length"):
        prepare(data, tokenizer, "kto", Settings(max_length=len(prepared[1]["prompt_ids"]) - 2))


def test_pairs_train_as_their_two_labelled_rows(tmp_path):
    pairs = rows("dpo")
    sides = [("chosen", True), ("rejected", False)]
    both = [{"prompt": row["prompt"], "completion": row[side], "label": good} for row in pairs for side, good in sides]
    assert_same(train("kto", True, tmp_path, data=pairs), train("kto", False, tmp_path, data=Dataset.from_list(both)))


def test_the_command_learns_the_labels_and_resumes_exactly(tiny_dir, caplog):
    data = write("rows.csv", [row | {"label": "good" if row["label"] else "bad"} for row in ROWS])
    flags = ["--use_peft", "--learning_rate", 0.02, "--save_steps", 5, "--eval_fraction", 0.25]
    assert main(kto(tiny_dir, data, *flags)) == 0
    assert "12 of 12 rows kept" in caplog.text and "unused" not in caplog.text
    log = [entry for entry in json.loads(Path("out/trainer_state.json").read_text())["log_history"] if "loss" in entry]
    assert log[0]["loss"] == pytest.approx(0.5, abs=1e-4) and log[-1]["loss"] < 0.49
    shutil.copytree("out/checkpoint-5", "saved")
    assert main(kto(tiny_dir, data, *flags, "--resume_from_checkpoint", "saved", output="again")) == 0
    first, second = (load_file(f"{name}/adapter_model.safetensors") for name in ("out", "again"))
    assert all(first[name].equal(second[name]) for name in first)


def test_mistakes_are_named_before_training(tiny_dir, error_of, caplog):
    unlabelled = write("plain.jsonl", [{"prompt": "a", "completion": "b"}])
    assert "KTO needs a `label`" in error_of(*kto(tiny_dir, unlabelled))
    data = write("rows.jsonl", [row | {"label": index < 2} for index, row in enumerate(ROWS)])
    assert "at least 2" in error_of(*kto(tiny_dir, data, "--per_device_train_batch_size", 1))
    assert "does not train components" in error_of(*kto(tiny_dir, data, "--components", "memory"))
    assert main(kto(tiny_dir, data, "--max_steps", 1)) == 0 and "`desirable_weight: 7`" in caplog.text


def test_inspect_and_the_dry_run_take_pairs(tiny_dir, run_json):
    data = write("pairs.jsonl", [{"prompt": f"Say {i}", "chosen": "cats", "rejected": "story"} for i in range(5)])
    report = run_json("inspect", tiny_dir, "--data", data, "--method", "kto")
    assert (report["rows"], report["kept"], report["unused"]) == (10, 10, [])
    assert [(one["line"], *one["sequences"]) for one in report["examples"]] == [(1, "good"), (1, "bad"), (2, "good")]
    assert run_json(*kto(tiny_dir, data, "--dry_run"))["steps"] == 9


@pytest.mark.parametrize("in_rounds", [False, True])
def test_a_pipeline_trains_on_the_models_own_labelled_samples(run_json, in_rounds):
    mine, step = {"samples": 8}, {"max_steps": 2, "per_device_train_batch_size": 4, "use_peft": True}
    stages = [{"mine": mine | {"format": "labelled"}}, {"kto": step}]
    stages = [{"rounds": {"repeat": 1, "validation": 0.2, "mine": mine, "kto": step}}] if in_rounds else stages
    model = save_speaker("model", {"a": 0, "b": 0})
    Path("run.yaml").write_text(yaml.safe_dump({"model_name_or_path": model, "task": TASK, "stages": stages}))
    assert [stage["facts"]["steps"] for stage in run_json("run", "run.yaml")["stages"] if stage["kind"] == "kto"] == [2]


@needs_shared
@pytest.mark.parametrize(("file", "rows"), [("instruct/messages_kto_en_demo.json", 300), ("gsm8k/scored.jsonl", 4000)])
def test_real_files_keep_their_bad_rows(tiny_dir, run_json, file, rows):
    report = run_json("inspect", tiny_dir, "--data", SHARED / file, "--method", "kto", "--max_length", "none")
    assert report["kept"] == rows


def test_a_label_never_passes_to_an_earlier_answer_and_untrained_calls_are_counted():
    history = [*turn("user", "a"), *turn("assistant", "first"), *turn("user", "b")]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    ends = [turn("assistant", ""), [turn("assistant", "x")[0] | {"weight": 0}]]
    ends.append([call, *turn("tool", "1"), *turn("assistant", "last")])
    data = Dataset.from_list(
        [{"messages": [*history, *end], "label": False} for end in ends], on_mixed_types="use_json"
    )
    prepared, summary = prepare(data, tokenizer := tiny_tokenizer(), "kto", Settings())
    assert [tokenizer.decode(ids) for ids in prepared["completion_ids"]] == ["last<|im_end|>"]
    assert "unscored_call" in repr(summary)


def test_a_pair_with_equal_sides_is_left_out(tiny_dir, caplog):
    pairs = [{"prompt": f"Say {i}", "chosen": "cats", "rejected": "story" if i else "cats"} for i in range(12)]
    assert main(kto(tiny_dir, write("pairs.jsonl", pairs), "--max_steps", 1)) == 0
    assert "11 good, 11 bad" in caplog.text and "22 of 24 rows kept" in caplog.text


def test_a_stream_that_is_sorted_by_label_is_shuffled(tiny_dir):
    stream = Dataset.from_list(sorted(ROWS, key=lambda row: row["label"])).to_iterable_dataset()
    args = MorphKTOConfig("out", max_steps=1, per_device_train_batch_size=4)
    labels = [row["label"] for row in MorphKTOTrainer(model=tiny_dir, args=args, train_dataset=stream).train_dataset]
    assert labels != sorted(labels) and len(labels) == 16


@pytest.mark.parametrize(("weight", "collapses"), [(0.01, True), (30, False)])
def test_it_warns_when_good_answers_are_pushed_down_with_the_bad(tiny_dir, caplog, weight, collapses):
    data = write("rows.jsonl", [row | {"completion": "a story of cats " * 4 + row["completion"]} for row in ROWS])
    assert main(kto(tiny_dir, data, "--learning_rate", 0.01, "--desirable_weight", weight, "--max_steps", 12)) == 0
    assert ("far less likely" in caplog.text) == collapses
