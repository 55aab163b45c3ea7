"""The work that the benchmark times. Both sides get the same rows, model, LoRA, effective batch and precision."""

import copy
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import datasets
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from morph_trl.methods import METHODS
from morph_trl.models.hub_kernels import without_hub_kernels

GROUP = 8
_LEAST_SAMPLED_STEPS = 3  # a step has few prompts, and their completions may be far shorter than the next ones
RANDOM = "random:"


@dataclass(frozen=True)
class Work:
    title: str
    method: str
    file: str
    batch: int  # the effective batch: rows, pairs, completions or prompts
    steps: int = 20
    new_tokens: int = 0
    seconds: float = 60  # training ends sooner, after the step that passes this
    in_every_precision: bool = True  # or only in the machine's fastest
    warm_up: int = 0  # how many of the steps are not timed

    def on_gpu(self) -> "Work":
        """With a first step off the clock: it loads and compiles kernels, which takes longer than all the others."""
        steps = _LEAST_SAMPLED_STEPS if self.new_tokens else self.steps
        return self if self.method == "generate" else replace(self, steps=steps + 1, warm_up=1)

    def shortened(self) -> "Work":
        """A part of the work, for the search and the quick mode."""
        if self.warm_up:
            return replace(self, steps=self.warm_up + (1 if self.new_tokens else 6))
        if self.method == "distill":  # short completions would hide the cost of padding in the divergence
            return replace(self, steps=1)
        batch = self.batch // 2 if self.method == "grpo" else self.batch
        return replace(self, steps=1, batch=batch, new_tokens=self.new_tokens // 4)

    def best_stock_setting(self) -> dict[str, Any]:
        """The winner of the recorded CPU search, in its fastest precision, for the quick mode."""
        results = json.loads((Path(__file__).parent / "results/cpu.json").read_text())["results"]
        return [result["settings"]["stock"] for result in results if result["title"] == self.title][-1]


_XQUAD = "instruct/xquad_en_reading.jsonl"
WORK = {
    "sft": Work("SFT on GSM8K", "sft", "gsm8k/train.jsonl", batch=8),
    "dpo": Work("DPO on GSM8K pairs", "dpo", "gsm8k/pairs.jsonl", batch=4),
    "dpo-long": Work("DPO, long prompts", "dpo", _XQUAD, batch=4, in_every_precision=False),
    "kto": Work("KTO on GSM8K answers", "kto", "gsm8k/pairs.jsonl", batch=8, in_every_precision=False),
    "grpo": Work("GRPO on GSM8K", "grpo", "gsm8k/train.jsonl", batch=2 * GROUP, new_tokens=160),
    "grpo-long": Work("GRPO, long prompts", "grpo", _XQUAD, batch=2 * GROUP, new_tokens=32, in_every_precision=False),
    "distill": Work(
        "Distillation on GSM8K", "distill", "gsm8k/train.jsonl", 8, new_tokens=160, in_every_precision=False
    ),
    "generate": Work("Greedy generation", "generate", "gsm8k/test.jsonl", 16, 1, 384, in_every_precision=False),
}


def read_rows(work: Work, folder: Path) -> list[dict[str, Any]]:
    """The file's first rows. Of XQuAD, one question for each passage, so that no two rows share one."""
    records = [json.loads(line) for line in (folder / work.file).read_text(encoding="utf-8").splitlines()]
    if "context" in records[0]:
        records = list({record["context"]: record for record in records}.values())
    rows = []
    for record, other in zip(records, records[1:], strict=False):
        question = "\n\n".join(record[key] for key in ("context", "question", "prompt") if key in record)
        good = [{"role": "assistant", "content": record.get("chosen") or record["answer"]}]
        bad = [{"role": "assistant", "content": record.get("rejected") or other["answer"]}]
        sides = {"sft": {"completion": good}, "dpo": {"chosen": good, "rejected": bad}}.get(work.method, {})
        if work.method == "kto":  # one answer to each prompt, as with thumbs up and down
            sides = {"completion": bad if len(rows) % 2 else good, "label": not len(rows) % 2}
        rows.append({"prompt": [{"role": "user", "content": question}], **sides})
    return rows[: work.batch * work.steps // (GROUP if work.method == "grpo" else 1)]


def load(name: str, device: torch.device, dtype: torch.dtype, stock: bool = False) -> tuple[Any, Any]:
    torch.manual_seed(0)
    if name.startswith(RANDOM):  # a folder with a config and a tokenizer
        name = name.removeprefix(RANDOM)
        with device:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype).eval()
    else:
        with without_hub_kernels(unless=stock):
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map={"": device})
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model, AutoTokenizer.from_pretrained(name, padding_side="left")


def with_trained_adapter(model: Any) -> Any:
    """An adapter that does something."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    return model


def merged(model: Any) -> Any:
    """As it would be loaded from a merged folder. Left frozen, its head would be slower on the prompts' last tokens."""
    return model.merge_and_unload().requires_grad_()


