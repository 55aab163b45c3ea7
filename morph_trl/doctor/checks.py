"""The list of checks, and running them so that one failure does not stop the rest."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import torch

from morph_trl.doctor import machine, model, sampling, training
from morph_trl.doctor.sandbox import NO_FAST_PATH, CheckFailed, CheckSkipped, Precision, Sandbox, default_model
from morph_trl.fastpath import graphs
from morph_trl.methods import METHODS
from morph_trl.models.hardware import pick_device, pick_precision
from morph_trl.models.loading import load_tokenizer
from morph_trl.utils.types import JsonDict


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # returns what it found, or raises
    advice: str  # what to switch off after a failure that brings no advice of its own

    def result(self) -> dict[str, str]:
        try:
            with _silenced():
                status, detail = "ok", self.run()
        except CheckSkipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:
            failure = CheckFailed.of(error, self.advice)
            status, detail = "failed", f"{str(failure).rstrip('.')}. {failure.advice}"
        return {"name": self.name, "status": status, "detail": detail}


def diagnose(
    source: str | None = None, trust_remote_code: bool = False, on_result: Callable[[dict[str, str]], None] = print
) -> JsonDict:
    """Check this machine, and the model at `source` if one is given. `on_result` gets each result as it comes."""
    if source:
        load_tokenizer(source, trust_remote_code=trust_remote_code)  # a mistyped name is an error, and at once
    device, results = pick_device(), []
    with TemporaryDirectory(prefix="morph-trl-doctor-", ignore_cleanup_errors=True) as folder, _cache_in(Path(folder)):
        checks = machine_checks(Path(folder), device)
        if source:
            checks += model_checks(Path(folder), source, trust_remote_code)
        for check in checks:
            results.append(check.result())
            on_result(results[-1])
    return {"device": device.type, "checks": results}


def machine_checks(folder: Path, device: torch.device) -> list[Check]:
    dense, moe = (Sandbox(folder / name, partial(default_model, name)) for name in ("qwen3", "mixtral"))
    usual = Precision(pick_precision(device))
    quantized = Precision(usual.dtype, four_bit=True)
    precisions = [Precision(dtype, four_bit) for dtype in machine.dtypes(device) for four_bit in (False, True)]
    checks = [
        Check(name, partial(getattr(machine, name), device), Precision(torch.float32).advice)
        for name in ("device", "memory", "precision", "versions", "kernels")
    ]
    core = [name for name, method in METHODS.items() if not method.feature]
    for p in precisions:
        checks += [Check(f"{m} {p}", partial(training.step, dense, m, p), p.advice) for m in core]
        checks.append(Check(f"sampler {p}", partial(sampling.against_generate, dense, p), p.advice))
    if device.type == "cpu":
        advice = "Set MORPH_TRL_EXACT_DECODING=1."
        checks.append(Check("packed weights", partial(sampling.packed_weights, dense), advice))
    if graphs.can_capture(device):
        advice = f"Set {graphs.SWITCH}=0."
        checks.append(Check("cuda graphs", partial(sampling.cuda_graphs, dense, usual), advice))
    step = partial(training.step, dense, "sft", usual)
    return [
        *checks,
        Check("grpo with the sampler", partial(sampling.in_grpo, dense, usual), NO_FAST_PATH),
        Check("all weights", partial(step, adapter=None), "Train an adapter: `--use_peft true`."),
        Check("8-bit optimizer", partial(training.eight_bit_optimizer, dense, usual), "Leave out `--optim`."),
        Check("resume", partial(training.resume, dense, usual), "Do not rely on `--resume_from_checkpoint`."),
        Check("merge", partial(training.merge, dense, usual), "Serve the adapter unmerged."),
        Check("merge 4-bit", partial(training.merge, dense, quantized), "Serve a 4-bit adapter unmerged."),
        Check("components", partial(step, adapter="new", components="all"), "Leave out `--components`."),
        *(
            Check(name, partial(training.step, dense, name, usual), f"Use `morph-trl sft` in place of `{name}`.")
            for name in METHODS
            if name not in core
        ),
        Check("pruning", partial(training.prune, moe, usual), "Leave out `--prune_every`."),
    ]


def model_checks(folder: Path, source: str, trust_remote_code: bool) -> list[Check]:
    advice = "Choose another template: `--template chatml`."
    return [
        Check(
            "model architecture",
            partial(model.architecture, folder / "model", source, trust_remote_code),
            "Choose another model.",
        ),
        Check("model template", partial(model.template, source, trust_remote_code), advice),
        Check("model stop tokens", partial(model.stop_tokens, source, trust_remote_code), advice),
    ]


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide the output of the training runs. Library log handlers hold the real stderr, so their level is raised."""
    loggers = [logging.getLogger(name) for name in ("transformers", "trl", "peft", "accelerate", "bitsandbytes")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    """Use a temporary `datasets` cache: nothing is left behind, and DPO's reference log-probs are really computed."""
    before, datasets.config.HF_DATASETS_CACHE = datasets.config.HF_DATASETS_CACHE, folder / "cache"
    try:
        yield
    finally:
        datasets.config.HF_DATASETS_CACHE = before
