"""Components in the three trainers."""

import pytest
import torch
from datasets import Dataset

from morph_trl import ExpertPruningCallback, MorphConfig, load_model
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.features.components import component_names, mark, verifier_probabilities
from morph_trl.features.components.active import active_components
from morph_trl.features.components.reasoner import Reasoner
from morph_trl.models.loading import load_weights
from morph_trl.models.quantization import four_bit
from morph_trl.utils.errors import MorphError
from tests.fastpath.models import varied_model
from tests.features.components.models import ALL, TOKENIZER, config_of, ids_of, labelled_rows, part, stirred
from tests.tiny import tiny_model
from tests.trainers.sides import assert_same, assert_same_gradients, build, rows, train


def with_skills(method):
    return rows(method).add_column("skill_token", ["a", "b", None, "a"] * 2)


def weights(run):
    return {name: p.detach() for name, p in run.trainer.model.named_parameters() if p.requires_grad}


@pytest.fixture(scope="module")
def whole_batches(tmp_path_factory):
    """All eight rows in each step, on the plain path."""
    options = {"data": labelled_rows(), "fast_path": False, "per_device_train_batch_size": 8}
    return train("sft", True, tmp_path_factory.mktemp("whole"), model=stirred(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_tokens_per_pass": 16},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},  # some batches have no token to score
        {"per_device_train_batch_size": 8, "packing": True, "max_length": 90, "pad_to_multiple_of": 16},
        {"per_device_train_batch_size": 8, "packing": True, "max_length": 90, "fast_path": False},
        {"per_device_train_batch_size": 8, "padding_free": True, "loss_type": "nll", "max_length": None},
    ],
)
def test_sft_makes_the_same_update_however_the_rows_are_batched(options, whole_batches, tmp_path, caplog):
    found = train("sft", True, tmp_path, model=stirred(), data=labelled_rows(), **options)
    assert "plain path" not in caplog.text
    assert_same_gradients(found, whole_batches)
    assert found.logs[0]["loss"] == pytest.approx(whole_batches.logs[0]["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dpo", {"max_tokens_per_pass": 40}),
        ("dpo", {"precompute_ref_log_probs": False}),
        ("grpo", {"beta": 0.1, "gradient_accumulation_steps": 2, "max_tokens_per_pass": 30}),
        ("grpo", {"gradient_accumulation_steps": 2}),
    ],
)
def test_dpo_and_grpo_train_alike_on_both_paths_from_a_reference_with_components(method, options, tmp_path):
    plain = {key: value for key, value in options.items() if key != "max_tokens_per_pass"} | {"fast_path": False}
    runs = [
        train(method, True, tmp_path, model=stirred(), data=with_skills(method), activation_checkpointing=True, **side)
        for side in (options, plain)
    ]
    for run in runs:
        run.logs[0].pop("rewards/accuracies", None)  # at the start, on the plain path, the signs of rounding errors
    assert_same(*runs)
    first = runs[0].logs[0]
    assert {"mod/loss", "moe_block/loss", "depth_module/loss"} <= first.keys()
    assert abs(first.get("rewards/chosen", first.get("kl", 0))) < 1e-5  # the reference is the starting adapter
    for name in ("skill_module.modulations", "scratchpad.vectors"):
        assert any(g.any() for step in runs[0].gradients for key, g in step.items() if key.endswith(name))


@pytest.mark.parametrize("separate", [False, True])
def test_a_new_adapters_reference_is_the_base(separate, tmp_path):
    def reference(**extra):
        run = build("dpo", True, tmp_path, model=varied_model("llama"), data=with_skills("dpo"), extra=extra)
        return torch.tensor(run.trainer.train_dataset["ref_chosen_logps"][:])

    extra = {"ref_model": varied_model("llama")} if separate else {}
    torch.testing.assert_close(reference(peft_config=config_of(ALL), **extra), reference())


