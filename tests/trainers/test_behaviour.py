"""What the trainers do beyond TRL's."""

import inspect
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, LoraModel, PeftModel
from transformers import AttentionInterface, AutoModelForCausalLM, Trainer, TrainerCallback

import morph_trl
from morph_trl import MorphDPOConfig, MorphSFTConfig, MorphSFTTrainer, load_model
from morph_trl.checkpointing.trainer import CheckpointingTrainer
from morph_trl.features.components.tuner import MorphModel
from morph_trl.models.quantization import four_bit
from morph_trl.utils.errors import MorphError
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.trainers.sides import build, rows, train, with_lora

CHATS = Dataset.from_list(
    [
        {"messages": [{"role": "user", "content": f"Hi {n}"}, {"role": "assistant", "content": "hello"}]}
        for n in range(8)
    ]
)


def trained_weights(run):
    return {name: p.detach().clone() for name, p in run.trainer.model.named_parameters() if p.requires_grad}


def test_the_private_names_that_we_override_are_still_trls():
    overridden = {
        "SFT": {"_prepare_dataset"},
        "DPO": {"_prepare_dataset", "_precompute_ref_logps", "_compute_loss"},
        "KTO": {"_prepare_dataset", "_precompute_ref_logps"},
        "Distillation": {
            *("_tokenize_prompts", "_generate_single_turn", "_generate_and_score_completions"),
            *("_get_last_hidden_state", "_compute_loss"),
        },
        "GRPO": {
            *("_generate_single_turn", "_calculate_rewards", "_generate_and_score_completions"),
            *("_generate", "_compute_loss", "_get_per_token_logps_and_entropies"),
        },
    }
    for method, names in overridden.items():
        ours, theirs = getattr(morph_trl, f"Morph{method}Trainer"), getattr(trl, f"{method}Trainer")
        assert all(getattr(ours, name).__module__.startswith("morph_trl") and name in vars(theirs) for name in names)
        for name in names:
            named = [
                p.name
                for p in inspect.signature(getattr(ours, name)).parameters.values()
                if p.kind == p.POSITIONAL_OR_KEYWORD
            ]
            assert named == list(inspect.signature(getattr(theirs, name)).parameters)[: len(named)]


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        (CheckpointingTrainer, Trainer, "_load_from_checkpoint"),
        (CheckpointingTrainer, Trainer, "_load_best_model"),
        (MorphModel, LoraModel, "_remove_adapter_name_from_key"),
        (MorphModel, LoraModel, "_enable_peft_forward_hooks"),
        (MorphModel, LoraModel, "_check_merge_allowed"),
        (MorphModel, LoraModel, "_unload_and_optionally_merge"),
    ],
)
def test_the_private_names_that_we_override_are_still_transformers_and_pefts(ours, theirs, name):
    mine, original = (inspect.signature(getattr(cls, name)).parameters for cls in (ours, theirs))
    assert name in vars(ours) and ("kwargs" in mine or list(mine) == list(original))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_call_of_any_module_still_goes_through_its_own_call_impl(checkpointing):
    model, called = tiny_model().train(), set()
    if checkpointing:
        model.activation_checkpointing_enable()
    layer = model.model.layers[0]
    wrapped = {model, model.model, layer, layer.self_attn, layer.self_attn.q_proj, layer.mlp}
    for module in wrapped:
        module._call_impl = lambda *a, own=module, **k: called.add(own) or type(own)._call_impl(own, *a, **k)
    model(torch.tensor([[5, 6]]))
    assert called == wrapped


def test_the_configs_private_field_still_chooses_the_attention():
    model, called = tiny_model(), []
    AttentionInterface.register("noting", lambda _, query, *a, **k: (called.append(1) or query.transpose(1, 2), None))
    model.config._attn_implementation = "noting"
    model(torch.tensor([[5, 6]]))
    assert len(called) == 2


