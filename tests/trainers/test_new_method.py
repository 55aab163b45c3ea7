"""A further trainer of TRL's needs only a subclass and a record. KTO stands in for one."""

import math
from dataclasses import dataclass

import pytest
import torch
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from morph_trl.methods import METHODS, DatasetType, Method
from morph_trl.trainers.base import MorphTrainer
from morph_trl.trainers.config import MorphArguments
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = Dataset.from_list([{"prompt": f"Is it {n}?", "completion": f" {n % 3}", "label": n % 2 == 0} for n in range(8)])


@dataclass
class Config(MorphArguments, KTOConfig):
    pass


class Trainer(MorphTrainer, KTOTrainer):
    method = "kto"
    config_class = Config


def test_it_trains_and_resumes_exactly_against_its_first_reference(tmp_path, monkeypatch):
    record = Method("kto", "", "", f"{__name__}:Trainer", DatasetType.PREFERENCE, 1e-6, 1e-5, uses_reference=True)
    monkeypatch.setitem(METHODS, "kto", record)
    steps = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 4}
    model = tiny_model(num_hidden_layers=1)

    def train(checkpoint):
        args = Config(str(tmp_path), **steps, learning_rate=0.01, precompute_ref_log_probs=True)
        trainer = Trainer(model, args=args, train_dataset=ROWS, processing_class=tiny_tokenizer())
        trainer.train(checkpoint)
        return trainer.state.log_history, {name: weight.clone() for name, weight in model.state_dict().items()}

    log, whole = train(None)
    assert log[0]["loss"] == pytest.approx(0.5, abs=1e-4) and math.isfinite(log[1]["loss"])  # 1 - sigmoid(0)
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-1"))[1], whole, rtol=0, atol=0)
