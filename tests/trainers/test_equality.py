"""The fast path against stock TRL: loss, gradients and logged metrics, over two optimizer steps."""

import pytest

from tests.tiny import tiny_model
from tests.trainers.sides import assert_same, assert_same_gradients, build, train, with_lora

METHODS = ["sft", "dpo", "grpo", "kto", "distill"]
# Mistral's window is 6 tokens here, and Mixtral trains with its balance loss.
ARCHITECTURES = ["llama", "qwen2", "gpt2", "mistral", "mixtral"]


def both(method, folder, **options):
    return train(method, True, folder, **options), train(method, False, folder, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("lora", "checkpointing", "accumulation"), [(False, False, 1), (False, True, 2), (True, False, 2), (True, True, 1)]
)
def test_equals_stock_trl_with_fewer_positions(method, arch, lora, checkpointing, accumulation, tmp_path):
    options = {"activation_checkpointing": checkpointing, "gradient_accumulation_steps": accumulation}
    ours, stock = both(method, tmp_path, arch=arch, lora=lora, **options)
    assert_same(ours, stock)
    assert ours.positions < 0.8 * stock.positions


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sft", {"packing": True, "max_length": 48, "per_device_train_batch_size": 2}),
        ("sft", {"packing": True, "max_length": 48, "per_device_train_batch_size": 2, "arch": "mixtral"}),
        ("sft", {"padding_free": True, "arch": "gpt2"}),
        ("sft", {"loss_type": "dft", "pad_to_multiple_of": 16}),
        ("sft", {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
        ("dpo", {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5, "learning_rate": 1e-4, "beta": 0.5}),
        ("dpo", {"use_weighting": True, "loss_type": ["sigmoid"], "arch": "gpt2", "expect_tiny_gradients": True}),
        ("dpo", {"precompute_ref_log_probs": False}),
        ("dpo", {"precompute_ref_log_probs": False, "lora": False}),
        ("kto", {"loss_type": "apo_zero_unpaired", "desirable_weight": 2.0, "beta": 0.5}),
        ("kto", {"precompute_ref_log_probs": False, "max_length": 24}),
        ("kto", {"precompute_ref_log_probs": False, "lora": False}),
        ("distill", {"beta": 0.0, "temperature": 2.0, "pad_to_multiple_of": 16}),
        ("distill", {"beta": 0.3, "lora": False, "arch": "granite"}),
        ("grpo", {"beta": 0.1, "temperature": 0.7, "gradient_accumulation_steps": 2}),
        ("grpo", {"beta": 0.1, "lora": False, "temperature": 0.7}),
        ("grpo", {"loss_type": "grpo", "gradient_accumulation_steps": 4, "per_device_train_batch_size": 2}),
        ("grpo", {"loss_type": "dr_grpo", "gradient_accumulation_steps": 2, "mask_truncated_completions": True}),
        ("grpo", {"loss_type": "bnpo", "gradient_accumulation_steps": 2}),
        ("grpo", {"entropy_coef": 0.1, "gradient_accumulation_steps": 2}),
        ("grpo", {"num_iterations": 2, "max_steps": 4, "per_device_train_batch_size": 8}),
        ("grpo", {"num_iterations": 2, "steps_per_generation": 2, "gradient_accumulation_steps": 4}),
        ("grpo", {"steps_per_generation": 2, "max_steps": 4}),
    ],
    ids=str,
)
def test_equals_stock_trl_under_other_options(method, options, tmp_path):
    options = {"lora": True} | options
    if options.pop("expect_tiny_gradients", False):  # WPO's weights are tiny for a random model
        options["loss_weights"] = [1e2]
    assert_same(*both(method, tmp_path, **options))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("arch", "checkpointing"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_a_token_budget_changes_nothing(method, arch, checkpointing, tmp_path):
    options = {"arch": arch, "lora": True, "activation_checkpointing": checkpointing, "per_device_train_batch_size": 8}
    assert_same(*both(method, tmp_path, max_tokens_per_pass=40, **options))


def test_a_batch_equals_its_accumulated_parts(tmp_path):
    whole = train("sft", True, tmp_path, per_device_train_batch_size=8)
    parts = train("sft", True, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert_same_gradients(parts, whole)


def test_packing_gives_the_unpacked_loss_and_gradient(tmp_path):
    options = {"per_device_train_batch_size": 8, "max_steps": 1, "max_length": 96}
    packed, unpacked = (train("sft", True, tmp_path, packing=packing, **options) for packing in (True, False))
    assert len(packed.trainer.train_dataset) < len(unpacked.trainer.train_dataset)
    assert packed.logs[0]["loss"] == pytest.approx(unpacked.logs[0]["loss"], abs=1e-5)
    assert_same_gradients(packed, unpacked)


def test_a_grpo_group_stays_together_across_micro_batches(tmp_path):
    options = {"beta": 0.0, "max_steps": 1, "lora": True}
    split = train("grpo", True, tmp_path, gradient_accumulation_steps=4, **options)
    groups = split.trainer._regrouping.batches
    assert [len(batch["prompt_ids"].unique(dim=0)) for batch in groups] == [1, 1, 1, 1]
    once = sum(int(b["prompt_mask"][0].sum() + (b["completion_mask"].sum(1) - 1).sum()) for b in groups)
    assert split.positions <= once


def test_groups_without_advantage_get_no_backward_pass_but_still_step_the_optimizer(tmp_path):
    def flat_on_the_second_step(trainer_state, completion_ids, **_):
        return [float(len(ids)) * (trainer_state.global_step == 0) for ids in completion_ids]

    options = {"lora": True, "extra": {"reward_funcs": flat_on_the_second_step}}
    ours, stock = build("grpo", True, tmp_path, **options), train("grpo", False, tmp_path, **options)
    tracked = []
    norm = ours.trainer.model.get_base_model().model.norm
    norm.register_forward_hook(lambda module, args, output: tracked.append(output.requires_grad))
    ours.trainer.train()
    assert tracked == [True, False]
    assert_same(ours, stock)


@pytest.mark.parametrize("method", METHODS)
def test_dropout_keeps_the_fast_path(method, tmp_path):
    def model():
        return with_lora(tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1), lora_dropout=0.1)

    ours, stock = (train(method, side, tmp_path, model=model()) for side in (True, False))
    assert ours.positions < 0.8 * stock.positions


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"arch": "gemma2"}, "Gemma2ForCausalLM is not among"),
        ({"neftune_noise_alpha": 5.0}, "NEFTune"),
        ({"label_smoothing_factor": 0.1}, "full logits"),
    ],
)
def test_the_plain_path_is_taken_with_one_line_that_says_why(options, reason, tmp_path, caplog):
    ours, stock = both("sft", tmp_path, **options)
    assert_same(ours, stock)
    assert ours.positions == stock.positions
    assert [reason in line for line in caplog.messages if "plain path" in line] == [True]


def test_the_fast_path_can_be_switched_off(tmp_path):
    ours, stock = train("sft", True, tmp_path, fast_path=False), train("sft", False, tmp_path)
    assert ours.positions == stock.positions