def test_a_trl_script_needs_only_the_names_changed(tiny_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = MorphSFTTrainer(tiny_dir, train_dataset=rows("sft")).train()
    assert result.global_step == 3 and result.metrics["tokens_per_second"] > 0
    positional = MorphSFTTrainer(tiny_dir, MorphSFTConfig("out", max_steps=1), None, rows("sft"))
    assert positional.args.output_dir == "out" and positional.fast_path
    theirs = trl.SFTConfig("out", bf16=False, max_steps=1)
    formatted = MorphSFTTrainer(tiny_dir, theirs, train_dataset=CHATS, formatting_func=lambda row: "said")
    assert formatted.processing_class.decode(formatted.train_dataset[0]["labels"]) == "said<|im_end|>"
    assert formatted.train().global_step == 1


@pytest.mark.parametrize("options", [{}, {"assistant_only_loss": True}])
def test_sft_trains_the_response_and_its_end_although_that_is_the_pad_token(options, tmp_path):
    trainer = build("sft", True, tmp_path, data=CHATS, **options).trainer
    tokenizer, batch = trainer.processing_class, next(iter(trainer.get_train_dataloader()))
    assert tokenizer.pad_token == "<|im_end|>"
    assert {tokenizer.decode(labels[labels != -100]) for labels in batch["labels"]} == {"hello<|im_end|>"}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("by_hand", [True, False])
def test_added_tokens_are_trained_saved_and_reloaded_under_lora(tied, by_hand, tmp_path):
    base = save_tiny(tmp_path / "base", chat=False, tie_word_embeddings=tied)
    tokenizer, data = tiny_tokenizer(chat=False), CHATS  # ChatML brings two tokens
    size = len(tokenizer)
    if by_hand:
        tokenizer.add_special_tokens({"extra_special_tokens": ["<a>", "<b>"]})
        data = Dataset.from_list([{"text": "said <a> she <b> said"}] * 8)
    extra = {"peft_config": LoraConfig(task_type="CAUSAL_LM"), "processing_class": tokenizer}
    run = build("sft", True, tmp_path, model=base, data=data, extra=extra, learning_rate=0.5)
    model, tokens = run.trainer.model, torch.tensor([[5, size, 6, size + 1]])
    before = [layer.weight.detach().clone() for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    run.trainer.train()
    for old, layer in zip(before, (model.get_input_embeddings(), model.get_output_embeddings()), strict=True):
        assert (layer.weight != old).any(dim=1).nonzero().flatten().tolist() == [size, size + 1]
    run.trainer.save_model(tmp_path / "saved")
    reloaded, saved_tokenizer = load_model(tmp_path / "saved")
    assert len(saved_tokenizer) == size + 2
    torch.testing.assert_close(reloaded(tokens).logits, model.eval()(tokens).logits)
    if not by_hand:
        assert saved_tokenizer.convert_tokens_to_ids("<|im_end|>") in reloaded.generation_config.eos_token_id


def test_dpo_from_an_adapter_starts_at_ln_2_with_that_adapter_as_the_reference(tmp_path):
    model = with_lora(tiny_model(initializer_range=0.1, attention_dropout=0.2), lora_dropout=0.3)
    run = train("dpo", True, tmp_path, model=model, max_steps=3, beta=0.5)
    assert run.trainer.ref_model is None
    assert run.logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert run.logs[2]["margin"] == pytest.approx(run.logs[2]["rewards/margins"] / 0.5) and run.logs[2]["margin"] != 0
    bare = build("dpo", True, tmp_path, model=tiny_model(initializer_range=0.1)).trainer.train_dataset
    assert list(bare["ref_chosen_logps"]) != pytest.approx(
        list(run.trainer.train_dataset["ref_chosen_logps"]), abs=0.01
    )
    assert MorphDPOConfig("out").precompute_ref_log_probs is True


@pytest.mark.parametrize(
    ("model_options", "lora_options", "options"),
    [
        ({}, {}, {"ld_alpha": 0.1}),
        ({}, {}, {"max_length": 12, "truncation_mode": "keep_end"}),
        ({}, {"lora_alpha": 64}, {}),
        ({"rms_norm_eps": 0.1}, {}, {}),
    ],
)
def test_cached_reference_values_are_reused_but_never_stale(model_options, lora_options, options, tmp_path):
    def reference(model_options, lora_options, options):
        model = with_lora(tiny_model(initializer_range=0.1, **model_options), **lora_options)
        run = build("dpo", True, tmp_path, model=model, **options)
        return list(run.trainer.train_dataset["ref_chosen_logps"]), run.positions

    first, _ = reference({}, {}, {})
    assert reference({}, {}, {}) == (first, 0)
    assert reference(model_options, lora_options, options)[0] != pytest.approx(first, abs=1e-3)


@pytest.mark.parametrize("options", [{"data": rows("dpo").to_iterable_dataset()}, {"sync_ref_model": True}])
def test_precomputing_turns_itself_off_where_trl_cannot_do_it(options, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "start"))
    run = train("dpo", True, tmp_path, model=model, **options)
    assert sum("`precompute_ref_log_probs` is off" in line for line in caplog.messages) == 1
    assert run.logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_grpo_rewards_learn_which_completions_finished(tmp_path):
    seen = []

    def reward(completion_ids, finished, **_):
        seen.extend(zip(completion_ids, finished, strict=True))
        return [float(ended) for ended in finished]

    eos = train("grpo", True, tmp_path, extra={"reward_funcs": reward}).trainer.processing_class.eos_token_id
    assert {ended for _, ended in seen} == {True, False}
    assert all(ended == (ids[-1] == eos) for ids, ended in seen)


def test_a_row_with_no_reward_is_left_out_of_its_group_and_counted(tmp_path, caplog):
    run = train("grpo", True, tmp_path, extra={"reward_funcs": lambda **_: [None, 1.0, 2.0, 3.0]})
    assert list(run.trainer._logs["advantages"]) == pytest.approx([0, -1, 0, 1], abs=1e-3)
    assert [(log["reward"], log["rewards/none_count"]) for log in run.logs[:2]] == [(2, 1), (2, 2)]
    assert "2 rewards were None" in caplog.text and "nothing is being learned" not in caplog.text


def test_grpo_warns_once_when_most_groups_have_equal_rewards(tmp_path, caplog):
    train("grpo", True, tmp_path, max_steps=10, extra={"reward_funcs": lambda **_: [0.0, 0.0, None, 0.0]})
    (warning,) = [line for line in caplog.messages if "nothing is being learned" in line]
    assert "num_generations" in warning


@pytest.mark.parametrize(
    ("options", "ours"), [({}, True), ({"repetition_penalty": 1.3}, False), ({"fast_path": False}, False)]
)
def test_grpo_uses_our_sampler_unless_a_setting_needs_generate(options, ours, tmp_path, monkeypatch):
    run, calls = build("grpo", True, tmp_path, extra={"samples": True}, **options), []
    generate = run.trainer.model.generate
    monkeypatch.setattr(run.trainer.model, "generate", lambda **kwargs: calls.append(1) or generate(**kwargs))
    run.trainer.train()
    assert bool(calls) != ours


def test_vllm_mode_still_generates_through_vllm(tmp_path, monkeypatch):
    class Engine:
        """vLLM needs a GPU."""

        return_sampling_mask = False

        def __init__(self, **_):
            self.sync_weights = lambda: None

        def generate(self, prompts, **_):
            return prompts, [[7, 8, 2]] * len(prompts), [[[-5.0]] * 3] * len(prompts), None, None

    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Engine)
    run = train("grpo", True, tmp_path, extra={"samples": True}, use_vllm=True)
    assert run.trainer.fast_path and run.logs[0]["completions/max_length"] == 3