@pytest.mark.parametrize("fast", [True, False])
def test_grpo_samples_and_scores_each_row_under_its_skill_after_a_scratchpad(fast, tmp_path):
    seen = []

    def reward(prompts, completion_ids, skill_token, **_):
        seen.extend(zip(prompts, completion_ids, skill_token, strict=True))
        return [0.0] * len(prompts)

    options = {"top_k": 1, "max_steps": 1, "per_device_train_batch_size": 16, "num_generations": 2, "fast_path": fast}
    extra = {"reward_funcs": reward, "samples": True}
    run = train("grpo", True, tmp_path, model=stirred(), data=with_skills("grpo"), extra=extra, **options)
    model, entropies = stirred(), []
    for prompt, completion, skill in seen:
        logits = model(torch.tensor([mark(model, ids_of(prompt), completion[:-1], skill)])).logits[
            0, -len(completion) :
        ]
        assert logits.argmax(-1).tolist() == completion
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    assert run.logs[0]["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-5)


def test_wrong_rows_train_the_verifier_and_never_the_language_model(tmp_path):
    def run(data, **options):
        model = stirred(["verifier"], verifier={"weight": 0.0})
        return train("sft", True, tmp_path, model=model, data=data, per_device_train_batch_size=8, **options)

    data = labelled_rows()
    assert_same_gradients(run(data), run(data.filter(lambda row: row["label"] is not False)))

    sums = Dataset.from_list(
        [
            {"prompt": f"{i}?", "completion": f" {word}.", "correct": word == "cats"}
            for i in range(8)
            for word in ("cats", "time")
        ]
    )
    extra = {"peft_config": config_of(["verifier", "scratchpad"])}
    options = {"optim": "adamw_torch", "max_steps": 12, "per_device_train_batch_size": 16}
    trained = train("sft", True, tmp_path, model=varied_model("llama"), data=sums, extra=extra, **options)
    asked = [{"prompt": "9?", "completion": word} for word in (" cats.", " time.", "")]
    asked.append({"prompt_ids": ids_of("9?"), "completion_ids": ids_of(" cats.<|im_end|>")})
    right, wrong, empty, from_ids = verifier_probabilities(trained.trainer.model, TOKENIZER, asked)
    assert right > 0.8 > 0.2 > wrong > empty == 0 and from_ids == pytest.approx(right)
    assert trained.logs[0]["verifier/loss"] == pytest.approx(0.6931, abs=1e-3)


def test_the_sparsity_weight_changes_the_share_skipped(tmp_path):
    def skipped(weight):
        extra = {"peft_config": config_of(["mod"], mod={"weight": weight, "target": 0.5})}
        options = {"optim": "adamw_torch", "max_steps": 12}
        return train("sft", True, tmp_path, model=varied_model("llama"), extra=extra, **options).logs[-2]["mod/skipped"]

    assert skipped(0.0) < 0.1 and skipped(3.0) > 0.3


def test_what_the_data_cannot_train_is_left_out_and_said(tiny_dir, tmp_path, caplog):
    config = MorphConfig(components=["verifier", "skill_module", "coordinator", "scratchpad"])
    run = build("sft", True, tmp_path, model=tiny_dir, extra={"peft_config": config, "eval_dataset": rows("sft")})
    assert component_names(run.trainer.model) == ["scratchpad"] and len(config.components) == 4
    assert all(f"{name} is left out" in caplog.text for name in ("verifier", "skill_module", "coordinator"))
    assert "scratchpad 128" in caplog.text


def test_an_evaluations_loss_is_the_language_models_alone(tmp_path):
    data = labelled_rows()
    model = stirred(mod={"weight": 50.0, "target": 0.0})
    trainer = build("sft", True, tmp_path, model=model, data=data, per_device_eval_batch_size=8).trainer
    found, losses = trainer.evaluate(data), []
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(found["eval_loss"])
    for row in data.filter(lambda row: row["label"] is not False):
        answer = ids_of(row["completion"] + "<|im_end|>")
        ids = mark(model, ids_of(row["prompt"]), answer[:-1], row["skill_token"])
        logits = model(torch.tensor([ids])).logits[0, -len(answer) :]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    assert found["eval_loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4) and found["eval_mod/loss"] > 5
    trainer.args.per_device_eval_batch_size = 1  # some batches now hold a wrong answer alone
    assert trainer.evaluate(data, metric_key_prefix="one")["one_loss"] == pytest.approx(found["eval_loss"], abs=1e-4)
    assert "eval_loss" not in trainer.evaluate(data.filter(lambda row: row["label"] is False))


def test_a_skill_of_the_evaluation_alone_is_known(tmp_path, caplog):
    held_out = rows("sft").add_column("skill_token", ["c"] * 8)
    extra = {"peft_config": MorphConfig(components=["skill_module"]), "eval_dataset": {"rare": held_out}}
    trainer = build("sft", True, tmp_path, data=with_skills("sft"), extra=extra).trainer
    assert part(trainer.model, "skill_module").config.skills == ("a", "b", "c")
    assert "'c' is in held-out rows only" in caplog.text


def in_4_bits(path, dtype):
    return load_weights(path, TOKENIZER, dtype=dtype, quantization_config=four_bit(dtype), device_map={"": "cpu"})


def component_weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if ".lora_morph.default." in name}


@pytest.mark.parametrize(("method", "new"), [("sft", True), ("sft", False), ("dpo", False), ("grpo", False)])
def test_components_keep_their_fp32_values_on_4_bits_with_bf16(method, new, tiny_dir, tmp_path):
    def made(bf16):
        torch.manual_seed(0)
        base = in_4_bits(tiny_dir, torch.bfloat16)
        model, extra = (base, {"peft_config": config_of(ALL)}) if new else (stirred(base=base), {})
        data = labelled_rows() if method == "sft" else with_skills(method)
        options = {"bf16": bf16, "optim": "adamw_torch", "learning_rate": 1e-5, "max_steps": 1}
        return build(method, True, tmp_path, model=model, data=data, extra=extra, **options).trainer

    trainer, exact = made(True), component_weights(made(False).model)
    assert {p.dtype for name, p in trainer.model.named_parameters() if "lora_A.default" in name} == {torch.float32}
    assert {p.dtype for p in exact.values()} == {torch.float32}
    torch.testing.assert_close(component_weights(trainer.model), exact, rtol=0, atol=0)
    trainer.train()
    steps = torch.cat([(p - exact[name])[p.abs() > 0.1] for name, p in component_weights(trainer.model).items()])
    assert steps.abs().max() < 2e-5 and (new or steps.any())  # in bf16, such weights move by 5e-4 or not at all


@pytest.mark.parametrize("fast", [True, False])
def test_fp16_autocast_on_4_bits_agrees_with_fp32(fast, tmp_path, monkeypatch):
    """A T4's precision. Accelerate has none on a CPU, so the test does its autocast and loss scaling.

    Rounding flips a few near-ties among slots and experts, differently on each CPU, and the gradient jumps there.
    So the fp16 side replays the top-k choices of the fp32 side, and the flips are bounded separately. Likewise for the
    reasoner's input: at one token its iterations turn a change of 0.06% into a third more gradient, even in fp32.
    """
    # Stored in fp16, or rounding before quantization would give the two sides different 4-bit weights.
    tiny_model().half().save_pretrained(tmp_path / "base")
    topk, write, choices, flips, inputs = torch.Tensor.topk, Reasoner.write, [], [], []

    def write_from_first_input(self, layer, unit, state):
        inputs.append(unit.detach())
        return write(self, layer, unit + (inputs[0] - inputs[-1]).to(unit.dtype), state)

    def record(scores, k):
        choices.append((found := topk(scores, k)).indices)
        return found

    def replay(scores, k):
        indices = choices.pop(0)
        flips.append((topk(scores, k).indices.sort().values != indices.sort().values).any(-1).float().mean())
        return torch.return_types.topk((scores.gather(-1, indices), indices))

    def step(dtype, choose):
        torch.manual_seed(0)
        model = stirred(base=in_4_bits(tmp_path / "base", dtype))
        trainer = build("sft", True, tmp_path, model=model, data=labelled_rows(), fast_path=fast).trainer
        trainer.current_gradient_accumulation_steps = 1
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "topk", choose)
                patch.setattr(Reasoner, "write", write_from_first_input)
                loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
            assert len(generate(model, [ids_of("the answer")], Sampling(3, []))[0]) == 3
        (loss * 1024).backward()
        return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    (expected_loss, expected_gradient), (loss, gradient) = step(torch.float32, record), step(torch.float16, replay)
    assert not choices and max(flips) < 0.02
    assert len(inputs) == 2 and (inputs[1] - inputs[0]).norm() < 0.005 * inputs[0].norm()
    assert loss == pytest.approx(expected_loss, rel=0.01) and gradient.dtype == torch.float32
    assert torch.cosine_similarity(gradient, expected_gradient, dim=0) > 0.995


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packing": True, "packing_strategy": "wrapped"}, "use 'bfd'"),
        ({"dataset_kwargs": {"skip_prepare_dataset": True}}, "does not prepare"),
        ({"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}, "reentrant"),
        ({"data": rows("sft").add_column("skill_token", ["c"] * 8)}, "Known: a, b"),
    ],
)
def test_what_would_train_a_component_wrongly_is_refused(options, message, tmp_path):
    with pytest.raises(MorphError, match=message):
        build("sft", True, tmp_path, model=stirred(), **{"data": labelled_rows()} | options)


