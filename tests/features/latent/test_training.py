import math
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from morph_trl import LatentConfig, LatentTrainer, MorphConfig, MorphSFTConfig, MorphSFTTrainer, load_model
from morph_trl.features.latent.rows import LatentRows, Worked, as_answered, chunks
from morph_trl.features.latent.targets import infonce, similarities
from morph_trl.features.latent.wiring import latent_loop
from morph_trl.models.quantization import four_bit
from morph_trl.utils.errors import MorphError
from tests.tiny import tiny_model, tiny_tokenizer

SUMS = [(1, 2, 3), (2, 1, 3), (40, 5, 6), (7, 80, 900), (3, 3, 3), (10, 2, 5)]
ROWS = Dataset.from_list(
    [
        {
            "question": f"What is {a} + {b} + {c}?",
            "answer": f"{a} + {b} = {a + b}\n+ {c} = {a + b + c}\n#### {a + b + c}",
        }
        for a, b, c in SUMS
    ]
)
COMMON = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "per_device_train_batch_size": 6}
COMMON["activation_checkpointing"] = False
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 2}


def trainer_for(folder, model=None, rows=ROWS, extra=None, **settings):
    tokenizer = tiny_tokenizer(chat=False)
    args = LatentConfig(str(folder), **COMMON | SGD | {"num_latents": 2} | settings)
    model = model or tiny_model(tokenizer=tokenizer)
    return LatentTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **extra or {})


def weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}


def logged(trainer, key):
    return [entry.get(key) for entry in trainer.state.log_history if "loss" in entry]


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}


@pytest.mark.parametrize("arch", ["gpt2", "mixtral"])
def test_no_latents_equals_plain_sft(tmp_path, arch):
    tokenizer = tiny_tokenizer(chat=False)
    ours = trainer_for(tmp_path, tiny_model(arch, tokenizer), num_latents=0)
    rows = [{"prompt": f"Q: {row['question']}\nA:", "completion": f" {row['answer']}"} for row in ROWS]
    args = SFTConfig(str(tmp_path), bf16=False, use_cpu=True, **COMMON | SGD)
    theirs = SFTTrainer(tiny_model(arch, tokenizer), args, None, Dataset.from_list(rows), None, tokenizer)
    ours.train(), theirs.train()
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=1e-5)
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_infonce_by_hand():
    # Cosines of 0.6 with the own target, and 0.8 and -0.6 with the negatives. The last candidate does not count.
    latent, candidates = torch.tensor([3.0, 4.0]), torch.tensor([[2.0, 0], [0, 1], [-1, 0], [3, 4]])
    loss, found = infonce(latent, candidates, torch.tensor([True, True, True, False]), temperature=0.5)
    assert loss.item() == pytest.approx(0.948774, abs=1e-5)  # ln(1 + e^0.4 + e^-2.4)
    assert not found
    loss, found = infonce(latent, candidates, torch.tensor([True, False, True, False]), temperature=0.5)
    assert found and loss.item() == pytest.approx(math.log(1 + math.exp(-2.4)))


def test_similarities_show_each_kind_of_collapse():
    same_rows = torch.eye(2).expand(3, 2, 2)
    assert [x.mean() for x in similarities(same_rows).values()] == [0, 1]
    assert [x.mean() for x in similarities(same_rows.transpose(0, 1)).values()] == [1, 0]


def test_targets_are_the_frozen_bases_and_negatives_are_other_texts(tmp_path):
    tokenizer = tiny_tokenizer(chat=False)
    changed = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)}
    targets = trainer_for(tmp_path, extra=changed, latent_target="final", num_negatives=2).targets
    base = tiny_model(tokenizer=tokenizer).model
    texts = [tokenizer(f"#### {sum(terms)}", return_tensors="pt")["input_ids"] for terms in SUMS]
    means = torch.stack([base(ids).last_hidden_state[0].mean(0) for ids in texts])
    torch.testing.assert_close(targets.vectors[targets.places[:, 0]], means - means[1:].mean(0))

    assert len(targets.vectors) == 5  # the first two rows share theirs
    drawn = [targets.candidates(range(6), step)[0][:, 0].tolist() for step in range(30)]
    assert all(len(set(row)) == 3 for step in drawn for row in step)
    assert {index for step in drawn for index in step[0][1:]} == set(range(5)) - {drawn[0][1][0]}
    assert targets.candidates([4], 7)[0][0, 0].tolist() == drawn[7][4]