def test_too_few_prompts_for_one_generation_is_an_error(tmp_path):
    with pytest.raises(MorphError, match="takes 4 prompts, and the data has 3"):
        build("grpo", True, tmp_path, data=rows("grpo", 3), per_device_train_batch_size=16)


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_qlora_with_checkpointing_and_the_paged_optimizer(method, tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.1)

    def run_side(ours, **options):
        extra = {"quantization_config": four_bit("float32"), "peft_config": LoraConfig(target_modules="all-linear")}
        return train(method, ours, tmp_path, model=base, extra=extra, activation_checkpointing=True, **options)

    ours = run_side(True, optim="paged_adamw_8bit")
    # With AVX512-BF16, stock DPO's reference pass would repack the layers, which then have no gradient.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    stock = run_side(False, max_steps=1)
    layer = ours.trainer.model.get_base_model().model.layers[0].mlp.up_proj
    assert layer.base_layer.weight.quant_state.quant_type == "nf4" and layer.base_layer.weight.quant_state.nested
    assert type(ours.trainer.optimizer.optimizer).__module__.startswith("bitsandbytes") and ours.trainer.fast_path
    assert layer.lora_B["default"].weight.abs().max() > 0
    torch.testing.assert_close(ours.gradients[0], stock.gradients[0], atol=1e-4, rtol=1e-3)
    ours.trainer.save_model(tmp_path / "saved")
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "saved")


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_bf16_when_asked_for_follows_stock_trl(method, tmp_path):
    ours, stock = (
        train(method, side, tmp_path, lora=True, bf16=True, max_steps=1, gradient_accumulation_steps=4)
        for side in (True, False)
    )
    mine, theirs = (torch.cat([g.flatten() for g in run.gradients[0].values()]) for run in (ours, stock))
    assert torch.cosine_similarity(mine, theirs, dim=0) > 0.99


