"""Runs a trainer of ours and TRL's own on the same tiny model and rows, and records what each did."""

import random
from dataclasses import dataclass, field

import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from benchmarks.workloads import trainer_classes
from morph_trl.models.hardware import pick_device
from tests.tiny import DEVICE, tiny_model, tiny_tokenizer

SENTENCE = "the answer is that there were three little cats in garden once upon time she said hello"
# On a GPU the two paths run different attention kernels, which sum in different orders.
CLOSE = dict.fromkeys(("atol", "rtol"), 1e-5 if DEVICE.type == "cpu" else 1e-4)
TIMES = ("runtime", "per_second", "step_time", "total_flos")


def text(rng, low, high):
    return " ".join(rng.choices(SENTENCE.split(), k=rng.randint(low, high)))


def rows(method, count=8):
    rng = random.Random(0)
    sides = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": [], "kto": ["completion"]}.get(method, [])
    return Dataset.from_list(
        [
            {"prompt": f"Be brief. {text(rng, 2, 9)} {i}?"}
            | {side: f" {text(rng, 1, 8)}." for side in sides}
            | ({"label": i % 3 > 0} if method == "kto" else {})
            for i in range(count)
        ]
    )


def with_lora(model, **options):
    """A LoRA that does something from the first step."""
    torch.manual_seed(1)
    targets = ["q_proj", "v_proj", "o_proj"] if hasattr(model.config, "num_local_experts") else "all-linear"
    settings = {"r": 4, "target_modules": targets, "fan_in_fan_out": model.config.model_type == "gpt2"}
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def length_reward(completion_ids, prompts, **_):
    """Varies within most groups, and is flat for prompts that end in an even digit."""
    return [float(len(ids) * (int(prompt[-2]) % 2)) for ids, prompt in zip(completion_ids, prompts, strict=True)]


def scripted(trainer_class):
    """The trainer with completions that follow from the prompt alone, so that both sides get the same."""

    class Scripted(trainer_class):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            rng = random.Random(str(prompt_ids))
            ends = [[self.processing_class.eos_token_id], []]
            ids = [rng.choices(range(3, 300), k=rng.randint(1, 9)) + rng.choice(ends) for _ in prompt_ids]
            return (ids, None, None) if isinstance(self, trl.GRPOTrainer) else ids

    return Scripted


@dataclass
class Run(TrainerCallback):
    gradients: list = field(default_factory=list)
    positions: int = 0
    trainer: object = None

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append({n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None})

    def count(self, module, args):
        self.positions += args[0].numel()

    @property
    def logs(self):
        return self.trainer.state.log_history


def build(method, ours, folder, arch="llama", lora=False, data=None, model=None, extra=None, **options):
    trainer_class, config_class = trainer_classes(method, ours)
    if model is None:
        model = tiny_model(arch, initializer_range=0.1)
        if options.get("beta") or options.get("sync_ref_model") or options.get("precompute_ref_log_probs") is False:
            model.save_pretrained(folder / "start")  # TRL loads a separate reference by name
            model.config.name_or_path = str(folder / "start")
        model = with_lora(model) if lora else model
    settings = {
        "output_dir": str(folder / "out"),
        "use_cpu": pick_device().type == "cpu",
        "bf16": False,
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "activation_checkpointing": False,
        "optim": "sgd",
        "learning_rate": 0.02,
        "max_grad_norm": 1e9,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    extra = dict(extra or {})
    if method in ("dpo", "kto"):
        settings["precompute_ref_log_probs"] = True
    if method == "grpo":
        settings |= {"num_generations": 4, "max_completion_length": 10}
        extra.setdefault("reward_funcs", length_reward)
        trainer_class = trainer_class if extra.pop("samples", False) else scripted(trainer_class)
    if method == "distill":
        extra.setdefault("teacher_model", tiny_model(arch, seed=1, initializer_range=0.2))
        trainer_class = trainer_class if extra.pop("samples", False) else scripted(trainer_class)
    if not ours:
        options.pop("max_tokens_per_pass", None)
    run = Run()
    if not isinstance(model, str):
        model.get_input_embeddings().register_forward_pre_hook(run.count)
    extra.setdefault("processing_class", tiny_tokenizer())
    data = rows(method) if data is None else data
    run.trainer = trainer_class(
        model=model, args=config_class(**settings | options), train_dataset=data, callbacks=[run], **extra
    )
    return run


def train(*args, **kwargs):
    run = build(*args, **kwargs)
    run.trainer.train()
    return run


def assert_same_gradients(ours, stock):
    assert len(ours.gradients) == len(stock.gradients) > 0
    assert any(gradient.abs().max() > 1e-4 for step in stock.gradients for gradient in step.values())
    for mine, theirs in zip(ours.gradients, stock.gradients, strict=True):
        torch.testing.assert_close(mine, theirs, **CLOSE)


def assert_same(ours, stock):
    """Gradients at every step, and every metric that TRL logs."""
    assert_same_gradients(ours, stock)
    for mine, theirs in zip(ours.logs, stock.logs, strict=True):
        expected = {key: value for key, value in theirs.items() if not any(word in key for word in TIMES)}
        if DEVICE.type != "cpu" and abs(expected.get("rewards/margins", 1)) < 1e-6:
            expected.pop("rewards/accuracies", None)  # at a tie, it counts the signs of rounding errors
        torch.testing.assert_close({key: mine[key] for key in expected}, expected, **CLOSE)