class Clock(TrainerCallback):
    """Times the steps, ends training when `work` has had its time, and calls `probe` between them, off the clock."""

    def __init__(self, work: Work, probe: Callable[[], dict[str, float]]) -> None:
        self.limit, self.warm_up, self.probe = work.seconds, work.warm_up, probe
        self.least_steps = _LEAST_SAMPLED_STEPS if work.new_tokens else 1
        self.seconds = self.began = self._resumed = 0.0
        self.probes: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()
        self.probes.append(self.probe())
        self._resumed = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type != "cpu":
            torch.get_device_module(args.device).synchronize()
        self.seconds += time.perf_counter() - self._resumed if state.global_step > self.warm_up else 0
        self.probes.append(self.probe())
        control.should_training_stop |= self.seconds >= self.limit and state.global_step >= self.least_steps
        self._resumed = time.perf_counter()


def trainer_classes(method: str, ours: bool) -> tuple[type, type]:
    """A method's trainer and config: ours, or the stock ones that they subclass."""
    classes = METHODS[method].trainer_class, METHODS[method].config_class
    return classes if ours else tuple(getattr(trl, cls.__name__.removeprefix("Morph")) for cls in classes)


def train(
    work: Work, rows: list[dict], model: Any, tokenizer: Any, ours: bool, setting: dict, probe: Callable = dict
) -> dict[str, Any]:
    """Start-up is from the trainer's construction to its first step, without DPO's reference pass.

    That pass covers every row, so the steps that ran are charged their share of it.
    """
    datasets.disable_caching()  # or a second run would find its rows tokenised and its reference scored
    trainer_class, config = trainer_classes(work.method, ours)
    setting, extra = dict(setting), {}
    size, reference, clock = setting.pop("batch"), [], Clock(work, probe)
    setting.setdefault("bf16", model.dtype == torch.bfloat16)

    class Timed(trainer_class):
        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Dataset:
            start, scored = time.perf_counter(), super()._precompute_ref_logps(*args, **kwargs)
            reference.append(time.perf_counter() - start)
            return scored

    setting |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": work.batch // size}
    if work.method == "grpo":
        setting |= {"num_generations": GROUP, "max_completion_length": work.new_tokens, "shuffle_dataset": False}
        extra["reward_funcs"] = _reward
    elif work.method == "distill":
        setting |= {"max_completion_length": work.new_tokens, "shuffle_dataset": False}
        extra["teacher_model"] = _teacher(model, setting["bf16"])
    else:
        setting["train_sampling_strategy"] = "sequential"
    with tempfile.TemporaryDirectory() as folder:
        args = config(
            output_dir=folder,
            use_cpu=model.device.type == "cpu",
            fp16=model.dtype == torch.float16,
            learning_rate=1e-4,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **setting,
        )
        data, start = Dataset.from_list(rows), time.perf_counter()
        trainer = Timed(
            model=model, args=args, train_dataset=data, processing_class=tokenizer, callbacks=[clock], **extra
        )
        if setting.get("packing"):  # as many steps over the same rows as without packing
            args.gradient_accumulation_steps = max(1, round(len(trainer.train_dataset) / size / work.steps))
        trainer.train()
    *steps, _ = trainer.state.log_history
    tokens = steps[-1]["num_tokens"] - (steps[work.warm_up - 1]["num_tokens"] if work.warm_up else 0)
    done = (trainer.state.global_step - work.warm_up) / trainer.state.max_steps
    if setting.get("packing"):  # TRL then counts padding among its tokens
        tokens = min(tokens, done * sum(map(len, trainer.train_dataset["input_ids"])))
    return {
        "seconds": clock.seconds + done * sum(reference),
        "startup": clock.began - start - sum(reference),
        "steps": len(steps) - work.warm_up,
        "tokens": tokens,
        "loss": steps[0]["loss"],
        **{name: mean(probe[name] for probe in clock.probes) for name in clock.probes[0]},
    }


def _teacher(student: Any, bf16: bool) -> Any:
    """Of the student's size, with other weights. A larger one would add the same products to both sides."""
    teacher = merged(with_trained_adapter(copy.deepcopy(student)))
    return teacher.to(torch.bfloat16) if bf16 else teacher


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no group's backward pass can be skipped."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def generate(
    work: Work, rows: list[dict], model: Any, tokenizer: Any, ours: bool, setting: dict, probe: Callable = dict
) -> dict[str, Any]:
    """One call, as `eval` makes it, with all of its start-up on the clock."""
    from morph_trl.fastpath import sampler

    model = with_trained_adapter(model)
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
    stop, size, start = tokenizer.eos_token_id, setting["batch"], time.perf_counter()
    if ours:
        texts = sampler.generate(model, prompts, sampler.Sampling(work.new_tokens, [stop]), batch_size=size)
    else:
        model = (merged(model) if setting.get("merged") else model).eval()
        options = {
            "max_new_tokens": work.new_tokens,
            "do_sample": False,
            "eos_token_id": stop,
            "repetition_penalty": 1.0,
        }
        texts = []
        for first in range(0, len(prompts), size):
            batch = tokenizer.pad({"input_ids": prompts[first : first + size]}, return_tensors="pt").to(model.device)
            for ids in model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :].tolist():
                texts.append(ids[: ids.index(stop) + 1] if stop in ids else ids)
    seconds = time.perf_counter() - start
    steps = max(map(len, texts))
    return {"seconds": seconds, "steps": steps, "tokens": sum(map(len, texts)), "texts": texts, **probe()}
