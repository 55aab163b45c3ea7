import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import morph_trl
from morph_trl import ExpertPruningCallback, load_model
from morph_trl.features.pruning.masks import MASKS, expert_layers, set_masks
from morph_trl.utils.errors import MorphError
from tests.features.pruning.moe import KEPT, by_hand, logits, rebuilt, save_moe

WORDS = ["cats", "three little cats in the garden", "hello", "a short story", "42", "once upon a time", "she", "played"]
ROWS = {
    "SFT": [{"prompt": "Write the words:", "completion": f" {word}"} for word in WORDS],
    "DPO": [{"prompt": f"Write {word}:", "chosen": f" {word}", "rejected": " no"} for word in WORDS],
    "GRPO": [{"prompt": f"Write {word}:"} for word in WORDS],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("moe"))


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options)


def build(method, model, folder, *, every=1, keep=0.5, stock=False, peft=None, callbacks=None, **settings):
    home, name = (trl, method) if stock else (morph_trl, f"Morph{method}")
    defaults = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "optim": "sgd", "bf16": False}
    defaults |= {"use_cpu": True, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}
    extra = {}
    if method == "GRPO":
        defaults |= {"num_generations": 2, "max_completion_length": 3}
        extra = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
    return getattr(home, f"{name}Trainer")(
        model=model,
        args=getattr(home, f"{name}Config")(str(folder), **defaults | settings),
        train_dataset=Dataset.from_list(ROWS[method]),
        peft_config=peft,
        callbacks=[ExpertPruningCallback(every, keep)] if callbacks is None else callbacks,
        **extra,
    )


def kept(model):
    return [layer.kept for layer in expert_layers(model)]


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


class Recording(ExpertPruningCallback):
    def _prune(self, model, step):
        self.seen = torch.from_numpy(self._sums[:, 0])
        super()._prune(model, step)


@pytest.mark.parametrize(
    "settings",
    [
        {"stock": True, "activation_checkpointing": True, "pad_to_multiple_of": 16},
        {"stock": True, "activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"activation_checkpointing": True, "max_tokens_per_pass": 24},
        {"router_aux_loss_coef": 0.0, "max_tokens_per_pass": 24, "peft": lora(), "activation_checkpointing": True},
        {"packing": True, "max_length": 64, "pad_to_multiple_of": 16, "per_device_train_batch_size": 8},
    ],
)
def test_every_real_token_counts_once_and_the_least_salient_go(settings, base, tmp_path):
    callback = Recording(1, 0.5)
    accumulation = 1 if "packing" in settings else 2
    trainer = build(
        "SFT", base, tmp_path, callbacks=[callback], max_steps=1, gradient_accumulation_steps=accumulation, **settings
    )
    trainer.train()
    tokenizer = trainer.processing_class
    rows = [tokenizer.encode(row["prompt"] + row["completion"] + tokenizer.eos_token) for row in ROWS["SFT"]]
    expected = by_hand(load_model(base)[0], rows)
    assert_close(callback.seen, expected, atol=1e-3, rtol=1e-4)
    saliency = (expected[..., 2] / expected[..., 0]).nan_to_num()
    assert kept(trainer.model) == saliency.topk(4).indices.sort().values.tolist()


@pytest.mark.parametrize(("criterion", "column"), [("frequency", 0), ("contribution", 2)])
def test_the_callback_takes_a_criterion(criterion, column, base, tmp_path):
    callback = Recording(1, 0.5, criterion)
    (trainer := build("SFT", base, tmp_path, callbacks=[callback], max_steps=1)).train()
    for scores, own in zip(callback.seen[..., column], kept(trainer.model), strict=True):
        assert scores[own].min() == scores.topk(4).values[-1]
    with pytest.raises(ValueError, match="Unknown criterion"):
        ExpertPruningCallback(criterion="reconstruction")


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_the_fast_path_counts_what_the_plain_path_counts(method, base, tmp_path):
    seen = []
    for fast in (True, False):
        callback = Recording(1, 0.5)
        # Nearly greedy: both paths draw the same text, and every group ties, which the fast path would skip.
        settings = {"temperature": 1e-4} if method == "GRPO" else {"precompute_ref_log_probs": False}
        settings |= {"fast_path": fast, "max_steps": 1, "router_aux_loss_coef": 0.0}
        trainer = build(
            method, base, tmp_path, callbacks=[callback], peft=lora(), beta=0.1 * (method == "DPO"), **settings
        )
        trainer.train()
        seen.append(callback.seen)
    assert_close(*seen, atol=1e-3, rtol=1e-4)
    assert seen[0][0, :, 0].sum() == 2 * logged(trainer, "num_tokens")[0]  # not the reference's, nor the sampler's


@pytest.mark.parametrize("stock", [False, True])
def test_pruning_is_gradual_logged_and_saved_and_the_balance_loss_is_the_smaller_models(stock, base, tmp_path, caplog):
    trainer = build(
        "SFT", base, tmp_path, stock=stock, every=2, max_steps=5, learning_rate=0.0, per_device_train_batch_size=8
    )
    with caplog.at_level(logging.INFO, "morph_trl"):
        trainer.train()
    lines = [line for line in caplog.messages if "Masked layer 0: " in line]
    assert [line[:14] for line in lines] == ["Step 2: 6 of 8", "Step 4: 4 of 8"]
    trainer.save_model()
    smaller = rebuilt(load_model(base)[0], kept(trainer.model))
    assert_close(logits(load_model(tmp_path)[0]), logits(smaller))
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = smaller(batch["input_ids"], batch["attention_mask"], output_router_logits=True).aux_loss
    assert logged(trainer, "aux_loss")[-1] == pytest.approx(expected.item(), rel=1e-5)


def starting_point(kind, base, folder):
    """The model and the `peft_config`. The saved starts have masks already, which their references must keep."""
    if kind in ("full", "lora"):
        return base, lora() if kind == "lora" else None
    model, tokenizer = load_model(base)
    model = get_peft_model(model, lora(init_lora_weights=False)) if kind == "masked adapter" else model
    set_masks(model, KEPT)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), None


