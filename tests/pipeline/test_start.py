"""Recipes and pipelines that start from random weights."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from morph_trl.cli.main import main
from tests.tiny import SIZES, tiny_tokenizer

NEW = {"architecture": "llama", "architecture_config": SIZES}
MOE = {"architecture": "mixtral", "architecture_config": SIZES | {"num_local_experts": 4, "router_aux_loss_coef": 0.1}}
OTHER_PROMPTS = {"eval": {"against": "eval", "task_options": {"seed": 1}}}
TASK = {"task": "arithmetic", "task_options": {"train_size": 32, "test_size": 4}, "max_steps": 2}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(name, settings, *flags):
    Path("r.yaml").write_text(yaml.safe_dump(settings))
    return main([name, *(["--config"] if name != "run" else []), "r.yaml", *flags])


def history(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]


def test_a_new_mixture_trains_with_its_balance_loss_and_resumes_exactly():
    Path("text.jsonl").write_text("".join(json.dumps({"text": f"The zebra counts {n}."}) + "\n" for n in range(32)))
    settings = MOE | {"dataset_name": "text.jsonl", "max_steps": 4, "save_steps": 2, "logging_steps": 1, "muon": True}
    assert command("sft", settings, "--output_dir", "whole") == 0
    steps = history("whole")[:4]
    assert steps[0]["learning_rate"] == 1e-3 and steps[0]["aux_loss"] > 1 and steps[3]["loss"] < steps[0]["loss"]
    assert AutoModelForCausalLM.from_pretrained("whole").config.model_type == "mixtral"
    assert AutoTokenizer.from_pretrained("whole").tokenize(" zebra") == ["Ġzebra"]
    record = json.loads(Path("whole/morph_run.json").read_text())
    assert record["base_model"] is None and record["results"]["active_parameters"] < record["results"]["parameters"]

    shutil.copytree("whole/checkpoint-2", "cut/checkpoint-2")
    assert command("sft", settings, "--output_dir", "cut", "--resume_from_checkpoint", "true") == 0
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_dropout_changes_training_alone_and_resumes_exactly():
    frozen = MOE | TASK | {"learning_rate": 0.0, "logging_steps": 1, "eval_fraction": 0.2, "eval_steps": 2}
    for rate in ("0", "0.5"):
        assert command("sft", frozen, "--dropout", rate, "--output_dir", rate) == 0
    plain, dropped = ({key: value for line in history(rate) for key, value in line.items()} for rate in ("0", "0.5"))
    assert plain["loss"] != dropped["loss"] and plain["eval_loss"] == dropped["eval_loss"]

    settings = MOE | TASK | {"dropout": 0.5, "save_steps": 1}
    assert command("sft", settings, "--output_dir", "whole") == 0
    shutil.copytree("whole/checkpoint-1", "cut/checkpoint-1")
    assert command("sft", settings, "--output_dir", "cut", "--resume_from_checkpoint", "true") == 0
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_balance_each_layer_changes_the_balance_loss(capsys):
    settings = MOE | TASK | {"logging_steps": 1}
    for flag in ("false", "true"):
        assert command("sft", settings, "--balance_each_layer", flag, "--output_dir", flag) == 0
    assert history("true")[0]["aux_loss"] > history("false")[0]["aux_loss"]
    assert command("sft", settings, "--balance_each_layer", "--fast_path", "false", "--output_dir", "plain") == 1
    assert "needs the fast path" in capsys.readouterr().err


def test_a_new_model_can_take_another_models_tokenizer(tiny_dir):
    assert command("sft", NEW | TASK, "--tokenizer", tiny_dir, "--output_dir", "out") == 0
    assert AutoTokenizer.from_pretrained("out").get_vocab() == tiny_tokenizer().get_vocab()


def test_a_pipeline_pretrains_branches_and_compares(capsys):
    stages = [
        {"sft": {"name": "text", "pretrain": True}},
        {"sft": {"name": "dense"}},
        {"eval": {"name": "first"}},
        {"sft": {"name": "moe", "architecture": "mixtral", "architecture_config": {"num_local_experts": 4}}},
        {"dpo": {"start_from": "dense"}},
        {"eval": {"start_from": "4-moe", "against": "first"}},
    ]
    assert command("run", NEW | TASK | {"stages": stages, "max_new_tokens": 3}, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    records = {path.parent.name: json.loads(path.read_text()) for path in Path("output/r").glob("*/morph_run.json")}
    assert {name: record["started_from"] for name, record in records.items()} == {
        "1-text": None,
        "2-dense": "output/r/1-text",
        "4-moe": None,
        "5-dpo": "output/r/2-dense",
    }
    assert (records["1-text"]["template"], records["2-dense"]["template"]) == ("none", "user_assistant")
    config = json.loads(Path("output/r/4-moe/config.json").read_text())
    assert (config["hidden_size"], config["num_local_experts"]) == (32, 4)
    last = result["stages"][-1]
    assert last["model"] == "4-moe" and last["difference"]["accuracy"]["prompts"] == 4
    assert "first (after SFT 'dense')" in last["facts"]["conclusion"]

    assert main(["run", "r.yaml", "--json"]) == 0
    assert all(stage["skipped"] for stage in json.loads(capsys.readouterr().out)["stages"])


def test_a_pipeline_prunes_in_training_and_after_it_and_shows_the_routing():
    stages = [{"sft": {"prune_every": 1}}, "experts", {"prune": {"keep": 0.5, "criterion": "frequency"}}, "eval"]
    assert command("run", MOE | TASK | {"stages": stages, "max_new_tokens": 3}) == 0
    assert json.loads(Path("output/r/2-experts/experts.json").read_text())["masked_experts"] == 2  # one a layer
    assert AutoModelForCausalLM.from_pretrained("output/r/3-prune").config.num_local_experts == 2
    assert "data:image/png;base64," in Path("output/r/report.html").read_text()

    Path("output/r/3-prune/model.safetensors").unlink()
    assert main(["run", "r.yaml"]) == 0 and Path("output/r/3-prune/model.safetensors").is_file()


def test_a_pipeline_heals_distils_from_the_unpruned_model_and_searches_beams(capsys):
    Path("other.jsonl").write_text('{"text": "three little cats"}\n{"text": "once upon a time"}')
    stages = [
        {"sft": {"name": "whole"}},
        {"prune": {"keep": 0.5, "heal": True, "held_out_data": "other.jsonl"}},
        {"distill": {"teacher_model_name_or_path": "whole", "teacher_top_logits": 8}},
        {"eval": {"num_beams": 2}},
    ]
    for_sft = {"dropout": 0.1, "balance_each_layer": True}
    assert command("run", MOE | TASK | for_sft | {"stages": stages, "max_new_tokens": 3}) == 0
    healed, student = (AutoModelForCausalLM.from_pretrained(f"output/r/{name}") for name in ("2-prune", "3-distill"))
    assert student.config.num_local_experts == 2 and not student.lm_head.weight.equal(healed.lm_head.weight)
    assert "kl unhealed" in Path("output/r/report.html").read_text().replace("_", " ")

    Path("other.jsonl").write_text('{"text": "she said hello"}\n{"text": "once upon a time"}')
    capsys.readouterr()
    assert main(["run", "r.yaml", "--json"]) == 0
    assert [stage["skipped"] for stage in json.loads(capsys.readouterr().out)["stages"]][:2] == [True, False]


@pytest.mark.parametrize(
    ("words", "data"),
    [
        (["r.yaml", "--output_dir", "out", "--data", "a", "b"], ["a", "b"]),
        (["r.yaml", "--data", "a", "--data", "b"], ["a", "b"]),
        (["--data", "a", "r.yaml"], "a"),
    ],
)
def test_every_file_after_data_reaches_the_task(words, data, monkeypatch):
    def stop(recipe, overrides):
        raise KeyboardInterrupt(recipe, overrides["task_options"]["data"])

    monkeypatch.setattr("morph_trl.pipeline.spec.read_pipeline", stop)
    with pytest.raises(KeyboardInterrupt) as stopped:
        main(["run", *words])
    assert stopped.value.args == ("r.yaml", data)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sft", NEW | {"use_peft": True}, "`use_peft` is for trained ones"),
        ("sft", NEW | {"model_name_or_path": "x"}, "`model_name_or_path` is for trained ones"),
        ("sft", {"model_name_or_path": "x", "architecture_config": SIZES}, "Give its `architecture` too"),
        ("sft", NEW | {"muon": True, "optim": "sgd"}, "both choose the optimizer"),
        ("sft", NEW | {"architecture_config": SIZES | {"vocab_size": 100}}, "at least 259"),
        ("sft", NEW | {"prune_every": 1}, "has no experts"),
        ("run", NEW | {"stages": ["sft", "experts"]}, "has no experts"),
        ("run", MOE | {"stages": ["sft", {"prune": {"keep": 0.25}}]}, "Stage 2-prune"),
        ("run", MOE | {"stages": ["sft", {"prune": {"criterion": "size"}}]}, "Unknown criterion"),
        ("run", MOE | {"stages": ["sft", {"experts": {"data": ["a", "b"]}}]}, "`data` is one source"),
        ("run", MOE | {"stages": ["sft", {"experts": {"by": "nope"}}]}, "Unknown column 'nope'"),
        ("run", MOE | {"stages": ["sft", {"experts": {"dtype": "bf16"}}]}, "Unknown dtype"),
        ("run", MOE | {"stages": ["sft", {"prune": {"keep": 0.5}}, {"prune": {"keep": 0.5}}]}, "Stage 3-prune"),
        ("run", NEW | {"stages": ["sft", "eval", OTHER_PROMPTS]}, "other prompts"),
        ("run", NEW | {"stages": ["sft"], "router_aux_loss_coef": 0.1}, "no experts to balance"),
        ("sft", NEW | {"router_aux_loss_coef": 0.1}, "no experts to balance"),
        ("sft", NEW | {"balance_each_layer": True}, "no experts to balance. Remove `balance_each_layer`"),
        ("sft", NEW | {"dropout": 1.0}, "from 0 to below 1"),
        ("run", NEW | {"stages": ["sft", {"dpo": {"dropout": 0.1}}]}, "`dropout` is for SFT."),
        ("sft", MOE | {"balance_each_layer": True, "router_aux_loss_coef": 0}, "above 0"),
        ("dpo", NEW, "Start with SFT"),
        ("run", NEW | {"stages": ["eval", "sft"]}, "or an `architecture` to train first"),
        ("run", NEW | {"stages": ["sft"], "model_name_or_path": "x"}, "would have no effect"),
        ("run", {"stages": ["sft"], "model_name_or_path": "x", "tokenizer": "y"}, "`tokenizer` has no effect"),
        ("run", NEW | {"stages": ["sft", "sft", {"dpo": {"start_from": "sft"}}]}, "Choose among: 1-sft, 2-sft"),
        ("run", NEW | {"stages": ["sft", {"eval": {"against": "sft"}}]}, "does not name one earlier evaluation"),
        ("run", NEW | {"stages": ["sft", {"dpo": {"pretrain": True}}]}, "`pretrain` is for SFT"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(name, settings, message, capsys):
    assert command(name, TASK | settings) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()
