"""A small random model in a temporary folder, and training runs on it through the commands' own stage code."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from morph_trl.data.templates import apply_template
from morph_trl.fastpath.backbone import unsupported_scoring_reason
from morph_trl.methods import METHODS, DatasetType
from morph_trl.models.architectures import architecture
from morph_trl.models.hardware import pick_device
from morph_trl.models.scratch import build_model, train_tokenizer
from morph_trl.pipeline.stage import train
from morph_trl.stage.options import Stage
from morph_trl.stage.parsing import parse_stage
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict

NO_FAST_PATH = "Switch off the fast path: `--fast_path false`, or MORPH_TRL_FAST_PATH=0 for every command."
# Of unequal lengths and with a common start, so that a batch has padding and a shared prefix.
QUESTIONS = [f"What is the sum of {' and '.join(map(str, range(7, 7 + n)))}?" for n in (2, 5, 3, 7)]
ANSWERS = [f"Add {n} numbers, one by one.\n#### {sum(range(7, 7 + n))}" for n in (2, 5, 3, 7)]
_COLUMNS: dict[DatasetType, JsonDict] = {
    DatasetType.SUPERVISED: {"completion": ANSWERS},
    DatasetType.PREFERENCE: {"chosen": ANSWERS, "rejected": ["I cannot say."] * len(ANSWERS)},
    DatasetType.UNPAIRED: {"completion": ANSWERS, "label": [True, False, False, True]},
    DatasetType.PROMPT_ONLY: {},
}
_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class CheckFailed(Exception):
    """What a check found to be wrong, and optionally what to switch off because of it."""

    def __init__(self, finding: str, advice: str | None = None) -> None:
        super().__init__(finding)
        self.advice = advice

    @classmethod
    def of(cls, error: Exception, advice: str) -> "CheckFailed":
        if isinstance(error, CheckFailed):
            return cls(str(error), error.advice or advice)
        kind = "" if isinstance(error, MorphError) else f"{type(error).__name__}: "
        return cls(kind + " ".join(str(error).split())[:400], advice)


class CheckSkipped(Exception):
    """The check does not apply here. The message is the reason."""


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    four_bit: bool = False

    def __str__(self) -> str:
        return _NAMES[self.dtype] + " 4-bit" * self.four_bit

    @property
    def settings(self) -> dict[str, bool]:
        return {
            "bf16": self.dtype == torch.bfloat16,
            "fp16": self.dtype == torch.float16,
            "load_in_4bit": self.four_bit,
        }

    @property
    def advice(self) -> str:
        """What to switch off if even the plain path fails in this precision."""
        if self.four_bit:
            return "Leave out `--load_in_4bit`."
        if self.dtype != torch.float32:
            return "Use fp32: `--bf16 false --fp16 false` in training, `--dtype float32` elsewhere."
        reinstall = "Reinstall torch and morph-trl in a new environment"
        return f"{reinstall}." if pick_device().type == "cpu" else f"{reinstall}, or set ACCELERATE_USE_CPU=1."


@dataclass
class TrainingRun:
    """What `Sandbox.train` recorded of one run."""

    folder: Path
    losses: list[float] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)  # flat and unscaled, at each call of the optimizer
    update: float = 0.0  # the norm of the weights' change, from the first call of the optimizer to the end
    warnings: list[str] = field(default_factory=list)


def flat_adapter(folder: Path) -> Tensor:
    return _flat([weight for _, weight in sorted(load_file(folder / "adapter_model.safetensors").items())])


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().flatten().cpu() for tensor in tensors])


def default_model(architecture: str, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    """A tiny model with a real head size, GQA and a sliding window, since these decide which kernels run."""
    settings = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 16}
    own: dict[str, JsonDict] = {
        "qwen3": {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    }
    return build_model(architecture, settings | own[architecture], tokenizer)


def position_reward(completions: list[Json], **_: object) -> list[float]:
    """A reward that varies within every group, whatever a random model generates."""
    return [float(index % 2) for index in range(len(completions))]


class Sandbox:
    """A folder with a random `base` and a LoRA `adapter`, whose B is nonzero so that all its weights get a gradient."""

    def __init__(self, folder: Path, build: Callable[[PreTrainedTokenizerBase], PreTrainedModel]) -> None:
        self.folder, self._build, self._numbers = folder, build, count()
        self.no_fast_path: str | None = None  # why the model takes the plain path; known once `base` exists

    @cached_property
    def base(self) -> Path:
        tokenizer = train_tokenizer({"en": QUESTIONS + ANSWERS}, vocab_size=300)
        apply_template(tokenizer, "chatml", conversational=True)
        torch.manual_seed(0)
        model, base = self._build(tokenizer), self.folder / "base"
        self.no_fast_path = unsupported_scoring_reason(model)
        model.save_pretrained(base)
        tokenizer.save_pretrained(base)
        model.name_or_path = str(base)
        config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
        config.fan_in_fan_out = architecture(model.config).fan_in_fan_out
        model = get_peft_model(model, config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
        model.save_pretrained(self.folder / "adapter", save_embedding_layers=False)
        tokenizer.save_pretrained(self.folder / "adapter")
        return base

    @property
    def adapter(self) -> Path:
        return self.base.with_name("adapter")

    def new_folder(self) -> Path:
        return self.folder / f"run-{next(self._numbers)}"

    def train(self, method: str, precision: Precision, **settings: Json) -> TrainingRun:
        """Train `adapter` for one step: "saved" (default), "new", or None for all weights. Fails if none changes.

        Each stage builds a config, which resets accelerate's process-wide state, so precisions can follow each other.
        """
        run, adapter = TrainingRun(self.new_folder()), settings.pop("adapter", "saved")
        defaults = {
            "model_name_or_path": str(self.adapter if adapter == "saved" else self.base),
            "use_peft": adapter is not None,
            "dataset_name": str(self._data(method)),
            "output_dir": str(run.folder),
            # The loss scale starts at 65536, and each step that overflows is skipped and halves it.
            "max_steps": 6 if precision.dtype == torch.float16 else 1,
            "per_device_train_batch_size": len(QUESTIONS),
            "lr_scheduler_type": "constant",
            "max_grad_norm": 1e9,  # clipping would hide a gradient of the wrong size
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
        }
        if adapter == "new":
            defaults["lora_dropout"] = 0.0
        if METHODS[method].generates:
            defaults["max_completion_length"] = 8
        if METHODS[method].uses_rewards:
            defaults |= {"reward_funcs": f"{__name__}:position_reward", "num_generations": 2}
        if METHODS[method].uses_teacher:
            defaults["teacher_model_name_or_path"] = str(self.base)
        self._record(run, parse_stage(method, defaults | precision.settings | settings))
        if not run.losses or not torch.tensor(run.losses).isfinite().all():
            raise CheckFailed(f"the loss is not finite: {run.losses}")
        if not any(gradient.isfinite().all() and gradient.any() for gradient in run.gradients):
            raise CheckFailed("no step had a finite gradient other than zero")
        if not 0 < run.update < float("inf"):
            raise CheckFailed(f"the optimizer changed the weights by {run.update}")
        return run

    def _record(self, run: TrainingRun, stage: Stage) -> None:
        weights: list[Tensor] = []
        start: list[Tensor] = []

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if not weights:
                weights.extend(weight for group in optimizer.param_groups for weight in group["params"])
                start.append(_flat(weights))
            run.gradients.append(_flat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights]))

        log = BufferingHandler(capacity=10_000)
        log.setLevel(logging.WARNING)
        logger.addHandler(log)
        try:
            with register_optimizer_step_pre_hook(before_step):
                history = train(stage).history
        finally:
            logger.removeHandler(log)
        run.losses = [entry["loss"] for entry in history if "loss" in entry]
        run.update = (_flat(weights) - start[0]).norm().item() if weights else 0.0
        run.warnings = [entry.getMessage() for entry in log.buffer]

    def _data(self, method: str) -> Path:
        table = {"prompt": QUESTIONS, **_COLUMNS[METHODS[method].dataset_type]}
        rows = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
        file = self.folder / f"{method}.jsonl"
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
        return file
