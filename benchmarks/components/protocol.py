"""What the jobs share: training an arm at its best learning rate, grading it, and pairing it with another."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, set_seed

from benchmarks.probes.protocol import lora_of_size
from morph_trl import MorphConfig, MorphSFTConfig, MorphSFTTrainer, load_model
from morph_trl.data.masks import IGNORE
from morph_trl.evaluation.intervals import interval, paired_interval
from morph_trl.fastpath.sampler import generate
from morph_trl.fastpath.sampling import Sampling
from morph_trl.fastpath.scoring import sequence_log_probs
from morph_trl.features.components import component_names, parameter_counts
from morph_trl.models.loading import load_tokenizer
from morph_trl.utils.digests import digest

Row = dict[str, Any]
RANK = 4  # of the LoRA beside a component
_MOST_TOKENS = 48  # of an answer


@dataclass(frozen=True)
class Training:
    """`rows` have `prompt` and `completion`, or `input_ids` and `labels`."""

    rows: list[Row]
    batch: int
    epochs: float = 1


@dataclass(frozen=True)
class Trained:
    folder: Path
    facts: dict[str, Any]  # its learning rate, validation score, seconds and parameters

    def model(self) -> Any:
        return load_model(self.folder)[0]


@dataclass
class Bench:
    """One job's models. Those that are in `work` already are not trained again."""

    model: str
    work: Path
    data: Path | None
    components: dict[str, Any]
    rates: dict[str, Sequence[float]]  # by arm: "component" and "lora"
    tried: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.model)

    def file(self, name: str) -> Path:
        if not (self.data and (self.data / name).is_file()):
            raise SystemExit(f"This job needs --data, a folder that has {name}.")
        return self.data / name

    def adapter(self, arm: str) -> Any:
        """The components beside LoRA, or LoRA alone with as many parameters."""
        ours = MorphConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", components=self.components)
        if arm == "component":
            return ours
        with torch.device("meta"):
            first, second = (AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.model)) for _ in range(2))
            return lora_of_size(first, sum(parameter_counts(get_peft_model(second, ours)).values()))

    def best(
        self,
        arm: str,
        training: Training,
        validate: Callable[[Any], float],
        start: Callable[[], Any] | None = None,
        name: str | None = None,
    ) -> Trained | None:
        """The arm at the learning rate that `validate` scores highest. `start` gives an adapter to continue."""
        runs = [self._trained(arm, name or arm, training, rate, validate, start) for rate in self.rates[arm]]
        return self.chosen(name or arm, runs)

    def chosen(self, name: str, runs: list[Trained]) -> Trained | None:
        self.tried[name] = [run.facts for run in runs]
        return max(runs, key=lambda run: run.facts["validation"], default=None)

    def _trained(
        self, arm: str, name: str, training: Training, rate: float, validate: Callable, start: Callable | None
    ) -> Trained:
        adapter = self.adapter(arm)
        size = self.components if arm == "component" else [adapter.r, adapter.rank_pattern]
        folder = self.work / f"{name}-{rate:g}-{digest(json.dumps([self.model, size, vars(training)]))[:8]}"
        if not (file := folder / "benchmark.json").is_file():
            args = MorphSFTConfig(
                output_dir=str(folder),
                learning_rate=rate,
                num_train_epochs=training.epochs,
                warmup_steps=0.05,
                per_device_train_batch_size=training.batch,
                activation_checkpointing=False,
                template="none",
                logging_steps=0.1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            set_seed(0)
            trainer = MorphSFTTrainer(
                start() if start else self.model,
                args,
                train_dataset=Dataset.from_list(training.rows),
                processing_class=self.tokenizer,
                peft_config=None if start else adapter,
            )
            trainer.remove_callback(PrinterCallback)
            began = time.perf_counter()
            trainer.train()
            facts = {"learning_rate": rate, "seconds": round(time.perf_counter() - began)}
            facts |= {"steps": trainer.state.global_step, "parameters": parameter_counts(trainer.model)}
            facts["losses"] = [round(entry["loss"], 3) for entry in trainer.state.log_history if "loss" in entry]
            trainer.save_model()
            del trainer
            file.write_text(json.dumps(facts | {"validation": validate(load_model(folder)[0])}))
        print(name, facts := json.loads(file.read_text()), flush=True)
        return Trained(folder, facts)

    def answers(self, model: Any, rows: list[Row], batch_size: int = 64, temperature: float = 0.0) -> list[str]:
        skills = [row["skill_token"] for row in rows] if "skill_module" in component_names(model) else None
        sampling = Sampling(_MOST_TOKENS, (self.tokenizer.eos_token_id,), temperature)
        prompts = self.tokenizer([row["prompt"] for row in rows]).input_ids
        found = generate(model, prompts, sampling, batch_size, skills=skills)
        return self.tokenizer.batch_decode(found, skip_special_tokens=True)

    def right(self, model: Any, rows: list[Row]) -> list[bool]:
        """Whether each greedy answer is the row's completion."""
        return [answer == row["completion"] for answer, row in zip(self.answers(model, rows), rows, strict=True)]

    def log_probs(self, model: Any, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
        """Each completion's log-probability, and its number of tokens. Both count the stop token."""
        encode, end = self.tokenizer.encode, self.tokenizer.eos_token_id
        pairs = [(encode(row["prompt"]), [*encode(row["completion"]), end]) for row in rows]
        labelled = [{"input_ids": prompt + own, "labels": [IGNORE] * len(prompt) + own} for prompt, own in pairs]
        return np.array(sequence_log_probs(model, labelled, 64)), np.array([len(own) for _, own in pairs])

    def accuracy_on(self, rows: list[Row]) -> Callable[[Any], float]:
        return lambda model: fmean(self.right(model, rows))

    def both(self, training: Training, validation: list[Row]) -> dict[str, Trained]:
        return self.arms(lambda arm: self.best(arm, training, self.accuracy_on(validation)))

    def arms(self, train: Callable[[str], Trained | None]) -> dict[str, Trained]:
        """Both arms. While one has no learning rate, the search ends here, before any test row is read."""
        found = {arm: train(arm) for arm in ("component", "lora")}
        if not all(found.values()):
            raise SystemExit(0)
        return found


def compared(scores: dict[str, Sequence[float]], top: float | None = 1.0) -> dict[str, Any]:
    """Each arm's mean over the rows, and the first arm's paired lead over each other."""
    values = {arm: np.array(own, dtype=float) for arm, own in scores.items()}
    (_, first), *others = values.items()
    return {
        "rows": len(first),
        **{arm: interval(own.mean(), own, top) for arm, own in values.items()},
        **{f"lead over {arm}": paired_interval((first - own).mean(), first - own, top) for arm, own in others},
    }
