"""`morph-trl ablate`."""

import json

import pytest
import torch

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.pipeline.ablate import _verdict
from tests.features.components.models import part
from tests.manuals import write_rows

ROWS = [
    {"prompt": f"Say {n}:", "completion": f" {word}", "skill_token": word}
    for n in range(12)
    for word in ("cats", "once")
]


@pytest.fixture(scope="module")
def trained(tiny_dir, tmp_path_factory):
    """Only the skill tells the two answers apart, and the memory is empty."""
    folder = tmp_path_factory.mktemp("ablate")
    data = write_rows(folder / "rows.jsonl", ROWS)
    flags = f"--dataset_name {data} --output_dir {folder}/model --max_steps 80 --learning_rate 2e-2 --template none"
    assert (
        main(["sft", "--model_name_or_path", tiny_dir, *flags.split(), "--components", "skill_module", "memory"]) == 0
    )
    model, _ = load_model(folder / "model")
    torch.nn.init.zeros_(part(model, "memory").contents)
    model.save_pretrained(folder / "model")
    return [f"{folder}/model", "--data", data, "--metric", "loss"]


def test_it_tells_a_component_that_pays_from_one_that_does_nothing(trained, tmp_path, capsys):
    assert main(["eval", *trained, "--skip_base", "--json"]) == 0
    evaluated = json.loads(capsys.readouterr().out)
    assert main(["ablate", *trained, "--json", "--output", f"{tmp_path}/rows.jsonl"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["metrics"] == evaluated["metrics"]
    skill, memory = result["without"]["skill_module"], result["without"]["memory"]
    assert (skill["verdict"], memory["verdict"]) == ("helps", "no clear effect")
    assert skill["difference"]["loss"]["low"] > 0 and memory["difference"]["loss"]["value"] == 0
    times = [own["ms_per_token"]["value"] for own in (memory, result)]
    assert memory["ms_difference"]["value"] == pytest.approx(times[0] - times[1])
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert len(rows) == len(ROWS) and all(row["without"]["memory"]["completion"] == row["completion"] for row in rows)


def test_the_table_has_a_row_for_each_component_asked_for(trained, capsys):
    assert main(["ablate", *trained, "--only", "skill_module", "--limit", "8"]) == 0
    heading, whole, without, *rest = capsys.readouterr().out.splitlines()
    assert heading.split()[:3] == ["switched", "off", "loss"] and whole.split()[0] == "none"
    assert without.split()[0] == "skill_module" and "paired on 8 prompts" in rest[0]


def test_a_task_grades_too(trained, capsys):
    assert main(["ablate", trained[0], "--task", "arithmetic", "--limit", "2", "--max_new_tokens", "2", "--json"]) == 0
    assert "accuracy" in json.loads(capsys.readouterr().out)["without"]["memory"]["difference"]


def test_what_has_no_such_component_is_refused(trained, tiny_dir, capsys):
    assert main(["ablate", tiny_dir, *trained[1:]]) == 1 and "has no components" in capsys.readouterr().err
    assert main(["ablate", *trained, "--only", "memry"]) == 1 and "memory" in capsys.readouterr().err


def test_a_verifier_is_judged_by_its_own_metric():
    difference = {"exact_match": {"direction": "unclear"}, "verifier_auc": {"direction": "lower"}}
    assert [_verdict(name, difference) for name in ("verifier", "memory")] == ["helps", "no clear effect"]
    assert _verdict("verifier", {"exact_match": {"direction": "unclear"}}) == "not measured"