@pytest.mark.parametrize(
    ("kind", "stock"),
    [("full", True), ("lora", True), ("lora", False), ("masked full", False), ("masked adapter", False)],
)
def test_the_dpo_reference_is_not_changed(kind, stock, base, tmp_path):
    model, peft = starting_point(kind, base, tmp_path / "start")
    settings = {"precompute_ref_log_probs": False, "per_device_train_batch_size": 8, "max_steps": 2}
    trainer = build("DPO", model, tmp_path / "out", keep=0.25, stock=stock, peft=peft, learning_rate=0.0, **settings)
    trainer.train()
    policy, rewards = logged(trainer, "logps/chosen"), logged(trainer, "rewards/chosen")
    assert rewards[0] == pytest.approx(0, abs=1e-5) and abs(policy[1] - policy[0]) > 0.01
    assert policy[1] - rewards[1] / trainer.beta == pytest.approx(policy[0], abs=1e-4)


def test_cached_reference_scores_follow_the_masks(base, tmp_path):
    for model in (base, starting_point("masked full", base, tmp_path / "start")[0]):
        model, _ = load_model(model)
        model.config.name_or_path = base  # nothing but the masks tells the two apart
        trainer = build("DPO", model, tmp_path / "out", callbacks=[], max_steps=1)
        trainer.train()
        assert logged(trainer, "rewards/chosen") == [pytest.approx(0, abs=1e-5)]


@pytest.mark.parametrize(("kind", "stock"), [("full", False), ("lora", True), ("masked adapter", False)])
def test_the_grpo_reference_is_not_changed(kind, stock, base, tmp_path):
    model, peft = starting_point(kind, base, tmp_path / "start")
    trainer = build(
        "GRPO", model, tmp_path / "out", keep=0.25, stock=stock, peft=peft, beta=0.1, learning_rate=0.0, max_steps=2
    )
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first == pytest.approx(0, abs=1e-6) and second > 1e-3  # a reference that shared the masks would give 0
    assert [len(experts) for experts in kept(trainer.model)] == [2, 2]


@pytest.mark.parametrize(("adapted", "restore"), [(False, False), (True, True)])
def test_a_run_resumed_between_rounds_ends_the_same(adapted, restore, base, tmp_path):
    def run(**options):
        callback = Recording(2, 0.5)
        settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "peft": lora() if adapted else None}
        settings["stock"] = not adapted
        trainer = build(
            "SFT", base, tmp_path, callbacks=[callback], restore_callback_states_from_checkpoint=restore, **settings
        )
        trainer.train(**options)
        return kept(trainer.model), logits(trainer.model), trainer.pop_callback(Recording).seen

    whole = run()
    shutil.rmtree(tmp_path / "checkpoint-5")
    assert len(kept(load_model(tmp_path / "checkpoint-3")[0])[0]) == 6
    assert_close(run(resume_from_checkpoint=True), whole)
    assert_close(logits(load_model(tmp_path / "checkpoint-5")[0]), whole[1])


def test_the_best_checkpoint_comes_back_with_its_own_masks(base, tmp_path, caplog):
    settings = {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1, "metric_for_best_model": "first"}
    trainer = build("SFT", base, tmp_path, greater_is_better=False, **settings)
    trainer.args.eval_strategy, trainer.args.load_best_model_at_end = "steps", True
    trainer.evaluate = lambda **_: {"eval_first": trainer.state.global_step}
    trainer.train()
    assert kept(trainer.model) == json.loads((tmp_path / "checkpoint-1" / MASKS).read_text())["kept"]
    assert "keeps 6 of 8 experts a layer, not 4" in caplog.text


def test_mistakes_show_before_training(base, tiny_dir, tmp_path, caplog):
    with pytest.raises(MorphError, match="has no experts"):
        build("SFT", tiny_dir, tmp_path)
    with pytest.raises(MorphError, match="fewer than the top-k"):
        build("DPO", base, tmp_path, keep=0.2, stock=True)
    with pytest.raises(MorphError, match="use_vllm"):
        ExpertPruningCallback().on_init_end(SimpleNamespace(use_vllm=True), None, None)
    with pytest.raises(MorphError, match="`every`"):
        ExpertPruningCallback(every=-1)
    build("SFT", tiny_dir, tmp_path, every=0, max_steps=1).train()
    trainer = build("SFT", base, tmp_path, every=500, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert "the run has 1 steps, and `every` is 500" in caplog.text and not (tmp_path / MASKS).exists()