def test_a_target_that_all_rows_share_is_not_counted_as_retrieved(tmp_path):
    digits = Dataset.from_dict({"prompt": list("abc"), "completion": list("123")})
    targets = trainer_for(tmp_path, rows=digits).targets
    losses, found = targets.loss(torch.zeros(3, 2, 32), [0, 1, 2], step=0)
    assert losses.tolist() == pytest.approx([math.log(3)] * 3) and found.tolist() == [False] * 3


@pytest.mark.parametrize("target", ["chunks", "full"])
def test_the_loss_does_not_depend_on_how_a_batch_is_split(tmp_path, target):
    settings = {"latent_target": target, "num_negatives": 2, "infonce_weight": 0.5, "learning_rate": 0.01}
    whole = trainer_for(tmp_path, **settings)
    split = trainer_for(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, **settings)
    whole.train(), split.train()
    parts = zip(logged(whole, "lm_loss"), logged(whole, "infonce_loss"), strict=True)
    assert logged(split, "loss") == pytest.approx([lm + 0.5 * term for lm, term in parts], abs=1e-4)
    torch.testing.assert_close(weights(split), weights(whole))


@pytest.mark.parametrize("kind", ["whole", "4-bit"])
def test_a_curriculum_resumes_exactly_and_the_saved_model_is_the_trained_one(tmp_path, tiny_base_dir, kind):
    def run(folder, resume=None):
        extra = lora() | {"quantization_config": four_bit("float32")} if kind == "4-bit" else {}
        settings = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4, "per_device_train_batch_size": 4}
        settings |= {"save_strategy": "steps", "save_steps": 2, "curriculum_steps": 0.5, "num_negatives": 2}
        settings["activation_checkpointing"] = kind == "4-bit"
        trainer = trainer_for(tmp_path / folder, tiny_base_dir, extra=extra, **settings)
        before = weights(trainer)
        trainer.train(resume)
        loop = {name: w for name, w in weights(trainer).items() if "latent_loop" in name}
        assert all(not torch.equal(w, before[name].to(w.device)) for name, w in loop.items())
        return trainer

    whole = run("whole")
    assert logged(whole, "num_latents") == [0, 1, 2, 2]
    assert [value is None for value in logged(whole, "retrieval_accuracy")] == [True, False, False, False]
    torch.testing.assert_close(weights(run("rest", f"{tmp_path}/whole/checkpoint-2")), weights(whole), atol=0, rtol=0)
    assert load_model(tmp_path / "whole/checkpoint-2")[0].latent_loop.num_latents == 1
    if kind == "whole":
        ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(load_model(tmp_path / "whole/checkpoint-4")[0](ids).logits, whole.model(ids).logits)


def test_training_goes_on_in_a_saved_loop_and_other_trainers_refuse_it(tmp_path):
    first = trainer_for(tmp_path)
    first.train()
    first.save_model()
    for model in (str(tmp_path), load_model(tmp_path)[0]):
        with pytest.raises(MorphError, match="reasons in latents"):
            MorphSFTTrainer(model, MorphSFTConfig(str(tmp_path / "sft")), train_dataset=ROWS)
        with pytest.raises(MorphError, match="questions with answers"):  # which must not cost the model its loop
            trainer_for(tmp_path / "more", model, Dataset.from_dict({"text": ["a"]}))
        second = trainer_for(tmp_path / "more", model, extra=lora(), num_latents=3)
        torch.testing.assert_close(second.loop.state_dict(), first.loop.state_dict())
        assert second.loop.num_latents == 3 and all(weight.requires_grad for weight in second.loop.parameters())
    trainer_for(tmp_path, num_latents=0).save_model()
    assert latent_loop(load_model(tmp_path)[0]) is None


