"""`morph-trl morph`: an SFT stage with every component that the data can train, and short flags of its own."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from transformers.training_args import OptimizerNames

from morph_trl.feature import Components
from morph_trl.models.hardware import pick_device
from morph_trl.models.saved import saved_components
from morph_trl.stage.options import Stage
from morph_trl.stage.parsing import parse_stage, read_stage_recipe
from morph_trl.stage.recipes import current_names
from morph_trl.utils.errors import MorphError
from morph_trl.utils.logging import logger
from morph_trl.utils.types import Json, JsonDict

# flag: (the SFT option that it sets, its default, its help)
FLAGS: dict[str, tuple[str, Json, str]] = {
    "output": ("output_dir", "./output/morph-model", "the folder to save in"),
    "base": ("model_name_or_path", "Qwen/Qwen2.5-1.5B-Instruct", "the model to start from"),
    "data": ("dataset_name", "./datasets", "a folder of .jsonl files, one file, or a Hub id"),
    "epochs": ("num_train_epochs", 3, "passes over the data"),
    "batch": ("per_device_train_batch_size", 4, "rows in a batch"),
    "grad-accum": ("gradient_accumulation_steps", 8, "batches in a step"),
    "lr": ("learning_rate", 2e-4, "the peak learning rate"),
    "max-len": ("max_length", 8192, "the most tokens of a row"),
    "prune-every": ("prune_every", 500, "steps between rounds of pruning moe_block; 0 is off"),
}
SWITCHES: dict[str, tuple[JsonDict, str]] = {
    "no-4bit": ({"load_in_4bit": False}, "keep the base's weights unquantized"),
    "no-components": ({"components": []}, "train LoRA only, with pruning and sparsity off"),
    "no-8bit-optim": ({"optim": "adamw_torch"}, "use AdamW in place of paged_adamw_8bit"),
}
MOD_SPARSITY = 0.01
# `save_steps` stays at Transformers' default of 500: set here, it would clash with `load_best_model_at_end`.
DEFAULTS = {option: default for option, default, _ in FLAGS.values()} | {
    "use_peft": True,
    "components": "all",
    "system_prompt": "You are a helpful assistant.",
    "activation_checkpointing": True,
    "warmup_steps": 50,
    "logging_steps": 10,
    "save_total_limit": 2,
}


def morph_stage(argv: Sequence[str]) -> Stage:
    """Parse the command line. Flags override the `--config` YAML, which overrides `DEFAULTS`."""
    known, flags = _parser().parse_known_args(argv)
    typed = vars(known)
    config = typed.pop("config", None)
    settings = _sft_names(read_stage_recipe(config) if config else {}) | _sft_names(typed)
    sparsity = settings.pop("mod_sparsity", None)
    flagged = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
    chosen = settings.keys() | flagged
    if typed.get("no_components") and "components" in flagged:
        raise MorphError("`--no-components` and `--components` contradict each other. Give one of them.")
    # A task brings its own data, and a template from a file is used as it is.
    # An adapter that gains skills keeps its components and its prompts.
    adds = "add_skills" in chosen
    unset = {
        "dataset_name": "task" in chosen,
        "system_prompt": adds or "chat_template_path" in chosen,
        "components": adds,
    }
    stage = parse_stage("sft", {key: value for key, value in DEFAULTS.items() if not unset.get(key)} | settings, flags)
    inherited = saved_components(stage.model.model_name_or_path, stage.model.model_revision)
    if inherited and "components" in chosen and not (stage.components or stage.uses_tool_use):
        raise MorphError("`--no-components` trains LoRA only, but `--base` is an adapter that has components.")
    _set_sparsity(stage, sparsity)
    _limit_pruning(
        stage,
        {} if stage.model.add_skills else inherited or stage.components,
        asked=not chosen.isdisjoint(("prune_every", "prune_keep", "prune_criterion")),
    )
    _set_memory_defaults(stage)
    return stage


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="morph-trl morph",
        description="Train LoRA and every MORPH component that the data can train, on a frozen base.",
        epilog="Every flag of `morph-trl sft --help` works too, such as --max_steps, --max_rows and "
        "--resume_from_checkpoint. `--components recommended` keeps the components that are measured to help.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML whose keys are these flags, or SFT's")
    for flag, (option, default, summary) in FLAGS.items():
        parser.add_argument(
            f"--{flag}", f"--{option}", dest=option, metavar="X", help=f"{summary} (default: {default})"
        )
    parser.add_argument("--mod-sparsity", metavar="X", help=f"the weight of mod's loss (default: {MOD_SPARSITY})")
    for flag, (_, summary) in SWITCHES.items():
        parser.add_argument(f"--{flag}", action="store_true", help=summary)
    return parser


def _sft_names(given: JsonDict) -> JsonDict:
    settings: JsonDict = {}
    for key, value in current_names(given).items():
        flag = key.replace("_", "-")
        if flag in SWITCHES and not isinstance(value, bool):
            raise MorphError(f"`{key}` takes true or false, not {value!r}.")
        if flag in SWITCHES:
            options = SWITCHES[flag][0] if value else {}
        else:
            options = {FLAGS[flag][0] if flag in FLAGS else key.replace("-", "_"): value}
        if twice := options.keys() & settings.keys():
            raise MorphError(f"`{key}` sets `{twice.pop()}`, and so does another key. Keep one.")
        settings |= options
    return settings


def _set_sparsity(stage: Stage, given: Json) -> None:
    if given is None:  # `MOD_SPARSITY` is the component's own default
        return
    try:
        weight = float(str(given))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise MorphError(f"`--mod-sparsity` takes a number from 0, not {given!r}.")
    if "mod" not in stage.components:
        logger.warning("`--mod-sparsity` is off: it is for the component mod, which this run does not have.")
        return
    stage.components["mod"] = replace(stage.components["mod"], weight=weight)
    stage.given["components"] = {name: asdict(config) for name, config in stage.components.items()}


def _limit_pruning(stage: Stage, components: Components, asked: bool) -> None:
    """This recipe prunes only the adapter's experts. `morph-trl sft --prune_every` prunes a base model's."""
    if stage.model.prune_every and "moe_block" not in components:
        if asked:
            logger.warning("Pruning is off: it is for the component moe_block, which this run does not have.")
        stage.model.prune_every = stage.given["prune_every"] = 0


def _set_memory_defaults(stage: Stage) -> None:
    """4-bit weights and the 8-bit optimizer save a GPU's memory. On a CPU they only cost time."""
    on_gpu, model, given = pick_device(stage.args.use_cpu).type == "cuda", stage.model, stage.given
    chosen = []
    if "load_in_4bit" not in given and not model.load_in_8bit and model.use_peft:
        model.load_in_4bit = given["load_in_4bit"] = on_gpu
        chosen.append("4-bit loading")
    if "optim" not in given:
        stage.args.optim = OptimizerNames("paged_adamw_8bit" if on_gpu else "adamw_torch")
        given["optim"] = stage.args.optim.value
        chosen.append("the 8-bit optimizer")
    if chosen and not on_gpu:
        logger.info(f"No CUDA GPU is in use, so {' and '.join(chosen)} {'are' if len(chosen) > 1 else 'is'} off.")
