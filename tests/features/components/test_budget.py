"""A static `mod`: its budget is met, by the sublayers that matter least."""

import pytest
import torch

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.features.components import token_statistics
from morph_trl.features.components.mod import ModConfig
from morph_trl.utils.errors import MorphError
from tests.features.components.models import config_of, fresh, ids_of, part
from tests.manuals import write_rows
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.sides import assert_same, build, rows, train

STATIC = {"routing": "static", "target": 0.5}


def deep(arch="llama"):
    return tiny_model(arch, num_hidden_layers=5, initializer_range=0.1)


@pytest.mark.parametrize(("target", "count"), [(1, 0), (0.9, 1), (0.75, 1), (0.5, 2), (0, 4)])
@pytest.mark.parametrize("steps", [1, 10])
def test_the_budget_is_met(target, count, steps, tmp_path):
    model = fresh(["mod"], base=deep(), mod={"routing": "static", "target": target})
    run = train("sft", True, tmp_path, model=model, max_steps=steps)
    assert part(model, "mod").skips.sum(1).tolist() == [count, count]
    shares = [entry["mod/skipped"] for entry in run.logs if "mod/skipped" in entry]
    assert shares == sorted(shares) and shares[-1] == pytest.approx(count / 4)
    assert steps == 1 or shares[0] == 0
    assert not run.trainer.warnings


def test_it_skips_the_sublayers_that_do_nothing(tmp_path):
    base = deep()
    for layer in (1, 4):
        base.model.layers[layer].self_attn.o_proj.weight.data.zero_()
    for layer in (2, 3):
        base.model.layers[layer].mlp.down_proj.weight.data.zero_()
    for name, weight in base.named_parameters():
        weight.requires_grad_(bool(weight.any()) or "norm" in name)
    train("sft", True, tmp_path, model=base, max_steps=40, optim="adamw_torch", learning_rate=3e-3)
    model = fresh(["mod"], base=base, mod=STATIC)
    train("sft", True, tmp_path, model=model, max_steps=1)
    assert part(model, "mod").always_skipped() == {(1, "attention"), (4, "attention"), (2, "mlp"), (3, "mlp")}


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_both_paths_choose_and_train_alike(arch, tmp_path):
    def side(**options):
        torch.manual_seed(0)
        return train("sft", True, tmp_path, model=fresh(["mod"], arch, deep(arch), mod=STATIC), **options)

    assert_same(side(), side(fast_path=False))


def test_a_recipe_saves_the_choice_and_a_later_run_keeps_it(tmp_path, caplog):
    deep().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    flags = ["--dataset_name", write_rows(tmp_path / "rows.jsonl", list(rows("sft"))), "--max_steps", "2"]
    first = ["--model_name_or_path", f"{tmp_path}/base", "--components", "{mod: {routing: static, target: 0.5}}"]
    assert main(["sft", *first, *flags, "--packing", "--output_dir", f"{tmp_path}/a"]) == 0
    assert "mod skips attention in layers" in caplog.text and "and skips 4 sublayers" in caplog.text
    assert main(["sft", "--model_name_or_path", f"{tmp_path}/a", *flags, "--output_dir", f"{tmp_path}/b"]) == 0
    a, b = (load_model(tmp_path / name)[0] for name in "ab")
    assert len(part(a, "mod").always_skipped()) == 4 and torch.equal(part(a, "mod").skips, part(b, "mod").skips)
    assert token_statistics(b, [ids_of("the answer")])[0]["mod/skipped"].unique().tolist() == [0.5]


def test_what_it_cannot_use_is_refused(tmp_path):
    with pytest.raises(MorphError, match="`weight` of the component mod must be left out"):
        ModConfig(routing="static", weight=0.1)
    with pytest.raises(MorphError, match="'token' or 'static'"):
        ModConfig(routing="layer")
    with pytest.raises(MorphError, match="chooses its sublayers in SFT"):
        build("dpo", True, tmp_path, extra={"peft_config": config_of(["mod"], mod=STATIC)})


@pytest.mark.parametrize(("options", "warns"), [({}, True), ({"target": 1}, False), ({"weight": 0}, False)])
def test_gates_that_stay_open_are_reported(options, warns, tmp_path):
    warnings = train("sft", True, tmp_path, model=fresh(["mod"], mod=options)).trainer.warnings
    assert any("mod skips 0% of its sublayers, where its target is 30%" in text for text in warnings) == warns


def test_keeping_the_best_checkpoint_which_may_skip_nothing_is_refused(tmp_path):
    extra = {"peft_config": config_of(["mod"], mod=STATIC), "eval_dataset": rows("sft")}
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps"}
    with pytest.raises(MorphError, match="could keep an earlier checkpoint"):
        build("sft", True, tmp_path, extra=extra, **options)
