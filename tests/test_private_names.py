"""The libraries' private names that we rely on. A renamed hook would never be called."""

import inspect
import re
from argparse import ArgumentParser

import pytest
import torch
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraModel
from sacrebleu import BLEU
from torch.optim.lr_scheduler import LambdaLR
from transformers import LlamaConfig, TokenizersBackend, Trainer
from transformers.utils import chat_template_utils

from morph_trl import LatentTrainer, MorphDPOTrainer, MorphGRPOTrainer, MorphSFTTrainer
from morph_trl.checkpointing import resume_state
from morph_trl.checkpointing.trainer import CheckpointingTrainer
from morph_trl.features.components.tuner import MorphModel
from morph_trl.trainers.base import MorphTrainer

CHECKPOINT_HOOKS = (
    "_save_checkpoint _finalize_training _get_train_sampler _init_training_state _run_epoch _get_grad_norm "
    "_maybe_log_save_evaluate _load_from_checkpoint _load_optimizer_and_scheduler _save _load_best_model"
)
GRPO_HOOKS = (
    "_tokenize_prompts _generate _generate_single_turn _calculate_rewards _generate_and_score_completions "
    "_compute_loss _get_per_token_logps_and_entropies"
)
DPO_HOOKS = "_prepare_dataset _precompute_ref_logps _compute_loss"
PEFT_HOOKS = (
    "_remove_adapter_name_from_key _enable_peft_forward_hooks _check_merge_allowed _unload_and_optionally_merge"
)
# The library's names for the positional arguments that ours call by shorter ones.
RENAMED = {
    "_init_training_state": "self max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_maybe_log_save_evaluate": "self tr_loss grad_norm model trial",
}
TRAINER_STATE = (
    "_tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step _signature_columns _get_output_dir "
    "_load_rng_state _push_from_checkpoint current_flos"
)


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        *((MorphGRPOTrainer, trl.GRPOTrainer, name) for name in GRPO_HOOKS.split()),
        *((MorphDPOTrainer, trl.DPOTrainer, name) for name in DPO_HOOKS.split()),
        (MorphSFTTrainer, trl.SFTTrainer, "_prepare_dataset"),
        (MorphTrainer, Trainer, "_push_from_checkpoint"),
        (LatentTrainer, trl.SFTTrainer, "_set_signature_columns_if_needed"),
        *((CheckpointingTrainer, Trainer, name) for name in CHECKPOINT_HOOKS.split()),
    ],
)
def test_a_hook_that_we_override_is_still_called_with_the_same_arguments(ours, theirs, name):
    mine, original = getattr(ours, name), getattr(theirs, name)
    named = [p.name for p in inspect.signature(mine).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    expected = RENAMED[name].split() if name in RENAMED else named
    assert mine is not original and expected == list(inspect.signature(original).parameters)[: len(named)]
    assert re.search(rf"self\.{name}\b", source_of(theirs) + source_of(Trainer))


@pytest.mark.parametrize(
    ("theirs", "names"),
    [
        (Trainer, TRAINER_STATE),
        (trl.SFTTrainer, "_metrics _is_vlm _total_train_tokens"),
        (trl.DPOTrainer, "_metrics _is_vlm _precompute_model_hash"),
        (trl.GRPOTrainer, " ".join(["_metrics _logs _is_vlm _entropy_bonus_enabled", *resume_state._GRPO_STEP_STATE])),
    ],
    ids=["Trainer", "SFT", "DPO", "GRPO"],
)
def test_the_private_state_that_we_touch_is_still_used(theirs, names):
    assert not [name for name in names.split() if not re.search(rf"self\.{name}\b", source_of(theirs))]


@pytest.mark.parametrize("name", PEFT_HOOKS.split())
def test_a_peft_hook_that_we_override_still_exists(name):
    assert name in vars(MorphModel) and hasattr(LoraModel, name)


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (
            torch.nn.Linear(1, 1),
            "_call_impl _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks",
        ),
        (torch.cpu, "_is_avx512_bf16_supported"),
        (torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu _flash_attention_forward"),
        (LambdaLR(torch.optim.SGD([torch.zeros(1)]), lambda step: 1.0), "_last_lr"),
        (LlamaConfig(), "_attn_implementation"),
        (Dataset.from_dict({}), "_fingerprint"),
        (BLEU(), "_extract_corpus_statistics _compute_score_from_stats"),
        (ArgumentParser(), "_actions"),
        (TokenizersBackend, "_encode_plus"),
        (chat_template_utils, "_compile_jinja_template"),
        (AcceleratorState, "_shared_state _reset_state"),
    ],
    ids=["module", "cpu", "aten", "schedule", "config", "dataset", "bleu", "argparse", "tokenizer", "jinja", "state"],
)
def test_the_private_attributes_of_other_objects_still_exist(owner, names):
    assert not [name for name in names.split() if not hasattr(owner, name)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_torch_still_has_the_prepacked_matmul():
    assert hasattr(torch.ops.mkldnn, "_reorder_linear_weight") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def test_a_model_can_still_be_saved_without_pushing_it():
    assert "_internal_call" in inspect.signature(Trainer.save_model).parameters


def source_of(trainer):
    return inspect.getsource(inspect.getmodule(trainer))
