"""A skill that is added to a trained adapter."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.fastpath.kernels import use_lean_layers
from morph_trl.features.components import add_skills, mark
from morph_trl.utils.errors import MorphError
from tests.features.components.models import ALL, ids_of, stirred
from tests.features.components.test_contract import logits
from tests.manuals import write_rows
from tests.trainers.sides import build, rows, train


def rows_of(*skills):
    return [row | {"skill_token": skills[index % len(skills)]} for index, row in enumerate(rows("sft"))]


def outputs(model, *skills):
    return torch.stack([logits(model, mark(model, ids_of("Be brief."), ids_of(" cats"), skill)) for skill in skills])


@pytest.mark.parametrize("fast_path", [True, False])
def test_each_later_skill_leaves_all_earlier_ones_exactly_as_they_were(fast_path, tmp_path):
    model, known = stirred(ALL), [None, "a", "b"]
    if fast_path:
        use_lean_layers(model)  # as the trainer will, which changes the rounding
    for skill in ("c", "d"):
        before = outputs(model, *known)
        add_skills(model, skill)
        assert torch.equal(outputs(model, skill)[0], before[0])  # it starts as no skill
        data = Dataset.from_list(rows_of(skill))
        train("sft", True, tmp_path, model=model, data=data, weight_decay=0.5, fast_path=fast_path)
        assert torch.equal(outputs(model.eval(), *known), before)
        assert not torch.allclose(outputs(model, skill)[0], before[0], atol=1e-4)
        known.append(skill)


@pytest.fixture(scope="module")
def first(tiny_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skills")
    assert sft(tiny_dir, folder / "first", rows_of("a", "b"), "--components", "skill_module", "moe_block") == 0
    return folder / "first"


def sft(model, output, data, *flags):
    file = write_rows(output.with_name("rows.jsonl"), data)
    options = ["--dataset_name", file, "--output_dir", str(output), "--max_steps", "4", "--learning_rate", "1e-2"]
    return main(["sft", "--model_name_or_path", str(model), *options, *flags])


def test_the_flag_saves_a_grown_adapter_and_resumes(first, tmp_path):
    flags = ["--add_skills", "c", "--save_steps", "2", "--save_total_limit", "5"]
    assert sft(first, tmp_path / "whole", rows_of("c"), *flags) == 0
    saved = json.loads((tmp_path / "whole" / "adapter_config.json").read_text())["components"]["skill_module"]
    assert (saved["skills"], saved["added"]) == (["a", "b", "c"], ["c"])
    before, after = (load_model(path)[0] for path in (first, tmp_path / "whole"))
    assert torch.equal(outputs(before, "a", "b", None), outputs(after, "a", "b", None))
    assert not torch.allclose(*outputs(after, "c", None), atol=1e-4)

    checkpoint = shutil.copytree(tmp_path / "whole" / "checkpoint-2", tmp_path / "kept" / "checkpoint-2")
    assert sft(first, tmp_path / "resumed", rows_of("c"), *flags, "--resume_from_checkpoint", str(checkpoint)) == 0
    whole, resumed = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("skills", "flags", "message"),
    [
        (["c"], [], "Unknown skill 'c'"),
        (["c", "a"], ["--add_skills", "c"], "some rows have the `skill_token` 'a'"),
        (["c", None], ["--add_skills", "c"], "some rows have no `skill_token`"),
        (["c"], ["--add_skills", "c", "d"], "No row has the `skill_token` 'd'"),
        (["a"], ["--add_skills", "a"], "from its first training"),
        (["c"], ["--add_skills", "c", "--system_prompt", "Hi"], "`system_prompt` would change"),
        (["c"], ["--add_skills", "c", "--template", "qa"], "`template` would change"),
        (["c"], ["--add_skills", "c", "--prune_every", "1"], "no `replay` or `prune_every`"),
    ],
)
def test_a_run_that_would_not_do_that_is_refused(first, tmp_path, capsys, skills, flags, message):
    assert sft(first, tmp_path / "out", rows_of(*skills), *flags) == 1
    assert message in capsys.readouterr().err


def test_it_needs_a_skill_module_and_sft(tiny_dir, tmp_path, capsys):
    assert sft(tiny_dir, tmp_path / "out", rows_of("c"), "--add_skills", "c") == 1
    assert "this model has none" in capsys.readouterr().err
    add_skills(model := stirred(["skill_module"]), "c")
    with pytest.raises(MorphError, match="learned in SFT"):
        build("dpo", True, tmp_path, model=model)


def test_the_morph_recipe_keeps_the_adapters_prompts(first, tmp_path, caplog):
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", rows_of("c")), "--output", str(tmp_path / "out")]
    assert main(["morph", "--base", str(first), *flags, "--add_skills", "c", "--max_steps", "1"]) == 0
    before, after = (load_model(path)[1].chat_template for path in (first, tmp_path / "out"))
    assert before == after and "has no effect" not in caplog.text
