"""The verifier's `refit_epochs`."""

import re
from copy import deepcopy
from random import Random

import pytest
import torch
from datasets import Dataset

from morph_trl import load_model
from morph_trl.cli.main import main
from morph_trl.features.components import verifier_probabilities
from morph_trl.features.components.refit import fit_head, refit
from tests.features.components.models import TOKENIZER, fresh, part
from tests.manuals import write_rows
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
    head = fit_head(states, right, 8, 30, 0)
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
        run = train("sft", True, tmp_path, model=models[epochs], data=data, template="none", max_steps=1, **options)
    models[40].save_pretrained(tmp_path / "saved")
    held_out = labelled(1, 100)
    assert accuracy(models[0], held_out) < 0.75 and accuracy(load_model(tmp_path / "saved")[0], held_out) > 0.95
    assert not run.trainer.checkpoints.problem
    before, after = (model.state_dict() for model in models.values())
    assert all(torch.equal(before[name], after[name]) != (".verifier." in name) for name in before)


@pytest.mark.parametrize("flags", [[], ["--load_best_model_at_end"]])
def test_the_run_reports_the_saved_head_and_a_few_more_rows_do_not_replace_it(flags, tiny_dir, tmp_path, caplog):
    def sft(model, name, rows, *more):
        data = ["--dataset_name", write_rows(tmp_path / "rows.jsonl", rows), "--output_dir", str(tmp_path / name)]
        assert (
            main(["sft", "--model_name_or_path", str(model), *data, "--max_steps", "2", "--template", "none", *more])
            == 0
        )
        return accuracy(load_model(tmp_path / name)[0], labelled(1, 100))

    rows = [row | {"prompt": f"Pick {index % 40}: "} for index, row in enumerate(labelled(0, 200))]
    options = ["--components", "{verifier: {refit_epochs: 30}}", "--eval_fraction", "0.2", *flags]
    first = sft(tiny_dir, "first", rows, *options)
    assert first > 0.9 and float(re.search(r"verifier_auc ([\d.]+)", caplog.text)[1]) > 0.95
    assert sft(tmp_path / "first", "continued", rows[:8], "--learning_rate", "1e-9") == first


def test_a_new_head_must_rank_held_back_answers_better():
    right = torch.arange(100) % 2 == 0
    verifier = part(fresh(["verifier"], verifier={"refit_epochs": 5}), "verifier")
    states = [torch.randn(2, verifier.head[0].in_features) + 3 * label for label in right]
    assert refit(verifier, states, right, 0).startswith("refitted")
    before = deepcopy(verifier.head.state_dict())
    assert refit(verifier, states, right, 1).startswith("kept: a refit would")
    torch.testing.assert_close(verifier.head.state_dict(), before, atol=0, rtol=0)
