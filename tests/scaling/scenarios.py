"""What the pair of ranks runs, and one process for comparison. Each works in a folder of its own, beside the models.

A scenario returns what the tests look at. Later ones use the models that earlier ones have trained.
"""

import io
import json
import logging
import os
import shutil
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file

from morph_trl import ExpertPruningCallback
from morph_trl.cli.main import main
from morph_trl.evaluation import mine
from morph_trl.evaluation.ranks import across_ranks, shard_and_gather
from morph_trl.features.pruning.masks import expert_layers
from morph_trl.models.distributed import is_shared
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from tests.evaluation.toy import Letters, speaker
from tests.features.components.models import labelled_rows, stirred
from tests.features.pruning.moe import moe
from tests.trainers.sides import build, rows, with_lora

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
TASK = "tests.scaling.scenarios:Noted"
NOTED = []  # the rows that this process has graded


class Noted(Letters):
    """Notes the rows that it grades, and fails at the row `broken`."""

    broken = None

    def correct(self, completions, index, **columns):
        if Noted.broken in index:
            raise MorphError(f"Row {Noted.broken} is broken.")
        if index[0] == 1:
            logger.warning("Row 1 is odd.")
        NOTED.extend(dict.fromkeys(index))
        return super().correct(completions, index=index, **columns)


def command(line):
    """Run `morph-trl` in this process."""
    NOTED.clear()
    logger.addHandler(log := logging.StreamHandler(io.StringIO()))
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(line.split())
    logger.removeHandler(log)
    if RANKS > 1:
        PartialState().wait_for_everyone()  # for the first process's files
    texts = {"out": out.getvalue(), "err": err.getvalue(), "log": log.stream.getvalue()}
    return {"status": status, "graded": list(NOTED), **texts}


def trained(method, output, flags, batch=8):
    """A training command with `batch` rows in a step, over all processes."""
    done = command(
        f"{method} --output_dir {output} --per_device_train_batch_size {batch // 2 // RANKS} "
        "--gradient_accumulation_steps 2 --max_steps 2 --optim sgd --learning_rate 0.1 --logging_steps 1 "
        f"--disable_tqdm true {flags}"
    )
    if not done["status"]:
        done["weights"] = {
            name: x for file in Path(output).glob("*.safetensors") for name, x in load_file(file).items()
        }
        done["logs"] = json.loads(Path(output, "trainer_state.json").read_text())["log_history"]
    return done


def scripted(method, name, batch=8, callback=None, **options):
    """A trainer made in Python, on rows in memory. Returns this process's own weights, and how far they moved."""
    options |= {"per_device_train_batch_size": batch // 2 // RANKS, "gradient_accumulation_steps": 2}
    trainer = build(method, True, Path(name), max_tokens_per_pass=24, **options).trainer
    if callback:
        trainer.add_callback(callback)
    weights = {name: x for name, x in trainer.model.named_parameters() if x.requires_grad}
    before = {name: x.detach().clone() for name, x in weights.items()}
    with redirect_stdout(io.StringIO()):
        trainer.train()
    return {
        "weights": {name: x.detach() for name, x in weights.items()} | dict(trainer.model.named_buffers()),
        "moved": max(float((x.detach() - before[name]).abs().max()) for name, x in weights.items()),
        "launch": (trainer.accelerator.num_processes, type(trainer.model_wrapped).__name__),
        "logs": trainer.state.log_history,
        "kept": [layer.kept for layer in expert_layers(trainer.model)],
    }


def with_skills(method):
    return rows(method).add_column("skill_token", ["a", "b", None, "a"] * 2)


class Recording(ExpertPruningCallback):
    def _prune(self, model, step):
        self.tokens = torch.from_numpy(self._sums[..., 0])
        super()._prune(model, step)


def pruned(name, **options):
    callback = Recording(1, 0.5)
    return scripted("sft", name, callback=callback, max_steps=3, **options) | {"tokens": callback.tokens}


def mining(output, flags=""):
    done = command(f"mine ../speaker --task {TASK} --output {output} --samples 4 --batch_size 8 --json {flags}")
    return done | {"files": [Path(name).read_bytes() for name in (output, f"{output}.progress")]}


def mining_resumed():
    """Stopped by an error in the fourth batch, and with the third torn in the writing."""
    Noted.broken = 6
    try:
        with pytest.MonkeyPatch.context() as patch:  # the check ends with the first batch, before the broken row
            patch.setattr("morph_trl.evaluation.mining.CHECKED_PROMPTS", 2)
            stopped = mining("resumed.jsonl", "--limit 9")
    finally:
        Noted.broken = None
    if RANKS > 1:
        PartialState().wait_for_everyone()
    if RANK == 0:
        with open("resumed.jsonl.progress", "ab") as file:
            file.write(b'{"rows": [{"pro')
    return mining("resumed.jsonl", "--limit 9") | {"stopped": stopped}


def evaluation(output, flags):
    done = command(f"eval --output {output} --json {flags}")
    assert not done["status"], done["err"]
    return done | {"rows": [json.loads(line) for line in Path(output).read_text().splitlines()]}


def uneven():
    with across_ranks():
        try:
            return shard_and_gather(list, range(3 + RANK))
        except MorphError as error:
            return {"error": str(error)}


def two_machines():
    """Each rank as a machine of its own, with a folder that only it has."""
    Path(f"../machine_{RANK}").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "1")
        refused = trained("sft", f"../machine_{RANK}/out", SFT)
        return {"refused": refused, "shared": is_shared("new/out"), "left": os.listdir(f"../machine_{RANK}")}


