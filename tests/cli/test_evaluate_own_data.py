"""`eval` and the `eval` stage on a user's own rows: the headline, the baseline, rewards, and what a model remembers."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
import yaml

from morph_trl.cli.main import main
from morph_trl.data.chat import split_default_system
from morph_trl.evaluation import completions
from morph_trl.evaluation.callback import EvaluationCallback
from morph_trl.models.loading import load_tokenizer
from tests.evaluation.toy import TASK, save_speaker

REWARDS = """
def brief(completions, completion_ids, finished, wanted, **_):
    return [float(len(ids) <= most) for ids, most in zip(completion_ids, wanted)]

async def has_a(completions, **_):
    return [float("a" in (one if isinstance(one, str) else one[0]["content"])) for one in completions]

def turns(completions, **_):
    return [float(isinstance(one, list)) for one in completions]

def picky(completions, missing):
    return []
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine_own", raising=False)
    Path("mine_own.py").write_text(REWARDS)
    write("labels.jsonl", [{"prompt": f"text {index}", "completion": "a"} for index in range(40)])


@pytest.fixture
def run(capsys):
    def run(line, *more):
        capsys.readouterr()
        assert main([*line.split(), *more, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that is generated for."""
    seen, encode = [], completions.prompt_ids

    def watched(tokenizer, row):
        seen.append(tokenizer.decode(ids := encode(tokenizer, row)))
        return ids

    monkeypatch.setattr(completions, "prompt_ids", watched)
    return seen


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def sft(model, output, *flags, data="labels.jsonl"):
    line = f"sft --model_name_or_path {model} --dataset_name {data} --output_dir {output} --use_peft --max_steps 1"
    assert main([*line.split(), *flags]) == 0


def pipeline(model, stages, **shared):
    Path("p.yaml").write_text(yaml.safe_dump({"model_name_or_path": model, "stages": stages, **shared}))


@pytest.mark.parametrize(
    ("answer", "headline"),
    [
        (lambda index: f"no {index}", "exact_match"),
        (lambda index: f"one of two long labels, neither of which is short: {index % 2}", "exact_match"),
        (lambda index: f"Once upon a time there were {index} little cats in the garden.", "chrf"),
    ],
)
def test_the_headline_suits_the_answers(answer, headline, tiny_dir, run):
    write("rows.jsonl", [{"prompt": f"text {index}", "completion": answer(index)} for index in range(6)])
    assert next(iter(run(f"eval {tiny_dir} --data rows.jsonl --max_new_tokens 1")["metrics"])) == headline


def test_the_conclusion_is_on_the_headline_or_the_chosen_metric(run, caplog):
    line = (
        f"eval {save_speaker('old', {'b': 0})} {save_speaker('new', {'a': 0})} --data labels.jsonl --max_new_tokens 1"
    )
    assert "new is better than old: exact_match is higher by 1.000" in run(line)["conclusion"]
    chosen = run(line, "--metric", "loss")
    assert "new is better than old: loss is lower" in chosen["conclusion"] and next(iter(chosen["metrics"])) == "loss"
    assert "exact_match" in run(line, "--metric", "los")["conclusion"] and "Did you mean 'loss'" in caplog.text


def test_eval_and_mine_take_a_sample(tiny_dir, run, prompts):
    task = [tiny_dir, "--task", TASK, "--task_options", "{size: 50}"]
    assert run("eval", *task, "--sample", "3")["prompts"] == 3 and not any("test 0<" in text for text in prompts)
    assert run("mine", *task, "--sample", "4", "--output", "mined.jsonl")["prompts"] == 4


@pytest.mark.parametrize("base", ["tiny_dir", "tiny_base_dir"])
def test_the_base_gets_the_trained_models_system_prompt(base, request, run, prompts):
    sft(base := request.getfixturevalue(base), "out", "--system_prompt", "Name the intent.", "--template", "qa")
    for line in ("eval out --data labels.jsonl", f"eval {base} out --task {TASK}"):
        prompts.clear()
        assert run(line, "--limit", "1", "--max_new_tokens", "1")["baseline"]["model"] == base
        assert len(prompts) >= 2 and all("Name the intent." in text for text in prompts)


def test_a_continued_adapter_names_its_system_prompt_and_is_compared_with_its_start(tiny_dir, run, caplog):
    sft(tiny_dir, "first", "--system_prompt", "Name the intent.")
    sft("first", "kept")
    assert "get the starting model's: 'Name the intent.'" in caplog.text
    sft("first", "removed", "--system_prompt", "")
    systems = [split_default_system(load_tokenizer(name).chat_template)[0] for name in ("kept", "removed")]
    assert systems == ["Name the intent.", None]
    line = "eval kept --data labels.jsonl --limit 2"
    assert run(line)["baseline"]["model"] == str(Path("first").resolve())
    shutil.rmtree("first")
    sft(tiny_dir, "first", "--seed", "1")
    assert run(line)["baseline"]["model"] == tiny_dir and "has changed or is gone" in caplog.text


def test_eval_reads_the_columns_of_training_where_the_data_has_them(tiny_dir, run):
    write("own.jsonl", [{"en": f"cat {index}", "fr": "chat"} for index in range(4)])
    sft(tiny_dir, "out", "--columns", "{prompt: en, completion: fr}", data="own.jsonl")
    assert [run(f"eval out --skip_base --data {name}.jsonl")["n"] for name in ("own", "labels")] == [4, 40]


@pytest.mark.parametrize(("template", "turns"), [("auto", 1), ("none", 0)])
def test_reward_functions_grade_prompts_as_in_grpo(template, turns, run):
    write("prompts.jsonl", [{"prompt": f"text {index}", "wanted": index} for index in range(4)])
    models, funcs = (save_speaker(name, {name: 0}) for name in "ba"), ("brief", "has_a", "turns")
    line = f"eval {' '.join(models)} --data prompts.jsonl --max_new_tokens 2 --template {template} --reward_funcs"
    result = run(line, *(f"mine_own:{name}" for name in funcs))
    values = [result["metrics"][name]["value"] for name in ("reward", *(f"mine_own:{name}" for name in funcs))]
    assert values == [1.5 + turns, 0.5, 1, turns] and result["difference"]["reward"]["value"] == 1


def test_reward_functions_grade_a_model_that_has_no_template(tiny_base_dir, run):
    sft(tiny_base_dir, "out")
    result = run("eval out --data labels.jsonl --limit 2 --max_new_tokens 2 --reward_funcs mine_own:turns")
    assert [side["metrics"]["reward"]["value"] for side in (result, result["baseline"])] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data labels.jsonl --reward_funcs mine_own:picky", "cannot be called on this data"),
        ("--task arithmetic --reward_funcs mine_own:turns", "no effect with --task"),
        ("--data labels.jsonl --sample 0", "sample must be at least 1"),
    ],
)
def test_mistakes_are_named(flags, message, tiny_dir, capsys):
    assert main(["eval", tiny_dir, *flags.split()]) == 1 and message in capsys.readouterr().err


def test_a_pipeline_evaluates_on_data_under_its_columns_and_system_prompt(tiny_dir, run, prompts):
    write("own.jsonl", [{"en": f"cat {index}", "fr": "a"} for index in range(8)])
    on_data = {"data": "own.jsonl", "sample": 4, "metric": "loss"}
    stages = [
        {"eval": on_data},
        {"sft": {"dataset_name": "own.jsonl", "use_peft": True, "max_steps": 2, "learning_rate": 0.01}},
        {"eval": on_data | {"against": "1-eval"}},
        {"eval": {"data": "own.jsonl", "reward_funcs": "mine_own:turns", "max_new_tokens": 1}},
    ]
    pipeline(tiny_dir, stages, columns={"prompt": "en", "completion": "fr"}, system_prompt="In French.")
    _, _, after, rewarded = run("run p.yaml")["stages"]
    assert after["prompts"] == 4 and "better" in after["facts"]["conclusion"] and "loss" in after["facts"]["conclusion"]
    assert rewarded["metrics"]["reward"]["value"] == 1 and all("In French." in text for text in prompts)
    assert all(stage["skipped"] for stage in run("run p.yaml")["stages"])


@pytest.mark.parametrize(
    ("template", "has_system"), [({}, False), ({"template": "none"}, False), ({"template": "qa"}, True)]
)
def test_a_base_without_a_template_is_prompted_as_the_model_that_is_trained_from_it(
    template, has_system, tiny_base_dir, run, prompts
):
    evaluation = {"eval": {"data": "labels.jsonl", "limit": 1}}
    stages = [evaluation, {"sft": {"dataset_name": "labels.jsonl", "use_peft": True, "max_steps": 1}}, evaluation]
    pipeline(tiny_base_dir, stages, system_prompt="In French.", **template)
    assert run("run p.yaml")["conclusion"] and len(set(prompts)) == 1 and ("In French." in prompts[0]) == has_system


def test_with_a_task_a_stages_data_is_the_test_data(tiny_dir, run):
    write("sums.jsonl", [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(3)])
    pipeline(tiny_dir, [{"eval": {"data": "sums.jsonl", "max_new_tokens": 1}}], task="gsm8k")
    assert run("run p.yaml")["stages"][0]["prompts"] == 3


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({}, "needs a `task`, or `data`"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "labels.jsonl", "reward_funcs": ["mine_own:none"]}, "none"),
        ({"data": "labels.jsonl", "task": "gsm8k", "reward_funcs": "mine_own:turns"}, "with no task"),
    ],
)
def test_a_mistake_in_a_later_eval_stage_is_found_before_training(own, message, tiny_dir, capsys):
    pipeline(tiny_dir, [{"sft": {"dataset_name": "labels.jsonl"}}, {"eval": own}])
    assert main(["run", "p.yaml"]) == 1 and message in capsys.readouterr().err
    assert not Path("output/p/1-sft").exists()


def test_evaluation_in_training_follows_max_rows_and_is_not_timed_as_training(tiny_dir, monkeypatch, caplog):
    clock, on_evaluate, late = time.perf_counter, EvaluationCallback.on_evaluate, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(late))
    monkeypatch.setattr(EvaluationCallback, "on_evaluate", lambda *a, **k: late.append(1e6) or on_evaluate(*a, **k))
    sft(tiny_dir, "out", "--eval_fraction", "0.25", "--max_rows", "6")
    assert "Evaluating on 2 of the 10 held-out rows" in caplog.text
    results = json.loads(Path("out/morph_run.json").read_text())["results"]
    assert late and results["tokens"] / results["tokens_per_second"] < 1e5
