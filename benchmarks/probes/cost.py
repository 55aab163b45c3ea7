"""The time of a training step and the trainable parameters of each component, and of all ten, against LoRA alone.

    python -m benchmarks.probes.cost [--headline]

Every arm has a trainer of its own, and all share one copy of the frozen weights. In each round the arms take a step on
the same rows, in a new order, so a slow spell of the machine falls on all alike. The components have their default
options and have barely begun to train: `mod` skips nothing and nothing halts, so this is their cost with no saving.
One more arm has `mod` with random gates, set so that it skips about what its default `target` asks for.
"""

import argparse
import json
import platform
import tempfile
import time
from copy import deepcopy
from itertools import chain
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.probes import library
from benchmarks.probes.rows import Row, exchange
from benchmarks.probes.table import table
from morph_trl import MorphConfig, MorphSFTConfig, MorphSFTTrainer
from morph_trl.evaluation.files import write_output
from morph_trl.features.components import component_names, parameter_counts
from morph_trl.features.components.active import active_components
from morph_trl.features.components.registry import FOR_TEXT
from morph_trl.models.hardware import peak_memory
from morph_trl.models.record import versions
from morph_trl.utils.logging import logger, warnings_only

RESULTS = Path(__file__).parents[1] / "results" / "components_cost.json"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
_PARTNERS = {"depth_module": ["reasoner"], "coordinator": ["moe_block"]}  # these two do nothing alone
SKIPPING = "mod, skipping"
ARMS = {
    "LoRA alone": [],
    "LoRA alone, again": [],  # shows the noise
    **{" + ".join(names): names for names in ([*_PARTNERS.get(name, ()), name] for name in FOR_TEXT)},
    SKIPPING: ["mod"],
    "all ten": list(FOR_TEXT),
}
HEADLINE = ("LoRA alone", "LoRA alone, again", SKIPPING, "all ten")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=192, help="tokens of each of a step's two rows")
    parser.add_argument("--seconds", type=float, default=420, help="rounds are begun until then; at least two")
    parser.add_argument("--headline", action="store_true", help="only all ten and mod skipping, for more rounds")
    parser.add_argument("--output", type=Path, help=f"default: {RESULTS.name}, or with _headline")
    args = parser.parse_args(argv)
    chosen = {arm: ARMS[arm] for arm in (HEADLINE if args.headline else ARMS)}
    output = args.output or RESULTS.with_stem(RESULTS.stem + "_headline" * args.headline)

    deadline, rng = time.perf_counter() + args.seconds, Random(0)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dataset = Dataset.from_list(timed_rows(tokenizer, args.length))
    with tempfile.TemporaryDirectory() as folder, warnings_only():
        trainers = {arm: trainer_for(base, tokenizer, dataset, names, folder) for arm, names in chosen.items()}
    shut_some_gates(trainers[SKIPPING].model)
    seconds: dict[str, list[float]] = {arm: [] for arm in chosen}
    for trainer in trainers.values():
        step_time(trainer)
    while (rounds := len(seconds["all ten"])) < 2 or time.perf_counter() < deadline:
        for arm in rng.sample(list(chosen), len(chosen)):
            seconds[arm].append(step_time(trainers[arm]))
        logger.info(f"Round {rounds + 1}: {sum(own[-1] for own in seconds.values()):.1f} s")

    arms = {}
    for arm, own in seconds.items():
        ratios = [ours / lora for ours, lora in zip(own, seconds["LoRA alone"], strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        arms[arm] = {"parameters": parameter_counts(trainers[arm].model), "seconds": [round(x, 4) for x in own]}
        arms[arm]["ratio"] = {"median": middle, "lower_quartile": low, "upper_quartile": high}
    arms[SKIPPING]["skipped"] = median(trainers[SKIPPING]._metrics["train"]["mod/skipped"])
    result = {
        "format_version": 1,
        "model": args.model,
        "lora": LORA,
        "rows": 2,
        "length": args.length,
        "arms": arms,
        "peak_memory_gb": round(peak_memory(torch.device("cpu")) / 1e9, 2),
        "machine": {"cpu": platform.machine(), "threads": torch.get_num_threads()},
        "versions": versions(),
    }
    write_output(output, json.dumps(result, indent=1).encode() + b"\n")
    print(markdown(result))
    return result


def timed_rows(tokenizer: Any, length: int) -> list[Row]:
    """Two rows of code, of which the second halves are answers, with what every component needs to be trained."""
    ids = list(chain.from_iterable(tokenizer(library.texts("train", "code")[:length])["input_ids"]))
    halves = [(ids[start : start + length // 2], ids[start + length // 2 : start + length]) for start in (0, length)]
    rows = [exchange(*half, skill_token=skill, label=True) for half, skill in zip(halves, "ab", strict=True)]
    # The verifier is left out unless the data has a wrong answer. This one is never in the timed batch, because LoRA
    # alone would skip it.
    return [*rows, rows[0] | {"label": False}]


def trainer_for(base: Any, tokenizer: Any, dataset: Dataset, names: list[str], folder: str) -> Any:
    model = deepcopy(base, {id(weight): weight for weight in base.parameters()})
    settings = {"activation_checkpointing": False, "max_length": None, "report_to": "none"}
    args = MorphSFTConfig(folder, use_cpu=True, bf16=False, **settings)  # LoRA alone might choose bf16
    config = MorphConfig(components=names, **LORA) if names else LoraConfig(**LORA)
    trainer = MorphSFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, peft_config=config)
    assert set(component_names(trainer.model)) == set(names)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def shut_some_gates(model: Any) -> None:
    """A gate's logit then has a deviation of 1.9, and falls below -1 for three tokens in ten."""
    torch.manual_seed(0)
    for gate in active_components(model).parts["mod"].gates.values():
        torch.nn.init.normal_(gate.weight, std=1.9 / 4)


def step_time(trainer: Any) -> float:
    """The steps of `Trainer.train`'s loop, which itself cannot take turns with another trainer's."""
    start = time.perf_counter()
    batch = trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[1]])
    trainer.training_step(trainer.model, batch, (batch["labels"][:, 1:] >= 0).sum())
    trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
    trainer.optimizer.step()
    trainer.callback_handler.on_optimizer_step(trainer.args, trainer.state, trainer.control)
    trainer.model.zero_grad()
    return time.perf_counter() - start


def markdown(result: dict[str, Any]) -> str:
    rows = [["Adapter", "Parameters beside LoRA's", "Seconds a step", "Over LoRA alone (quartiles)"]]
    for name, arm in result["arms"].items():
        added = sum(arm["parameters"].values()) - arm["parameters"]["lora"]
        ratio = "{median:.2f} ({lower_quartile:.2f} to {upper_quartile:.2f})".format(**arm["ratio"])
        rows.append([name, f"{added:,}", f"{median(arm['seconds']):.3f}", ratio])
    lora = result["arms"]["LoRA alone"]
    return f"{table(rows)}\n\nLoRA has {lora['parameters']['lora']:,} parameters. {len(lora['seconds'])} rounds."


if __name__ == "__main__":
    main()
