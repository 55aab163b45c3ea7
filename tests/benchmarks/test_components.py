"""The benchmark of the components: its made-up rows are right, and each job on them runs on a tiny model."""

import json
import re
from random import Random

import pytest

from benchmarks.components import __main__ as benchmark
from benchmarks.components import facts, hops, python, sentences, sums
from benchmarks.components.protocol import compared


def test_a_held_out_question_is_answered_by_following_its_facts():
    for row in hops.held_out(Random(0), 50):
        meanings, word, steps = dict(re.findall(r"(\w+) = (\w+)", row["prompt"])), row["prompt"].split()[-1][:-1], 0
        while word in meanings:
            word, steps = meanings[word], steps + 1
        assert (f" {word}", steps) == (row["completion"], row["hops"]) and steps > 1


def test_no_fact_is_tested_in_a_wording_that_training_or_validation_has():
    train, validation, test = ({row["prompt"] for row in rows} for rows in facts.splits(Random(0)))
    assert len(test) == 1000 and not test & (train | validation) and not train & validation


def test_a_sum_has_its_intermediate_results():
    assert sums.problem((3, 8, 6, 6, 2)) == {"prompt": "3+5-2+0-4=", "completion": "2", "steps": ["8", "6", "6"]}


def test_the_first_arm_is_paired_with_each_other():
    found = compared({"component": [1, 1, 1, 0], "lora": [1, 0, 0, 0]})
    assert [found[key]["value"] for key in ("component", "lora", "lead over lora")] == [0.75, 0.25, 0.5]


@pytest.mark.parametrize("job", ["reasoner", "scratchpad", "code_bias", "verifier"])
def test_a_job_trains_both_arms_alike_and_only_once(job, tiny_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(hops, "ROWS", 8)
    for module in (sums, python):
        monkeypatch.setattr(module, "SIZES", {"train": 16, "validation": 2, "test": 3})
    monkeypatch.setattr(sentences, "SIZES", {"train": (4, 3), "validation": (2, 8), "test": (3, 8)})
    monkeypatch.setattr(
        sentences, "as_words", lambda text: sentences._NOUNS.replace("\n", " ").join("  ") * (len(text) % 2)
    )
    flags = [job, "--model", tiny_dir, "--work", str(tmp_path), "--lora_rates", "1e-3"]
    flags += ["--components", "{code_bias: {layer: 1}}"] * (job == "code_bias")  # the tiny model has two layers
    result = benchmark.main([*flags, "--output", str(tmp_path / "result.json")])
    (ours,), (lora,) = result["tried"].values()
    assert ours["steps"] == lora["steps"] and job in ours["parameters"]
    assert lora["parameters"]["lora"] == pytest.approx(sum(ours["parameters"].values()), rel=0.1)
    assert json.loads((tmp_path / "result.json").read_text())["measures"] == result["measures"]
    monkeypatch.setattr("benchmarks.components.protocol.MorphSFTTrainer", None)
    assert benchmark.main(flags)["tried"] == result["tried"]
