"""A scratchpad with `target: steps`."""

import pytest
import torch
from datasets import Dataset

from morph_trl.cli.main import main
from morph_trl.data.masks import IGNORE
from morph_trl.features.components import mark
from morph_trl.features.components.marks import bare
from morph_trl.utils.errors import MorphError
from tests.features.components.models import config_of, ids_of, stirred
from tests.features.components.test_contract import close, logits
from tests.manuals import write_rows
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.sides import assert_same, build, train

NAMES = ["scratchpad", "code_bias"]
OPTIONS = {"scratchpad": {"positions": 3, "target": "steps"}}
ROWS = [
    {"prompt": "3+5-2+1=(", "completion": "7", "steps": ["8", "6"]},
    {"prompt": "3+5-2+1=(", "completion": "9", "steps": None},
    {"prompt": "1+1+1+1+1=(", "completion": "5", "steps": ["2", "3", "4"]},
    {"prompt": "1+1=(", "completion": "2", "steps": []},
]


def trainer_on(rows, folder, **options):
    model = stirred(NAMES, **OPTIONS)
    return build("sft", True, folder, model=model, data=Dataset.from_list(rows), template="none", **options).trainer


def test_each_position_is_labelled_with_a_token_of_the_steps_and_the_answer_is_predicted_as_at_inference(tmp_path):
    trainer = trainer_on(ROWS, tmp_path)
    model, (row, plain, *_) = trainer.model.eval(), trainer.train_dataset
    prompt, end = ids_of(ROWS[0]["prompt"]), trainer.processing_class.eos_token_id
    answer = [*ids_of("7"), end]
    assert bare(torch.tensor(row["input_ids"])).tolist() == prompt + prompt[-1:] * 3 + answer
    assert row["labels"] == [IGNORE] * len(prompt) + [*ids_of("8"), *ids_of("6"), IGNORE] + answer
    assert len(plain["input_ids"]) == len(prompt) + 2
    close(logits(model, row["input_ids"])[-3:], logits(model, mark(model, prompt, answer))[-3:])


@pytest.mark.parametrize("packing", [False, True])
def test_it_trains_alike_on_both_paths(packing, tmp_path):
    options = {"data": Dataset.from_list(ROWS * 2), "template": "none", "packing": packing, "max_length": 48}
    sides = [{}, {"fast_path": False}]
    assert_same(*(train("sft", True, tmp_path, model=stirred(NAMES, **OPTIONS), **options, **side) for side in sides))


def test_packing_does_not_cut_off_an_answer(tmp_path):
    length = len(ids_of(ROWS[2]["prompt"])) + 2
    trainer = trainer_on(ROWS, tmp_path, packing=True, max_length=length + 3)
    end = trainer.processing_class.eos_token_id
    assert sum(row["labels"].count(end) for row in trainer.train_dataset) == len(ROWS)
    # A row that has no room for its positions is counted as cut off before it gets them.
    trainer = trainer_on(ROWS, tmp_path, packing=True, max_length=length)
    assert not any(ids_of("4")[0] in row["labels"] for row in trainer.train_dataset)


def test_preparing_its_rows_again_changes_nothing(tmp_path):
    rows = list(trainer_on(ROWS, tmp_path).train_dataset)
    assert [row["labels"] for row in trainer_on(rows, tmp_path).train_dataset] == [row["labels"] for row in rows]


def test_more_steps_than_positions_are_refused(tmp_path):
    with pytest.raises(MorphError, match="are 4 tokens, and the scratchpad has 3 positions"):
        trainer_on([ROWS[0] | {"steps": list("1234")}], tmp_path)


def test_a_recipe_refuses_them_before_it_loads_the_weights(tmp_path, capsys):
    tiny_model().config.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/model.safetensors").write_text("not weights")
    data = write_rows(tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | {"steps": list("1234")}])
    flags = ["--model_name_or_path", f"{tmp_path}/base", "--dataset_name", data, "--output_dir", f"{tmp_path}/out"]
    assert main(["sft", *flags, "--components", str(OPTIONS)])
    assert "are 4 tokens, and the scratchpad has 3 positions" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_new_adapter_without_steps_is_refused(method, tmp_path):
    with pytest.raises(MorphError, match="learns in SFT, from rows with a `steps` column"):
        build(method, True, tmp_path, extra={"peft_config": config_of(["scratchpad"], **OPTIONS)})


def test_a_list_that_was_saved_as_text_is_refused(tmp_path):
    with pytest.raises(MorphError, match="whose brackets would be trained"):
        trainer_on([ROWS[0] | {"steps": "[8]"}], tmp_path)


def test_an_adapter_that_continues_without_steps_says_so(tmp_path, caplog):
    trainer_on(ROWS, tmp_path)
    assert "no loss on its steps" not in caplog.text
    trainer_on([{"prompt": "1+1=", "completion": "2"}], tmp_path)
    assert "no loss on its steps" in caplog.text
