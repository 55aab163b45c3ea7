"""The verifier's `refit_epochs`."""

from random import Random

import pytest
import torch
from datasets import Dataset

from morph_trl import load_model
from morph_trl.features.components import verifier_probabilities
from morph_trl.features.components.refit import fit_head
from tests.features.components.models import TOKENIZER, fresh
from tests.trainers.sides import train


def labelled(seed, count):
    """An answer is right if it has a 7."""
    rng = Random(seed)
    answers = ["".join(rng.choices("1237", k=rng.randint(1, 4))) for _ in range(count)]
    return [{"prompt": "Pick: ", "completion": answer, "label": "7" in answer} for answer in answers]


def accuracy(model, rows):
    found = verifier_probabilities(model, TOKENIZER, rows, "none")
    return sum((p > 0.5) == row["label"] for p, row in zip(found, rows, strict=True)) / len(rows)


def test_the_fitted_head_takes_raw_states_whose_signal_is_tiny_beside_their_mean():
    torch.manual_seed(0)
    right = torch.arange(64) % 2 == 0
    states = [torch.tensor([[20.0, 0.05 * label, 0.0]]) + torch.randn(3, 3) * 0.005 for label in right]
    head = fit_head(states, right, 8, 30)
    assert [bool(head(own)[-1, 0] + head(own)[:, 1].mean() > 0) for own in states] == right.tolist()


@pytest.mark.parametrize(("names", "options"), [([], {}), (["scratchpad"], {"packing": True, "max_length": 64})])
@pytest.mark.parametrize("depth", [0.5, 1.0])
def test_it_learns_what_one_step_does_not_and_changes_nothing_else(depth, names, options, tiny_dir, tmp_path):
    models = {}
    for epochs in (0, 40):
        torch.manual_seed(0)
        verifier = {"depth": depth, "refit_epochs": epochs}
        models[epochs] = fresh(["verifier", *names], base=load_model(tiny_dir)[0], verifier=verifier)
        data = Dataset.from_list(labelled(0, 96))
        train("sft", True, tmp_path, model=models[epochs], data=data, template="none", max_steps=1, **options)
    models[40].save_pretrained(tmp_path / "saved")
    held_out = labelled(1, 100)
    assert accuracy(models[0], held_out) < 0.75 and accuracy(load_model(tmp_path / "saved")[0], held_out) > 0.95
    before, after = (model.state_dict() for model in models.values())
    assert all(torch.equal(before[name], after[name]) != (".verifier." in name) for name in before)
