"""What holds for each component, and for all together."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from morph_trl import load_model
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.features.components import mark, switched_off, token_statistics, verifier_probabilities
from morph_trl.models.architectures import ARCHITECTURES
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.features.components.models import ALL, TOKENIZER, fresh, ids_of, labelled_rows, names_for, stirred
from tests.tiny import save_tiny
from tests.trainers.sides import assert_same, train

CASES = [(case, "llama") for case in (*ALL, "all")] + [("all", "qwen2"), ("all", "gpt2")]
PROMPTS = [ids_of(text) for text in ("def f(x):\n    y = [x, 'a", "def f(x): # so", "Hi")]
ANSWERS = [ids_of(text) for text in ("']\n    return", "\n (the end", " there, little cats")]
SKILLS = ["a", None, "b"]
LOSSES = {"mod", "moe_block", "depth_module", "verifier"}


def marked_rows(model, names, answers=ANSWERS):
    skills = SKILLS if "skill_module" in names else [None] * 3
    return [mark(model, *row) for row in zip(PROMPTS, answers, skills, strict=True)]


@torch.no_grad()
def logits(model, row):
    return model(input_ids=torch.tensor([row])).logits[0]


def padded(rows, left):
    width = max(map(len, rows))
    fill = [[0] * (width - len(row)) for row in rows]
    both = [
        (gap + row, gap + [1] * len(row)) if left else (row + gap, [1] * len(row) + gap)
        for gap, row in zip(fill, rows, strict=True)
    ]
    return {
        key: torch.tensor(x) for key, x in zip(("input_ids", "attention_mask"), zip(*both, strict=True), strict=True)
    }


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(("case", "arch"), CASES)
class TestEachComponent:
    def test_it_starts_as_the_base_and_is_the_base_when_disabled(self, case, arch):
        names, base = names_for(case), varied_model(arch).eval()
        new, trained = fresh(names, arch), stirred(names, arch)
        expected, row = logits(base, PROMPTS[0] + ANSWERS[0]), marked_rows(new, names)[0]
        same = len(PROMPTS[0]) - 1 if "scratchpad" in names else len(row)
        close(logits(new, row)[:same], expected[:same])
        with trained.disable_adapter():
            assert torch.equal(logits(trained, row), expected)

    def test_switching_it_off_changes_the_result_for_a_while(self, case, arch):
        names = names_for(case)
        model = stirred(names, arch)

        def result():
            if case == "verifier":
                return verifier_probabilities(model, TOKENIZER, [{"prompt": "Hi", "completion": " there"}])
            return logits(model, marked_rows(model, names)[0]).tolist()

        before = result()
        with switched_off(model, *(ALL if case == "all" else [case])):
            assert (torch.tensor(result()) - torch.tensor(before)).abs().max() > 1e-4
        assert result() == before

    def test_a_position_sees_only_the_earlier_tokens_of_its_example(self, case, arch):
        names = names_for(case)
        model = stirred(names, arch)
        examples = marked_rows(model, names)
        alone = [logits(model, row) for row in examples]
        for cut in (3, len(PROMPTS[0]), len(PROMPTS[0]) + 2):
            close(logits(model, examples[0][:cut]), alone[0][:cut])
        for left in (False, True):
            batch = padded(examples, left)
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            close(model(**batch, use_cache=left).logits[batch["attention_mask"].bool()], torch.cat(alone))
        positions = torch.cat([torch.arange(len(row)) for row in examples])[None]
        packed = model(input_ids=torch.tensor([sum(examples, [])]), position_ids=positions, use_cache=False)
        close(packed.logits[0], torch.cat(alone))

    def test_generating_with_a_cache_equals_the_full_pass(self, case, arch):
        assert_generation_equals_the_full_pass(stirred(names_for(case), arch), names_for(case))

    def test_it_trains_alike_on_both_paths(self, case, arch, tmp_path):
        names = names_for(case)
        options = {"data": labelled_rows(), "activation_checkpointing": True, "gradient_accumulation_steps": 2}
        options |= {"pad_to_multiple_of": 8, "max_steps": 2 if case == "moe_block" else 1}  # which balances from step 2
        sides = [{"max_tokens_per_pass": 40}, {"fast_path": False}]
        fast, plain = (
            train("sft", True, tmp_path, model=stirred(names, arch, mod={"target": 0.1}), **options, **side)
            for side in sides
        )
        assert fast.trainer.fast_path is not None and fast.positions < plain.positions
        assert_same(fast, plain)
        start = dict(stirred(names, arch).named_parameters())
        for name, parameter in fast.trainer.model.named_parameters():
            if ".lora_morph." in name:
                assert any(step[name].any() for step in fast.gradients) and not torch.equal(parameter, start[name]), (
                    name
                )
        assert {key.split("/")[0] for key in fast.logs[0] if key.endswith("/loss")} == LOSSES & {*names}


def assert_generation_equals_the_full_pass(model, names):
    prompts = marked_rows(model, names, [[]] * 3)
    options = {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**padded(prompts, left=True), do_sample=False, **options)
    completions = output.sequences[:, -6:].tolist()
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        close(torch.stack(output.logits)[:, index], logits(model, prompt + completion[:-1])[-6:])

    drawn = []

    class Scripted(Sampling):
        def draw(self, logits, rows):
            drawn.append(logits[rows])
            return logits[rows].argmax(-1)

    stop = completions[2][1]  # one row ends early, so that the others move in the cache
    skills = SKILLS if "skill_module" in names else None
    found = generate(model, PROMPTS, Scripted(12, [stop]), skills=skills, drafts=False)
    assert generate(model, PROMPTS, Sampling(12, [stop]), skills=skills) == found
    for prompt, completion in zip(prompts, found, strict=True):
        for step, expected in enumerate(logits(model, prompt + completion[:-1])[len(prompt) - 1 :]):
            assert (drawn[step] - expected).abs().amax(1).min() < 1e-4


@pytest.mark.parametrize("arch", sorted({*ARCHITECTURES} - {"llama", "qwen2", "gpt2"}))
def test_every_other_architecture_generates_what_its_full_pass_gives(arch):
    names = [name for name in ALL if name != "mod" or arch not in ("gemma3_text", "olmo2")]
    assert_generation_equals_the_full_pass(stirred(names, arch), names)


def test_the_stirred_model_skips_and_halts_for_some_tokens_only():
    model = stirred()
    (found,) = token_statistics(model, marked_rows(model, ALL)[:1])
    assert all(0.1 < found[f"mod/skipped_{sublayer}"].mean() < 0.9 for sublayer in ("attention", "mlp"))
    assert len(found["depth_module/iterations"].unique()) > 1


def test_long_rows_are_judged_in_small_batches_and_lack_of_memory_is_explained():
    model, shapes = stirred(["verifier"]), []
    asked = [
        {"prompt_ids": [5] * length, "completion_ids": [6 + n]} for n, length in enumerate([2100, 3, 699, 699, 699, 3])
    ]
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))):
        found = verifier_probabilities(model, TOKENIZER, asked)
    assert shapes == [(2, 4), (2, 700), (1, 700), (1, 2101)]
    assert found == pytest.approx(verifier_probabilities(model, TOKENIZER, asked, batch_size=1), abs=1e-5)

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with embedding.register_forward_pre_hook(exhausted), pytest.raises(MorphError, match="shorter rows"):
        verifier_probabilities(model, TOKENIZER, asked)


OPEN = """
import json, sys, torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
base, folder = sys.argv[1:]
for stock in (lambda: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder + "/all"),
              lambda: AutoModelForCausalLM.from_pretrained(folder + "/all")):
    try:
        stock()
        sys.exit("opened without morph_trl")
    except KeyError as error:
        assert "MORPH" in str(error)
