import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import EarlyStoppingCallback

import morph_trl
from morph_trl.evaluation import EvaluationCallback
from morph_trl.evaluation.references import References
from morph_trl.fastpath.sampling import Sampling
from morph_trl.models.loading import load_model
from morph_trl.utils.errors import MorphError
from tests.evaluation.toy import Letters

ROWS = Letters(size=4).rows("train")
PAIRS = ROWS.rename_column("completion", "chosen").add_column("rejected", [[{"role": "assistant", "content": "b"}]] * 4)
DATA = {"SFT": ROWS, "DPO": PAIRS, "GRPO": ROWS}


class Scripted(Letters):
    """Its accuracy peaks at the second evaluation."""

    def __init__(self):
        super().__init__(size=2)
        self.script = [0.25, 0.75, 0.5, 0.5]

    def correct(self, completions, **columns):
        return [False] * len(completions)

    def metrics(self, completions, **columns):
        return {"accuracy": [self.script.pop(0)] * len(completions)}


def make_trainer(method, model, folder, data=None, **settings):
    settings = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, **settings}
    settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 1e-2}
    extra = {}
    if method == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4}
        extra = {"reward_funcs": lambda completions, **_: [float(len(str(text))) for text in completions]}
    args = getattr(morph_trl, f"Morph{method}Config")(str(folder), use_cpu=True, report_to="none", **settings)
    data = DATA[method] if data is None else data
    return getattr(morph_trl, f"Morph{method}Trainer")(model, args=args, train_dataset=data, eval_dataset=data, **extra)


@pytest.mark.parametrize("method", DATA)
def test_a_task_metric_is_logged_and_selects_the_best_checkpoint(method, tiny_dir, tmp_path):
    best = {"metric_for_best_model": "accuracy", "load_best_model_at_end": True, "max_steps": 4}
    trainer = make_trainer(method, tiny_dir, tmp_path, **best)
    trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=1))
    trainer.add_callback(EvaluationCallback(trainer, Scripted()))
    trainer.train()
    history = trainer.state.log_history
    logged = [(entry["step"], entry["eval_accuracy"]) for entry in history if "eval_accuracy" in entry]
    assert logged == [(1, 0.25), (2, 0.75), (3, 0.5)]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert sum("eval_reward" in entry for entry in history) == 3


def test_sampling_in_the_callback_does_not_change_training(tiny_dir, tmp_path):
    weights = []
    for watched in (False, True):
        trainer = make_trainer("GRPO", tiny_dir, tmp_path, max_steps=2, save_strategy="no")
        if watched:
            trainer.add_callback(EvaluationCallback(trainer, Letters(size=2), samples=2))
        trainer.train()
        weights.append(torch.cat([weight.flatten() for weight in trainer.model.parameters()]))
    assert torch.equal(*weights)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_with_no_task_the_rows_own_answers_are_used(method, tiny_base_dir, tmp_path):
    trainer = make_trainer(method, tiny_base_dir, tmp_path)
    trainer.add_callback(callback := EvaluationCallback(trainer, None, DATA[method]))
    assert trainer.evaluate().keys() >= {"eval_loss", "eval_chrf", "eval_exact_match"}
    assert [row["reference"] for row in callback.last.rows] == ["aa"] * 4


def test_an_unknown_best_metric_is_named_with_the_known_ones(tiny_dir, tmp_path):
    text = Dataset.from_dict({"text": ["the cats", "the garden"]})
    trainer = make_trainer("SFT", tiny_dir, tmp_path, text, metric_for_best_model="chrf")
    trainer.add_callback(EvaluationCallback(trainer, None, text))
    with pytest.raises(MorphError, match="'eval_chrf'.*eval_loss"):
        trainer.train()


def test_generation_follows_the_trainers_eval_batch_size(tiny_dir, tmp_path, monkeypatch):
    trainer, sizes, draw = make_trainer("SFT", tiny_dir, tmp_path), [], Sampling.draw
    monkeypatch.setattr(
        Sampling, "draw", lambda self, logits, rows: sizes.append(len(logits[rows])) or draw(self, logits, rows)
    )
    trainer.add_callback(EvaluationCallback(trainer, Letters(size=12)))
    trainer.evaluate()
    assert max(sizes) == trainer.args.per_device_eval_batch_size == 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fp32_embeddings_on_a_half_precision_base_generate_in_training_and_after_loading(dtype, tiny_dir, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM")
    model, tokenizer = load_model(tiny_dir, dtype=dtype)
    trainer = make_trainer("SFT", get_peft_model(model, config), tmp_path)
    for weight in trainer.model.parameters():  # as for fp16 training, whose loss scaler needs fp32 gradients
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    callback, metrics = EvaluationCallback(trainer, None, ROWS), {}
    callback.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
    assert metrics["eval_exact_match"] == 0 and callback.last.n == 4
    trainer.save_model(tmp_path / "adapter")
    for model in (trainer.model, load_model(tmp_path / "adapter", dtype=dtype)[0]):
        result = References(ROWS, tokenizer).evaluate(model, tokenizer, callback.decoding)
        assert result.metrics["loss"]["value"] == pytest.approx(math.log(len(tokenizer)), abs=0.3)