def test_a_separate_reference_has_the_policys_precision_and_vocabulary(tiny_base_dir, tmp_path):
    pairs = rows("dpo").map(
        lambda row: {k: [{"role": "user" if k == "prompt" else "assistant", "content": v}] for k, v in row.items()}
    )
    extra = {"processing_class": tiny_tokenizer(chat=False)}
    run = train(
        "dpo", True, tmp_path, model=tiny_base_dir, data=pairs, extra=extra, bf16=True, precompute_ref_log_probs=False
    )
    assert run.trainer.ref_model is not None and run.logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_one_seed_gives_one_result(method, tiny_dir, tmp_path):
    def weights(seed):
        extra = {"peft_config": LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM")}
        if method == "grpo":
            extra |= {"samples": True, "reward_funcs": lambda completion_ids, **_: [sum(i) % 7 for i in completion_ids]}
        return trained_weights(train(method, True, tmp_path, model=tiny_dir, extra=extra, seed=seed))

    first, again, other = weights(1), weights(1), weights(2)
    torch.testing.assert_close(again, first, atol=0, rtol=0)
    assert not any(torch.equal(first[name], other[name]) for name in first)


def test_running_out_of_memory_names_the_settings_to_change(tmp_path):
    run = build("sft", True, tmp_path)
    run.trainer.model.model.norm.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(
        MorphError, match=r"(?s)max_tokens_per_pass.*per_device_train_batch_size.*gradient_checkpointing"
    ):
        run.trainer.train()


def resident_by_step(method, tmp_path):
    resident = {}

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            resident[state.global_step] = psutil.Process().memory_info().rss

    options = {"max_completion_length": 3, "extra": {"samples": True}} if method == "grpo" else {}
    run = build(method, True, tmp_path, lora=True, max_steps=200, logging_steps=50, max_tokens_per_pass=60, **options)
    run.trainer.remove_callback(run)
    run.trainer.add_callback(Watch())
    run.trainer.train()
    return resident


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_memory_stays_flat_over_200_steps(method, tmp_path):
    # In this process, the free heap that earlier tests left could hide a leak, or be paged in without one.
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        resident = fresh.submit(resident_by_step, method, tmp_path).result()
    assert resident[200] - resident[50] < 5e6  # one step's graph, kept, would be about 0.3 MB
