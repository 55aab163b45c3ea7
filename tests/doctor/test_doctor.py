"""`morph-trl doctor` on this machine, and with parts of the package broken on purpose."""

import json
import os
import socket
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from peft.tuners.lora import Linear as LoraLinear
from transformers import T5Config, Trainer

from morph_trl.cli.main import main
from morph_trl.doctor import checks, machine, sandbox
from morph_trl.fastpath import fast_path, graphs, packing
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.step import Step
from tests.families import save_family
from tests.fastpath.test_decoding import as_on_a_gpu, ignores_its_inputs, traced
from tests.fastpath.test_fast_path import TreeLayout, raising, wrong_gradients, wrong_values
from tests.tiny import DEVICE, save_tiny, tiny_tokenizer


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):  # the command changes it
        yield


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command on the named checks of the machine, and returns its status and the checks by name."""
    every = checks.machine_checks

    def run(names, *flags):
        monkeypatch.setattr(checks, "machine_checks", lambda *args: [c for c in every(*args) if c.name in names])
        status = main(["doctor", "--json", *map(str, flags)])
        return status, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}

    return run


def statuses(found):
    return [check["status"] for check in found.values()]


def test_this_machine_passes_every_check_offline_and_nothing_is_left_behind(tmp_path, monkeypatch, capsys):
    connections, cache = [], os.environ["HF_DATASETS_CACHE"]
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    monkeypatch.chdir(tmp_path)
    cached = os.listdir(cache)
    status = main(["doctor", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [check for check in result["checks"] if check["status"] != "ok"] == [] and status == 0
    assert result["device"] == DEVICE.type and all(set(c) == {"name", "status", "detail"} for c in result["checks"])
    precisions = {"cpu": ["fp32", "bf16"], "cuda": ["fp32", "fp16"], "mps": ["fp32"]}[DEVICE.type]
    matrix = {f"{m} {p}{q}" for m in ("sft", "dpo", "grpo", "sampler") for p in precisions for q in ("", " 4-bit")}
    others = {"device", "memory", "precision", "versions", "kernels", "resume", "merge", "components", "latent"}
    assert matrix | others | {"pruning"} <= {check["name"] for check in result["checks"]}
    assert not connections and not list(tmp_path.iterdir()) and os.listdir(cache) == cached


@pytest.mark.parametrize(
    ("fault", "broken", "checked_by_the_run"),
    [
        (wrong_values, ["sft fp32", "dpo fp32", "grpo fp32"], False),
        (wrong_gradients, ["sft fp32 4-bit"], False),
        (raising, ["sft fp32"], False),
        (wrong_values, ["sft fp32"], True),  # as on a GPU, where the run falls back and so gets the right gradients
    ],
)
def test_a_broken_fast_path_fails_and_the_other_checks_still_run(
    fault, broken, checked_by_the_run, doctor, monkeypatch
):
    monkeypatch.setattr(TreeLayout, "attend", fault)
    monkeypatch.setattr(fast_path, "needs_check", lambda device: checked_by_the_run)
    status, found = doctor([*broken, "merge"])
    assert status == 1 and statuses(found) == ["failed"] * len(broken) + ["ok"]
    assert all("`--fast_path false`" in found[name]["detail"] for name in broken)


@pytest.mark.skipif(DEVICE.type != "cpu" or not packing.has_fbgemm(), reason="there are no packed weights")
def test_a_wrong_16_bit_kernel_fails(doctor, monkeypatch):
    pack = packing._in_16_bits
    monkeypatch.setattr(packing, "_in_16_bits", lambda weight: pack(weight.roll(1, 1)))
    (check,) = doctor(["packed weights"])[1].values()
    assert check["status"] == "failed" and "MORPH_TRL_EXACT_DECODING=1" in check["detail"]


@pytest.mark.parametrize(
    ("record", "status", "detail"),
    [(traced, "ok", "replayed steps choose"), (ignores_its_inputs, "failed", f"Set {graphs.SWITCH}=0")],
)
def test_graphs_pass_only_if_they_replay_correctly(record, status, detail, doctor, monkeypatch):
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "record", record)
    (check,) = doctor(["cuda graphs"])[1].values()
    assert check["status"] == status and detail in check["detail"]


def skips_a_position(step, *args, construct=Step.__init__):
    construct(step, *args)
    step.positions = step.positions + 1


@pytest.mark.parametrize(
    ("owner", "name", "fault", "finding"),
    [
        (Step, "__init__", skips_a_position, "below the model's top 1"),
        (Step, "__init__", raising, "no kernel image"),
        (Sampling, "draw", lambda _, logits, rows: logits[rows].argmax(-1), "ignores the temperature"),
    ],
)
def test_a_broken_sampler_fails_and_the_advice_cures_it(owner, name, fault, finding, doctor, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    status, found = doctor(["sampler fp32", "merge"])
    assert status == 1 and statuses(found) == ["failed", "ok"]
    assert finding in found["sampler fp32"]["detail"] and "MORPH_TRL_FAST_PATH=0" in found["sampler fp32"]["detail"]
    monkeypatch.setenv("MORPH_TRL_FAST_PATH", "0")
    assert doctor(["sampler fp32"])[0] == 0


def test_a_failure_of_the_plain_path_names_its_own_cause(doctor, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.Linear4bit.forward", raising)
    status, found = doctor(["sft fp32 4-bit", "sampler fp32"])
    assert statuses(found) == ["ok", "failed"] and found["sft fp32 4-bit"]["detail"].endswith("`--load_in_4bit`.")


@pytest.mark.parametrize(
    ("check", "owner", "name"), [("resume", Trainer, "_load_optimizer_and_scheduler"), ("merge", LoraLinear, "merge")]
)
def test_a_lost_optimizer_state_and_a_lost_adapter_are_found(check, owner, name, doctor, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_, **__: None)
    assert statuses(doctor([check])[1]) == ["failed"]


def test_each_run_computes_in_its_own_precision(tmp_path):
    box = sandbox.Sandbox(tmp_path, lambda tokenizer: sandbox.default_model("qwen3", tokenizer))
    half = torch.bfloat16 if DEVICE.type == "cpu" else torch.float16
    first, coarse, again = (box.train("sft", sandbox.Precision(d)) for d in (torch.float32, half, torch.float32))
    assert first.losses == pytest.approx(again.losses, abs=1e-6) and abs(first.losses[0] - coarse.losses[0]) > 1e-6


def emulate_fp16(monkeypatch, scale):
    """Accelerate sets up neither autocast nor a loss scaler for fp16 on a CPU."""
    init = Accelerator.__init__

    def with_scaler(self, *args, **kwargs):
        init(self, *args, **kwargs)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler(DEVICE.type, init_scale=scale)

    monkeypatch.setattr(Accelerator, "__init__", with_scaler)
    monkeypatch.setattr(machine, "dtypes", lambda device: [torch.float16])


@pytest.mark.parametrize(("scale", "status"), [(2.0**19, "ok"), (2.0**40, "failed")])
def test_fp16_passes_after_steps_that_overflow_and_fails_if_all_do(scale, status, doctor, monkeypatch):
    emulate_fp16(monkeypatch, scale)
    (check,) = doctor(["sft fp16"])[1].values()
    assert check["status"] == status and ("--fp16 false" in check["detail"]) == (status == "failed")


def test_an_nvidia_card_that_torch_cannot_use_fails_and_only_one_card_is_checked(doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(machine, "unused_gpu", lambda: "torch is a CPU-only build")
    assert statuses(doctor(["device", "versions"])[1]) == ["failed", "ok"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"


@pytest.mark.parametrize(
    ("family", "path", "stop"),
    [
        ("gemma3_vision", "fast path", "<end_of_turn>"),
        ("lfm2", "fast path", "<|im_end|>"),
        ("ministral3", "plain path", "</s>"),
    ],
)
def test_a_model_is_checked_without_its_weights(family, path, stop, doctor, tmp_path):
    save_family(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    status, found = doctor([], "--model", tmp_path)
    assert status == 0 and statuses(found) == ["ok"] * 3
    assert path in found["model architecture"]["detail"] and f"ends in {stop}" in found["model stop tokens"]["detail"]


def test_an_encoder_decoder_and_a_template_that_hides_the_answer_fail(doctor, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(tmp_path)
    T5Config().save_pretrained(tmp_path)
    status, found = doctor([], "--model", tmp_path)
    assert status == 1 and statuses(found) == ["failed"] * 3 and "--template" in found["model template"]["detail"]


def test_a_template_that_prompts_differently_in_generation_fails(doctor, tmp_path, monkeypatch):
    save_tiny(tmp_path)
    monkeypatch.setattr("morph_trl.doctor.model.encode_prompt", lambda *_: [5, 6, 7])
    assert "generation starts from" in doctor([], "--model", tmp_path)[1]["model template"]["detail"]


def test_a_folder_without_a_model_is_an_error_before_any_check(tmp_path, capsys):
    assert main(["doctor", "--model", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ")