def sft_resumed():
    if RANK == 0:
        shutil.copytree("sft/checkpoint-1", "resumed/checkpoint-1")
    PartialState().wait_for_everyone()
    return trained("sft", "resumed", f"{SFT} --resume_from_checkpoint true")


def pipeline():
    done = command(f"run ../pipeline.yaml --output_dir pipeline --per_device_train_batch_size {8 // RANKS} --json")
    assert not done["status"], done["err"]
    weights = load_file("pipeline/2-dpo/adapter_model.safetensors")
    return done | {"weights": weights, "replaced": Path("pipeline/replaced").exists()}


LORA = "--use_peft --lora_r 2 --lora_dropout 0"
SFT = f"--model_name_or_path ../dense --dataset_name ../rows.jsonl {LORA}"
SFT += " --eval_fraction 0.2 --eval_steps 2 --save_steps 1"
LATENT = "--model_name_or_path ../dense --dataset_name ../worked.jsonl --num_latents 2 --num_negatives 3"
LATENT += " --step_weight 1 --written_weight 1 --self_distillation_weight 1"

# Run by both the pair and the one process.
COMPARED = {
    "sft": lambda: trained("sft", "sft", SFT),
    "sft_components": lambda: scripted(
        "sft", "components", model=stirred(), data=labelled_rows(), activation_checkpointing=True
    ),
    "dpo": lambda: scripted("dpo", "dpo"),
    "dpo_components": lambda: scripted(
        "dpo", "dpo_components", model=stirred(), data=with_skills("dpo"), ddp_find_unused_parameters=False
    ),
    "latent": lambda: trained("latent", "latent", f"{LATENT} {LORA} --curriculum_steps 2 --max_steps 3"),
    "pruning": lambda: pruned("pruning", model=with_lora(moe(router_aux_loss_coef=0.0))),
    "pruning_components": lambda: pruned("pruning_components", model=stirred(["moe_block"])),
    "pipeline": pipeline,
    "eval": lambda: evaluation("eval.jsonl", f"../dense --task {TASK} --limit 5"),
    "eval_one_row": lambda: evaluation("one_row.jsonl", f"../dense --task {TASK} --limit 1"),
    "eval_answers": lambda: evaluation("answers.jsonl", "sft --data ../rows.jsonl --limit 5 --max_new_tokens 3"),
    "eval_latent": lambda: evaluation("latent.jsonl", "latent --data ../worked.jsonl --limit 3 --max_new_tokens 3"),
    "mine": lambda: mining("mined.jsonl", "--limit 9"),
    "mine_one_row": lambda: mining("one_prompt.jsonl", "--limit 1"),
}
GRPO = {"extra": {"samples": True}, "max_completion_length": 4, "num_generations": 2, "beta": 0.1}


