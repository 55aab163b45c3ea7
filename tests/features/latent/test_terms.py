"""The loss on each step, self-distillation, targets by step and pause tokens."""

import json
import re

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch.nn.functional import cross_entropy, smooth_l1_loss

from morph_trl import LatentConfig, load_model
from morph_trl.features.latent.results import result_of
from morph_trl.features.latent.rows import Worked
from morph_trl.features.latent.thoughts import decode_latents
from morph_trl.features.latent.wiring import detach, latent_loop
from morph_trl.utils.errors import MorphError
from tests.features.latent.plain import plain_logits
from tests.features.latent.test_training import ROWS, logged, lora, trainer_for, weights
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

ALONE = {"answer_only": True, "infonce_weight": 0}
ALL = {"answer_only": True, "step_weight": 1, "result_weight": 2, "written_weight": 1, "self_distillation_weight": 5}


def test_a_latent_stands_for_a_note_a_line_or_several():
    gsm8k = Worked.of("Half is 48/2 = <<48/2=24>>24.\nThat is many.\nIn all <<48+24=72>>72.\n#### 72")
    assert gsm8k.latent_steps(3) == ["48/2=24", "48+24=72", ""]
    assert Worked.of("a\nb\nc\n#### 1").latent_steps(2) == ["a\nb", "c"]
    assert Worked.of("It is 2. Add 1. The answer is 3.").latent_steps(2) == ["It is 2.", "Add 1."]
    openings = [Worked.of(text).before_value() for text in ("x\n#### 1,200", "x\nThe answer is 3.", "7")]
    assert openings == ["####", "The answer is", ""]


@given(st.integers(0, 12), st.integers(1, 12))
def test_every_step_goes_to_one_latent_in_order(steps, count):
    lines = [f"step {n}" for n in range(steps)]
    parts = Worked.of("\n".join([*lines, "#### 1"])).latent_steps(count)
    assert len(parts) == count and "\n".join(parts).split("\n")[:steps] == lines and all(parts[:steps])


@pytest.mark.parametrize(("bottleneck", "result"), [(False, 0), (True, 0), (False, 2)])
def test_the_written_and_distillation_losses_equal_those_of_each_row_alone(bottleneck, result, tmp_path):
    trainer = trainer_for(
        tmp_path,
        **ALL | {"result_weight": result},
        infonce_weight=0,
        max_steps=1,
        learning_rate=0,
        bottleneck=bottleneck,
    )
    trainer.train()
    lm, tokenizer, written, distances = trainer.model, trainer.processing_class, [], []
    embed = lm.get_input_embeddings()

    def run(*parts):
        loop = detach(lm)
        inputs = torch.cat([embed(torch.tensor([x])) if isinstance(x, list) else x for x in parts], 1)
        output = type(lm).forward(lm, inputs_embeds=inputs, output_hidden_states=True)
        lm.latent_loop = loop
        return output.logits[0], torch.stack([layer[0, -1] for layer in output.hidden_states[1:]])

    for prompt, row in zip(trainer.rows.prompts, ROWS, strict=True):
        first, _, closing = row["answer"].split("\n")  # the last step is dropped
        answer = [*tokenizer.encode(f" {first}\n{closing}"), tokenizer.eos_token_id]
        skipped = bool(result)  # the prompt's last state then holds the first result
        written.append(
            cross_entropy(run(prompt, answer)[0][len(prompt) - 1 + skipped : -1], torch.tensor(answer[skipped:]))
        )
        teacher = run(prompt, tokenizer.encode(f" {first}\n####"))[1]
        context = [*[prompt] * (not bottleneck), plain_logits(lm, prompt, [])[1]]
        student = run(*context, tokenizer.encode(" ####"))[1]
        distances.append((smooth_l1_loss(student, teacher, reduction="none").mean(1) / teacher.std(1)).mean())
    for name, values in (("written_loss", written), ("self_distillation_loss", distances)):
        assert logged(trainer, name) == pytest.approx([torch.stack(values).mean().item()], rel=1e-4)
    parts = [
        logged(trainer, f"{name}_loss")[0] or 0 for name in ("lm", "step", "written", "self_distillation", "result")
    ]
    assert logged(trainer, "loss") == pytest.approx([sum(parts[:3]) + 5 * parts[3] + result * parts[4]], rel=1e-4)


@pytest.mark.parametrize(
    ("step", "result"), [("48/2=24", "24"), ("5 - 8 = -3", "-3"), ("So it costs $1,200.50.", "1,200.50"), ("Done.", "")]
)
def test_a_steps_result_is_its_last_number(step, result):
    assert result_of(step) == result


def test_the_head_reads_each_result_from_the_state_before_its_latent(tmp_path):
    trainer = trainer_for(tmp_path, **ALONE, result_weight=1, num_latents=3, max_steps=1, learning_rate=0)
    trainer.train()
    lm, losses = trainer.model, []
    for prompt, row in zip(trainer.rows.prompts, ROWS, strict=True):
        latents, own = plain_logits(lm, prompt, [])[1], []
        for k, step in enumerate(row["answer"].split("\n")[:2]):  # the third latent has no step
            log_probs = plain_logits(lm, prompt, [], latents[:, :k])[0][0].log_softmax(0)
            own.append(-log_probs[trainer.processing_class.encode(re.findall(r"\d+", step)[-1])].mean())
        losses.append(torch.stack(own).mean())
    assert logged(trainer, "result_loss") == pytest.approx([torch.stack(losses).mean().item()], rel=1e-4)


