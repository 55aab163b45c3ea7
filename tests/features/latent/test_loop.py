import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from morph_trl import load_model
from morph_trl.fastpath.sampler import Sampler, generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.features.latent.loop import LATENT_FILE
from morph_trl.features.latent.scoring import score_answers
from morph_trl.models.architectures import ARCHITECTURES
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.features.latent.plain import (
    ANSWERS,
    PROMPTS,
    batch_of,
    plain_greedy,
    plain_log_prob,
    plain_logits,
    with_loop,
)
from tests.tiny import tiny_model, tiny_tokenizer


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def adapted(model):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize(
    ("arch", "variant"),
    [(arch, "") for arch in ARCHITECTURES]
    + [("llama", variant) for variant in ("checkpointing", "lora checkpointing", "bottleneck checkpointing", "slow")]
    + [("gpt2", "bottleneck")],
)
def test_the_cached_loop_equals_one_that_recomputes_everything(arch, variant):
    lm = varied_model(arch)
    model = adapted(lm) if "lora" in variant else lm
    with_loop(model, bottleneck="bottleneck" in variant)
    expected = -sum(plain_log_prob(model, *row) for row in zip(PROMPTS, ANSWERS, strict=True)) / sum(map(len, ANSWERS))
    wanted = gradients(model, expected)
    if "checkpointing" in variant:
        lm.activation_checkpointing_enable()
    runs = []
    next(m for m in lm.modules() if hasattr(m, "is_causal")).register_forward_pre_hook(lambda _, x: runs.append(x))
    loss = score_answers(lm.train(), *batch_of(), fast=variant != "slow").loss
    found = gradients(model, loss)
    assert len(runs) == 5 * (1 + ("checkpointing" in variant))  # the prompt once, three latents, the answer
    torch.testing.assert_close(loss, expected)
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4 * float(theirs.abs().max()) + 1e-6, rtol=0)


@pytest.mark.parametrize("arch", ["gpt2", "mistral"])
def test_a_row_does_not_depend_on_its_padding_or_its_neighbours(arch):
    with_loop(model := varied_model(arch))
    together = score_answers(model, *batch_of(left=3, right=2))
    for row, (prompt, answer) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        alone = score_answers(model, *batch_of([prompt], [answer]))
        torch.testing.assert_close(together.log_probs[row, together.label_mask[row]], alone.log_probs[alone.label_mask])
        torch.testing.assert_close(together.latents[row], alone.latents[0])


@pytest.mark.parametrize("arch", ["gpt2", "llama"])
@pytest.mark.parametrize("bottleneck", [True, False])
def test_with_fixed_latents_the_prompt_reaches_the_answer_only_without_the_bottleneck(arch, bottleneck):
    loop = with_loop(model := varied_model(arch), bottleneck=bottleneck)
    batch = batch_of(answers=[ANSWERS[1]] * 3)
    free = score_answers(model, *batch).log_probs
    loop.replacement = lambda _, latents: latents[:1].expand_as(latents)
    fixed = score_answers(model, *batch).log_probs
    assert not torch.allclose(free[0], free[1], atol=1e-4)
    assert torch.allclose(fixed, fixed[:1], atol=1e-6) == bottleneck


@pytest.mark.parametrize("bottleneck", [True, False])
def test_every_way_to_run_the_model_runs_the_loop(bottleneck):
    model = adapted(varied_model("mistral")).eval()
    ids, real, labels = batch_of()
    asked = {"input_ids": ids[:, :7], "attention_mask": real[:, :7].long(), "max_new_tokens": 4, "eos_token_id": None}
    with model.disable_adapter():
        base = model.generate(**asked)
    with_loop(model, bottleneck=bottleneck)
    expected = [plain_greedy(model, prompt, 4) for prompt in PROMPTS]
    assert model.generate(**asked)[:, 7:].tolist() == expected
    assert copy.deepcopy(model).generate(**asked, use_cache=True)[:, 7:].tolist() == expected
    stop = expected[1][1]
    ended = [row[: row.index(stop) + 1] if stop in row else row for row in expected]
    assert generate(model, PROMPTS * 2, Sampling(4, [stop])) == ended * 2
    with model.disable_adapter():
        assert torch.equal(model.generate(**asked), base)

    log_probs = torch.stack([plain_log_prob(model, *row) for row in zip(PROMPTS, ANSWERS, strict=True)])
    rows = [{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    torch.testing.assert_close(torch.tensor(sequence_log_probs(model, rows)), log_probs)
    torch.testing.assert_close(model(ids, attention_mask=real, labels=labels).loss, -log_probs.sum() / 8)
    torch.testing.assert_close(model(ids[:1, :7]).logits[0, -1:], plain_logits(model, PROMPTS[0], [])[0])


def test_each_answer_of_a_conversation_is_scored_after_its_own_loop():
    with_loop(model := varied_model("llama"))
    row = {"input_ids": [5, 6, 7, 8, 9, 10], "labels": [-100, -100, 7, -100, 9, 10]}
    expected = plain_log_prob(model, [5, 6], [7]) + plain_log_prob(model, [5, 6, 7, 8], [9, 10])
    assert sequence_log_probs(model, [row]) == pytest.approx([expected.item()], abs=1e-4)


def test_beam_search_scores_are_those_of_the_loop():
    with_loop(model := varied_model("llama").eval())
    options = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0, "output_scores": True}
    found = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=4, return_dict_in_generate=True, **options)
    expected = [plain_log_prob(model, PROMPTS[0], row[7:]) for row in found.sequences.tolist()]
    torch.testing.assert_close(found.sequences_scores, torch.stack(expected))


def test_what_would_skip_the_loop_is_refused():
    with_loop(model := tiny_model())
    ids = torch.tensor(PROMPTS[:1])
    with pytest.raises(MorphError, match="without its loop"):
        model.model(ids)
    with pytest.raises(MorphError, match="not `inputs_embeds`"):
        model(inputs_embeds=torch.zeros(1, 2, 32))
    with pytest.raises(MorphError, match="prompt_lookup_num_tokens"):
        model.generate(ids, prompt_lookup_num_tokens=2)
    with pytest.raises(MorphError, match="a row has none"):
        model(ids, labels=ids)


def test_the_loop_is_saved_beside_ordinary_weights_and_a_bad_file_is_named(tmp_path):
    with_loop(model := varied_model("llama"), 2, bottleneck=True)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    ids = torch.tensor(PROMPTS[:1])
    torch.testing.assert_close(load_model(tmp_path)[0](ids).logits, model(ids).logits)

    file = tmp_path / LATENT_FILE
    save_file({k: v.clone() for k, v in load_file(file).items()}, file, {"latent": '{"format_version": 3}'})
    with pytest.raises(MorphError, match="has format 3"):
        load_model(tmp_path)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(MorphError, match="damaged"):
        load_model(tmp_path)


def test_the_sampler_runs_the_loop_on_its_direct_layers(monkeypatch):
    model = tiny_model(initializer_range=0.3).eval()
    with_loop(model)
    expected = [plain_greedy(model, prompt, 16) for prompt in PROMPTS]
    if model.device.type == "cpu":
        monkeypatch.setattr("morph_trl.features.latent.context.run_backbone", None)
    assert Sampler(model, "exact").generate(PROMPTS, Sampling(16, [-1])) == expected