def flat_on_the_second(completion_ids, **_):
    """The second process then has nothing to learn from, and must take its steps all the same."""
    return [0.0 if RANK else float(sum(ids)) for ids in completion_ids]


def dynamic(name, resume=None):
    """Groups of four, of which each rank generates six rows: the middle group spans the two."""
    options = {"per_device_train_batch_size": 6, "max_completion_length": 4, "dynamic_sampling": True, "max_steps": 4}
    extra = {
        "samples": True,
        "reward_funcs": lambda prompts, completion_ids, **_: [
            float(sum(ids) * (int(prompt[-2]) % 2)) for prompt, ids in zip(prompts, completion_ids, strict=True)
        ],
    }
    saving = {"save_strategy": "steps", "save_steps": 2, "check_prompts": 3}
    trainer = build("grpo", True, Path(name), lora=True, extra=extra, **options, **saving).trainer
    with redirect_stdout(io.StringIO()):
        trainer.train(resume)
    weights = {name: x.detach() for name, x in trainer.model.named_parameters() if x.requires_grad}
    kept = [int(prompt[-2]) for prompt in trainer._logs["prompt"]]
    return {"weights": weights, "logs": trainer.state.log_history, "kept": kept, "check": str(trainer.signal)}


def mean_scaled():
    """Three groups of four over two ranks."""
    options = {"per_device_train_batch_size": 6, "max_completion_length": 4, "scale_rewards": "mean", "max_steps": 1}
    extra = {"samples": True, "reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
    trainer = build("grpo", True, Path("mean_scaled"), lora=True, extra=extra, **options).trainer
    with redirect_stdout(io.StringIO()):
        trainer.train()
    (batch,) = trainer._buffered_inputs
    return {"rewards": trainer.last_rewards[:, 0], "advantages": batch["advantages"]}


PAIR = COMPARED | {
    "mean_scaled": mean_scaled,
    "dynamic": lambda: dynamic("dynamic"),
    "dynamic_resumed": lambda: dynamic("dynamic_resumed", "dynamic/out/checkpoint-2"),
    "sft_resumed": sft_resumed,
    "grpo": lambda: scripted(
        "grpo", "grpo", lora=True, **GRPO | {"beta": 0, "extra": {"samples": True, "reward_funcs": flat_on_the_second}}
    ),
    "grpo_components": lambda: scripted(
        "grpo",
        "grpo_components",
        model=stirred(),
        data=with_skills("grpo"),
        callback=ExpertPruningCallback(1, 0.5),
        **GRPO | {"extra": {"samples": True, "reward_funcs": lambda completion_ids, **_: [*map(sum, completion_ids)]}},
    ),
    "eval_samples": lambda: evaluation("samples.jsonl", f"../speaker --task {TASK} --limit 4 --samples 8"),
    "uneven": uneven,
    "two_machines": two_machines,
    "mine_resumed": mining_resumed,
    "mine_in_a_script": lambda: mine(*speaker({"a": 0, "b": 0, "": 0}), Letters(), "script.jsonl", model_id="m"),
}


def watch_writing(written):
    """Note every file that this process opens for writing, renames or deletes under the working folder."""
    here = os.getcwd()

    def note(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) or event in ("os.rename", "shutil.rmtree")
        writes = writes or event == "os.remove" and args[1] == -1  # else the name is relative to a tree being removed
        if writes and isinstance(args[0], str | os.PathLike) and (path := os.path.abspath(args[0])).startswith(here):
            written.append(os.path.relpath(path, here))

    sys.addaudithook(note)


def run_all(scenarios):
    """What each returns. One that raises leaves its traceback: its test fails, and the others still have their turn."""
    results = {}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario()
        except Exception:
            results[name] = traceback.format_exc()
    return results
