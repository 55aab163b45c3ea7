"""The reasoner's `lookup: pointer`."""

from random import Random

import pytest
import torch

from morph_trl import MorphConfig, load_model
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.features.components.models import fresh, labelled_rows, part, stirred
from tests.features.components.test_contract import assert_generation_equals_the_full_pass, close, logits
from tests.tiny import tiny_model
from tests.trainers.sides import assert_same, train

POINTER = {"reasoner": {"lookup": "pointer"}}
NAMES = ["reasoner", "depth_module"]
LINK, COMMA, ASK = 10, 11, 12


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_it_starts_as_the_base_and_generates_what_its_full_pass_gives(arch):
    row = list(range(5, 20))
    close(logits(fresh(NAMES, arch, **POINTER), row), logits(varied_model(arch).eval(), row))
    assert_generation_equals_the_full_pass(stirred(NAMES, arch, **POINTER), NAMES)


def test_it_trains_alike_on_both_paths(tmp_path):
    options = {"data": labelled_rows(), "activation_checkpointing": True}
    sides = [{"max_tokens_per_pass": 40}, {"fast_path": False}]
    fast, plain = (train("sft", True, tmp_path, model=stirred(NAMES, **POINTER), **options, **side) for side in sides)
    assert_same(fast, plain)
    own = [name for name in fast.gradients[0] if ".pointer." in name]
    assert len(own) == 9 and all(fast.gradients[0][name].any() for name in own)


def test_it_computes_the_same_after_saving(tiny_dir, tmp_path):
    model, row = stirred(NAMES, base=load_model(tiny_dir)[0], **POINTER), list(range(5, 20))
    model.save_pretrained(tmp_path)
    close(logits(load_model(tmp_path)[0], row), logits(model, row))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("hops", [1, 2, 5])
def test_told_which_token_links_a_fact_it_answers_with_the_end_of_the_chain(hops, tied):
    base = tiny_model("llama", hidden_size=256, tie_word_embeddings=tied, num_hidden_layers=1)
    model = fresh(["reasoner"], base=base, reasoner={"lookup": "pointer", "width": 240, "iterations": hops})
    pointer, table = part(model, "reasoner").pointer, model.get_input_embeddings().weight
    with torch.no_grad():
        pointer.salience.weight[1] = 0.7 * table[LINK] / table[LINK].norm()
        pointer.first.bias[1], pointer.move.bias[0], pointer.gate.bias[0] = 20, 20, 1000
    rng = Random(hops)
    for _ in range(10):
        names = rng.sample(range(20, 200), 2 * (hops + 1))
        chains = names[: hops + 1], names[hops + 1 :]
        facts = [[chain[i], LINK, chain[i + 1], COMMA] for chain in chains for i in range(hops)]
        rng.shuffle(facts)
        assert logits(model, [*sum(facts, []), chains[0][0], ASK])[-1].argmax() == chains[0][-1]


@pytest.mark.parametrize("options", [{"heads": 4}, {"ramp": 0.1}, {"lookup": "other"}])
def test_options_that_it_would_ignore_are_refused(options):
    with pytest.raises(MorphError, match=f"`{next(iter(options))}` of the component reasoner"):
        MorphConfig(components={"reasoner": {"lookup": "pointer"} | options})
