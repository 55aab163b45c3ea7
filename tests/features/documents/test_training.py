"""`document_module` from the data file to `eval`, `chat` and later stages."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import morph_trl
from morph_trl import MorphConfig, load_model, read_dataset
from morph_trl.cli.main import main
from morph_trl.data.masks import IGNORE
from morph_trl.fastpath.sampler import Sampler
from morph_trl.features.components import switched_off
from morph_trl.features.components.marks import TOKEN
from morph_trl.features.documents.evaluation import answer_f1
from morph_trl.features.documents.retriever import Retriever, with_document
from morph_trl.utils.errors import MorphError
from tests.manuals import ALIASES, fact, manual, save_encoder, write_pdf, write_rows

BUDGET = 44  # which holds one fact


def aliased(first, document=None):
    """Questions that only a trained projection can match with their parts."""
    document = document or manual(first)
    return [{"question": f"{name}?", "answer": str(first + n), "document": document} for n, name in enumerate(ALIASES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    save_encoder(folder / "encoder")
    (folder / "files").mkdir()
    (folder / "files" / "a.md").write_text(manual(10))
    write_pdf(folder / "files" / "b.pdf", [fact(n, 170) for n in range(12)])
    rows = aliased(10, "files/a.md") + [row for first in range(22, 130, 12) for row in aliased(first)]
    write_rows(folder / "train.jsonl", [*rows, {"question": "Hello?", "answer": "Hi"}])
    write_rows(folder / "test.jsonl", [*aliased(170, "files/b.pdf"), {"question": "Hello?", "answer": "Hi"}])
    return folder


def options(folder):
    return {"document_module": {"encoder": str(folder / "encoder"), "budget": BUDGET, "part_tokens": 8}}


@pytest.fixture(scope="module")
def trained(folder, tiny_dir):
    flags = ["--dataset_name", f"{folder}/train.jsonl", "--components", json.dumps(options(folder)), "--max_steps", "1"]
    assert main(["sft", "--model_name_or_path", tiny_dir, "--output_dir", f"{folder}/model", *flags]) == 0
    return f"{folder}/model"


def trainer_of(method, model, rows, folder, **settings):
    extra = {"peft_config": MorphConfig(r=2, components=options(folder))} if "model" not in Path(model).name else {}
    extra |= {"reward_funcs": lambda completions, **_: [0.0] * len(completions)} if method == "GRPO" else {}
    args = getattr(morph_trl, f"Morph{method}Config")(f"{folder}/out", max_steps=1, report_to=[], **settings)
    return getattr(morph_trl, f"Morph{method}Trainer")(model=model, args=args, train_dataset=rows, **extra)


def text_of(trainer, ids):
    return trainer.processing_class.decode([TOKEN.get(id_) for id_ in ids if id_ != IGNORE])


def test_the_saved_projection_ranks_a_new_document_and_can_be_switched_off(trained):
    model, tokenizer = load_model(trained)

    def found():
        return sum(fact(n, 180) in with_document(model, tokenizer, f"{ALIASES[n]}?", manual(180))[0] for n in range(12))

    assert found() == 12
    with switched_off(model, "document_module"):
        assert found() <= 4
    with pytest.raises(MorphError, match="The document 'gone.pdf' does not exist"):
        with_document(model, tokenizer, "Why?", "gone.pdf")


def test_transformers_alone_cannot_lose_the_projection(trained):
    with pytest.raises(MorphError, match="load_model"):
        AutoModelForCausalLM.from_pretrained(trained)


def test_eval_compares_with_the_base_at_the_same_budget(trained, folder, capsys):
    assert main(["eval", trained, "--data", f"{folder}/test.jsonl", "--json", "--output", f"{folder}/rows.jsonl"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["metrics"]["answer_in_prompt"]["value"] == 1 and "f1" in result["metrics"]
    assert result["baseline"]["metrics"]["answer_in_prompt"]["value"] <= 4 / 12
    assert result["difference"]["answer_in_prompt"]["prompts"] == 12
    *rows, plain = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    assert [[part["page"] for part in row["document_parts"]] for row in rows] == [[n] for n in range(1, 13)]
    assert "document_parts" not in plain and rows[0]["loss_tokens"] > 0

    data = write_rows(folder / "bad.jsonl", [*aliased(10)[:1], *aliased(10, "gone.md")[:1]])
    assert main(["eval", trained, "--data", data]) == 1 and "bad.jsonl, line 2: the document" in capsys.readouterr().err


def test_chat_shows_its_parts_and_keeps_the_bare_question(trained, folder, monkeypatch, caplog, capsys):
    prompts, stream, tokenizer = [], Sampler.stream, morph_trl.models.loading.load_tokenizer(trained)

    def watched(self, ids, *given):
        prompts.append(tokenizer.decode(list(map(TOKEN.get, ids))))
        return stream(self, ids, *given)

    monkeypatch.setattr(Sampler, "stream", watched)
    monkeypatch.setattr(sys, "stdin", io.StringIO("alias3?\nalias7?\n"))
    assert main(["chat", trained, "--document", f"{folder}/files/b.pdf", "--max_new_tokens", "2"]) == 0
    assert f"user\n{fact(3, 170)}\n\nalias3?" in prompts[0] and "part 4, page 4, score" in caplog.text
    assert "user\nalias3?" in prompts[1] and f"user\n{fact(7, 170)}\n\nalias7?" in prompts[1]
    monkeypatch.setattr("morph_trl.models.loading.load_model", None)
    assert main(["chat", trained, "--document", "notes"]) == 1 and "'notes' does not exist" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, True])
def test_conversations_train_beside_plain_ones_with_no_loss_on_the_parts(tiny_dir, folder, streaming):
    said = [("user", "thing1?"), ("assistant", "1"), ("user", "thing8?"), ("assistant", "8")]
    turns = [{"role": role, "content": text} for role, text in said]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    rows = [{"messages": turns, "document": manual()}, {"messages": turns[:2]}]
    data = write_rows(folder / "turns.jsonl", [*rows, {"messages": [turns[0], call], "tools": [tool]}])
    trainer = trainer_of("SFT", tiny_dir, read_dataset(data, streaming=streaming), folder)
    first, second, _ = trainer.train_dataset
    assert all(f"user\n{fact(n)}\n\nthing{n}?" in text_of(trainer, first["input_ids"]) for n in (1, 8))
    assert text_of(trainer, first["labels"]) == "1<|im_end|>8<|im_end|>"
    assert "user\nthing1?" in text_of(trainer, second["input_ids"])


def test_a_changed_file_is_not_answered_from_a_cache(tiny_dir, folder):
    data = write_rows(folder / "one.jsonl", [{"question": "thing5?", "answer": "?", "document": "changing.txt"}])
    for first in (0, 30):
        (folder / "changing.txt").write_text(manual(first))
        trainer = trainer_of("SFT", tiny_dir, read_dataset(data), folder)
        assert fact(5, first) in text_of(trainer, trainer.train_dataset[0]["input_ids"])


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_later_stages_use_the_projection_and_keep_it(trained, folder, method):
    sides = {"chosen": "186", "rejected": "0"} if method == "DPO" else {}
    rows = Dataset.from_list([{"prompt": "alias6?", "document": manual(180), **sides}] * 2)
    settings = {"num_generations": 2, "max_completion_length": 2} if method == "GRPO" else {}
    trainer = trainer_of(method, trained, rows, folder, per_device_train_batch_size=2, **settings)
    row = trainer.train_dataset[0]
    assert fact(6, 180) in (text_of(trainer, row["prompt_ids"]) if sides else str(row["prompt"]))
    trainer.train()
    trainer.save_model(f"{folder}/{method}")
    before, after = (Retriever.of(load_model(path)[0]).projection for path in (trained, f"{folder}/{method}"))
    assert torch.equal(before, after)


def test_a_trainer_refuses_a_bad_row_and_a_budget_that_leaves_no_answer(tiny_dir, folder):
    rows = Dataset.from_list([{"prompt": "A?", "completion": "a", "document": name} for name in (None, "gone.md")])
    with pytest.raises(MorphError, match="Row 2: the document 'gone.md' does not exist"):
        trainer_of("SFT", tiny_dir, rows, folder)
    with pytest.raises(MorphError, match="leaves no room for an answer"):
        trainer_of("SFT", tiny_dir, rows, folder, max_length=BUDGET)


@pytest.mark.parametrize(
    ("completion", "reference", "f1"),
    [
        ("The Denver Broncos.", "denver broncos", 1),
        ("in New York City", "York, York", 2 * (1 / 4) * (1 / 2) / (1 / 4 + 1 / 2)),
        ("", "308", 0),
        ("東京都", "東京", 0.8),
    ],
)
def test_f1_is_squads(completion, reference, f1):
    assert answer_f1(completion, reference) == pytest.approx(f1)
