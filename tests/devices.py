"""How the tests run on a machine with a GPU. conftest.py installs this hook only there.

Trainers and commands pick the GPU, as they do for a user. They default to fp32, for which the tests' tolerances hold,
and skip the first-batch check, whose fallback would let a broken fast path pass as the plain one.
"""

import pytest
import torch

from morph_trl.models import hardware

# Each entry is the start of a test's id, after "tests/".
ON_CPU = (
    # About CPUs: two CPU ranks, stored values, and equality to the bit, which a GPU's atomic adds do not give.
    "formats/",
    "checkpointing/",
    "scaling/test_sharded.py",
    "scaling/test_two_ranks.py",
    "scaling/test_launch.py::test_a_launch_that_would_be_something_else_is_refused",
    "evaluation/test_callback.py",
    "fastpath/test_packing.py::test_grpo_keeps_packed_weights_only_while_they_are_of_use",
    "trainers/test_dynamic_sampling.py::test_it_resumes_exactly",
    "trainers/test_signal_check.py::test_the_check_changes_nothing_in_training",
    "pipeline/test_start.py::test_a_new_mixture_trains_with_its_balance_loss_and_resumes_exactly",
    "pipeline/test_morph.py::test_a_mixed_folder_trains_every_component_prunes_and_resumes",
    "trainers/test_behaviour.py::test_one_seed_gives_one_result",
    "features/components/test_training.py::test_a_resumed_4_bit_run_with_pruning_ends_where_an_unbroken_one_does",
    "features/components/test_training.py::test_components_keep_their_fp32_values_on_4_bits_with_bf16",
    "features/latent/test_training.py::test_a_curriculum_resumes_exactly_and_the_saved_model_is_the_trained_one",
    # A GPU would download Hub kernels: these ask for them, or load weights that it keeps in MXFP4 or FP8.
    "models/test_hub_kernels.py",
    "export/test_export_models.py::test_a_base_that_is_stored_in_mxfp4_is_dequantised",
    "export/test_export_models.py::test_a_base_that_is_stored_in_fp8_is_dequantised",
    # Their expected values are computed from CPU tensors, or by a stock model on the CPU.
    "features/pruning/",
    "features/components/test_config.py",
    "features/components/test_contract.py",
    "features/components/test_parts.py",
    "features/media/test_components.py",
    "features/latent/test_loop.py",
    "export/test_hub.py",
    "tasks/test_translation_training.py",
    "cli/test_train.py::test_sft_then_dpo_then_grpo_each_from_the_one_before",
    "export/test_export.py::test_dropping_components_gives_the_lora_part_and_the_change_in_loss",
    "trainers/test_behaviour.py::test_a_call_of_any_module_still_goes_through_its_own_call_impl",
    "trainers/test_behaviour.py::test_added_tokens_are_trained_saved_and_reloaded_under_lora",
    "checkpointing/test_checkpoints.py::test_the_best_checkpoint_is_kept_with_its_experts",
    "features/components/test_training.py::test_an_evaluations_loss_is_the_language_models_alone",
    "features/components/test_training.py::test_grpo_samples_and_scores_each_row_under_its_skill_after_a_scratchpad",
    "features/latent/test_training.py::test_a_target_that_all_rows_share_is_not_counted_as_retrieved",
    "features/latent/test_training.py::test_no_latents_equals_plain_sft",
    "features/latent/test_training.py::test_targets_are_the_frozen_bases_and_negatives_are_other_texts",
    "features/latent/test_training.py::test_training_goes_on_in_a_saved_loop_and_other_trainers_refuse_it",
)
# These keep the card's own precision and the first-batch check.
AS_FOR_A_USER = ("doctor/", "models/test_hardware.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around a test's fixtures too, whatever their scope."""
    name = item.nodeid.removeprefix("tests/")
    with pytest.MonkeyPatch.context() as patch:
        if name.startswith(ON_CPU):
            patch.setenv("ACCELERATE_USE_CPU", "1")
        if not name.startswith(AS_FOR_A_USER):
            default_to_fp32(patch)
            patch.setenv("USE_HUB_KERNELS", "0")  # stock TRL and Transformers would download them
            patch.setattr("morph_trl.fastpath.fast_path.needs_check", lambda device: False)
        return (yield)


def default_to_fp32(patch):
    """Modules import `pick_precision` by name, at any time, so its code is replaced and not the name."""
    patch.setattr(hardware.pick_precision, "__code__", (lambda device: torch.float32).__code__)