@pytest.mark.parametrize("settings", [{"activation_checkpointing": True}, {"fast_path": False}, "accumulated"])
@pytest.mark.parametrize("adapted", [False, True])
def test_batching_and_checkpointing_change_no_term(settings, adapted, tmp_path):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    found = []
    for own in ({}, split if settings == "accumulated" else settings):
        trainer = trainer_for(tmp_path, extra=lora() if adapted else {}, **ALL | own, latent_target="steps")
        trainer.train()
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


def test_the_decoder_learns_each_step_and_is_saved_but_takes_no_part_in_answering(tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 150, "lr_scheduler_type": "constant"}
    model = tiny_model(tokenizer=tiny_tokenizer(chat=False), initializer_range=0.15)
    trainer = trainer_for(tmp_path, model, **ALONE, step_weight=1, num_latents=3, max_grad_norm=1, **settings)
    trainer.train()
    trainer.save_model()
    model, tokenizer = load_model(tmp_path)
    expected = [[*row["answer"].split("\n")[:2], ""] for row in ROWS]
    assert decode_latents(model, tokenizer, trainer.rows.prompts) == expected
    assert logged(trainer, "step_accuracy")[::149] == [0, 1]
    ids = torch.tensor(trainer.rows.prompts[:1], device=model.device)
    logits, latent_loop(model).decoder = model(ids).logits, None
    assert model(ids).logits.equal(logits)


def test_a_run_with_every_term_resumes_exactly(tmp_path):
    found = []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        settings = {"answer_only": False, "curriculum_steps": 2, "max_steps": 4, "save_strategy": "steps"}
        trainer = trainer_for(tmp_path, **ALL | settings, save_steps=2, optim="adamw_torch", learning_rate=0.01)
        trainer.train(checkpoint)
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(("settings", "version"), [({}, 1), ({"step_weight": 1}, 2), ({"pause_tokens": True}, 2)])
def test_only_a_loop_with_new_parts_has_the_new_format(settings, version, tmp_path):
    trainer = trainer_for(tmp_path, **ALONE, **settings)
    trainer.save_model()
    with safe_open(tmp_path / "latent.safetensors", "pt") as saved:
        assert json.loads(saved.metadata()["latent"])["format_version"] == version
    torch.testing.assert_close(latent_loop(load_model(tmp_path)[0]).state_dict(), trainer.loop.state_dict())


def test_pause_tokens_are_the_same_inputs_for_every_prompt(tmp_path):
    trainer = trainer_for(tmp_path, **ALONE, pause_tokens=True)
    before = trainer.loop.pauses.weight.detach().clone()
    trainer.train()
    assert logged(trainer, "similarity_between_rows") == pytest.approx([1, 1])
    assert not trainer.loop.pauses.weight.equal(before)
    prompt, pauses = trainer.rows.prompts[0], trainer.loop(trainer.loop.pauses.weight)[None]
    expected = plain_logits(trainer.model, prompt, [], pauses)[0][-1]
    torch.testing.assert_close(trainer.model(torch.tensor([prompt])).logits[0, -1], expected)


def test_a_stage_that_ends_in_other_words_is_not_self_distilled(tmp_path):
    rows = Dataset.from_list([{"question": "How many?", "answer": "Add.\nThere are $\\boxed{12}$ ways."}])
    found = trainer_for(tmp_path, rows=rows, **ALL | {"answer_only": False}, curriculum_steps=2, infonce_weight=0).rows
    assert found.tail(0, 1) == 0
    assert tiny_tokenizer(chat=False).decode(found.answers[2][0][-found.tail(0, 2) : -1]) == "12}"


def test_another_model_can_encode_the_targets(tmp_path):
    trained = trainer_for(tmp_path / "written", num_latents=0, extra=lora(), model=str(save_tiny(tmp_path, chat=False)))
    trained.train()
    trained.save_model()
    own, other = (
        trainer_for(tmp_path / "x", str(tmp_path), latent_target="steps", target_encoder=path).targets.vectors
        for path in (None, str(tmp_path / "written"))
    )
    assert own.shape == other.shape and not torch.allclose(own, other)  # its adapter counts
    with pytest.raises(MorphError, match="its width is 64"):
        trainer_for(tmp_path / "x", target_encoder=str(save_tiny(tmp_path / "wide", hidden_size=64)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step_weight": 1, "num_latents": 0}, "needs latents"),
        ({"step_weight": -1}, "a number from 0"),
        ({"written_weight": 1}, "both forms are written"),
        ({"self_distillation_weight": 1, "answer_only": True}, "needs a `written_weight`"),
        ({"target_encoder": "x", "infonce_weight": 0}, "no effect"),
        ({"pause_tokens": True}, "hold nothing of a row"),
    ],
)
def test_a_term_that_could_do_nothing_is_refused(settings, message):
    with pytest.raises(MorphError, match=message):
        LatentConfig(**settings)