def test_the_best_checkpoint_brings_its_own_projector(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    each = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = trainer_for(tmp_path, extra={"eval_dataset": ROWS}, **best | each)
    trainer.train()
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-1"
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_compute_metrics_gets_the_logits_of_the_loop(tmp_path):
    def loss_of(found):
        logits, labels = torch.tensor(found.predictions[:, :-1]), torch.tensor(found.label_ids[:, 1:])
        return {"again": torch.nn.functional.cross_entropy(logits.mT, labels).item()}

    metrics = trainer_for(tmp_path, extra={"compute_metrics": loss_of}, bottleneck=True).evaluate(ROWS)
    assert metrics["eval_again"] == pytest.approx(metrics["eval_loss"], abs=1e-5)


def texts_of(rows, tokenizer, row, stage=-1):
    example = rows.example(row, stage)
    start = example["labels"].count(-100)
    return tokenizer.decode(example["input_ids"][:start]), tokenizer.decode(example["labels"][start:])


def test_prompts_have_no_chat_template_and_stages_drop_steps_from_the_front(tmp_path):
    tokenizer = tiny_tokenizer()
    rows = LatentRows(ROWS, tokenizer, LatentConfig(str(tmp_path), num_latents=2, curriculum_steps=9))
    answers = [" 1 + 2 = 3\n+ 3 = 6\n#### 6", " + 3 = 6\n#### 6", " #### 6"]
    expected = [("Q: What is 1 + 2 + 3?\nA:", f"{answer}<|im_end|>") for answer in answers]
    assert [texts_of(rows, tokenizer, 0, stage) for stage in range(3)] == expected
    direct = Dataset.from_list([{"prompt": "Q: What is 1 + 2 + 3?\nA:", "completion": answers[0]}])
    assert (
        texts_of(LatentRows(direct, tokenizer, LatentConfig(str(tmp_path), answer_only=True)), tokenizer, 0)
        == (expected[-1])
    )


def test_a_model_that_writes_no_steps_is_compared_with_final_answers():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b\n#### 1"}]
    plain, spoken = Dataset.from_dict({"completion": ["b\n#### 1"]}), Dataset.from_dict({"messages": [turns]})
    assert as_answered(plain, {"answer_only": True})[0] == {"completion": "#### 1"}
    assert [turn["content"] for turn in as_answered(spoken, {"curriculum_steps": 5})[0]["messages"]] == ["a", "#### 1"]
    assert as_answered(plain, {})[0] == plain[0]


def test_a_cut_prompt_keeps_its_ending_a_cut_answer_has_no_eos_and_both_are_counted(tmp_path):
    tokenizer = tiny_tokenizer()
    data = Dataset.from_dict({"prompt": ["a", "why " * 40, "how " * 40], "completion": ["so " * 40, "1", "2"]})
    rows = LatentRows(data, tokenizer, LatentConfig(str(tmp_path), max_prompt_length=12, max_answer_length=5))
    prompt, answer = texts_of(rows, tokenizer, 1)
    assert prompt.startswith("Q: why") and prompt.endswith("\nA:") and len(rows.prompts[1]) == 12
    assert answer == " 1<|im_end|>"
    assert len(rows.answers[0][0]) == 5 and tokenizer.eos_token_id not in rows.answers[0][0]
    assert "2 prompts are cut at 12" in rows.notes and "1 answers at 5" in rows.notes


@pytest.mark.parametrize(
    ("text", "half", "none", "final"),
    [
        ("2 * 3 = 6\n6 + 1 = 7\nThe answer is 7.", "6 + 1 = 7\nThe answer is 7.", "The answer is 7.", "#### 7"),
        ("We have $x=1$. So $y=\\boxed{2x}$.", "So $y=\\boxed{2x}$.", "\\boxed{2x}", "#### 2x"),
        ("42", "42", "42", "#### 42"),
    ],
)
def test_worked_answers(text, half, none, final):
    worked = Worked.of(text)
    assert [worked.without(share, 2) for share in range(3)] == [text, half, none]
    assert (worked.targets("final", 2), worked.targets("full", 2)) == ([final], [text])


@given(st.text("ab \n", max_size=20), st.integers(1, 8))
def test_chunks_cover_the_text_with_the_longer_ones_first(text, count):
    parts = ["" if part == "<pad>" else part for part in chunks(text, count)]
    assert "".join(parts) == text and "" not in chunks(text, count)
    assert [len(part) for part in parts] == [len(text) // count + (k < len(text) % count) for k in range(count)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_latents": -1}, "`num_latents` must be"),
        ({"latent_target": "chunk"}, "chunks"),
        ({"infonce_temperature": 0}, "above 0"),
        ({"num_latents": 0, "bottleneck": True}, "need latents"),
        ({"answer_only": True, "curriculum_steps": 5}, "Give one"),
        ({"packing": True}, "packing"),
        ({"template": "chatml"}, "template"),
        ({"activation_checkpointing_kwargs": {"use_reentrant": True}}, "use_reentrant"),
        ({"extra": {"peft_config": MorphConfig(components=["memory"])}}, "components"),
        ({"rows": Dataset.from_dict({"text": ["a"]})}, "questions with answers"),
        ({"rows": ROWS.to_iterable_dataset()}, "a stream"),
    ],
)
def test_mistakes_are_refused(tmp_path, settings, message):
    with pytest.raises(MorphError, match=message):
        trainer_for(tmp_path, **settings)
