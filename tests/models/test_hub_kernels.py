"""Transformers marks a model for Hub kernels on any device, though it finds none for a CPU."""

import pytest
from datasets import Dataset

from morph_trl import MorphDPOConfig, MorphDPOTrainer, load_model
from morph_trl.models.hub_kernels import SWITCH

PAIRS = Dataset.from_list([{"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}] * 2)


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)


def test_a_model_loads_without_them_unless_the_variable_asks(tiny_dir, monkeypatch):
    assert not load_model(tiny_dir)[0].use_kernels
    monkeypatch.setenv(SWITCH, "1")
    assert load_model(tiny_dir)[0].use_kernels


@pytest.mark.parametrize("asked", [False, True])
def test_so_do_the_models_that_trl_loads(asked, tiny_dir, tmp_path):
    options = {"use_kernels": True} if asked else None
    args = MorphDPOConfig(str(tmp_path), model_init_kwargs=options, precompute_ref_log_probs=False)
    trainer = MorphDPOTrainer(tiny_dir, args=args, train_dataset=PAIRS)
    assert [trainer.model.use_kernels, trainer.ref_model.use_kernels] == [asked] * 2