def test_gpt2_keeps_positions_for_the_scratchpad(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("morph_trl.fastpath.fast_path.needs_check", lambda device: True)  # its rows must fit too
    data = Dataset.from_list([{"prompt": "the answer", "completion": " is that there" * 20}] * 4)
    extra = {"peft_config": config_of(["scratchpad"], "gpt2")}
    run = train("sft", True, tmp_path, model=tiny_model("gpt2", n_positions=24), data=data, extra=extra)
    assert len(run.trainer.train_dataset[0]["input_ids"]) == 20 and "matches the plain path" in caplog.text


def test_a_resumed_4_bit_run_with_pruning_ends_where_an_unbroken_one_does(tiny_dir, tmp_path):
    def run(folder, resume=None):
        model = load_model(tiny_dir, load_in_4bit=True)[0]
        extra = {"peft_config": config_of(ALL, moe_block={"weight": 1.0})}
        options = {"optim": "adamw_torch", "max_steps": 4, "save_strategy": "steps", "save_steps": 3}
        made = build(
            "sft",
            True,
            folder,
            model=model,
            data=labelled_rows(),
            extra=extra,
            activation_checkpointing=True,
            **options,
        )
        made.trainer.add_callback(ExpertPruningCallback(every=2, keep=0.5))
        made.trainer.train(resume_from_checkpoint=resume)
        return made

    whole = run(tmp_path / "whole")
    torch.testing.assert_close(
        weights(run(tmp_path / "resumed", str(tmp_path / "whole/out/checkpoint-3"))), weights(whole)
    )
    whole.trainer.save_model(str(tmp_path / "saved"))
    opened, model = load_model(tmp_path / "saved", load_in_4bit=True)[0], whole.trainer.model.eval()
    ids = torch.tensor([mark(model, ids_of("the answer ("), ids_of(" is that"), "b")])
    torch.testing.assert_close(opened(ids).logits, model(ids).logits)


@pytest.mark.parametrize("case", ["bf16", "mixtral", "stream"])
def test_other_precisions_models_and_data_train_alike_on_both_paths(case, tmp_path):
    def run(fast):
        base = varied_model("llama").bfloat16() if case == "bf16" else None
        model, data = stirred(arch="mixtral" if case == "mixtral" else "llama", base=base), labelled_rows()
        data = data.to_iterable_dataset() if case == "stream" else data
        return train("sft", True, tmp_path, model=model, data=data, bf16=case == "bf16", fast_path=fast, max_steps=1)

    fast, plain = run(True), run(False)
    assert "verifier/loss" in fast.logs[0]
    if case == "bf16":
        assert fast.logs[0]["loss"] == pytest.approx(plain.logs[0]["loss"], rel=0.02)
        for owner in ("lora_A", "lora_B", *(f"default.{name}." for name in ALL)):  # so that a small one cannot hide
            ours, theirs = (
                torch.cat([g.flatten().float() for name, g in run.gradients[0].items() if owner in name])
                for run in (fast, plain)
            )
            assert (ours - theirs).norm() < 0.1 * theirs.norm(), owner
        assert len(generate(fast.trainer.model, [ids_of("the answer")], Sampling(3, []))[0]) == 3
    else:
        assert_same(fast, plain)


def test_only_an_untrained_reasoner_grows_its_iterations_and_a_resumed_run_goes_on_growing(tmp_path):
    def iterations(checkpoint=None, model=None, **options):
        config = None if model else MorphConfig(r=2, target_modules="all-linear", components={"reasoner": options})
        saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}
        trainer = build("sft", True, tmp_path, model=model, extra={"peft_config": config}, **saving).trainer
        active, counts = active_components(trainer.model), []
        active.parts["reasoner"].leave.register_forward_pre_hook(lambda *_: counts.append(active.controls.iterations))
        trainer.train(checkpoint)
        assert active.controls.iterations is None
        return counts, trainer.model

    counts, trained = iterations()
    assert counts == [1, 2, 3, 4, 4, 4]
    assert iterations(str(tmp_path / "out" / "checkpoint-2"))[0] == [3, 4, 4, 4]
    assert iterations(model=trained)[0] == [None] * 6
    assert iterations(ramp=0)[0] == [4] * 6


def test_a_reasoner_keeps_all_its_iterations_after_a_checkpoint_of_an_earlier_release(tmp_path):
    def trainer(**options):
        config = MorphConfig(r=2, target_modules="all-linear", components={"reasoner": options})
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
        return build("sft", True, tmp_path, extra={"peft_config": config}, **saving).trainer

    trainer(ramp=0).train()
    checkpoint = tmp_path / "out" / "checkpoint-1"
    (checkpoint / "_checkpoint.json").unlink()
    resumed = trainer(ramp=1)
    active, counts = active_components(resumed.model), []
    active.parts["reasoner"].leave.register_forward_pre_hook(lambda *_: counts.append(active.controls.iterations))
    resumed.train(str(checkpoint))
    assert counts == [None, None]