from morph_trl import load_model
rows = json.load(open(folder + "/rows.json"))
found = {case: load_model(f"{folder}/{case}")[0](input_ids=torch.tensor([row])).logits[0] for case, row in rows.items()}
save_file(found, folder + "/logits.safetensors")
"""


def test_each_opens_in_a_new_process_and_only_with_morph_trl(tiny_dir, tmp_path):
    examples, expected = {}, {}
    for case in (*ALL, "all"):
        model = stirred(names_for(case), base=load_model(tiny_dir)[0])
        model.save_pretrained(tmp_path / case)
        examples[case] = marked_rows(model, names_for(case))[0]
        expected[case] = logits(model, examples[case])
    (tmp_path / "rows.json").write_text(json.dumps(examples))
    subprocess.run([sys.executable, "-c", OPEN, tiny_dir, tmp_path], check=True, timeout=240)
    close(load_file(tmp_path / "logits.safetensors"), expected)


@pytest.mark.parametrize("arch", ["llama", "qwen2", "gpt2"])
def test_all_start_as_a_4bit_base_and_get_gradients_through_it(arch, tmp_path):
    folder = save_tiny(tmp_path, arch)
    base, under_new, under_trained = (load_model(folder, load_in_4bit=True)[0] for _ in range(3))
    new, trained = fresh(ALL, arch, under_new), stirred(ALL, arch, under_trained)
    expected, row = logits(base, PROMPTS[0] + ANSWERS[0]), marked_rows(new, ALL)[0]
    close(logits(new, row)[: len(PROMPTS[0]) - 1], expected[: len(PROMPTS[0]) - 1])
    with trained.disable_adapter():
        close(logits(trained, row), expected)
    trained(input_ids=torch.tensor([row])).logits.square().mean().backward()
    moved = [name for name, weight in trained.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert {name for name in ALL if any(f".{name}." in path for path in moved)} == set(ALL) - {"verifier"}
