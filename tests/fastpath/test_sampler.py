"""The sampler against Transformers' `generate`."""

import random

import pytest
import torch
from scipy.stats import chisquare

from morph_trl.fastpath.sampler import generate, unmatched_options
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.architectures import ARCHITECTURES
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.tiny import tiny_model
from tests.trainers.sides import with_lora

RNG = random.Random(0)
PROMPTS = [[5, 6, 7, *RNG.choices(range(3, 300), k=RNG.randint(0, 9))] for _ in range(6)]
PROMPTS += [PROMPTS[0], [9]]
STOPS = list(range(3, 300, 9))


def one_by_one(model, steps):
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    return [model.generate(input_ids=torch.tensor([p]), **options)[0, len(p) :].tolist() for p in PROMPTS]


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gemma2"])
def test_greedy_text_is_that_of_generate(arch):
    model = with_lora(varied_model(arch)).eval()
    expected = one_by_one(model, 14)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    assert generate(model, PROMPTS, Sampling(14, STOPS), batch_size=5) == expected
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert one_by_one(model, 14) == expected


@pytest.mark.parametrize("options", [{"use_dora": True}, {"trainable_token_indices": [5, 6, 12]}, {"use_rslora": True}])
def test_other_kinds_of_lora(options):
    model = with_lora(tiny_model(initializer_range=0.1, tie_word_embeddings=True), **options).eval()
    for name, parameter in model.named_parameters():
        if "trainable_tokens" in name:
            torch.nn.init.normal_(parameter, std=0.2)
    assert generate(model, PROMPTS, Sampling(14, STOPS)) == one_by_one(model, 14)
    with model.disable_adapter():
        assert generate(model, PROMPTS, Sampling(14, STOPS)) == one_by_one(model, 14)


def test_a_prefix_is_computed_once_and_ended_rows_leave():
    model, sizes = varied_model("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    completions = generate(model, PROMPTS, Sampling(14, STOPS), drafts=False)
    assert len({len(completion) for completion in completions}) > 2
    assert sizes[0] == len({tuple(prompt[: end + 1]) for prompt in PROMPTS for end in range(len(prompt))})
    # The repeated prompt is decoded once, from the step where that spares a fifth of the rows.
    running = [[tuple(p) for p, c in zip(PROMPTS, completions, strict=True) if len(c) > step] for step in range(1, 14)]
    assert sizes[1:] == [len(set(r)) if len(set(r)) <= 0.8 * len(r) else len(r) for r in running if r]
    assert model.training


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.0}, {"temperature": 0.7, "top_k": 9}, {"temperature": 1.3, "top_p": 0.6, "min_p": 0.05}],
)
def test_samples_follow_the_distribution_of_generate(options):
    model, count = tiny_model(initializer_range=0.4).eval(), 4000
    settings = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True} | options
    scores = model.generate(torch.tensor([PROMPTS[0]]), max_new_tokens=1, **settings).scores[0][0]
    expected = scores.double().softmax(0) * count
    torch.manual_seed(0)
    drawn = generate(model, [PROMPTS[0]] * count, Sampling(1, [], **options), batch_size=count)
    found = torch.bincount(torch.tensor(drawn).flatten(), minlength=len(expected)).double()
    assert found[expected == 0].sum() == 0
    bins = torch.where(expected >= 8, torch.arange(len(expected)), expected.argmax())  # pool the rare tokens
    found, expected = (torch.bincount(bins, x)[bins.unique()] for x in (found, expected))
    assert len(found) > 2 and chisquare(found, expected).pvalue > 0.01


def test_settings_that_the_sampler_lacks_are_named():
    defaults = tiny_model().generation_config
    assert unmatched_options(defaults, {"do_sample": True, "repetition_penalty": 1.0, "min_p": None, "top_k": 4}) == []
    defaults.suppress_tokens = [4]
    assert unmatched_options(defaults, {"repetition_penalty": 1.2}) == ["`suppress_tokens`", "`repetition_penalty`"]


def test_a_prompt_beyond_the_models_positions_is_refused():
    with pytest.raises(MorphError, match="1030 positions"):
        generate(tiny_model("gpt2"), [[5] * 1020], Sampling(11, []))
